//! A small message between CPUs: one card, which its sender leaves and does not wait for.
//!
//! All messages of a pair go round a few cards, a large one with its signature alone. A card is free once the receiver has
//! said that it is done with the last message there, which for small ones it says only twice a lap.

use std::sync::atomic::Ordering::Acquire;

use super::card::copy;
use super::mailbox::post_ahead;
use super::{Advance, Desk, Progress};
use crate::collective::call::{Call, Kind};
use crate::collective::signature;
use crate::collective::staging::{NOTES, Staging};
use crate::collective::task::tally;
use crate::device::plan::Role;
use crate::world::Context;
use crate::{Rank, Result};

/// One end of such a message. Positions are ranks, as in `brief.rs`. What it sends over a network is held for the rest
/// of its group, and needs a push.
pub(super) struct Note<'a> {
    pub staging: &'a Staging,
    pub context: &'a Context,
    pub call: &'a Call,
    pub sequence: u64,
}

impl Note<'_> {
    /// Whether `call` is done this way. Ends that match get the same answer.
    #[inline(always)]
    pub fn serves(staging: &Staging, call: &Call) -> bool {
        call.kind.is_pairwise() && call.bytes() < staging.note_bytes && call.root.index() != staging.me
    }

    /// The index of the count of its pair's messages.
    #[inline(always)]
    pub fn tally(&self) -> usize {
        tally(self.call.root.index(), if self.call.kind == Kind::Send { Role::Send } else { Role::Recv })
    }

    /// Does it, if that takes no waiting.
    ///
    /// # Safety
    /// The call's buffer is valid.
    #[inline(always)]
    pub unsafe fn attempt(&self) -> Result<bool> {
        let Self { staging, context, call, sequence } = *self;
        let (peer, bytes, signature) = (&staging.peers[call.root.index()], call.bytes(), signature::of(call, 0));
        if call.kind == Kind::Send {
            // Pairs with the receipt below, or that of a larger message.
            if staging.receipts(peer.inbox)[0].load(Acquire) + NOTES <= sequence {
                return Ok(false);
            }
            let card = staging.note(peer.outbox, sequence);
            // SAFETY: the caller's promise, and the peer is done with this card.
            unsafe { copy(card.data(bytes), call.input as _, bytes) };
            card.sign(signature, sequence);
            if peer.remote != 0 {
                card.send(card.data(bytes).wrapping_add(bytes), staging, context, peer)?;
            }
            return Ok(true);
        }
        let card = staging.note(peer.inbox, sequence);
        let Some(theirs) = card.read(sequence) else { return Ok(false) };
        signature::check(sequence, (staging.me as u32, signature), (peer.rank, theirs))?;
        // SAFETY: the caller's promise, and the sender has filled the card.
        unsafe { copy(call.output as _, card.data(bytes), bytes) };
        if (sequence + 1).is_multiple_of(NOTES / 2) {
            post_ahead(staging, context, peer, &staging.receipts(peer.outbox)[0], sequence + 1)?;
        }
        Ok(true)
    }
}

impl Advance for Note<'_> {
    #[inline(always)]
    fn advance(&mut self, _: &mut Desk) -> Result<Progress> {
        // SAFETY: the promise made to `submit`.
        Ok(if unsafe { self.attempt() }? { Progress::Done } else { Progress::Stuck })
    }

    fn unheard(&self) -> Option<Rank> {
        Some(self.call.root)
    }
}
