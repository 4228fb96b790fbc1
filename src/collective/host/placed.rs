//! Large blocks that go over a network straight into their receivers' outputs, when all of those lie in windows.
//!
//! A rank offers the place of its output in its signature, and waits for the others' signatures. If one of them offers
//! none, all go on by the plan, as that one already does.

use std::ops::Range;

use super::mailbox::source_at;
use super::{Desk, Run};
use crate::collective::call::{Call, Kind};
use crate::collective::signature;
use crate::collective::staging::Staging;
use crate::transport::access;
use crate::{Rank, Result};

/// From this size on, a block's copy out of the mailbox takes longer than waiting for signatures.
const PLACED_BYTES: usize = 128 << 10;
/// A place is one more than a segment's id, above this many bits of an offset.
const OFFSET_BITS: u32 = 40;

/// A window's segment and its addresses here.
pub type Reachable = (u32, Range<usize>);

impl<'a> Run<'a> {
    /// Offers the output of `call`, if it is in one of `windows` and that is worth it.
    pub fn offer(mut self, call: &'a Call, windows: &[Reachable]) -> Self {
        if let Some(place) = place_of(self.staging, call, windows) {
            (self.task.signature, self.offered) = (signature::with_factor(self.task.signature, place), Some(call));
        }
        self
    }

    /// Whether the call is done. None if it must go by its plan after all.
    pub(super) fn place(&mut self, call: &Call, desk: &mut Desk) -> Result<Option<bool>> {
        let (me, size, bytes) = (self.staging.me, self.staging.peers.len(), call.bytes());
        let others = (me + 1..size).chain(0..me);
        if !self.has_placed {
            self.sign(usize::MAX)?;
            if !self.check_signatures(desk, usize::MAX)? {
                return Ok(Some(false));
            }
            let place = |peer| self.signature_of(peer).map_or(0, signature::factor);
            if others.clone().any(|peer| place(peer) == 0) {
                self.offered = None;
                return Ok(None);
            }
            for peer in others.clone().filter(|&peer| call.flows(me, peer)) {
                let (segment, offset) = ((place(peer) >> OFFSET_BITS) - 1, place(peer) & ((1 << OFFSET_BITS) - 1));
                let (data, offset) = (source_at(call.input_for(peer), bytes), offset as usize + call.offset_from(me));
                let (rank, signal) = (Rank(self.peer(peer).remote - 1), self.first_signal(peer));
                crate::fault::Point::Flag.reach();
                self.context.put_signal(segment as u32, rank, offset, data, signal)?;
            }
            let (source, dest) = (call.input_for(me), call.output + call.offset_from(me));
            if call.flows(me, me) && source != dest {
                // SAFETY: both are in the buffers promised to `new`.
                unsafe { access::copy(dest as _, source as _, bytes) };
            }
            (self.has_placed, self.moves) = (true, self.moves + 1);
        }
        Ok(Some(others.filter(|&peer| call.flows(peer, me)).all(|peer| self.has_first_signal(peer))))
    }
}

fn place_of(staging: &Staging, call: &Call, windows: &[Reachable]) -> Option<u64> {
    let size = staging.layout.size();
    let is_direct = match call.kind {
        Kind::AllGather => true,
        // Peers would write the blocks that this rank has yet to send.
        Kind::AllToAll => call.input != call.output,
        // Among more, the plan spares the root by passing slices on.
        Kind::Broadcast => size == 2,
        _ => false,
    };
    if !is_direct || call.bytes() < PLACED_BYTES || call.program.is_some() {
        return None;
    }
    let end = call.output + call.kind.blocks(size, true)[1] * call.bytes();
    let (id, range) = windows.iter().find(|(_, range)| range.start <= call.output && end <= range.end)?;
    let (segment, offset) = (u64::from(*id) + 1, (call.output - range.start) as u64);
    (segment >> (64 - OFFSET_BITS) == 0 && offset >> OFFSET_BITS == 0).then_some(segment << OFFSET_BITS | offset)
}
