//! The algorithms: pure functions from a rank, a collective and a layout to that rank's steps.
//!
//! Here every rank deals with every other. `tiers/` has those for teams that are too wide for that.

use std::ops::Range;

use super::call::Kind;
use super::layout::Layout;
use crate::Rank;
use crate::device::element::Op;
use crate::device::plan::{
    Action, Buffer, DIVIDE, EACH, LAGS, NONE, Operand, PAIR_RING, Part, Peers, READS_WINDOW, Role, SCALE, Step,
    WRITES_WINDOW,
};

/// A way to do a collective. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Algorithm {
    /// Data goes straight to each rank that needs it.
    OneHop,
    /// The buffer is cut into slices. Each goes to an owner, who reduces it or passes it on.
    TwoHop,
    /// Ranks read and write each other's windows, without staging.
    Window,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 3] = [Self::OneHop, Self::TwoHop, Self::Window];

    /// Its name in settings and tables.
    pub fn name(self) -> &'static str {
        ["one-hop", "two-hop", "window"][self as usize]
    }

    /// Whether it can do `kind`. A [`Self::Window`] plan also needs one node.
    pub fn serves(self, kind: Kind, size: usize) -> bool {
        use Kind::*;
        match self {
            Self::OneHop => true,
            Self::TwoHop => size > 1 && matches!(kind, AllReduce | Broadcast | Reduce),
            Self::Window => size > 1 && matches!(kind, AllReduce | AllGather | ReduceScatter | AllToAll | Broadcast),
        }
    }

    /// Into how many slices it cuts a block.
    pub fn slices(self, kind: Kind, size: usize) -> usize {
        match (self, kind) {
            (Self::TwoHop | Self::Window, Kind::AllReduce) => size,
            (Self::TwoHop, _) | (Self::Window, Kind::Broadcast) => size - 1,
            _ => 1,
        }
    }
}

/// Whether a window plan for `kind` touches the peers' input, and their output.
pub fn windows_of(kind: Kind) -> [bool; 2] {
    [kind.reduces(), kind != Kind::ReduceScatter]
}

/// All that a rank's steps depend on. Counts and addresses are not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The collective.
    pub kind: Kind,
    /// One that serves it.
    pub algorithm: Algorithm,
    /// Whether it travels as packets.
    pub packets: bool,
    /// The operation.
    pub op: Op,
    /// The root, or the peer.
    pub root: Rank,
}

pub(super) const ABSENT: Operand = Operand { buffer: Buffer::Absent, slice: 0 };
/// What a step moves that only signals.
const FLAG: Operand = Operand { slice: NONE, ..ABSENT };

pub(super) fn input(slice: u16) -> Operand {
    Operand { buffer: Buffer::Input, slice }
}

pub(super) fn scratch(slice: u16) -> Operand {
    Operand { buffer: Buffer::Scratch, slice }
}

pub(super) fn output(slice: u16) -> Operand {
    Operand { buffer: Buffer::Output, slice }
}

pub(super) const IDLE: Step = Step {
    action: Action::Fold,
    flags: 0,
    ring_in: 0,
    ring_out: 0,
    extent: 0,
    gap: NONE,
    from: Peers::NOBODY,
    to: Peers::NOBODY,
    source: ABSENT,
    other: ABSENT,
    dest: ABSENT,
    own: NONE,
    sources: 0,
    ends: 0,
    part: Part::WHOLE,
};

/// The positions of `range` but the two holes, which may be equal or outside it.
pub(super) fn peers(range: Range<usize>, [a, b]: [usize; 2]) -> Peers {
    let hole = |at: usize| if range.contains(&at) { at as u16 } else { NONE };
    let (a, b) = (hole(a), if a == b { NONE } else { hole(b) });
    let count = range.len() - usize::from(a != NONE) - usize::from(b != NONE);
    Peers { first: range.start as u16, count: count as u16, holes: [a.min(b), a.max(b)] }
}

fn exchange(action: Action, ring: u8, slice: u16) -> Step {
    Step { action, ring_in: ring, ring_out: ring, extent: slice, ..IDLE }
}

pub(super) fn scatter(ring: u8, source: Operand, to: Peers) -> Step {
    Step { source, to, ..exchange(Action::Scatter, ring, source.slice) }
}

pub(super) fn gather(ring: u8, from: Peers, dest: Operand) -> Step {
    Step { from, dest, ..exchange(Action::Gather, ring, dest.slice) }
}

pub(super) fn copy(source: Operand, dest: Operand) -> Step {
    Step { action: Action::Copy, dest, ..scatter(0, source, Peers { count: 1, ..Peers::NOBODY }) }
}

pub(super) fn fold_own(source: Operand, dest: Operand) -> Step {
    Step { source, dest, own: 0, sources: 1, extent: source.slice, ..IDLE }
}

