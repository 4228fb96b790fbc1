//! Collectives that go as messages: a user's own algorithm, and the all-to-all of a tiered team, whose ranks have no
//! mailboxes for each other's collectives.

use super::call::{Call, Kind};
use super::communicator::Communicator;
use super::msccl::SCRATCH;
use super::tiers::Sizes;
use crate::device::element::DataType;
use crate::world::Region;
use crate::{Rank, Result};

/// The most peers that a rank sends to at once.
const WIDTH: usize = 64;

impl Communicator {
    /// Whether `call` is one of those.
    #[inline]
    pub(super) fn exchanges(&self, call: &Call) -> bool {
        call.program.is_some() || call.kind == Kind::AllToAll && self.staging.pool.is_some()
    }

    /// Cuts arranged calls into phases, each of which ends before the next starts. Such a call itself only compares
    /// signatures, and its messages follow it.
    pub(super) fn phases(&self, calls: &[Call]) -> Result<Vec<Vec<Call>>> {
        let mut phases = Vec::new();
        for calls in calls.split_inclusive(|call| self.exchanges(call)) {
            phases.push(calls.to_vec());
            match calls.last().filter(|call| self.exchanges(call)) {
                Some(call @ Call { program: Some(program), .. }) => {
                    // A launch then has a message for each peer, side by side, and not one peer's after each other.
                    let levels = program.expand(call, self.team.rank(), self.scratch()?);
                    phases.extend(levels.into_iter().map(|level| self.in_shared_order(level).collect()));
                }
                Some(call) if call.input == call.output => self.swap(call, &mut phases),
                Some(call) => self.shift_round(call, &mut phases),
                None => {}
            }
        }
        Ok(phases)
    }

    /// The address of the scratch for users' algorithms, which the first of them makes.
    fn scratch(&self) -> Result<usize> {
        let mut books = self.books.lock();
        let scratch = books.scratch.take().map_or_else(|| Region::new(self.team.world().place(), SCRATCH), Ok)?;
        Ok(books.scratch.insert(scratch).address())
    }

    fn shift_round(&self, call: &Call, phases: &mut Vec<Vec<Call>>) {
        let (size, me, bytes) = (self.team.size(), self.team.rank().index(), call.bytes());
        let end = |kind, peer: usize| message(kind, peer, call.input + peer * bytes, call.output + peer * bytes, bytes);
        let shifted = |shift| [end(Kind::Send, (me + shift) % size), end(Kind::Recv, (me + size - shift) % size)];
        for first in (1..size).step_by(WIDTH) {
            let own = (first == 1).then(|| end(Kind::Send, me));
            phases.push(own.into_iter().chain((first..size.min(first + WIDTH)).flat_map(shifted)).collect());
        }
    }

    /// In place, pairs swap their blocks a lane at a time, each sending from a copy.
    fn swap(&self, call: &Call, phases: &mut Vec<Vec<Call>>) {
        let (size, me, bytes) = (self.team.size(), self.team.rank().index(), call.bytes());
        let on_gpu = self.team.world().place().gpu().is_some();
        let copy = self.staging.pool.as_ref().map_or(0, |pool| pool.spare_lane(on_gpu));
        for peer in (0..size).map(|turn| (turn + size - me) % size).filter(|&peer| peer != me) {
            for done in (0..bytes).step_by(Sizes::LANE) {
                let (place, length) = (call.input + peer * bytes + done, Sizes::LANE.min(bytes - done));
                phases.push(vec![message(Kind::Send, me, place, copy, length)]);
                phases.push([Kind::Send, Kind::Recv].map(|kind| message(kind, peer, copy, place, length)).into());
            }
        }
    }
}

fn message(kind: Kind, peer: usize, input: usize, output: usize, bytes: usize) -> Call {
    Call { root: Rank(peer as u32), is_inner: true, ..Call::new(kind, input, output, bytes, DataType::U8) }
}
