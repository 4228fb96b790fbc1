//! The cost of each kind of link, and the choice of plan, chunk and block count that follows from it.

use serde::{Deserialize, Serialize};

use super::call::Kind;
use super::plan::Algorithm;
use crate::device::plan::{CELLS, MAX_BLOCKS, MAX_SLOTS, NEAR};

/// What joins a team's ranks. A team is planned for the last of these that any pair has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fabric {
    /// Memory that CPUs share.
    Cpu,
    /// One GPU that ranks share.
    OneGpu,
    /// NVLink, through a switch or not.
    Nvlink,
    /// A mesh of xGMI links.
    Xgmi,
    /// Peer access over PCIe.
    Pcie,
    /// Host memory that GPUs reach.
    HostMemory,
    /// The network.
    Network,
}

/// A row of the cost table.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// Microseconds for a hop by packets; `None` where a link may tear 8 bytes.
    pub packet_hop: Option<f32>,
    /// Microseconds for a hop through slots, with its fence and flag.
    pub slot_hop: f32,
    /// How many times more a byte costs in a packet.
    packet_factor: f32,
    /// GB/s from one rank to one other.
    pub link: f32,
    /// GB/s that one block, or one CPU, reads or writes.
    block: f32,
    /// Blocks that it takes to fill the links.
    pub blocks: usize,
    /// KiB that a block should move in one step: more hides the fence, less stays in the cache.
    step: usize,
    /// KiB that are worth a step of their own, and over a network a message to each peer.
    least: usize,
    /// Whether all of a rank's links are one.
    shared: bool,
    /// Slots for each block when all pairs are busy: two hide a hop, one halves what the cache must hold.
    depth: usize,
    /// KiB of slots for one ring and parity, over all peers.
    pub slots: usize,
    /// KiB of packets, likewise.
    pub packets: usize,
}

impl Costs {
    /// Microseconds for `hops` through slots, and `bytes` on one link.
    pub fn time(&self, hops: f32, bytes: f32) -> f32 {
        hops * self.slot_hop + bytes / self.link / 1e3
    }
}

impl Fabric {
    /// Its row. `Cpu` and `OneGpu` are measured; the others follow from published link speeds.
    pub fn costs(self) -> Costs {
        let (packet_hop, slot_hop, packet_factor, link, block, blocks, step, depth, slots, packets) = match self {
            Self::Cpu => (Some(0.2), 0.3, 24.0, 40.0, 40.0, 1, 256, 2, 1024, 33),
            Self::OneGpu => (Some(1.0), 5.0, 1.6, 2000.0, 30.0, 64, 256, 1, 8192, 2048),
            Self::Nvlink => (Some(1.5), 3.5, 2.0, 370.0, 30.0, 32, 256, 2, 8192, 2048),
            Self::Xgmi => (Some(2.0), 4.5, 2.0, 48.0, 15.0, 56, 128, 2, 8192, 2048),
            Self::Pcie => (Some(2.5), 5.0, 2.0, 12.0, 15.0, 8, 256, 2, 8192, 2048),
            Self::HostMemory => (Some(3.0), 5.0, 3.0, 8.0, 10.0, 8, 256, 2, 2048, 256),
            Self::Network => (None, 25.0, 1.0, 3.0, 10.0, 8, 512, 2, 4096, 0),
        };
        let (least, shared) = if self == Self::Network { (64, true) } else { (8, false) };
        Costs { packet_hop, slot_hop, packet_factor, link, block, blocks, step, least, shared, depth, slots, packets }
    }
}

/// Choices that the user fixed. One that a call cannot follow is passed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The index of an algorithm in [`Algorithm::ALL`].
    pub algorithm: Option<usize>,
    /// Packets, or slots.
    pub packets: Option<bool>,
    /// The most bytes of a slice in one round.
    pub chunk: Option<usize>,
    /// Slots for each block.
    pub depth: Option<usize>,
}

