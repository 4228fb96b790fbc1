//! The one-hop plan of a small collective among CPUs, where interpreting steps would take much of the time.
//!
//! A rank writes its data for each peer and then its signature, which serves as the flag. Up to 32 bytes share the
//! signature's cache line, so such a call is one exchange of lines, as a barrier is. Over a network, both are one put.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::call::{Call, Kind};
use super::host::{Advance, Desk, Progress};
use super::plan::Algorithm;
use super::reduce::{self, Fold};
use super::signature;
use super::staging::Staging;
use crate::device::element::Op;
use crate::device::plan::Area;
use crate::transport::Signal;
use crate::world::Context;
use crate::{Rank, Result};

/// One such call under way. Positions are ranks, since there is one node, or one for each rank.
pub(super) struct Brief<'a> {
    staging: &'a Staging,
    /// Until the signature has been sent over a network.
    unsent: Option<&'a Context>,
    call: &'a Call,
    sequence: u64,
    signature: [u64; 4],
    /// The ranks below this have been heard from.
    heard: usize,
}

impl<'a> Brief<'a> {
    /// Whether `call` is done this way. Ranks that make the same call get the same answer.
    #[inline(always)]
    pub fn serves(staging: &Staging, call: &Call) -> bool {
        call.bytes() < staging.brief_bytes
            && !call.kind.is_pairwise()
            && call.op() != Op::PreMulSum
            && (call.op() != Op::Avg || staging.writes_back())
            && call.program.is_none()
            && staging.rules.at(call.kind, call.bytes()).algorithm != Some(Algorithm::TwoHop)
    }

    /// Puts this rank's part of collective number `sequence` in its outboxes.
    ///
    /// # Safety
    /// The call's buffers stay valid until it is done or dropped.
    #[inline(always)]
    pub unsafe fn start(staging: &'a Staging, context: &'a Context, call: &'a Call, sequence: u64) -> Self {
        let unsent = (!staging.writes_back()).then_some(context);
        let brief = Self { staging, unsent, call, sequence, signature: signature::of(call, 0), heard: 0 };
        let (me, bytes) = (staging.me, call.bytes());
        for peer in (0..staging.peers.len()).filter(|&peer| peer != me) {
            let [head, _] = staging.heads(peer, sequence);
            if call.flows(me, peer) {
                // SAFETY: the caller's promise, and the peer is done with this area.
                unsafe { copy(data_of(head, bytes), call.input_for(peer) as _, bytes) };
            }
            // SAFETY: the staging keeps the area mapped.
            for (word, value) in unsafe { &*head }.signature.iter().zip(brief.signature) {
                // Pairs with the load in `advance`.
                word.store(value | signature::stamp(sequence), Release);
            }
        }
        brief
    }

    /// Sends each outbox in one put, whose signal is the word that `advance` reads first.
    #[inline(never)]
    fn send(&self, context: &Context) -> Result<()> {
        let (Staging { me, peers, on_host, .. }, bytes) = (self.staging, self.call.bytes());
        let Some(segment) = on_host else { return Ok(()) };
        for position in (me + 1..peers.len()).chain(0..*me) {
            crate::fault::Point::Flag.reach();
            let (peer, [head, _]) = (&peers[position], self.staging.heads(position, self.sequence));
            let first = head as usize + std::mem::offset_of!(Area, signature);
            let end = if self.call.flows(*me, position) { data_of(head, bytes) as usize + bytes } else { first + 32 };
            let at = peer.offset as usize + first - peer.outbox.0;
            let signal = Signal::set(segment, at, self.signature[0] | signature::stamp(self.sequence));
            // SAFETY: `start` has filled this part of the outbox.
            let rest = unsafe { std::slice::from_raw_parts((first + 8) as _, end - first - 8) };
            context.put_signal(segment, Rank(peer.remote - 1), at + 8, rest, signal)?;
        }
        Ok(())
    }

