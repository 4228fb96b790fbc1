//! The asking side of the protocol, which makes a [`Network`] of anything that carries its messages in order.

use std::collections::VecDeque;
use std::ptr::slice_from_raw_parts_mut;

use super::protocol::{Head, PIECE, Responder};
use super::questions::Outcome;
use super::{Atomic, Location, Network};
use crate::bootstrap::{Haste, Mesh};
use crate::health::{Awaited, Health};
use crate::{Error, Rank, Result};

/// The pieces that one get asks for ahead.
const WINDOW: usize = 4;
/// The most answers that started operations may await. One more first completes those on its rank.
const MAX_STARTED: usize = 4096;

/// Carries messages to each rank in order, and gives those that arrive to its responder.
pub trait Wire: Send + Sync {
    /// The links, which know who has left; the rank's health; and its responder.
    fn parts(&self) -> (&Mesh, &Health, &Responder);
    /// Sends a message, waiting while too much is queued. Returns when `body` may be changed.
    fn send(&self, to: Rank, head: &Head, body: &[u8], haste: Haste) -> Result<()>;
    /// Sends a put of one message and without a signal.
    fn send_put(&self, to: Rank, at: Location, data: &[u8], haste: Haste) -> Result<()> {
        self.send(to, &Head::Put { at, signal: None }, data, haste)
    }
    /// Sends all that is held.
    fn release(&self);
    /// Ends all use of the callers' memory for this rank, because it is gone or the world has failed.
    fn recall(&self, rank: Rank);
    /// As [`Network::is_near`].
    fn is_local(&self, _rank: Rank) -> bool {
        false
    }
}

/// A request whose answer is awaited. Once this is dropped, the answer's place is not written.
struct Asked<'a, W: Wire> {
    wire: &'a W,
    rank: Rank,
    ticket: u64,
    ended: bool,
}

impl<'a, W: Wire> Asked<'a, W> {
    fn new(wire: &'a W, rank: Rank, answer: &'a mut [u8]) -> Self {
        // SAFETY: the answer is borrowed for as long as this lives, and this is never leaked.
        Self { wire, rank, ticket: unsafe { wire.parts().2.questions.open(rank, answer, false) }, ended: false }
    }

    fn send(self, head: impl FnOnce(u64) -> Head) -> Result<Self> {
        self.wire.send(self.rank, &head(self.ticket), &[], Haste::Now).and(Ok(self))
    }

    /// How it ends: None if the rank leaves without answering.
    fn outcome(mut self) -> Result<Option<Outcome>> {
        let (mesh, health, Responder { questions, .. }) = self.wire.parts();
        let ended = || !questions.is_open(self.ticket) || mesh.gone(self.rank).is_some();
        health.wait_for(|| Awaited::From("an answer", self.rank), ended)?;
        let outcome = questions.withdraw(self.ticket);
        self.ended = outcome.is_some();
        if self.ended { Ok(outcome) } else { health.check().and(Ok(None)) }
    }

    fn wait(self) -> Result<()> {
        let (wire, rank) = (self.wire, self.rank);
        judge(wire, rank, self.outcome()?)
    }
}

impl<W: Wire> Drop for Asked<'_, W> {
    fn drop(&mut self) {
        if !self.ended && self.wire.parts().2.questions.withdraw(self.ticket).is_none() {
            self.wire.recall(self.rank);
        }
    }
}

fn judge(wire: &impl Wire, rank: Rank, outcome: Option<Outcome>) -> Result<()> {
    let unanswered = || Error::Remote(format!("rank {rank} has left a request unanswered"));
    match outcome {
        Some(Outcome::Answered) => Ok(()),
        Some(Outcome::Refused) => Err(Error::Argument(format!("rank {rank} has freed the memory that was asked for"))),
        None => Err(wire.parts().0.gone(rank).unwrap_or_else(unanswered)),
    }
}

#[inline(always)]
fn put(
    wire: &impl Wire,
    to: Rank,
    mut at: Location,
    mut data: &[u8],
    signal: Option<(Location, Atomic)>,
    haste: Haste,
) -> Result<()> {
    while data.len() > PIECE {
        wire.send(to, &Head::Put { at, signal: None }, &data[..PIECE], Haste::Now)?;
        (at.offset, data) = (at.offset + PIECE, &data[PIECE..]);
    }
    match signal {
        None => wire.send_put(to, at, data, haste),
        signal => wire.send(to, &Head::Put { at, signal }, data, haste),
    }
}

