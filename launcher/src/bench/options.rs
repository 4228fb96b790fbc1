//! The benchmark's command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use farside::device::element::{DataType, Op};
use farside::settings;

use super::case::{Collective, Mode, name};
use crate::run::{Placement, rank_count};
use crate::words::{OPS, TYPES, pick, pick_one, wanting};

/// The largest buffer that may be asked for.
pub const LARGEST: usize = 64 << 30;

/// What the word `collectives` stands for.
pub const COLLECTIVES: [Collective; 9] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Gather, Scatter, AllToAll, SendRecv]
};

#[derive(clap::Args)]
pub struct Arguments {
    /// all-reduce, all-gather, reduce-scatter, broadcast, reduce, gather, scatter, all-to-all, send-recv
    /// (a shift round a ring), or `collectives` for all of those; all-to-all-v (skewed), start-up, split;
    /// or `untuned`, which draws cases over all that the other options leave open
    #[arg(required = true, value_name = "COLLECTIVE", value_delimiter = ',', value_parser = collectives)]
    pub collectives: Vec<Several<Collective>>,
    /// How many ranks to start; each count is a run of its own [default: 2]
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', value_parser = rank_count)]
    ranks: Vec<usize>,
    /// Sizes of the larger buffer, and ranges of them [default: 1K..256M]
    #[arg(long, value_name = "SIZE|MIN..MAX,...", value_delimiter = ',', value_parser = range)]
    pub sizes: Vec<(usize, usize)>,
    /// The step from one size of a range to the next
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    pub factor: u16,
    /// i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, e4m3, e5m2 or all [default: f32]
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| pick(text, &TYPES, "all"))]
    pub types: Vec<Several<DataType>>,
    /// sum, prod, max, min, avg, premulsum or all [default: sum]
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| pick(text, &OPS, "all"))]
    pub ops: Vec<Several<Op>>,
    /// How calls are issued [default: plain, and on a GPU graph]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub modes: Vec<Mode>,
    /// Counts of elements: round or odd [default: round]
    #[arg(long, value_delimiter = ',', value_parser = either("round", "odd"))]
    pub counts: Vec<bool>,
    /// By how many elements the buffers are off their alignment [default: 0]
    #[arg(long, value_name = "BOTH|IN:OUT,...", value_delimiter = ',', value_parser = offsets)]
    pub offsets: Vec<[usize; 2]>,
    /// Calls out of place or in place: out or in [default: out]
    #[arg(long, value_delimiter = ',', value_parser = either("out", "in"))]
    pub places: Vec<bool>,
    /// warm reuses the buffers; cold rotates through buffers that are not in the cache [default: warm]
    #[arg(long, value_delimiter = ',', value_parser = either("warm", "cold"))]
    pub cache: Vec<bool>,
    /// How many calls make a group [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = number(1, 4096))]
    pub group: Vec<usize>,
    /// Multiply matrices of this side on another stream, and time both [default: 0]
    #[arg(long, value_name = "SIDE,...", value_delimiter = ',', value_parser = number(0, 8192))]
    pub beside: Vec<usize>,
    /// How many communicators make each call at once; each count is a run of its own [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = number(1, 16))]
    communicators: Vec<usize>,
    /// How many nodes the ranks pass for, which talk over sockets; each count is a run of its own [default: 1]
    #[arg(long, value_name = "N|all,...", value_delimiter = ',', value_parser = nodes)]
    nodes: Vec<usize>,
    /// Draw so many cases a run from the lists, with random sizes, instead of running every combination
    #[arg(long, value_name = "N", value_parser = number(1, 100_000))]
    random: Option<usize>,
    /// What fixes the draws
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Also time this libnccl.so.2 or librccl.so.1, in turns with farside, and print the ratios
    #[arg(long, value_name = "LIB")]
    pub against: Option<PathBuf>,
    /// Also time a farside communicator that is made with these variables set; may be repeated
    #[arg(long, value_name = "'VAR=x ...'", value_parser = variant)]
    pub variant: Vec<Several<(String, String)>>,
    /// Also time a bare kernel that only swaps flags, reads the input and writes the output
    #[arg(long)]
    pub floor: bool,
    /// How many batches of calls are timed; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub repeats: u16,
    /// How long start-up or one case may take
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = |text: &str| wanting(settings::duration(text)))]
    pub timeout: Duration,
    /// Also write the rows to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    #[command(flatten)]
    pub placement: Placement,
    /// Be one of the ranks; the first adds each row to this file
    #[arg(long, hide = true)]
    pub rows: Option<PathBuf>,
    /// Which of the runs the rank belongs to
    #[arg(long, hide = true, default_value_t = 0, requires = "rows")]
    pub run: usize,
    /// How many of its cases earlier ranks have dealt with
    #[arg(long, hide = true, default_value_t = 0, requires = "rows")]
    pub skip: usize,
}