    /// Folds the `sources` of as many nodes by their binary tree, in the inboxes, until the last two are left.
    #[inline(never)]
    fn fold_nodes(&self, fold: Fold, sources: &mut Vec<usize>) {
        let own = sources[self.staging.me];
        while sources.len() > 2 {
            for pair in 0..sources.len().div_ceil(2) {
                let ends = &sources[2 * pair..sources.len().min(2 * pair + 2)];
                let dest = *ends.iter().find(|&&end| end != own).unwrap_or(&own);
                if let &[left, right] = ends {
                    // SAFETY: the promise made to `start`, and an inbox is this rank's until its next call.
                    unsafe { reduce::fold(fold, &[left as _, right as _], &[], &[dest as _], self.call.bytes()) };
                }
                sources[pair] = dest;
            }
            sources.truncate(sources.len().div_ceil(2));
        }
    }

    #[inline(always)]
    fn finish(&self, desk: &mut Desk) {
        let (call, me, size, bytes) = (self.call, self.staging.me, self.staging.peers.len(), self.call.bytes());
        let source = |rank: usize| match rank == me {
            true => call.input_for(me) as _,
            false => data_of(self.staging.heads(rank, self.sequence)[1], bytes).cast_const(),
        };
        if !call.kind.reduces() {
            for rank in (0..size).filter(|&rank| call.flows(rank, me)) {
                let dest = (call.output + call.offset_from(rank)) as *mut u8;
                if dest.cast_const() != source(rank) {
                    // SAFETY: the promise made to `start`.
                    unsafe { copy(dest, source(rank), bytes) };
                }
            }
        } else if call.flows(me, me) {
            let scale = call.op() == Op::Avg;
            desk.sources.clear();
            desk.sources.extend((0..size).map(|rank| source(rank) as usize));
            if scale {
                desk.factors.clear();
                desk.factors.resize(size, reduce::average_factor(call.datatype, size));
            }
            let fold =
                Fold { datatype: call.datatype, op: call.op(), scale, divisor: if scale { size as u32 } else { 1 } };
            if size > 2 && !self.staging.writes_back() {
                self.fold_nodes(fold, &mut desk.sources);
            }
            // SAFETY: addresses and pointers have one layout, and the promise made to `start`.
            unsafe {
                let sources = std::slice::from_raw_parts(desk.sources.as_ptr().cast(), desk.sources.len());
                reduce::fold(fold, sources, &desk.factors, &[call.output as _], bytes);
            }
        }
    }
}

impl Advance for Brief<'_> {
    #[inline(always)]
    fn advance(&mut self, desk: &mut Desk) -> Result<Progress> {
        if let Some(context) = self.unsent.take() {
            self.send(context)?;
        }
        while let Some(way) = self.staging.peers.get(self.heard) {
            if self.heard != self.staging.me {
                // SAFETY: the staging keeps the area mapped.
                let head = unsafe { &*self.staging.heads(self.heard, self.sequence)[1] };
                // Pairs with the stores in `start`, the signal in `send`, or those of a peer in another call.
                let theirs = head.signature.each_ref().map(|word| word.load(Acquire));
                if !signature::has_arrived(theirs, self.sequence) {
                    return Ok(Progress::Stuck);
                }
                signature::check(self.sequence, (self.staging.me as u32, self.signature), (way.rank, theirs))?;
            }
            self.heard += 1;
        }
        if self.call.kind != Kind::Barrier {
            self.finish(desk);
        }
        Ok(Progress::Done)
    }

    fn unheard(&self) -> Option<Rank> {
        (self.heard != self.staging.me).then_some(Rank(self.heard as u32))
    }
}

/// Data lies behind the signature, where a plan has its packets and slots: in the rest of its line if it fits, and else
/// from the next line on.
#[inline(always)]
fn data_of(head: *const Area, bytes: usize) -> *mut u8 {
    let [end, line] = [size_of::<Area>(), size_of::<Area>().next_multiple_of(64)];
    head.cast_mut().cast::<u8>().wrapping_add(if end + bytes <= line { end } else { line })
}

/// A `memmove` that spares the call for one word, since a peer that polls the line may take it away meanwhile.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            4 => to.copy_from(from, 4),
            8 => to.copy_from(from, 8),
            16 => to.copy_from(from, 16),
            _ => to.copy_from(from, bytes),
        }
    }
}
