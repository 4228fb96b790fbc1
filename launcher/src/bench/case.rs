//! What the benchmark can run, and what each rank must then find in its output.

use std::fmt;
use std::ops::Range;

use clap::ValueEnum;
use farside::Rank;
use farside::device::element::{DataType, Op};
use farside::settings::show_bytes;
use serde::{Deserialize, Serialize};

use super::data::{Piece, Source};
use crate::words::{OPS, TYPES};

/// The root of the collectives that have one.
pub const ROOT: Rank = Rank(0);

/// How many bytes on each side of an output must stay poisoned.
pub const GUARD: usize = 64;

/// What buffers are aligned to, before their offsets.
const ALIGNMENT: usize = 512;

/// The shares that the busiest rank of a skewed exchange gets from each. Others get none to half as many.
const HEAVIEST: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
    AllToAllV,
    StartUp,
    Split,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce) || self.joins()
    }

    /// Whether it times the making of a communicator, up to the result of a first all-reduce.
    pub fn joins(self) -> bool {
        matches!(self, Self::StartUp | Self::Split)
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, Self::AllToAll | Self::AllToAllV | Self::SendRecv)
    }
}

/// How calls are issued. Plain launches come first, while the communicator has never been captured.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// One launch a call, on ordinary buffers
    Plain,
    /// In a graph, on ordinary buffers
    Graph,
    /// In a graph, on buffers from ncclMemAlloc in symmetric windows
    Window,
}

/// The name by which `value` is given on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// How a case differs from one aligned call at a time, on buffers that it keeps using.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Twists {
    /// Whether the count is odd, rather than round.
    pub odd: bool,
    /// By how many elements the input and the output are off their alignment.
    pub offsets: [usize; 2],
    pub in_place: bool,
    /// Whether each timed call has buffers of its own, which are not in the cache.
    pub cold: bool,
    /// How many calls make a group.
    pub group: usize,
    /// The side of the matrices that are multiplied meanwhile, or 0.
    pub beside: usize,
    /// How many communicators make the call at once.
    pub communicators: usize,
    /// How many nodes the ranks pass for.
    pub nodes: usize,
}

impl Twists {
    pub const NONE: Self = Self {
        odd: false,
        offsets: [0; 2],
        in_place: false,
        cold: false,
        group: 1,
        beside: 0,
        communicators: 1,
        nodes: 1,
    };

    /// Those that are there: each one's name, and its option with the value.
    pub fn words(&self) -> Vec<(&'static str, String)> {
        let Self { odd, offsets: [input, output], in_place, cold, group, beside, communicators, nodes } = *self;
        let all = [
            (odd, "odd", "counts odd".to_owned()),
            (input + output > 0, "offset", format!("offsets {input}:{output}")),
            (in_place, "in place", "places in".into()),
            (cold, "cold", "cache cold".into()),
            (group > 1, "grouped", format!("group {group}")),
            (beside > 0, "beside", format!("beside {beside}")),
            (communicators > 1, "concurrent", format!("communicators {communicators}")),
            (nodes > 1, "sockets", format!("nodes {nodes}")),
        ];
        all.into_iter().filter(|twist| twist.0).map(|(_, name, option)| (name, option)).collect()
    }
}

/// The buffers of one call.
#[derive(Clone, Copy)]
pub struct Slot {
    pub input: usize,
    pub output: usize,
    /// The address of the guard before the output, or in place before the larger buffer.
    pub frame: usize,
}

/// One send or receive: the peer, and where in the buffer.
pub type Message = (Rank, Range<usize>);

/// What a bench must have for some cases.
pub struct Needs {
    /// The size of each ordinary buffer.
    pub room: usize,
    pub window_room: usize,
    pub lanes: usize,
    pub side: usize,
    pub evicts: bool,
}

impl Needs {
    pub fn of(cases: &[Case]) -> Self {
        let most = |amount: &dyn Fn(&Case) -> usize| cases.iter().map(amount).max().unwrap_or(1);
        // Windows are made of whole pages.
        let room = |case: &Case| (case.turns() * case.parts() * case.stride()).next_multiple_of(2 << 20);
        Self {
            room: most(&room),
            window_room: most(&|case| if case.mode == Mode::Window { room(case) } else { 0 }),
            lanes: most(&Case::lanes),
            side: most(&|case| case.twists.beside),
            evicts: cases.iter().any(|case| case.turns() > 1),
        }
    }
}