/// What takes ranks of its own, because NCCL reads it once in a process.
#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub ranks: usize,
    pub nodes: usize,
    pub communicators: usize,
}

/// What one word stands for. The alias keeps clap from taking it for a list of words.
type Several<T> = Vec<T>;

impl Arguments {
    pub fn is_untuned(&self) -> bool {
        self.collectives.iter().any(Vec::is_empty)
    }

    /// How many cases are drawn, unless every combination is run.
    pub fn draws(&self) -> Option<usize> {
        self.random.or(self.is_untuned().then_some(200))
    }

    pub fn ranks(&self) -> &[usize] {
        match &self.ranks[..] {
            [] if self.is_untuned() => &[3, 5, 6, 7],
            [] => &[2],
            given => given,
        }
    }

    pub fn runs(&self) -> Vec<Run> {
        let (ranks, mut runs) = (self.ranks(), Vec::new());
        let mut add = |ranks: usize, nodes: usize, communicators| {
            let run = Run { ranks, nodes: nodes.min(ranks), communicators };
            runs.extend((!runs.contains(&run)).then_some(run));
        };
        let or_one = |given: &[usize]| if given.is_empty() { vec![1] } else { given.to_vec() };
        for nodes in or_one(&self.nodes) {
            for communicators in or_one(&self.communicators) {
                ranks.iter().for_each(|&ranks| add(ranks, nodes, communicators));
            }
        }
        if self.is_untuned() && self.nodes.is_empty() && self.communicators.is_empty() {
            add(ranks[0], 1, 3);
            add(ranks[0], usize::MAX, 1);
            add(ranks[ranks.len() - 1], 2, 1);
        }
        runs
    }
}

fn either(no: &'static str, yes: &'static str) -> impl Fn(&str) -> Result<bool, String> + Clone {
    move |text| pick_one(text, &[(no, false), (yes, true)])
}

fn number(least: usize, most: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("give a whole number from {least} to {most}"))
    }
}

fn offsets(text: &str) -> Result<[usize; 2], String> {
    let (input, output) = text.split_once(':').unwrap_or((text, text));
    Ok([number(0, 4096)(input)?, number(0, 4096)(output)?])
}

fn nodes(text: &str) -> Result<usize, String> {
    pick_one(text, &[("all", usize::MAX)]).or_else(|_| number(1, 4096)(text)).map_err(|advice| advice + ", or all")
}

fn range(text: &str) -> Result<(usize, usize), String> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let (least, most) = (wanting(settings::bytes(least.trim()))?, wanting(settings::bytes(most.trim()))?);
    let fits = 1 <= least && least <= most && most <= LARGEST;
    fits.then_some((least, most))
        .ok_or_else(|| format!("give sizes from 1 B to {}, the smaller first", settings::show_bytes(LARGEST)))
}

/// The preset is the word that stands for none.
fn collectives(text: &str) -> Result<Vec<Collective>, String> {
    let each = Collective::value_variants().iter().map(|one| (name(*one), std::slice::from_ref(one)));
    let choices: Vec<_> = each.chain([("collectives".into(), &COLLECTIVES[..]), ("untuned".into(), &[])]).collect();
    pick_one(text, &choices).map(<[_]>::to_vec)
}

fn variant(text: &str) -> Result<Vec<(String, String)>, String> {
    let assignment = |word: &str| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("give VAR=VALUE, with spaces between several".to_owned()),
    };
    text.split_whitespace().map(assignment).collect()
}