/// The step that adds a rank's bias to its output.
pub fn bias() -> Step {
    Step { other: Operand { buffer: Buffer::Bias, slice: 0 }, sources: 2, ends: 2, ..fold_own(output(0), output(0)) }
}

/// Replaces `steps` with those of `rank`.
pub fn build(shape: Shape, layout: &Layout, rank: Rank, steps: &mut Vec<Step>) {
    steps.clear();
    Builder { shape, layout, me: layout.position(rank), steps }.build(rank);
    complete(steps);
    // A last step that receives can wait a round, which scratch has no room for.
    // One that also sends then keeps more in the cache, which pays only in a small team.
    if let [_, .., last] = &mut steps[..]
        && last.from.count > 0
        && (last.to.count == 0 || layout.size() <= 4)
        && layout.nodes().len() == 1
    {
        last.flags |= LAGS;
    }
}

/// Replaces `steps` with that of a message to or from a position.
pub(super) fn build_message(role: Role, peer: usize, steps: &mut Vec<Step>) {
    steps.clear();
    steps.push(message(role, peer));
    complete(steps);
}

fn message(role: Role, peer: usize) -> Step {
    let with = peers(peer..peer + 1, [usize::MAX; 2]);
    match role {
        Role::Send => scatter(PAIR_RING, input(0), with),
        Role::Recv => gather(PAIR_RING, with, output(0)),
        _ => copy(input(0), output(0)),
    }
}

/// Drops the steps that have nobody to deal with, and counts the ends of the others.
pub(super) fn complete(steps: &mut Vec<Step>) {
    steps.retain(|step| step.from.count + step.to.count > 0 || step.action == Action::Fold);
    if steps.is_empty() {
        steps.push(Step { action: Action::Gather, extent: NONE, ..IDLE });
    }
    for step in steps {
        let ends = [step.sources, step.to.count + u16::from(step.dest != ABSENT)];
        step.ends = if step.action == Action::Fold { ends[0].max(ends[1]) } else { step.from.count + step.to.count };
    }
}

struct Builder<'a> {
    shape: Shape,
    layout: &'a Layout,
    me: usize,
    steps: &'a mut Vec<Step>,
}

