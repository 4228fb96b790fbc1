//! What each kind of step does with one round's chunks.

use super::mailbox::End;
use super::{Desk, Run};
use crate::Result;
use crate::collective::reduce::{self, Fold};
use crate::device::plan::*;
use crate::transport::access;

impl<'a> Run<'a> {
    /// The slice that `slice` means at a position.
    #[inline]
    fn slice(&self, step: &Step, slice: u16, position: usize) -> usize {
        step.slice_for(slice, if self.staging.pool.is_some() { position as u32 } else { self.peer(position).rank })
    }

    /// Where this round's chunk starts in a slice of a buffer.
    fn start(&self, slice: usize) -> usize {
        slice * self.task.stride as usize + self.at.round * self.task.chunk as usize
    }

    #[inline]
    fn end(&self, step: &Step, position: usize) -> End<'a> {
        let part = if step.part == Part::EACH { self.way(position).part } else { step.part };
        let (slice, piece) = (self.slice(step, step.extent, position), self.reach.piece as usize);
        let end = ((slice + 1) * self.task.stride as usize).min(self.task.total as usize);
        let bytes = end.saturating_sub(self.start(slice) + usize::from(part.start) * piece).min(part.pieces() * piece);
        End { peer: self.peer(position), position, part, bytes: if step.extent == NONE { 0 } else { bytes } }
    }

    /// Where an end's part lies in this rank's own memory.
    #[inline]
    fn address(&self, step: &Step, operand: Operand, end: End) -> usize {
        let slice = self.slice(step, operand.slice, end.position);
        let chunk = match self.task.buffers.get(operand.buffer as usize) {
            Some(base) => base.0.wrapping_add(self.start(slice)),
            None => self.scratch + slice * self.task.chunk as usize,
        };
        chunk.wrapping_add(usize::from(end.part.start) * self.reach.piece as usize)
    }

    /// The same place as `address` in a peer's window.
    fn across(&self, window: usize, address: usize, position: usize) -> usize {
        // SAFETY: a task of a window plan has a table with an entry for each position.
        address.wrapping_add(unsafe { *(self.task.windows[window].0 as *const u64).add(position) } as usize)
    }

    /// Copies between a piece of each rank's block and the end's part of a chunk, which lies at `packed`.
    fn move_pieces(&self, step: &Step, end: End, packed: usize) {
        let (Reach { block, piece, pieces, .. }, packs) = (self.reach, step.source.buffer == Buffer::Input);
        let (operand, piece) = (if packs { step.source } else { step.dest }, piece as usize);
        let first = self.slice(step, operand.slice, end.position) * pieces as usize + usize::from(end.part.start);
        let owners = self.staging.pool.iter().flat_map(|pool| &pool.owners[first..][..end.part.pieces()]);
        let (base, done) = (self.task.buffers[operand.buffer as usize].0, self.at.round * piece);
        for (index, &owner) in owners.enumerate().filter(|(_, owner)| **owner != u32::MAX) {
            let (own, other) = (base.wrapping_add(owner as usize * block as usize + done), packed + index * piece);
            let (to, from) = if packs { (other, own) } else { (own, other) };
            // SAFETY: one range is in the buffers promised to `new`, the other in a mailbox or the desk.
            unsafe { access::copy(to as _, from as _, piece.min(block as usize - done)) };
        }
    }

    pub(super) fn exchange(&mut self, step: &Step) -> Result<bool> {
        let (sends, is_piecewise) = (step.action != Action::Gather, step.flags & PIECES != 0);
        let with = if sends { step.to } else { step.from };
        while self.at.job < with.count as usize {
            let end = self.end(step, with.at(self.at.job));
            let local = |operand| self.address(step, operand, end);
            if step.action == Action::Copy && is_piecewise {
                self.move_pieces(
                    step,
                    end,
                    local(if step.source.buffer == Buffer::Input { step.dest } else { step.source }),
                );
            } else if sends && step.rings()[1].count == 0 {
                let (source, dest) = (local(step.source), local(step.dest));
                let dest = if step.action == Action::Copy { dest } else { self.across(1, dest, end.position) };
                if dest != source {
                    // SAFETY: both ranges are in the buffers promised to `new`, or in the desk.
                    unsafe { access::copy(dest as _, source as _, end.bytes) };
                }
            } else if sends && self.has_room(end, step.ring_out) {
                let source = if is_piecewise { self.chunks(end, step.ring_out)[0] } else { local(step.source) };
                if is_piecewise {
                    self.move_pieces(step, end, source);
                }
                self.give(end, step.ring_out, source)?;
            } else if !sends && self.has_arrived(end, step.ring_in) {
                match is_piecewise {
                    true => self.move_pieces(step, end, self.chunks(end, step.ring_in)[1]),
                    false => self.take(end, step.ring_in, local(step.dest)),
                }
                self.free(end, step.ring_in)?;
            } else {
                return Ok(false);
            }
            (self.at.job, self.moves) = (self.at.job + 1, self.moves + 1);
        }
        Ok(true)
    }

    pub(super) fn fold(&mut self, step: &Step, desk: &mut Desk) -> Result<bool> {
        // All its ends move the same.
        let (own, peers, packets) = (self.end(step, self.staging.me), &self.staging.peers, self.task.packets);
        let (end, bytes) = (|position: usize| End { peer: &peers[position], position, ..own }, own.bytes);
        let [reads, writes] = [READS_WINDOW, WRITES_WINDOW].map(|flag| step.flags & flag != 0);
        let [takes, gives] = step.rings();
        while self.at.job < (takes.count + gives.count) as usize {
            let ready = match self.at.job.checked_sub(takes.count.into()) {
                None => self.has_arrived(end(takes.at(self.at.job)), step.ring_in),
                Some(job) => self.has_room(end(gives.at(job)), step.ring_out),
            };
            if !ready {
                return Ok(false);
            }
            (self.at.job, self.moves) = (self.at.job + 1, self.moves + 1);
        }

        let words = bytes.div_ceil(8);
        if packets && desk.unpacked.len() < words * (step.sources as usize + 1) {
            desk.unpacked.resize(words * (step.sources as usize + 1), 0);
        }
        let (unpacked, local) = (desk.unpacked.as_mut_ptr() as usize, |operand| self.address(step, operand, own));
        desk.sources.clear();
        desk.sources.extend((0..step.sources as usize).map(|i| {
            let position = step.from.first as usize + i;
            if i == step.own as usize {
                local(step.source)
            } else if step.other.buffer != Buffer::Absent {
                local(step.other)
            } else if reads {
                self.across(0, local(step.source), position)
            } else if packets {
                let place = unpacked + 8 * words * (i + 1);
                self.take(end(position), step.ring_in, place);
                place
            } else {
                self.chunks(end(position), step.ring_in)[1]
            }
        }));
        // Packets and the network are served from one copy of the result.
        let kept = (step.dest.buffer != Buffer::Absent).then(|| local(step.dest));
        let outbox = |position: usize| self.chunks(end(position), step.ring_out)[0];
        let is_copy = step.sources == 1 && step.flags & (SCALE | DIVIDE) == 0;
        let one = kept.or(packets.then_some(unpacked)).or(is_copy.then(|| desk.sources[0]));
        let one = one.unwrap_or_else(|| outbox(step.to.at(0)));
        let dest = |position: usize| match (writes, packets || peers[position].remote != 0) {
            (true, _) => self.across(1, one, position),
            (false, true) => one,
            (false, false) => outbox(position),
        };
        desk.dests.clear();
        desk.dests.extend(step.to.iter().map(dest).filter(|&dest| dest != one).chain([one]));

        let scale = step.flags & SCALE != 0;
        let factors = if scale { &desk.factors[step.from.first as usize..] } else { &[] };
        let divisor = if step.flags & DIVIDE != 0 { self.staging.layout.size() as u32 } else { 1 };
        // SAFETY: addresses and pointers have one layout. Each range is in a mailbox, the desk or the
        // buffers promised to `new`, and the plan checker shows that none is in use by another rank.
        unsafe {
            let sources = std::slice::from_raw_parts(desk.sources.as_ptr().cast(), desk.sources.len());
            let dests = std::slice::from_raw_parts(desk.dests.as_ptr().cast(), desk.dests.len());
            let fold = Fold { datatype: self.datatype, op: self.task.op, scale, divisor };
            reduce::fold(fold, sources, factors, dests, bytes);
        }
        gives.iter().try_for_each(|position| self.give(end(position), step.ring_out, dest(position)))?;
        takes.iter().try_for_each(|position| self.free(end(position), step.ring_in))?;
        Ok(true)
    }
}
