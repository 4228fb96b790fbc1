//! One rank's request for a collective, a send or a receive.

use super::msccl::Program;
use crate::Rank;
use crate::device::element::{DataType, Op};

/// What is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets the reduction of every input's `r`-th block.
    ReduceScatter,
    /// Rank `r` gets every input's `r`-th block, in rank order.
    AllToAll,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets the `r`-th block of the root's input.
    Scatter,
    /// No rank finishes before all have started.
    Barrier,
    /// The input goes to the peer's next receive from this rank.
    Send,
    /// The output comes from the peer's next send to this rank.
    Recv,
}

impl Kind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 11] = {
        use Kind::*;
        [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter, Barrier, Send, Recv]
    };

    /// Its name in messages.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 11] = [
            "all-reduce",
            "all-gather",
            "reduce-scatter",
            "all-to-all",
            "broadcast",
            "reduce",
            "gather",
            "scatter",
            "barrier",
            "send",
            "receive",
        ];
        NAMES[self as usize]
    }

    /// Its `ncclFunc_t`, by which plugins know it.
    pub fn nccl_number(self) -> Option<u8> {
        [Some(4), Some(2), Some(3), Some(8), Some(0), Some(1), Some(10), Some(9), None, Some(6), Some(7)][self as usize]
    }

    /// Whether it has an operation.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether it is a collective with a root.
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether it involves two ranks, not the whole team.
    pub fn is_pairwise(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// How many blocks of `count` elements a rank's input and output have, in a team of `size`.
    pub fn blocks(self, size: usize, is_root: bool) -> [usize; 2] {
        let root = usize::from(is_root);
        match self {
            Self::AllReduce => [1, 1],
            Self::AllGather => [1, size],
            Self::ReduceScatter => [size, 1],
            Self::AllToAll => [size, size],
            Self::Broadcast => [root, 1],
            Self::Reduce => [1, root],
            Self::Gather => [1, root * size],
            Self::Scatter => [root * size, 1],
            Self::Barrier => [0, 0],
            Self::Send => [1, 0],
            Self::Recv => [0, 1],
        }
    }
}

/// A rank's factor for [`Op::PreMulSum`]: one element of the call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// The element itself, in the low bits.
    Bits(u64),
    /// Its address, which is read when the call runs.
    At(usize),
}

/// How elements are reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// The operation.
    pub op: Op,
    /// Read only for [`Op::PreMulSum`].
    pub factor: Factor,
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        Self { op, factor: Factor::Bits(0) }
    }
}

/// A request, with addresses in the memory of the rank's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What is asked for.
    pub kind: Kind,
    /// Where the data is.
    pub input: usize,
    /// Where the result goes.
    pub output: usize,
    /// Elements in one block: see [`Kind::blocks`].
    pub count: usize,
    /// Their type.
    pub datatype: DataType,
    /// Read only by kinds that reduce.
    pub reduction: Reduction,
    /// The root, or the peer of a send or receive.
    pub root: Rank,
    /// Elements that this rank adds to its result of an all-reduce; 0 for none.
    pub bias: usize,
    /// Whether it is a message that the library sends for a collective. Such a receive from the rank itself reduces
    /// its input into its output.
    pub is_inner: bool,
    /// Whether it keeps off windows, because the members' buffers may lie at different places.
    pub is_staged: bool,
    /// An algorithm of the user's that does it, with no [obstacle](Program::obstacle).
    pub program: Option<&'static Program>,
}

impl Call {
    /// A barrier.
    pub const BARRIER: Self = Self::new(Kind::Barrier, 0, 0, 0, DataType::U8);

    /// A call that sums, has rank 0 as its root and no bias.
    pub const fn new(kind: Kind, input: usize, output: usize, count: usize, datatype: DataType) -> Self {
        Self {
            kind,
            input,
            output,
            count,
            datatype,
            reduction: Reduction { op: Op::Sum, factor: Factor::Bits(0) },
            root: Rank(0),
            bias: 0,
            is_inner: false,
            is_staged: false,
            program: None,
        }
    }

    /// The size of one block.
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.datatype.bytes())
    }

    /// In a collective, whether any of one rank's input goes into another's output.
    #[inline(always)]
    pub(super) fn flows(&self, from: usize, to: usize) -> bool {
        match self.kind {
            Kind::Barrier => false,
            Kind::Broadcast | Kind::Scatter => from == self.root.index(),
            Kind::Reduce | Kind::Gather => to == self.root.index(),
            _ => true,
        }
    }

    /// The address of the block of the input that is meant for a rank.
    #[inline(always)]
    pub(super) fn input_for(&self, to: usize) -> usize {
        let is_cut = matches!(self.kind, Kind::ReduceScatter | Kind::AllToAll | Kind::Scatter);
        self.input + usize::from(is_cut) * to * self.bytes()
    }

    /// Where in an output the block from a rank goes.
    #[inline(always)]
    pub(super) fn offset_from(&self, from: usize) -> usize {
        usize::from(matches!(self.kind, Kind::AllGather | Kind::AllToAll | Kind::Gather)) * from * self.bytes()
    }

    /// The operation, or `Sum` for a kind without one.
    pub fn op(&self) -> Op {
        if self.kind.reduces() { self.reduction.op } else { Op::Sum }
    }
}
