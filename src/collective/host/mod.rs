//! Runs plans on the CPU. `device/farside/executor.hpp` is its twin, so the two can share a call.
//!
//! A run never blocks: it does what it can and returns, so one thread can drive many.

mod brief;
mod card;
mod enclosure;
mod mailbox;
mod note;
mod placed;
mod start;
mod steps;
mod tracks;

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

pub(super) use self::card::Card;
pub(super) use self::placed::Reachable;
pub(super) use self::tracks::{Phase, drive};
use super::call::{Call, Kind};
use super::cost::Fabric;
use super::staging::Staging;
use super::tiers::Sizes;
use super::{reduce, signature};
use crate::device::element::{DataType, Op};
use crate::device::plan::*;
use crate::world::Context;
use crate::{Rank, Result};

/// What runs reuse, so that none allocates.
#[derive(Default)]
pub(super) struct Desk {
    /// The steps of the present task.
    pub steps: Vec<Step>,
    pub factors: Vec<u64>,
    pub sources: Vec<usize>,
    dests: Vec<usize>,
    scratch: Vec<u8>,
    cursors: Vec<Cursor>,
    /// Room to unpack packets: a chunk for each source, and one for the result.
    unpacked: Vec<u64>,
}

/// One task under way.
pub(super) struct Run<'a> {
    staging: &'a Staging,
    context: &'a Context,
    task: Task,
    reach: Reach,
    datatype: DataType,
    sequence: u64,
    /// For a send, how many messages its receiver must have finished, for their area and card to be free.
    receipts: u64,
    /// Whether ring 1 lies in the slots of ring 0, so that a chunk's owner reduces it where it arrived. Each hop
    /// then shows that the other's slot is free.
    in_place: bool,
    begun: bool,
    /// Its call, while that may go the way of `placed.rs`, and whether its blocks have.
    offered: Option<&'a Call>,
    has_placed: bool,
    /// Whether it is a message whose lane is not settled yet.
    needs_lane: bool,
    /// The lane that it has borrowed.
    lane: Option<usize>,
    /// The positions that have not been sent its signature, and those whose own is still to be checked.
    unsigned: Range<usize>,
    unchecked: Range<usize>,
    /// How many rounds are under way at once. Over a network, one alone would mostly wait.
    cursors: usize,
    /// The round at hand, the slots in the rings of its step, and the address of its scratch.
    at: Cursor,
    slots: u32,
    scratch: usize,
    /// How many rounds are over.
    finished: usize,
    /// Grows with all progress.
    moves: usize,
}

/// How far a round is.
#[derive(Clone, Copy)]
struct Cursor {
    round: usize,
    step: usize,
    /// How many peers the present step is done with, or has found ready.
    job: usize,
}

impl Cursor {
    fn at(round: usize) -> Self {
        Self { round, step: 0, job: 0 }
    }
}

/// How far a run got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    /// Nothing was ready.
    Stuck,
    /// It moved on, and now waits.
    Moved,
    /// It has finished.
    Done,
}

/// A call that one thread can drive among others.
pub(super) trait Advance {
    /// Does all that is ready.
    fn advance(&mut self, desk: &mut Desk) -> Result<Progress>;
    /// A member that has not been heard to make this call, and for which it therefore waits if it is stuck.
    fn unheard(&self) -> Option<Rank>;
}

impl Advance for Run<'_> {
    fn advance(&mut self, desk: &mut Desk) -> Result<Progress> {
        let before = self.moves;
        let is_done = self.run(desk)?;
        self.context.push();
        Ok(match is_done {
            true => Progress::Done,
            false if self.moves == before => Progress::Stuck,
            false => Progress::Moved,
        })
    }

    fn unheard(&self) -> Option<Rank> {
        // A send checks no signature, and waits for nobody but its peer.
        if self.task.role == Role::Send {
            return Some(Rank(self.partner().rank));
        }
        // A signature from another node may lie unchecked while the run waits within this one.
        let is_silent = |&position: &usize| position != self.staging.me && self.signature_of(position).is_none();
        self.unchecked.clone().find(is_silent).map(|position| Rank(self.peer(position).rank))
    }
}