/// One row of the benchmark.
#[derive(Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub datatype: DataType,
    /// `None` for a collective that only moves data.
    pub op: Option<Op>,
    pub mode: Mode,
    pub ranks: usize,
    /// The size asked for the larger buffer.
    pub size: usize,
    pub twists: Twists,
}

impl Case {
    /// How many times the call's count fits in the larger buffer.
    fn blocks(&self) -> usize {
        use Collective::*;
        match self.collective {
            AllReduce | Broadcast | Reduce | SendRecv | StartUp | Split => 1,
            AllToAllV => HEAVIEST * self.ranks,
            _ => self.ranks,
        }
    }

    /// The bytes that the call's count stands for. As in nccl-tests, round shares of ranks are multiples of 16.
    pub fn block_bytes(&self) -> usize {
        let (share, odd) = (self.size / self.blocks(), self.twists.odd);
        let unit = if self.blocks() > 1 && share >= 16 && !odd { 16 } else { self.datatype.bytes() };
        let units = (share / unit).max(1);
        if odd { ((units - 1) | 1) * unit } else { units * unit }
    }

    /// The size of the larger buffer after rounding.
    pub fn bytes(&self) -> usize {
        self.blocks() * self.block_bytes()
    }

    /// The case among the ranks that `rank` makes its call with: after a split, the even or the odd ones.
    pub fn as_seen_by(self, rank: Rank) -> Self {
        match self.collective {
            Collective::Split => Self { ranks: (self.ranks - rank.index() % 2).div_ceil(2), ..self },
            _ => self,
        }
    }

    /// How many calls are made at once, in one turn.
    pub fn parts(&self) -> usize {
        self.twists.communicators * self.twists.group
    }

    /// How many streams are in use: one for each communicator, and the last for the matrix product.
    pub fn lanes(&self) -> usize {
        self.twists.communicators + usize::from(self.twists.beside > 0)
    }

    /// How many back-to-back turns are timed together.
    pub fn batch(&self) -> usize {
        let (bytes, turns) = if self.twists.nodes > 1 { (8 << 20, 20) } else { (128 << 20, 100) };
        let most = if self.twists.beside > 0 { 1 } else { turns.min(1000 / self.parts()) };
        (bytes / (self.parts() * self.bytes())).min(most).max(1)
    }

    /// How many turns have slots of their own. If several, the first only warms up. A turn of over 64 MiB is
    /// cold without that.
    pub fn turns(&self) -> usize {
        if self.twists.cold && self.parts() * self.bytes() <= 64 << 20 { 1 + self.batch() } else { 1 }
    }

    fn stride(&self) -> usize {
        let [input, output] = self.twists.offsets;
        (ALIGNMENT + input.max(output) * self.datatype.bytes() + self.bytes() + GUARD).next_multiple_of(ALIGNMENT)
    }

    /// The slots of `rank`: by turn, then communicator, then place in the group. `buffers` gives each
    /// communicator's input and output buffer.
    pub fn slots(&self, rank: Rank, buffers: impl Fn(usize) -> [usize; 2]) -> Vec<Slot> {
        use Collective::*;
        let (Twists { offsets, in_place, group, .. }, own) = (self.twists, rank.index() * self.block_bytes());
        let slot = |index| {
            let buffers = buffers(index % self.parts() / group);
            let [input, output] = [0, 1]
                .map(|side| buffers[side] + index * self.stride() + ALIGNMENT + offsets[side] * self.datatype.bytes());
            let frame = output - GUARD;
            match self.collective {
                _ if !in_place => Slot { input, output, frame },
                AllGather | Gather => Slot { input: output + own, output, frame },
                ReduceScatter | Scatter => Slot { input: output, output: output + own, frame },
                _ => Slot { input: output, output, frame },
            }
        };
        (0..self.turns() * self.parts()).map(slot).collect()
    }