impl std::str::FromStr for Tuning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut tuning = Self::default();
        for word in text.to_lowercase().split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let algorithm = Algorithm::ALL.iter().position(|algorithm| algorithm.name() == word);
            match word.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                None if algorithm.is_some() => tuning.algorithm = algorithm,
                None if matches!(word, "packets" | "slots") => tuning.packets = Some(word == "packets"),
                Some(("chunk", size)) => tuning.chunk = Some(crate::settings::bytes(size)?),
                Some(("depth", count)) => tuning.depth = Some(crate::settings::count(count)?),
                _ => return Err("a list of one-hop, two-hop, window, packets, slots, chunk=SIZE and depth=N".into()),
            }
        }
        Ok(tuning)
    }
}

/// What a tuner or a table says of one call. [`Tuning`] outranks it, and what a call cannot follow is passed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advice {
    /// One hop or two. A window plan is still taken where it is faster.
    pub algorithm: Option<Algorithm>,
    /// Packets, or slots.
    pub packets: Option<bool>,
    /// The most blocks, at least 1.
    pub blocks: Option<u8>,
}

impl Advice {
    /// With `other` in what it leaves open.
    pub fn or(self, other: Self) -> Self {
        Self {
            algorithm: self.algorithm.or(other.algorithm),
            packets: self.packets.or(other.packets),
            blocks: self.blocks.or(other.blocks),
        }
    }
}

impl Tuning {
    /// What `text` fixes, or without it `FARSIDE_PLAN`.
    pub fn given(text: Option<&str>) -> crate::Result<Self> {
        let text =
            text.map_or_else(|| crate::settings::PLAN.given(), |text| Ok(Some(text.into())))?.unwrap_or_default();
        text.parse().map_err(|wanted| crate::Error::Usage(format!("FARSIDE_PLAN is {text:?}: set it to {wanted}")))
    }

    /// With `advice` in what it leaves open.
    #[inline]
    pub fn or(self, advice: Advice) -> Self {
        let algorithm = self.algorithm.or(advice.algorithm.map(|algorithm| algorithm as usize));
        Self { algorithm, packets: self.packets.or(advice.packets), ..self }
    }
}

/// How one call is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// Its algorithm.
    pub algorithm: Algorithm,
    /// Whether data travels as packets.
    pub packets: bool,
    /// The distance between slices.
    pub stride: usize,
    /// The bytes of a slice in one round.
    pub chunk: usize,
    /// How many rounds there are.
    pub rounds: usize,
    /// Chunks in a ring.
    pub slots: usize,
    /// Blocks that it can keep busy.
    pub blocks: usize,
    /// The time that the table predicts.
    pub microseconds: f32,
}

/// Chooses alike on every rank of a team.
#[derive(Clone, Copy, Debug)]
pub struct Planner {
    costs: Costs,
    tuning: Tuning,
    size: usize,
    /// The most blocks for one launch.
    pub blocks: usize,
    /// Bytes of slots in one area.
    pub slot_bytes: usize,
    /// Bytes of packets in one area; none if a burst cannot name all ranks.
    pub packet_bytes: usize,
    /// A collective with smaller blocks than this goes the way of `brief.rs`, which takes the packets' space.
    pub brief_bytes: usize,
}

/// Chunks are multiples of this, so that a wave's accesses are whole lines.
pub(super) const GRAIN: usize = 256;
/// Large ones are multiples of this.
const TILES: usize = 16 << 10;

impl Planner {
    /// For a team of `size`, whose launches have at most `max_blocks`.
    pub fn new(fabric: Fabric, size: usize, max_blocks: usize, tuning: Tuning) -> Self {
        let costs = fabric.costs();
        let share = |pool: usize| (pool << 10) / (size - 1).max(1) / GRAIN * GRAIN;
        let blocks = costs.blocks.min(max_blocks).clamp(1, MAX_BLOCKS as usize);
        Self {
            costs,
            tuning,
            size,
            blocks,
            slot_bytes: share(costs.slots).max(4 * GRAIN),
            packet_bytes: if size <= NEAR as usize || fabric == Fabric::Cpu { share(costs.packets) } else { 0 },
            brief_bytes: match fabric == Fabric::Cpu && tuning == Tuning::default() {
                true => share(costs.packets).saturating_sub(GRAIN).max(1),
                false => 0,
            },
        }
    }

