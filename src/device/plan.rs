//! Plans as both executors read them, and the mailboxes through which they move data.
//!
//! Ranks appear as *positions*: their places when sorted by node and then by rank. In a tiered team a position is a
//! place in the rank's own table instead, which holds its node and then its links to other nodes.

use std::sync::atomic::AtomicU64;

use super::Ptr;
use super::alarm::Alarm;
use super::element::Op;
use super::proxy::ProxyQueue;

mirror! { "plan" uses "alarm", "element", "proxy";
    consts {
        /// Most thread blocks in a launch.
        MAX_BLOCKS: u32 = 128;
        /// Most threads that move data in a block. One more wave looks after flags and signatures.
        MAX_THREADS: u32 = 512;
        /// Most ranks in a communicator that has a GPU.
        MAX_PEERS: u32 = 256;
        /// Most slots in a ring.
        MAX_SLOTS: u32 = 128;
        /// Words for tasks and steps in a launch, which drivers hold to 4 KiB.
        BODY_WORDS: u32 = 468;
        /// Most ranks that use packets with a GPU. A launch names their mailboxes in its arguments.
        NEAR: u32 = 8;
        /// Places in an area that the signatures and packets of small calls go round, and most such calls in a launch.
        CELLS: u32 = 16;
        /// Most marks in a launch's log. A mark is two words: nanoseconds; and an `Action` or one of the next two, with
        /// the step's index from bit 8, its ends from bit 16 and its bytes from bit 32.
        LOG_MARKS: u32 = 256;
        /// A mark for the wait before a step.
        MARK_WAIT: u32 = 4;
        /// A mark for the end of a task's steps.
        MARK_END: u32 = 5;
        /// An offset past every buffer of packets.
        NO_WAY: u32 = 1 << 30;
        /// No position, rank or slice.
        NONE: u16 = 0xffff;
        /// As a slice: that of the peer at hand.
        EACH: u16 = 0xfffe;
        /// The ring of sends and receives. Collectives use the two below it.
        PAIR_RING: u8 = 2;
        /// Packets carry 31 bits of a call's number, so their space is wiped this often.
        WIPE_PERIOD: u32 = 1 << 30;
        /// Step flag: multiplies each source by its rank's factor.
        SCALE: u8 = 1;
        /// Step flag: divides an integer sum by the number of ranks.
        DIVIDE: u8 = 2;
        /// Step flag: reads the peers' own input, at the source's place, instead of a ring.
        READS_WINDOW: u8 = 4;
        /// Step flag: writes the peers' own output, at the destination's place, instead of a ring.
        WRITES_WINDOW: u8 = 8;
        /// Step flag, for the last step: it may wait until the others have run for one more round, which hides a hop.
        LAGS: u8 = 16;
        /// Step flag: its input or output is a piece of each rank's block, and its slice is a rail. See `Reach::owners`.
        PIECES: u8 = 32;
        /// Step flag: in a tiered team, its peers are on this node, and their rings have `Reach::near_slots`.
        NEARBY: u8 = 64;
        /// Most slots in a ring of a tiered team.
        TIER_SLOTS: u32 = 32;
        /// Slots for a message of a tiered team, and most blocks on it.
        LANE_SLOTS: u32 = 8;
        /// The distance between the tallies of a tiered team. A message's is only the last `LANE_SLOTS` numbers of a
        /// `Tally` and what follows them.
        TALLY_TAIL: u32 = 80;
    }
    enums {
        /// What a step does with its peers.
        Action {
            /// Reduces its sources in order, and gives the result to every destination.
            Fold,
            /// Copies the source to each peer.
            Scatter,
            /// Copies from each peer to the destination.
            Gather,
            /// Copies the source to the destination once for each of `to`, without involving them.
            Copy,
        }
        /// A rank's own memory.
        Buffer { Input, Output, Bias, Scratch, Absent, }
        /// Whom a task involves.
        Role { Collective, Send, Recv, Local, }
    }
    structs {
        /// A slice of a buffer. Slices lie a task's `stride` apart; those of the scratch, a `chunk`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        Operand {
            /// Which buffer.
            buffer: Buffer,
            /// Which slice of it.
            slice: u16,
        }
        /// `count` positions from `first` on, passing over the holes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        Peers {
            /// The lowest.
            first: u16,
            /// How many.
            count: u16,
            /// Ascending; `NONE` if unused.
            holes: [u16; 2],
        }
        /// The pieces of a chunk from `start` up to `end`. A chunk is one piece, unless the team is tiered.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        Part {
            /// The first.
            start: u16,
            /// One past the last; 0 for the part of the `Way` to the peer at hand.
            end: u16,
        }
        /// One move of a plan. It handles one chunk of each slice in each round.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(align(8))]
        Step {
            /// What it does.
            action: Action,
            /// `SCALE` and its like.
            flags: u8,
            /// The ring on which it receives. A pair uses a ring at most once a round.
            ring_in: u8,
            /// The ring on which it sends.
            ring_out: u8,
            /// The slice whose length it moves; `NONE` moves only flags.
            extent: u16,
            /// A rank that has no slice, so that `EACH` is one lower for the ranks above it.
            gap: u16,
            /// The peers that it receives from. Those of a fold have no hole but this rank.
            from: Peers,
            /// The peers that it sends to.
            to: Peers,
            /// This rank's own data.
            source: Operand,
            /// A second source, folded after `source` in a step without `from`.
            other: Operand,
            /// Where this rank keeps the result.
            dest: Operand,
            /// The place of `source` among a fold's sources, or `NONE`.
            own: u16,
            /// How many sources a fold has in all.
            sources: u16,
            /// The number of its sources or of its destinations, whichever is larger.
            ends: u16,
            /// What it moves of each chunk.
            part: Part,
        }
        /// What a tiered team knows of a position beside its `Peer`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        Way {
            /// What a step with many peers moves to or from this one.
            part: Part,
            /// Where the slots of the first area lie in its mailbox. They follow the heads of all areas.
            slots_at: u32,
            /// The distance from there to the next area's.
            room: u32,
        }
        /// What a task of a tiered team needs besides. In a launch it lies between the task and its steps.
        #[derive(Clone, Copy, Debug, Default)]
        Reach {
            /// One for each position.
            ways: Ptr<Way>,
            /// For each rail and each piece of a chunk, the rank whose block it is from; `u32::MAX` for none.
            owners: Ptr<u32>,
            /// The size of a rank's block.
            block: u64,
            /// The size of a piece.
            piece: u32,
            /// How many a chunk has.
            pieces: u32,
            /// How many ranks the team has.
            ranks: u32,
            /// Chunks that a ring within the node holds.
            near_slots: u16,
            /// How many positions are on this node.
            near: u16,
            /// For a message, its peer's place in the layout. `Launch::peers` has all those after the positions.
            entry: u32,
            /// For a message, its way. Without room, the slots are a lane of the receiver's, who says which.
            way: Way,
        }
        /// Words that travel between a buffer and many peers.
        #[derive(Clone, Copy, Debug, Default)]
        Sweep {
            /// Where slice 0 starts.
            buffer: Ptr<u8>,
            /// The length of the longest slice.
            bytes: u32,
            /// Where the last slice ends.
            total: u32,
            /// Which ring.
            ring: u32,
            /// The task's, where the kernel looks first.
            cell: u32,
            /// Where each position's slice starts; `NO_WAY` if it takes no part.
            offsets: [u32; NEAR as usize],
        }
        /// The steps of a plan of packets with their addresses worked out, as the GPU takes them: a
        /// scatter, a copy, a fold from ring 0 to ring 1, and a gather. Any of them may be empty.
        #[derive(Clone, Copy, Debug, Default)]
        Burst {
            /// The scatter.
            send: Sweep,
            /// The length of the copy.
            copied: u32,
            /// The length of the fold.
            folded: u32,
            /// A bit for each peer of the fold: all, or the one whose data a relay passes on.
            sources: u8,
            /// The positions that get its result.
            dests: u8,
            /// The fold's flags.
            flags: u8,
            /// How many collectives run beside it in its launch with a lower number.
            earlier: u8,
            /// This rank's own source; null in a relay.
            source: Ptr<u8>,
            /// Where this rank keeps the result, or null.
            dest: Ptr<u8>,
            /// The gather.
            gather: Sweep,
            /// The copy's source.
            copy_from: Ptr<u8>,
            /// The copy's destination.
            copy_to: Ptr<u8>,
        }
        /// One call, as parameters for its plan. In a launch its steps follow it, or its burst.
        #[derive(Clone, Copy, Debug)]
        Task {
            /// Input, output and bias.
            buffers: [Ptr<u8>; 3],
            /// The distance between slices.
            stride: u64,
            /// Where the last slice ends.
            total: u64,
            /// The bytes of a slice that one round moves.
            chunk: u32,
            /// How often the steps run.
            rounds: u32,
            /// Chunks that a ring holds.
            slots: u16,
            /// How many steps there are.
            steps: u16,
            /// The size of a cell, if its packets fit in one; else 0, and they start where the first does.
            cell: u32,
            /// What all ranks must agree on, and this rank's factor. See `collective::signature`.
            signature: [u64; 4],
            /// For input and output, what to add to an address to reach the same place at each position.
            windows: [Ptr<u64>; 2],
            /// For `Avg`, the factor. For `PreMulSum`, where to read it, or 0 if it is in the signature.
            factor: u64,
            /// The position of a send's or receive's peer.
            peer: u16,
            /// The index of its tally: 0 for collectives, then each position's for sends and for receives.
            tally: u16,
            /// The word of the launch's body at which the track's next task starts; 0 for none.
            next: u16,
            /// Whom it involves.
            role: Role,
            /// How folds reduce.
            op: Op,
            /// Whether data travels as packets, with a flag in every 8 bytes, instead of through slots.
            packets: bool,
            /// Whether nothing may start before all signatures are in.
            meets: bool,
            /// The first block of its track: the blocks that run it and its successors.
            first_block: u16,
            /// How many blocks its track has.
            blocks: u16,
        }
        /// The head of the space for one ring and one parity of call numbers. Packets follow it directly.
        /// In a tiered team its first two fields have only `TIER_SLOTS` words.
        Area {
            /// For each slot, the `flag` of the chunk that it holds.
            arrived: [AtomicU64; MAX_SLOTS as usize],
            /// For each slot of the opposite direction, the `flag` of the last chunk that was taken.
            freed: [AtomicU64; MAX_SLOTS as usize],
            /// In the first area of `PAIR_RING`, the first word counts the messages that the peer has received. The
            /// second grants a lane: 1 more than the message's number, above 24 bits of its offset in units of 256.
            finished: [AtomicU64; 16],
            /// The sender's signature, with the low bits of the call's number in each word's top byte. Only tiered teams
            /// and those of CPUs have it here; the others have one for each cell, just below the slots.
            signature: [AtomicU64; 4],
        }
        /// The way to one position.
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(align(16))]
        Peer {
            /// The mailbox that it writes to.
            inbox: Ptr<u8>,
            /// Its mailbox for this rank, or over a network a local copy of that.
            outbox: Ptr<u8>,
            /// Its rank in the team.
            rank: u32,
            /// 0 if its mailbox is mapped, else 1 more than its rank in the world.
            remote: u32,
            /// Where its mailbox for this rank lies in its segment.
            offset: u64,
        }
        /// A track's state in GPU memory, where a replayed graph finds it too.
        Tally {
            /// The number of the next call, once for each block, so that no block waits for another.
            sequence: [u64; MAX_BLOCKS as usize],
            /// The number of the last call that all blocks have finished, plus 1.
            gate: u64,
            /// Blocks that have finished the present call.
            arrivals: u32,
            /// Lets only one thread report a fault.
            faulted: u32,
        }
        /// The executor's argument. Only as much of the body as is used is passed.
        Launch {
            /// One for each position.
            peers: Ptr<Peer>,
            /// See `Task::tally`.
            tallies: Ptr<Tally>,
            /// The world's.
            alarm: Ptr<Alarm>,
            /// How many positions there are; 0 in a team of one.
            size: u16,
            /// This rank's position.
            me: u16,
            /// How many tracks follow the first. Without any, `tracks` is not in use.
            others: u8,
            /// The most blocks that a track can have.
            copies: u8,
            /// Chunks of scratch that each block has.
            depth: u8,
            /// Whether integers are. The kernel of the unsigned type serves both, which saves compiling.
            is_signed: bool,
            /// The size of an area.
            area: u32,
            /// Where an area's slots start.
            slots_at: u32,
            /// The first positions' `Peer::inbox`.
            inboxes: [Ptr<u8>; NEAR as usize],
            /// The first positions' `Peer::outbox`.
            outboxes: [Ptr<u8>; NEAR as usize],
            /// For folds across nodes.
            scratch: Ptr<u8>,
            /// The way to peers that are not mapped.
            proxy: Ptr<ProxyQueue>,
            /// What to add to the address of such a peer's outbox to get the CPU's.
            host_skew: u64,
            /// The segment of their mailboxes.
            segment: u64,
            /// Where the first block notes its steps for a trace, or null.
            log: Ptr<u64>,
            /// For each block, half the word at which its first task starts.
            tracks: [u8; MAX_BLOCKS as usize],
            /// Tasks, each followed by its steps.
            body: [u64; BODY_WORDS as usize],
        }
    }
}

