//! Turns a call into a task and its steps, which either executor can run.

use super::call::{Call, Factor, Kind};
use super::cost::Choice;
use super::plan::{self, Algorithm, Shape};
use super::staging::Staging;
use super::tiers::{Cut, Pool};
use super::window::Mapped;
use super::{reduce, signature};
use crate::device::Ptr;
use crate::device::element::Op;
use crate::device::plan::{Reach, Role, Step, Task};

/// What a communicator needs to know to plan a call.
#[derive(Clone, Copy)]
pub(super) struct Planning<'a> {
    pub staging: &'a Staging,
    pub windows: &'a [Mapped],
}

impl Planning<'_> {
    /// The windows that a window plan for `call` would use, and a digest of the places in them.
    fn windows(&self, call: &Call) -> Option<([Ptr<u64>; 2], u64)> {
        let size = self.staging.layout.size();
        if self.windows.is_empty() || call.is_staged || !Algorithm::Window.serves(call.kind, size) {
            return None;
        }
        let (mut tables, mut digest) = ([Ptr::NULL; 2], 0u64);
        for (i, address) in [call.input, call.output].into_iter().enumerate() {
            if plan::windows_of(call.kind)[i] {
                let bytes = call.kind.blocks(size, true)[i] * call.bytes();
                let (window, offset) =
                    self.windows.iter().find_map(|window| Some((window, window.offset_of(address, bytes)?)))?;
                tables[i] = window.table();
                digest = (digest.rotate_left(29) ^ offset as u64 ^ u64::from(window.id) << 44 | 1)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
        }
        // Peers would write the blocks that this rank has yet to read.
        (call.kind != Kind::AllToAll || call.input != call.output).then_some((tables, digest))
    }

    /// How `call` would be done.
    pub fn choose(&self, call: &Call) -> Choice {
        self.choose_with(call, self.windows(call).is_some())
    }

    fn choose_with(&self, call: &Call, windowed: bool) -> Choice {
        let (Staging { planner, pool, rules, .. }, kind, bytes) = (self.staging, call.kind, call.bytes());
        match (self.role(call), pool) {
            (Role::Local, _) => planner.local(bytes),
            (Role::Send | Role::Recv, Some(pool)) => pool.sizes.message(bytes),
            _ => self.staging.plan(kind, bytes, windowed, rules.at(kind, bytes)),
        }
    }

    /// Whom `call` involves. A message to oneself is a send with both an input and an output.
    pub fn role(&self, call: &Call) -> Role {
        let layout = &self.staging.layout;
        match call.kind {
            Kind::Send | Kind::Recv if call.root == self.staging.rank() => Role::Local,
            Kind::Send => Role::Send,
            Kind::Recv => Role::Recv,
            _ if layout.size() == 1 => Role::Local,
            _ => Role::Collective,
        }
    }

    /// The index of the tally that counts calls like `call`: 0 for collectives, then two for each rank of the layout.
    pub fn tally(&self, call: &Call) -> usize {
        if call.kind.is_pairwise() { tally(self.staging.layout.position(call.root), self.role(call)) } else { 0 }
    }

    /// The task of `call`, whose steps replace `steps`. Its `blocks` are as many as it can keep busy.
    pub fn task(&self, call: &Call, steps: &mut Vec<Step>) -> (Task, Option<Reach>) {
        if let Some(program) = call.program {
            // Its data follows as messages.
            let (task, reach) = self.task(&Call::new(Kind::Barrier, 0, 0, 0, call.datatype), steps);
            return (Task { signature: signature::of(call, program.digest), ..task }, reach);
        }
        if call.kind == Kind::Recv && self.role(call) == Role::Local {
            let (task, reach) = self.bias(&Call { bias: call.input, ..*call }, steps);
            return (Task { op: call.reduction.op, ..task }, reach);
        }
        let Staging { layout, pool, planner, rules, .. } = self.staging;
        let (size, role, op) = (layout.size(), self.role(call), call.op());
        let windows = self.windows(call);
        let tiered = pool.as_ref().filter(|_| role == Role::Collective);
        let cut = tiered.map(|pool| pool.cut(call.kind, call.bytes(), rules.at(call.kind, call.bytes())));
        let choice = cut.map_or_else(|| self.choose_with(call, windows.is_some()), |cut| cut.choice);
        let algorithm = if role == Role::Local { Algorithm::OneHop } else { choice.algorithm };
        let (windows, place) = windows.filter(|_| algorithm == Algorithm::Window).unwrap_or_default();
        let shape = Shape { kind: call.kind, algorithm, packets: choice.packets, op, root: call.root };
        match pool {
            Some(pool) if role == Role::Collective => pool.tiers.build(shape, layout, &pool.seat, steps),
            Some(pool) => plan::build_message(role, mail_position(pool), steps),
            None => plan::build(shape, layout, self.staging.rank(), steps),
        }
        let [inputs, outputs] = call.kind.blocks(size, true);
        let mut task = Task {
            total: (inputs.max(outputs) * call.bytes()) as u64,
            steps: steps.len() as u16,
            peer: layout.position(call.root) as u16,
            tally: self.tally(call) as u16,
            role,
            op,
            meets: algorithm == Algorithm::Window || op == Op::PreMulSum,
            signature: signature::of(call, place),
            factor: match (op, call.reduction.factor) {
                (Op::Avg, _) => reduce::average_factor(call.datatype, size),
                (Op::PreMulSum, Factor::At(address)) => address as u64,
                _ => 0,
            },
            windows,
            cell: planner.cell(&choice) as u32,
            ..local(call, choice)
        };
        let reach = pool.as_ref().map(|pool| self.reach(pool, call, &choice, cut, &mut task));
        (task, reach)
    }

    /// Fits a task to tiers, and gives what it needs besides. Only a collective has a `cut`.
    fn reach(&self, pool: &Pool, call: &Call, choice: &Choice, cut: Option<Cut>, task: &mut Task) -> Reach {
        let (layout, bytes) = (&self.staging.layout, call.bytes());
        let reach =
            Reach { piece: task.chunk, ranks: layout.size() as u32, near: pool.seat.near as u16, ..Reach::default() };
        let Some(cut) = cut else {
            let entry = layout.position(call.root);
            task.peer = mail_position(pool) as u16;
            return Reach { entry: entry as u32, way: pool.way(entry, choice), ..reach };
        };
        match call.kind {
            Kind::Barrier => task.total = 0,
            // In place it is other messages.
            Kind::AllToAll => {
                task.signature = signature::of(call, if call.input == call.output { u64::MAX } else { 0 })
            }
            kind if kind.is_piecewise() => {
                task.total = (pool.tiers.rails * choice.stride) as u64;
                // The buffer of one block is then addressed like the other.
                let own = &mut task.buffers[usize::from(matches!(kind, Kind::ReduceScatter | Kind::Scatter))];
                *own = Ptr::at(own.0.wrapping_sub(self.staging.rank().index() * bytes));
            }
            _ => {}
        }
        let (piece, pieces) = (cut.piece as u32, pool.tiers.whole().pieces() as u32);
        Reach { block: bytes as u64, piece, pieces, near_slots: cut.near_slots as u16, ..reach }
    }

    /// The task that adds the bias of `call` to its output.
    pub fn bias(&self, call: &Call, steps: &mut Vec<Step>) -> (Task, Option<Reach>) {
        steps.clear();
        steps.push(plan::bias());
        let task = local(call, self.staging.planner.local(call.bytes()));
        (task, self.staging.pool.as_ref().map(|_| Reach { piece: task.chunk, ..Reach::default() }))
    }
}

/// The index of the tally of a position's messages.
#[inline(always)]
pub(super) fn tally(position: usize, role: Role) -> usize {
    2 * position + role as usize
}

/// The position that stands for the peer of a tiered message: any but the rank's own.
fn mail_position(pool: &Pool) -> usize {
    usize::from(pool.seat.me == 0)
}

/// A task of one step that involves no peer.
fn local(call: &Call, choice: Choice) -> Task {
    Task {
        buffers: [call.input, call.output, call.bias].map(Ptr::at),
        stride: choice.stride as u64,
        total: call.bytes() as u64,
        chunk: choice.chunk as u32,
        rounds: choice.rounds as u32,
        slots: choice.slots as u16,
        steps: 1,
        cell: 0,
        peer: 0,
        tally: 0,
        next: 0,
        role: Role::Local,
        op: Op::Sum,
        packets: choice.packets,
        meets: false,
        first_block: 0,
        blocks: choice.blocks as u16,
        signature: [0; 4],
        factor: 0,
        windows: [Ptr::NULL; 2],
    }
}
