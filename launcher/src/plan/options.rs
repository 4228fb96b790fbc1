//! The command line of `farside plan`, which describes a call and a cluster.

use farside::collective::Kind;
use farside::collective::cost::Fabric;
use farside::collective::simulator::{Cluster, Wire};
use farside::device::element::{DataType, Op};
use farside::{Error, Result, settings};

use crate::words::{OPS, TYPES, pick_one, wanting};

const MOST_NODES: usize = 32_767;
const MOST_ON_NODE: usize = 128;
const MOST_RANKS: usize = 1 << 18;
const LARGEST: usize = 1 << 40;

pub const FABRICS: [(&str, Fabric); 3] = [("xGMI", Fabric::Xgmi), ("NVLink", Fabric::Nvlink), ("PCIe", Fabric::Pcie)];

#[derive(Clone)]
pub enum Subject {
    Collective(Kind),
    File(std::path::PathBuf),
}

#[derive(clap::Args)]
pub struct Arguments {
    /// all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, reduce, gather, scatter or barrier; or an MSCCL file
    #[arg(value_name = "COLLECTIVE|FILE", default_value = "all-reduce", value_parser = subject)]
    pub subject: Subject,
    /// The size of the larger buffer
    #[arg(long, default_value = "1 GiB", value_parser = size)]
    pub size: usize,
    /// i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, e4m3 or e5m2
    #[arg(long = "type", value_name = "TYPE", default_value = "f32", value_parser = |text: &str| pick_one(text, &TYPES))]
    pub datatype: DataType,
    /// sum, prod, max, min, avg or premulsum
    #[arg(long, default_value = "sum", value_parser = |text: &str| pick_one(text, &OPS))]
    pub op: Op,
    /// The root of a collective that has one
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    pub root: u32,
    /// The rank whose plan is printed
    #[arg(long, default_value_t = 0)]
    pub rank: u32,
    /// How many nodes there are, or the ranks of each: `64`, `64x4`, `8,8,5` or `100x8,3x4`
    #[arg(short = 'N', long, default_value = "2")]
    nodes: String,
    /// Ranks on each node, where --nodes is a count; each has a GPU and a network card [default: 8]
    #[arg(short = 'n', long, value_name = "N", visible_alias = "gpus", aliases = ["gpus-per-node", "ntasks-per-node", "nproc-per-node"])]
    ranks_per_node: Option<usize>,
    /// What joins a node's GPUs: xgmi (a mesh), nvlink or pcie (a switch)
    #[arg(long, default_value = "xgmi", value_parser = |text: &str| pick_one(text, &FABRICS))]
    link: Fabric,
    /// The speed of one such link in each direction, in GB/s unless it says [default: 48, 370 or 12]
    #[arg(long, value_name = "SPEED", value_parser = |text: &str| speed(text, 1.0))]
    link_speed: Option<f64>,
    /// The speed of a network card in each direction, in Gb/s unless it says
    #[arg(long, value_name = "SPEED", default_value = "400 Gb/s", visible_alias = "nic-speed")]
    #[arg(value_parser = |text: &str| speed(text, 0.125))]
    nic: f64,
    /// The time of a hop between nodes
    #[arg(long, value_name = "TIME", default_value = "5 us", visible_alias = "nic-latency", value_parser = latency)]
    latency: f64,
    /// Simulate every rank and every round, which can take minutes
    #[arg(long)]
    pub exact: bool,
}

