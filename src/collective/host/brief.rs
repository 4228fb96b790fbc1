//! The one-hop plan of a small collective among CPUs, where interpreting steps would take much of the time.
//!
//! A rank fills a card for each peer, and reads the one from each.

use std::ops::Range;

use super::card::{Card, copy};
use super::{Advance, Desk, Progress};
use crate::collective::call::{Call, Kind};
use crate::collective::plan::Algorithm;
use crate::collective::reduce::{self, Fold};
use crate::collective::signature;
use crate::collective::staging::Staging;
use crate::device::element::Op;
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
    /// The ranks whose cards have an enclosure, and its size.
    pub enclosed: (Range<usize>, usize),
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
        let brief =
            Self { staging, unsent, call, sequence, signature: signature::of(call, 0), heard: 0, enclosed: (0..0, 0) };
        let (me, bytes) = (staging.me, call.bytes());
        for peer in (0..staging.peers.len()).filter(|&peer| peer != me) {
            let [card, _] = staging.cards(peer, sequence);
            if call.flows(me, peer) {
                // SAFETY: the caller's promise, and the peer is done with this area.
                unsafe { copy(card.data(bytes), call.input_for(peer) as _, bytes) };
            }
            card.sign(brief.signature, sequence);
        }
        brief
    }

    #[inline(never)]
    fn send(&self, context: &Context) -> Result<()> {
        let Staging { me, peers, .. } = self.staging;
        (me + 1..peers.len()).chain(0..*me).try_for_each(|position| {
            let [card, _] = self.staging.cards(position, self.sequence);
            let bytes = if self.call.flows(*me, position) { self.call.bytes() } else { 0 };
            let end = match &self.enclosed {
                (to, enclosed @ 1..) if to.contains(&position) => (card.0 + Card::LINE + enclosed) as _,
                _ => card.data(bytes).wrapping_add(bytes),
            };
            card.send(end, self.staging, context, &peers[position])
        })?;
        context.push();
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
            false => self.staging.cards(rank, self.sequence)[1].data(bytes).cast_const(),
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
            for rank in 0..size {
                desk.sources.push(source(rank) as usize);
            }
            if scale {
                desk.factors.clear();
                desk.factors.resize(size, reduce::average_factor(call.datatype, size));
            }
            let fold =
                Fold { datatype: call.datatype, op: call.op(), scale, divisor: if scale { size as u32 } else { 1 } };
            if self.staging.layout.nodes().len() > 2 {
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
                let [_, card] = self.staging.cards(self.heard, self.sequence);
                let Some(theirs) = card.read(self.sequence) else { return Ok(Progress::Stuck) };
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