    /// The sends and the receives by which `rank` makes the call, if it can be made so.
    pub fn messages(&self, rank: Rank) -> Option<[Vec<Message>; 2]> {
        use Collective::*;
        let shares = |from: Rank, to: Rank| match self.collective {
            SendRecv => Some(usize::from(to.index() == (from.index() + 1) % self.ranks)),
            Gather => Some(usize::from(to == ROOT)),
            Scatter => Some(usize::from(from == ROOT)),
            AllToAll => Some(1),
            AllToAllV if to == ROOT => Some(HEAVIEST),
            AllToAllV => Some((from.index() + 2 * to.index()) % (HEAVIEST / 2 + 1)),
            _ => None,
        };
        let packed = |shares: &dyn Fn(Rank) -> Option<usize>| {
            let (mut messages, mut end) = (Vec::new(), 0);
            for peer in Rank::all(self.ranks) {
                let range = end..end + shares(peer)? * self.block_bytes();
                end = range.end;
                messages.extend((!range.is_empty()).then_some((peer, range)));
            }
            Some(messages)
        };
        Some([packed(&|to| shares(rank, to))?, packed(&|from| shares(from, rank))?])
    }

    /// How much of its input `rank` gives to the call.
    pub fn input_bytes(&self, rank: Rank) -> usize {
        match (self.messages(rank), self.collective) {
            (Some([sends, _]), _) => sends.last().map_or(0, |send| send.1.end),
            (_, Collective::Broadcast) if rank != ROOT => 0,
            (_, Collective::AllGather) => self.block_bytes(),
            _ => self.bytes(),
        }
    }

    /// What `rank`'s output holds afterwards, in order.
    pub fn output(&self, rank: Rank) -> Vec<Piece> {
        use Collective::*;
        let bytes = self.block_bytes();
        let piece = |block, source, start| Piece { offset: block * bytes, bytes, source, start };
        let received = |(peer, range): Message| {
            let [sends, _] = self.messages(peer)?;
            let start = sends.iter().find(|send| send.0 == rank)?.1.start;
            Some(Piece { offset: range.start, bytes: range.len(), source: Source::Input(peer), start })
        };
        match (self.messages(rank), self.collective) {
            (Some([_, receives]), _) => receives.into_iter().filter_map(received).collect(),
            (_, Reduce) if rank != ROOT => Vec::new(),
            (_, ReduceScatter) => vec![piece(0, Source::Reduced, rank.index() * bytes)],
            (_, Broadcast) => vec![piece(0, Source::Input(ROOT), 0)],
            (_, AllGather) => Rank::all(self.ranks).map(|peer| piece(peer.index(), Source::Input(peer), 0)).collect(),
            _ => vec![piece(0, Source::Reduced, 0)],
        }
    }

    pub fn output_bytes(&self, rank: Rank) -> usize {
        self.output(rank).iter().map(|piece| piece.bytes).sum()
    }

    pub fn type_name(&self) -> &'static str {
        TYPES[self.datatype as usize].0
    }

    pub fn op_name(&self) -> Option<&'static str> {
        self.op.map(|op| OPS[op as usize].0)
    }

    /// Everything but the size: `all-reduce f32 sum, 4 ranks, graph, cache cold`.
    pub fn series(&self) -> String {
        let op = self.op_name().map(|op| format!(" {op}")).unwrap_or_default();
        let twists: String = self.twists.words().iter().map(|twist| format!(", {}", twist.1)).collect();
        format!("{} {}{op}, {} ranks, {}{twists}", name(self.collective), self.type_name(), self.ranks, name(self.mode))
    }

    /// The words after `farside bench` that run this case alone.
    pub fn options(&self) -> String {
        let op = self.op_name().map(|op| format!(" --ops {op}")).unwrap_or_default();
        let twists: String = self.twists.words().iter().map(|twist| format!(" --{}", twist.1)).collect();
        let (collective, datatype, mode) = (name(self.collective), self.type_name(), name(self.mode));
        format!("{collective} -n {} --sizes {} --types {datatype}{op} --modes {mode}{twists}", self.ranks, self.size)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.series(), show_bytes(self.bytes()))
    }
}