impl Builder<'_> {
    fn build(&mut self, rank: Rank) {
        use Algorithm::*;
        let Shape { kind, algorithm, root: root_rank, .. } = self.shape;
        let (me, everyone, root) = (self.me, 0..self.layout.size(), self.layout.position(root_rank));
        let (mine, others) = (rank.0 as u16, peers(everyone.clone(), [me, me]));
        let the_root = peers(root..root + 1, [me, me]);
        // Two hops spare the root: it owns no slice, and so sends or receives each byte just once.
        let (gap, owners) = (root_rank.0 as u16, peers(everyone, [me, root]));
        let share = mine - u16::from(mine > gap);
        match (kind, algorithm) {
            (Kind::AllReduce, OneHop) => {
                self.spread(input(0), others, ABSENT);
                self.reduce(0, output(0), Peers::NOBODY);
            }
            (Kind::AllReduce, TwoHop) => {
                self.steps.push(scatter(0, input(EACH), others));
                self.reduce(mine, output(mine), others);
                self.steps.push(gather(1, others, output(EACH)));
            }
            (Kind::AllReduce, Window) => self.reduce(mine, output(mine), others),
            (Kind::AllGather, Window) => self.spread(input(0), others, output(mine)),
            (Kind::AllGather, _) => {
                self.spread(input(0), others, output(mine));
                self.steps.push(gather(0, others, output(EACH)));
            }
            (Kind::ReduceScatter, _) => {
                self.steps.extend((algorithm != Window).then(|| scatter(0, input(EACH), others)));
                self.reduce(mine, output(0), Peers::NOBODY);
            }
            (Kind::AllToAll, Window) => self.steps.extend([
                Step { dest: output(mine), ..scatter(0, input(EACH), others) },
                copy(input(mine), output(mine)),
            ]),
            (Kind::AllToAll, _) => self.steps.extend([
                scatter(0, input(EACH), others),
                copy(input(mine), output(mine)),
                gather(0, others, output(EACH)),
            ]),
            (Kind::Broadcast, OneHop) if me == root => self.spread(input(0), others, output(0)),
            (Kind::Broadcast, OneHop) => self.steps.push(gather(0, the_root, output(0))),
            (Kind::Broadcast, _) if me == root => {
                let send = Step { gap, dest: output(EACH), ..scatter(0, input(EACH), others) };
                self.steps.push(send);
                self.steps.extend((algorithm == Window).then(|| scatter(1, FLAG, others)));
                self.steps.push(Step { action: Action::Copy, ..send });
            }
            (Kind::Broadcast, Window) => {
                self.steps.push(gather(1, the_root, FLAG));
                self.steps
                    .extend((owners.count > 0).then(|| Step { to: owners, ..fold_own(output(share), output(share)) }));
            }
            (Kind::Broadcast, _) => self.steps.extend([
                Step {
                    from: the_root,
                    sources: 1,
                    to: owners,
                    ring_out: 1,
                    dest: output(share),
                    extent: share,
                    ..IDLE
                },
                Step { gap, ..gather(1, owners, output(EACH)) },
            ]),
            (Kind::Reduce, OneHop) if me == root => self.reduce(0, output(0), Peers::NOBODY),
            (Kind::Reduce, OneHop) => self.steps.push(scatter(0, input(0), the_root)),
            (Kind::Reduce, _) => {
                self.steps.push(Step { gap, ..scatter(0, input(EACH), owners) });
                if me == root {
                    self.steps.push(Step { gap, ..gather(1, others, output(EACH)) });
                } else {
                    self.reduce(share, ABSENT, the_root);
                }
            }
            (Kind::Gather, _) if me == root => {
                self.steps.extend([copy(input(0), output(mine)), gather(0, others, output(EACH))]);
            }
            (Kind::Gather, _) => self.steps.push(scatter(0, input(0), the_root)),
            (Kind::Scatter, _) if me == root => {
                self.steps.extend([scatter(0, input(EACH), others), copy(input(mine), output(0))]);
            }
            (Kind::Scatter, _) => self.steps.push(gather(0, the_root, output(0))),
            // The exchange of signatures is the barrier.
            (Kind::Barrier, _) => {}
            (Kind::Send | Kind::Recv, _) if me == root => self.steps.push(message(Role::Local, root)),
            (Kind::Send, _) => self.steps.push(message(Role::Send, root)),
            (Kind::Recv, _) => self.steps.push(message(Role::Recv, root)),
        }
        if algorithm == Window {
            self.steps
                .iter_mut()
                .filter(|step| step.action != Action::Copy && step.extent != NONE)
                .for_each(|step| step.flags |= READS_WINDOW | WRITES_WINDOW);
            // No rank may finish while another still uses its buffers.
            self.steps.extend([scatter(0, FLAG, others), gather(0, others, FLAG)]);
        }
    }

    /// Sends the same data to all of `to`, and keeps it in `dest`.
    fn spread(&mut self, source: Operand, to: Peers, dest: Operand) {
        if self.shape.packets {
            // A burst's fold sends only on the second ring.
            self.steps.push(scatter(0, source, to));
            self.steps.extend((dest != ABSENT).then(|| copy(source, dest)));
        } else if to.count > 0 || dest != ABSENT {
            self.steps.push(Step { to, ..fold_own(source, dest) });
        }
    }

    /// Reduces a slice of every rank's input, the peers' from ring 0, into `dest` and ring 1 of `to`.
    fn reduce(&mut self, slice: u16, dest: Operand, to: Peers) {
        self.fold_nodes(0..self.layout.nodes().len(), slice, 0);
        let last = self.steps.last_mut().expect("a layout has a node");
        let divides = if self.shape.op == Op::Avg { DIVIDE } else { 0 };
        *last = Step { dest, to, ring_out: 1, flags: last.flags | divides, ..*last };
    }

    /// Leaves the reduction over `nodes` in scratch chunk `level`. The tree splits at the largest
    /// power of two below the count, which is where recursive halving and doubling split too.
    fn fold_nodes(&mut self, nodes: Range<usize>, slice: u16, level: u16) {
        let step = Step { extent: slice, dest: scratch(level), ..IDLE };
        let scales = matches!(self.shape.op, Op::Avg | Op::PreMulSum);
        let node = self.layout.nodes()[nodes.start].start..self.layout.nodes()[nodes.end - 1].end;
        // Two nodes of one rank each have nothing to round before they combine, unless they scale.
        if nodes.len() > 1 && (node.len() > 2 || scales) {
            let middle = nodes.start + nodes.len().next_power_of_two() / 2;
            self.fold_nodes(nodes.start..middle, slice, level);
            self.fold_nodes(middle..nodes.end, slice, level + 1);
            return self.steps.push(Step {
                source: scratch(level),
                other: scratch(level + 1),
                own: 0,
                sources: 2,
                ..step
            });
        }
        let (source, own) =
            if node.contains(&self.me) { (input(slice), (self.me - node.start) as u16) } else { (ABSENT, NONE) };
        let flags = if scales { SCALE } else { 0 };
        self.steps.push(Step {
            sources: node.len() as u16,
            from: peers(node, [self.me; 2]),
            source,
            own,
            flags,
            ..step
        });
    }
}
