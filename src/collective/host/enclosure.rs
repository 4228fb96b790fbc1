//! Bytes that ride behind a small all-gather's words, so that a call whose members must first compare their arguments
//! takes one hop and not two. Each member encloses what it likes, and its words tell the others how much.

use std::ops::Range;

use super::Card;
use crate::Result;
use crate::collective::call::{Call, Kind};
use crate::collective::communicator::Communicator;
use crate::collective::{journal, observe};
use crate::gpu::Stream;

/// In shared memory, a second hop costs less than a second copy of more than this.
const NEAR_BYTES: usize = 4 << 10;

impl Communicator {
    /// Whether `bytes` can be enclosed with `call`. All members get the same answer for the same size.
    #[inline]
    pub fn encloses(&self, call: &Call, bytes: usize) -> bool {
        let fits = bytes < self.staging.brief_bytes && (bytes <= NEAR_BYTES || !self.shares_memory());
        fits && call.kind == Kind::AllGather && call.bytes() <= size_of::<[u64; 4]>() && self.is_brief(call)
    }

    /// Runs `call`, and encloses `data` for the members `to`. Others may have submitted that call. `read` is then given
    /// where each member's enclosure lies, which for the others is on a cache line's start.
    ///
    /// # Safety
    /// It [`encloses`](Self::encloses) them, they are readable, and the call is as [`submit`](crate::collective::submit) needs it.
    pub unsafe fn run_enclosing<T>(
        &self,
        call: &Call,
        (data, to): (*const [u8], Range<usize>),
        read: impl FnOnce(&dyn Fn(usize) -> *const u8) -> T,
    ) -> Result<T> {
        let _seen = crate::events::is_on().then(|| observe::start(&[(self, *call, Stream::NULL)]));
        self.team.world().health().check()?;
        let (books, me) = (&mut *self.books.lock(), self.staging.me);
        let sequence = books.sequences[0];
        let places = |peer| self.staging.cards(peer, sequence).map(|card| (card.0 + Card::LINE) as *mut u8);
        // SAFETY: the caller's promise, and each peer is done with its area.
        let mut brief = unsafe {
            to.clone().filter(|&peer| peer != me).for_each(|peer| places(peer)[0].copy_from(data.cast(), data.len()));
            self.start_brief(books, call)
        };
        brief.enclosed = (to, data.len());
        journal::recorded([(self, call)].into_iter(), || self.complete(&mut brief, &mut books.desk, call))?;
        Ok(read(&|member| if member == me { data.cast() } else { places(member)[1] }))
    }
}
