//! `farside bench all`: every call through every face and transport, beside its peer and its floor.
//!
//! `parts` says which jobs there are. NCCL's calls on GPUs are runs of `farside bench` (`sweeps`). All others are the
//! programs of `launcher/programs/` and `rust`, which take `turns` on the same `cases`. Both give `results`.

mod cases;
mod parts;
mod plot;
mod programs;
mod results;
mod runner;
mod rust;
mod sweeps;
mod table;
mod turns;

use std::path::{Path, PathBuf};
use std::time::Duration;

use farside::{Error, Result, settings};

use self::cases::{CALLS, START_UP};
use self::results::{Face, Memory, Part, Results, Transport};
use crate::run::{Launch, mps, rank_count, supervise};
use crate::say;
use crate::words::{pick_one, wanting};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check and time every call through every face and transport, beside the peers that are installed
    All(Box<Arguments>),
    /// Be a rank of the program for the Rust API
    #[command(hide = true)]
    RustRank { words: Vec<String> },
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the buffers are [default: both]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    memory: Vec<Memory>,
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    faces: Vec<Face>,
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    transports: Vec<Transport>,
    /// Such as put, barrier, all-reduce or start-up [default: all]
    #[arg(long, value_name = "CALL,...", value_delimiter = ',', value_parser = call)]
    calls: Vec<&'static str>,
    /// How many ranks to start [default: several counts, by part]
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', value_parser = two_or_more)]
    ranks: Vec<usize>,
    /// Leave out larger buffers
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size)]
    largest: usize,
    /// For the random sizes and offsets
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How often each program is started [default: 5 on the host, 1 on GPUs]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1000))]
    turns: Option<u16>,
    /// How long one job may take
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = |text: &str| wanting(settings::duration(text)))]
    timeout: Duration,
    #[command(flatten)]
    peers: programs::Arguments,
    /// When to start a private CUDA MPS daemon, unless one is running
    #[arg(long, value_name = "WHEN", default_value = "auto", ignore_case = true)]
    mps: mps::When,
    /// Run nothing, and report on the chosen parts of these results.json files; a later file's cells replace an earlier's
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// The folder for results.json, table.md and plot.svg
    #[arg(long, value_name = "DIR", default_value = "farside-bench")]
    out: PathBuf,
    /// How many of the cells that miss their targets to print; table.md has all
    #[arg(long, value_name = "N", default_value_t = 20)]
    worst: usize,
    /// Do the work, in this folder
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

fn call(text: &str) -> Result<&'static str, String> {
    pick_one(text, &Vec::from_iter(CALLS.iter().map(|call| call.name).chain([START_UP]).map(|name| (name, name))))
}

fn two_or_more(text: &str) -> Result<usize, String> {
    rank_count(text).ok().filter(|ranks| (2..=256).contains(ranks)).ok_or("give a whole number from 2 to 256".into())
}

fn size(text: &str) -> Result<usize, String> {
    wanting(settings::bytes(text)).and_then(|size| if size < 8 { Err("give 8 B or more".into()) } else { Ok(size) })
}

/// An empty list chooses everything.
fn chooses<T: PartialEq<U>, U>(list: &[T], item: U) -> bool {
    list.is_empty() || list.iter().any(|listed| *listed == item)
}

impl Arguments {
    fn wants(&self, part: Part) -> bool {
        chooses(&self.memory, part.memory)
            && chooses(&self.faces, part.face)
            && chooses(&self.transports, part.transport)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.out.join(name);
        let written = std::fs::create_dir_all(&self.out).and_then(|()| std::fs::write(&path, text));
        written.map_err(Error::cannot(format!("write {} (--out)", path.display())))
    }

    fn save(&self, results: &Results) -> Result<()> {
        self.write("results.json", &serde_json::to_string(results).map_err(Error::cannot("encode the results"))?)
    }
}