impl<'a> Run<'a> {
    /// Call number `sequence` of its track. A send starts after that many `receipts`.
    ///
    /// # Safety
    /// The task's buffers, windows and factor stay valid until the run is done or dropped.
    pub unsafe fn new(
        staging: &'a Staging,
        context: &'a Context,
        (task, reach): (Task, Option<Reach>),
        steps: &[Step],
        call: &Call,
        [sequence, receipts]: [u64; 2],
    ) -> Self {
        let (everyone, partner) = (0..staging.peers.len(), task.peer.into()..task.peer as usize + 1);
        let (unsigned, unchecked) = match task.role {
            Role::Collective => (everyone.clone(), everyone),
            Role::Send => (partner, 0..0),
            Role::Recv => (0..0, partner),
            Role::Local => (0..0, 0..0),
        };
        let has_two_hops = steps.last().is_some_and(|step| step.ring_in == 1);
        let is_far = task.role == Role::Collective && staging.fabric == Fabric::Network;
        Self {
            staging,
            context,
            task,
            reach: reach.unwrap_or(Reach { piece: task.chunk, ..Reach::default() }),
            datatype: call.datatype,
            sequence,
            receipts,
            in_place: staging.writes_back() && call.kind == Kind::AllReduce && has_two_hops,
            begun: false,
            offered: None,
            has_placed: false,
            needs_lane: matches!(task.role, Role::Send | Role::Recv) && reach.is_some_and(|reach| reach.way.room == 0),
            lane: None,
            unsigned,
            unchecked,
            cursors: if is_far { task.blocks.into() } else { 1 },
            at: Cursor::at(0),
            slots: 1,
            scratch: 0,
            finished: 0,
            moves: 0,
        }
    }

    fn run(&mut self, desk: &mut Desk) -> Result<bool> {
        if !self.begun && !self.begin(desk)? || !self.settle_lane(desk)? {
            return Ok(false);
        }
        if let Some(call) = self.offered
            && let Some(is_done) = self.place(call, desk)?
        {
            return Ok(is_done);
        }
        let rounds = self.task.rounds as usize;
        while self.finished < rounds {
            let before = self.finished;
            for cursor in 0..self.cursors {
                self.at = desk.cursors[cursor];
                self.scratch = desk.scratch.as_mut_ptr() as usize + cursor * self.scratch_bytes();
                if self.at.round < rounds && self.run_round(desk)? {
                    (self.finished, self.at) = (self.finished + 1, Cursor::at(self.at.round + self.cursors));
                }
                desk.cursors[cursor] = self.at;
            }
            if self.finished == before {
                return Ok(false);
            }
        }
        self.sign(usize::MAX)?;
        Ok(self.check_signatures(desk, usize::MAX)? && self.finish().map(|()| true)?)
    }

    fn run_round(&mut self, desk: &mut Desk) -> Result<bool> {
        while let Some(&step) = desk.steps.get(self.at.step) {
            // A signature for another node travels with the first data for it.
            let is_near = step.flags & NEARBY != 0;
            let positions = if is_near && !self.task.meets { self.near() } else { usize::MAX };
            self.sign(positions)?;
            // Signatures come before the first wait for data, which a mismatch would make endless.
            let waits = self.task.meets || step.from.count > 0 || self.at.round > 0;
            if waits && !self.check_signatures(desk, positions)? {
                return Ok(false);
            }
            self.slots = if is_near { self.reach.near_slots } else { self.task.slots }.into();
            if !(if step.action == Action::Fold { self.fold(&step, desk)? } else { self.exchange(&step)? }) {
                return Ok(false);
            }
            (self.at.job, self.at.step, self.moves) = (0, self.at.step + 1, self.moves + 1);
        }
        Ok(true)
    }

    /// How many positions are on this node of a tiered team.
    fn near(&self) -> usize {
        self.staging.pool.as_ref().map_or(usize::MAX, |pool| pool.seat.near)
    }

    fn scratch_bytes(&self) -> usize {
        if self.task.role == Role::Collective { self.staging.depth() * self.task.chunk as usize } else { 0 }
    }

