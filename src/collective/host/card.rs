//! A signature with a call's data behind it, for which it serves as the flag.
//!
//! Up to 32 bytes share the signature's cache line, so such a call is one exchange of lines, as a barrier is. Over a
//! network, both are one put.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::mailbox::far_offset;
use crate::collective::signature;
use crate::collective::staging::Staging;
use crate::device::plan::Peer;
use crate::transport::Signal;
use crate::world::Context;
use crate::{Rank, Result};

/// The address of a signature in a staging that is alive. One with data starts a cache line.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Card(pub usize);

impl Card {
    /// What it has before data that does not fit in the signature's line.
    pub const LINE: usize = 64;
    const WORDS: usize = size_of::<[u64; 4]>();

    #[inline(always)]
    pub fn words<'a>(self) -> &'a [AtomicU64; 4] {
        // SAFETY: the staging keeps it mapped.
        unsafe { &*(self.0 as *const _) }
    }

    /// Where data of this size lies.
    #[inline(always)]
    pub fn data(self, bytes: usize) -> *mut u8 {
        (self.0 + if Self::WORDS + bytes <= Self::LINE { Self::WORDS } else { Self::LINE }) as _
    }

    /// Says that the data of call number `sequence` is there.
    #[inline(always)]
    pub fn sign(self, signature: [u64; 4], sequence: u64) {
        for (word, value) in self.words().iter().zip(signature) {
            // Pairs with the loads in `read`.
            word.store(value | signature::stamp(sequence), Release);
        }
    }

    /// The signature of call number `sequence`, if it is in.
    #[inline(always)]
    pub fn read(self, sequence: u64) -> Option<[u64; 4]> {
        // Pairs with `sign`, with the signal in `send`, or with the posts of a peer that follows a plan.
        let theirs = self.words().each_ref().map(|word| word.load(Acquire));
        signature::has_arrived(theirs, sequence).then_some(theirs)
    }

    /// Sends a signed card of a local outbox, up to `end`, with the context's next push or wait. The put's signal is the
    /// word that `read` loads first.
    pub fn send(self, end: *const u8, staging: &Staging, context: &Context, peer: &Peer) -> Result<()> {
        crate::fault::Point::Flag.reach();
        let (segment, at) =
            (staging.on_host.as_ref().expect("a network ends there"), far_offset(peer, &self.words()[0]));
        let signal = Signal::set(segment, at, self.words()[0].load(Acquire));
        // SAFETY: the caller has filled this part of the outbox.
        let rest = unsafe { std::slice::from_raw_parts((self.0 + 8) as _, end as usize - self.0 - 8) };
        context.put_ahead(segment, Rank(peer.remote - 1), at + 8, rest, Some(signal))
    }
}

/// A `memmove` that spares the call for one word, since a peer that polls the line may take it away meanwhile.
#[inline(always)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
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