/// Sends a request that nobody waits for until the next flush.
///
/// # Safety
/// `answer` stays writable until then.
unsafe fn start(wire: &impl Wire, to: Rank, answer: *mut [u8], head: impl FnOnce(u64) -> Head) -> Result<()> {
    let questions = &wire.parts().2.questions;
    if questions.under_way() >= MAX_STARTED {
        wire.flush(&[to])?;
    }
    // SAFETY: the caller's promise.
    let ticket = unsafe { questions.open(to, answer, true) };
    wire.send(to, &head(ticket), &[], Haste::Soon).inspect_err(|_| give_up(wire, to))
}

/// Ends all that was started on a rank that will not answer.
fn give_up(wire: &impl Wire, rank: Rank) {
    wire.parts().2.questions.give_up(rank);
    wire.recall(rank);
}

impl<W: Wire> Network for W {
    fn put(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        put(self, to, at, data, signal, if signal.is_some() { Haste::Now } else { Haste::Soon })
    }

    fn put_ahead(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        put(self, to, at, data, signal, Haste::Held)
    }

    fn get(&self, from: Rank, mut at: Location, data: &mut [u8]) -> Result<()> {
        let (mut asked, mut outcome) = (VecDeque::new(), Ok(()));
        for piece in data.chunks_mut(PIECE) {
            if asked.len() == WINDOW {
                outcome = asked.pop_front().map_or(Ok(()), Asked::wait);
            }
            if outcome.is_err() {
                break;
            }
            let bytes = piece.len();
            asked.push_back(Asked::new(self, from, piece).send(|ticket| Head::Get { at, bytes, ticket })?);
            at.offset += PIECE;
        }
        // A refusal does not end the connection, so the other pieces are awaited and not recalled.
        asked.into_iter().map(Asked::wait).fold(outcome, Result::and)
    }

    unsafe fn start_get(&self, from: Rank, at: Location, data: *mut [u8]) -> Result<()> {
        (0..data.len()).step_by(PIECE).try_for_each(|done| {
            let (at, bytes) = (Location { offset: at.offset + done, ..at }, PIECE.min(data.len() - done));
            let piece = slice_from_raw_parts_mut(data.cast::<u8>().wrapping_add(done), bytes);
            // SAFETY: the caller's promise.
            unsafe { start(self, from, piece, |ticket| Head::Get { at, bytes, ticket }) }
        })
    }

    fn atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<u64> {
        let mut old = [0; 8];
        let asked = Asked::new(self, to, &mut old[..atomic.width as usize]);
        asked.send(|ticket| Head::Atomic { at, atomic, ticket: Some(ticket) })?.wait()?;
        Ok(u64::from_le_bytes(old))
    }

    unsafe fn start_atomic(&self, to: Rank, at: Location, atomic: Atomic, old: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { start(self, to, old, |ticket| Head::Atomic { at, atomic, ticket: Some(ticket) }) }
    }

    fn post_atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()> {
        self.send(to, &Head::Atomic { at, atomic, ticket: None }, &[], Haste::Soon)
    }

    fn post_atomic_ahead(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()> {
        self.send(to, &Head::Atomic { at, atomic, ticket: None }, &[], Haste::Held)
    }

    fn push(&self) {
        self.release();
    }

    fn flush(&self, ranks: &[Rank]) -> Result<()> {
        let ask = |&rank| Asked::new(self, rank, &mut []).send(|ticket| Head::Flush { ticket });
        let asked: Vec<_> = ranks.iter().map(ask).collect();
        let finish = |(&rank, asked): (_, Result<Asked<W>>)| {
            let outcome = asked.and_then(Asked::outcome);
            if !matches!(outcome, Ok(Some(_))) {
                give_up(self, rank);
            }
            outcome.and_then(|_| judge(self, rank, self.parts().2.questions.verdict(rank)))
        };
        // Every rank is seen to, even after an error, so that nothing stays under way.
        ranks.iter().zip(asked).map(finish).fold(Ok(()), Result::and)
    }

    fn is_near(&self, rank: Rank) -> bool {
        self.is_local(rank)
    }
}