impl Peers {
    /// No one.
    pub const NOBODY: Self = Self { first: 0, count: 0, holes: [NONE; 2] };

    /// The position of the `index`-th.
    #[inline]
    pub fn at(self, index: usize) -> usize {
        self.holes.iter().fold(self.first as usize + index, |at, &hole| at + usize::from(at >= hole as usize))
    }

    /// Their positions.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.count as usize).map(move |index| self.at(index))
    }
}

impl Part {
    /// That of the peer at hand.
    pub const EACH: Self = Self { start: 0, end: 0 };
    /// All of a chunk that is one piece.
    pub const WHOLE: Self = Self { start: 0, end: 1 };

    /// How many pieces it has.
    pub fn pieces(self) -> usize {
        (self.end - self.start).into()
    }
}

impl Step {
    /// The peers from whose ring it takes a chunk, and those to whose ring it gives one.
    #[inline]
    pub fn rings(&self) -> [Peers; 2] {
        let gives = self.flags & WRITES_WINDOW == 0 && self.action != Action::Copy;
        [(self.flags & READS_WINDOW == 0, self.from), (gives, self.to)]
            .map(|(used, with)| if used { with } else { Peers::NOBODY })
    }

    /// The slice that `slice` means in an exchange with `rank`.
    #[inline]
    pub fn slice_for(&self, slice: u16, rank: u32) -> usize {
        if slice == EACH { (rank - u32::from(rank > self.gap.into())) as usize } else { slice.into() }
    }
}