impl Arguments {
    pub fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::new(self.link, Wire { speed: self.nic, latency: self.latency });
        cluster.near.speed = self.link_speed.unwrap_or(cluster.near.speed);
        cluster
    }

    /// How many ranks each node has.
    pub fn nodes(&self) -> Result<Vec<usize>> {
        let text = self.nodes.to_lowercase().replace(['×', '*'], "x");
        let refuse = |why: String| Err(Error::Usage(format!("--nodes is {:?}: {why}", self.nodes)));
        let (is_count, mut nodes) = (!text.contains([',', 'x']), Vec::new());
        if !is_count && self.ranks_per_node.is_some() {
            return refuse("that gives the ranks of each node, so leave out --ranks-per-node".into());
        }
        if text.split(',').skip(1).any(|item| item.len() == 3 && item.starts_with('0')) {
            return refuse("a comma parts the ranks of two nodes, so write a count without one, such as 4096".into());
        }
        let each = self.ranks_per_node.unwrap_or(8).to_string();
        for item in text.trim().trim_end_matches(',').split(',') {
            let (count, size) = item.split_once('x').unwrap_or(if is_count { (item, &each) } else { ("1", item) });
            let (Ok(count @ 1..), Ok(size)) = (count.trim().parse::<usize>(), size.trim().parse()) else {
                return refuse("give a count such as 64, or the ranks of each node, as in 8,8,5 or 100x8,3x4".into());
            };
            if !(1..=MOST_ON_NODE).contains(&size) {
                return refuse(format!("a node can have 1 to {MOST_ON_NODE} ranks, not {size}"));
            } else if count > MOST_NODES - nodes.len() {
                return refuse(format!("give at most {MOST_NODES} nodes"));
            }
            nodes.extend(std::iter::repeat_n(size, count));
        }
        if nodes.iter().sum::<usize>() > MOST_RANKS {
            return refuse(format!("give at most {MOST_RANKS} ranks in all"));
        }
        Ok(nodes)
    }
}

fn subject(text: &str) -> Result<Subject, String> {
    let is_file = text.contains(['.', '/']) || std::path::Path::new(text).is_file();
    collective(text).map(Subject::Collective).or_else(|why| is_file.then(|| Subject::File(text.into())).ok_or(why))
}

fn collective(text: &str) -> Result<Kind, String> {
    let kinds = Kind::ALL.into_iter().filter(|kind| !kind.is_pairwise());
    pick_one(text, &Vec::from_iter(kinds.map(|kind| (kind.name(), kind))))
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = Some(wanting(settings::bytes(text.trim()))?).filter(|bytes| (1..=LARGEST).contains(bytes));
    bytes.ok_or_else(|| format!("give a size from 1 B to {}", settings::show_bytes(LARGEST)))
}

/// Bytes a microsecond. A unit that says neither bits nor bytes has `plain` bytes.
fn speed(text: &str, plain: f64) -> Result<f64, String> {
    let text = text.trim();
    let bare = ["/s", "/S", "/sec", "ps", "PS"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(text);
    let speed = settings::quantity(bare).and_then(|(number, unit)| {
        let (scale, rest) = match unit.split_at_checked(1) {
            None if unit.is_empty() => (1e3, ""),
            split => split.and_then(|(prefix, rest)| Some((1e3f64.powi("mgt".find(prefix)? as i32), rest)))?,
        };
        let bytes = match rest {
            "" => plain,
            "b" if bare.ends_with('B') => 1.0,
            "byte" | "bytes" => 1.0,
            "b" | "be" | "bit" | "bits" => 0.125,
            _ => return None,
        };
        Some(number * scale * bytes).filter(|speed| (12.5..=1e8).contains(speed))
    });
    speed.ok_or_else(|| {
        "give a speed from 100 Mb/s to 100 TB/s, such as 400G, 200 Gb/s (bits) or 50 GB/s (bytes)".into()
    })
}

/// Microseconds.
fn latency(text: &str) -> Result<f64, String> {
    let time = settings::quantity(text.trim()).and_then(|(number, unit)| match &*unit {
        "ns" | "nsec" => Some(number / 1e3),
        "" | "us" | "µs" | "μs" | "usec" => Some(number),
        "ms" | "msec" => Some(number * 1e3),
        _ => None,
    });
    time.filter(|&time| time <= 1e5).ok_or_else(|| "give a time up to 100 ms, such as 5us, 800 ns or 0.1ms".into())
}