pub fn main(command: Command) -> Result<u8> {
    let arguments = match command {
        Command::All(arguments) => arguments,
        Command::RustRank { words } => return rust::main(&words),
    };
    if !arguments.from.is_empty() {
        let mut results = Results::default();
        arguments.from.iter().try_for_each(|path| read(path).map(|later| results.merge(later)))?;
        results.rows.retain(|row| {
            let call = chooses(&arguments.calls, &*row.call) && row.bytes <= arguments.largest;
            call && arguments.wants(row.part) && chooses(&arguments.ranks, row.ranks)
        });
        results.gaps.retain(|gap| gap.parts.is_empty() || gap.parts.iter().any(|&part| arguments.wants(part)));
        results.about.retain(|line| results.rows.iter().any(|row| line.starts_with(&row.part.memory.to_string())));
        return report(&arguments, &results);
    }
    let farside = std::env::current_exe().map_err(Error::cannot("find the farside command"))?;
    if let Some(folder) = &arguments.inside {
        return report(&arguments, &parts::run(&arguments, folder, farside)?);
    }
    settings::ALL.iter().try_for_each(|entry| entry.check())?;
    crate::tree::library("libfarside.so")?;
    // One daemon serves every job, and the supervisor ends them all however the work ends.
    let most_ranks = arguments.ranks.iter().copied().max().unwrap_or(parts::MOST_ON_GPUS);
    supervise(chooses(&arguments.memory, Memory::Gpu) && arguments.mps.wanted(most_ranks), |supervisor| {
        let folder = tempfile::tempdir().map_err(Error::cannot("make a folder to build in"))?;
        let command = || {
            let mut command = std::process::Command::new(&farside);
            command.args(std::env::args_os().skip(1)).arg("--inside").arg(folder.path());
            command
        };
        Launch { command: &command, ranks: None, bind: false }.run(supervisor)
    })
}

/// Reads saved results, or the rows of a `farside bench` on GPUs.
fn read(path: &Path) -> Result<Results> {
    let bytes = std::fs::read(path).map_err(Error::cannot(format!("read {}", path.display())))?;
    let (part, mut swept) =
        (Part { memory: Memory::Gpu, transport: Transport::Mapped, face: Face::Nccl }, Results::default());
    let results = match bytes.trim_ascii().first() {
        Some(b'[') => {
            serde_json::from_slice(&bytes).map(|rows| sweeps::add(rows, part, "NCCL", &mut swept)).and(Ok(swept))
        }
        _ => serde_json::from_slice(&bytes),
    };
    let why = match results {
        Ok(results) if results.is_sound() => return Ok(results),
        Ok(_) => "a time or a target is out of range".into(),
        Err(cause) => cause.to_string(),
    };
    Err(Error::Usage(format!("{}: {why}: give a JSON file that `farside bench` wrote", path.display())))
}

/// Succeeds if there are rows, all are right, and farside failed nowhere.
fn report(arguments: &Arguments, results: &Results) -> Result<u8> {
    // A choice among saved rows must not replace the file that holds them all.
    let saved = arguments.out.join("results.json").canonicalize().ok();
    if !arguments.from.iter().any(|path| path.canonicalize().ok() == saved) {
        arguments.save(results)?;
    }
    arguments.write("table.md", &table::everything(results))?;
    arguments.write("plot.svg", &plot::draw(results).map_err(Error::cannot("draw the plot"))?)?;
    let (cells, wrong) = (results.rows.len(), results.rows.iter().filter(|row| row.wrong).count());
    let failed = results.gaps.iter().any(|gap| gap.failure);
    let verdict = match wrong {
        _ if cells == 0 => "No cell was measured.".into(),
        0 if failed => format!("farside FAILED in a part. The other {cells} cells were right."),
        0 => format!("All {cells} cells were right on every rank."),
        _ => format!("{wrong} of {cells} cells were WRONG."),
    };
    let (summary, out) = (table::summary(results, arguments.worst), arguments.out.display());
    say(format_args!("{summary}\n{out} has results.json, table.md and plot.svg.\n{verdict}"))?;
    Ok(u8::from(cells == 0 || wrong > 0 || failed))
}