    fn begin(&mut self, desk: &mut Desk) -> Result<bool> {
        let task = &mut self.task;
        if task.op == Op::PreMulSum {
            let mut bits = [0; 8];
            if task.factor != 0 {
                // SAFETY: the promise made to `new`.
                unsafe { bits.as_mut_ptr().copy_from(task.factor as *const u8, self.datatype.bytes()) };
            }
            task.signature = signature::with_factor(task.signature, u64::from_le_bytes(bits));
        }
        if matches!(task.op, Op::Avg | Op::PreMulSum) {
            let own = reduce::widen_factor(self.datatype, signature::factor(task.signature));
            desk.factors.clear();
            desk.factors.resize(self.staging.peers.len(), if task.op == Op::Avg { task.factor } else { own });
        }
        if desk.scratch.len() < self.cursors * self.scratch_bytes() {
            desk.scratch = vec![0; self.cursors * self.scratch_bytes()];
        }
        desk.cursors.clear();
        desk.cursors.extend((0..self.cursors).map(Cursor::at));
        // Pairs with `finish`.
        if self.task.role == Role::Send && self.staging.receipts(self.partner().inbox)[0].load(Acquire) < self.receipts
        {
            return Ok(false);
        }
        (self.begun, self.moves) = (true, 1);
        self.sign(self.near())?;
        Ok(true)
    }

    /// For a message that needs a lane: grants one, or learns which it is. False until then.
    fn settle_lane(&mut self, desk: &mut Desk) -> Result<bool> {
        let Some(pool) = self.staging.pool.as_ref().filter(|_| self.needs_lane) else { return Ok(true) };
        let (peer, mark) = (self.partner(), (self.sequence + 1) << 24);
        if self.task.role == Role::Send {
            self.sign(usize::MAX)?;
            // Pairs with the `post` below.
            let grant = self.staging.receipts(peer.inbox)[1].load(Acquire);
            if (grant ^ mark) >> 24 != 0 {
                return Ok(false);
            }
            self.reach.way.slots_at = (grant << 8) as u32;
        } else {
            // Only a sender that is there gets one, so every lane comes free by itself.
            self.lane = if self.check_signatures(desk, usize::MAX)? { pool.lend() } else { None };
            let Some(lane) = self.lane else { return Ok(false) };
            self.reach.way.slots_at += (lane * Sizes::LANE) as u32;
            self.post(
                peer,
                &self.staging.receipts(peer.outbox)[1],
                mark | u64::from(self.reach.way.slots_at >> 8),
                0,
                &[],
            )?;
        }
        (self.needs_lane, self.moves) = (false, self.moves + 1);
        Ok(true)
    }

    /// Posts the signature to the positions below `end` that lack it.
    #[inline]
    fn sign(&mut self, end: usize) -> Result<()> {
        while self.unsigned.start < self.unsigned.end.min(end) {
            if self.unsigned.start != self.staging.me {
                self.post_signature(self.unsigned.start)?;
            }
            self.unsigned.start += 1;
        }
        Ok(())
    }

    /// The signature of a position, if it is in.
    #[inline]
    fn signature_of(&self, position: usize) -> Option<[u64; 4]> {
        // Pairs with `post_signature`: the peer's windows are ready, and it is done with the call before.
        self.signatures(position)[1].read(self.sequence)
    }

    /// Whether the signatures of the positions below `end` are in. Fails if one differs.
    fn check_signatures(&mut self, desk: &mut Desk, end: usize) -> Result<bool> {
        for position in self.unchecked.start..self.unchecked.end.min(end) {
            if position != self.staging.me {
                let Some(theirs) = self.signature_of(position) else { return Ok(false) };
                let mine = (self.staging.rank().0, self.task.signature);
                signature::check(self.sequence, mine, (self.peer(position).rank, theirs))?;
                if self.task.op == Op::PreMulSum {
                    desk.factors[position] = reduce::widen_factor(self.datatype, signature::factor(theirs));
                }
            }
            (self.unchecked.start, self.moves) = (position + 1, self.moves + 1);
        }
        Ok(true)
    }

    fn finish(&self) -> Result<()> {
        let role = self.task.role;
        let has_packets = matches!(role, Role::Recv | Role::Collective) && self.staging.brief_bytes == 0;
        if (self.sequence + 2) % u64::from(WIPE_PERIOD) < 2 && has_packets && self.staging.pool.is_none() {
            self.wipe();
        }
        self.lane.iter().zip(&self.staging.pool).for_each(|(&lane, pool)| pool.take_back(lane));
        if role == Role::Recv {
            self.post(self.partner(), &self.staging.receipts(self.partner().outbox)[0], self.sequence + 1, 0, &[])?;
        }
        Ok(())
    }
}