    /// For a team without GPUs. Over a network one thread runs all rounds, so more than two under way only take more
    /// cache, and each costs it a write to every peer.
    pub fn for_cpus(self) -> Self {
        let Costs { least, step, shared, .. } = self.costs;
        let costs = if shared { Costs { least: 4 * least, step: 2 * step, ..self.costs } } else { self.costs };
        Self { blocks: self.blocks.min(2), costs, ..self }
    }

    /// The fastest plan for blocks of `bytes`. `windowed` says whether a window plan is possible.
    pub fn choose(&self, kind: Kind, bytes: usize, windowed: bool) -> Choice {
        self.advised(kind, bytes, windowed, Advice::default())
    }

    /// The fastest of those plans that follow `advice` best.
    pub fn advised(&self, kind: Kind, bytes: usize, windowed: bool, advice: Advice) -> Choice {
        let staged = self.tuning.or(advice);
        let mut best = ((usize::MAX, f32::MAX), Algorithm::OneHop, false);
        for algorithm in Algorithm::ALL.into_iter().filter(|algorithm| algorithm.serves(kind, self.size)) {
            for packets in [true, false] {
                let possible = match algorithm {
                    Algorithm::Window => windowed && !packets,
                    // Two hops reduce in place there, which the table does not know.
                    Algorithm::OneHop if self.brief_bytes > 0 && kind == Kind::AllReduce && self.size > 1 => {
                        !packets && (bytes < self.brief_bytes || advice.algorithm == Some(algorithm))
                    }
                    _ if packets && self.brief_bytes > 0 => false,
                    _ => {
                        !packets || self.size > 1 && 2 * self.stride(kind, algorithm, bytes).max(1) <= self.packet_bytes
                    }
                };
                if possible {
                    let fixed = if algorithm == Algorithm::Window { &self.tuning } else { &staged };
                    let defied = usize::from(fixed.algorithm.is_some_and(|fixed| fixed != algorithm as usize)) * 2
                        + usize::from(fixed.packets == Some(!packets));
                    let score = (defied, self.estimate(kind, algorithm, packets, bytes));
                    best = if score < best.0 { (score, algorithm, packets) } else { best };
                }
            }
        }
        let ((_, microseconds), algorithm, packets) = best;
        Choice { microseconds, ..self.cut(kind, algorithm, packets, bytes) }
    }

    /// The size of a cell if the packets of `choice` fit in one, else 0. CPUs gain nothing by cells.
    pub fn cell(&self, choice: &Choice) -> usize {
        let cell = self.packet_bytes / CELLS as usize / GRAIN * GRAIN;
        if choice.packets && self.brief_bytes == 0 && 2 * choice.stride <= cell { cell } else { 0 }
    }

    /// A copy within one rank.
    pub fn local(&self, bytes: usize) -> Choice {
        self.cut(Kind::Send, Algorithm::Window, false, bytes)
    }

    fn stride(&self, kind: Kind, algorithm: Algorithm, bytes: usize) -> usize {
        match algorithm.slices(kind, self.size) {
            1 => bytes,
            slices => bytes.div_ceil(slices).next_multiple_of(if bytes < slices * GRAIN { 16 } else { GRAIN }),
        }
    }

    fn estimate(&self, kind: Kind, algorithm: Algorithm, packets: bool, bytes: usize) -> f32 {
        let (ranks, peers) = (self.size as f32, (self.size - 1) as f32);
        // Hops, and in blocks of `bytes` the loads of the busiest link and of the busiest rank.
        // A rank that mostly reads counts for less, and a hop with a fold in it for more.
        let (hops, link, rank) = match (algorithm, kind) {
            (Algorithm::OneHop, Kind::Send | Kind::Recv) => (1.0, 1.0, 2.0),
            (Algorithm::OneHop, Kind::Broadcast) => (1.0, 1.0, ranks + 1.0),
            (Algorithm::OneHop, Kind::Reduce) => (1.0, 1.0, 0.6 * ranks + 1.0),
            (Algorithm::OneHop, Kind::Gather | Kind::Scatter) => (1.0, 1.0, 2.0 * ranks),
            (Algorithm::OneHop, Kind::AllReduce) => (1.0, 1.0, 2.0 * ranks + 1.0),
            (Algorithm::OneHop, Kind::AllToAll) => (1.0, 1.0, 4.0 * peers + 2.0),
            (Algorithm::OneHop, _) => (1.0, 1.0, 3.0 * peers + 2.0),
            (Algorithm::TwoHop, Kind::AllReduce) => (2.0, 2.0 / ranks, 2.0 + 4.0 * peers / ranks),
            (Algorithm::TwoHop, Kind::Broadcast) => (1.7, 1.0 / peers, 2.8),
            (Algorithm::TwoHop, _) => (2.5, 1.0 / peers, 3.0),
            (Algorithm::Window, Kind::AllReduce) => (1.9, 2.0 / ranks, 2.0),
            (Algorithm::Window, Kind::Broadcast) => (3.0, 1.0 / peers, 2.0),
            (Algorithm::Window, Kind::AllToAll) => (2.1, 1.0, 2.0 * ranks),
            (Algorithm::Window, _) => (2.1, 1.0, ranks + 1.0),
        };
        let Costs { packet_hop, slot_hop, packet_factor, .. } = self.costs;
        let (hop, factor) = if packets { (packet_hop.unwrap_or(f32::MAX), packet_factor) } else { (slot_hop, 1.0) };
        let link = if self.costs.shared { link * peers } else { link };
        let slowest = f32::max(link / self.costs.link, rank / (self.costs.block * self.blocks as f32));
        hops * hop + factor * bytes as f32 * slowest / 1e3
    }

    /// Cuts a slice into rounds, of which every block gets equally many.
    fn cut(&self, kind: Kind, algorithm: Algorithm, packets: bool, bytes: usize) -> Choice {
        let stride = self.stride(kind, algorithm, bytes);
        let fan = if kind.is_pairwise() { 2 } else { self.size.next_power_of_two() };
        // Between CPUs, one end of a call with a root waits unless the other has a chunk ready, or room for one.
        let is_one_way = self.brief_bytes > 0 && kind.is_rooted() && algorithm != Algorithm::Window;
        let mut slots = MAX_SLOTS as usize;
        let (least, most) = if packets {
            (1024, usize::MAX)
        } else if algorithm == Algorithm::Window {
            // Ranks pass on what the root has written while it writes more.
            (4096, if kind == Kind::Broadcast && self.size > 2 { self.costs.step << 9 } else { 1 << 30 })
        } else {
            let depth = self.tuning.depth.unwrap_or(match (kind, algorithm) {
                // Its second hop already shows that the slot of its first is free.
                (Kind::AllReduce, Algorithm::TwoHop) => 1,
                _ if is_one_way => 4,
                (Kind::Reduce | Kind::Gather, _) | (Kind::Broadcast, Algorithm::OneHop) => 2,
                _ => self.costs.depth,
            });
            slots = depth.saturating_mul(self.blocks).clamp(1, slots).min(self.slot_bytes / GRAIN);
            // Only a scatter's root fills slots, so the cache holds larger ones.
            let wanted =
                self.tuning.chunk.unwrap_or((self.costs.step << 10) / if kind == Kind::Scatter { 2 } else { fan });
            let most = wanted.min(self.slot_bytes / slots).max(GRAIN);
            // Whole tiles keep a block's waves busy to the end of a step.
            ((self.costs.least << 10) / fan, if most < TILES { 1 << most.ilog2() } else { most / TILES * TILES })
        };
        let least = if packets { self.tuning.chunk.unwrap_or(least).min(self.packet_bytes) } else { least };
        let blocks = self.blocks.min(slots);
        let laps = stride.div_ceil(most.saturating_mul(blocks)).max(1 + usize::from(is_one_way));
        let chunk = stride.div_ceil(laps * blocks).max(least).max(1).next_multiple_of(GRAIN).min(most);
        let rounds = stride.div_ceil(chunk);
        Choice {
            algorithm,
            packets,
            stride,
            chunk,
            rounds,
            slots,
            blocks: blocks.min(rounds).max(1),
            microseconds: 0.0,
        }
    }
}
