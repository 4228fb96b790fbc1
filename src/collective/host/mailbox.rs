//! A run's side of the mailboxes: where its words and chunks lie, and how they pass.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::{Card, Run};
use crate::collective::signature;
use crate::collective::staging::{ARRIVED, FINISHED, FREED, Staging};
use crate::device::Ptr;
use crate::device::plan::*;
use crate::transport::{Atomic, Rmw, Segment, Signal, Width};
use crate::world::Context;
use crate::{Rank, Result};

/// A position, and what a step moves of this round's chunk to or from it.
#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub peer: &'a Peer,
    pub position: usize,
    pub part: Part,
    pub bytes: usize,
}

impl<'a> Run<'a> {
    #[inline]
    pub(super) fn peer(&self, position: usize) -> &'a Peer {
        match &self.staging.pool {
            Some(pool) if self.task.role != Role::Collective => &pool.mail[self.reach.entry as usize],
            _ => &self.staging.peers[position],
        }
    }

    /// The peer of a message.
    pub(super) fn partner(&self) -> &'a Peer {
        self.peer(self.task.peer.into())
    }

    pub(super) fn way(&self, position: usize) -> Way {
        match &self.staging.pool {
            Some(pool) if self.task.role == Role::Collective => pool.ways[position],
            _ => self.reach.way,
        }
    }

    fn area(&self, ring: u8) -> usize {
        (2 * ring as usize + (self.sequence & 1) as usize) * self.staging.area
    }

    fn cell(&self) -> usize {
        (self.sequence / 2 % u64::from(CELLS)) as usize
    }

    fn first_ring(&self) -> u8 {
        if self.task.role == Role::Collective { 0 } else { PAIR_RING }
    }

    /// This round's word in one of a ring's arrays of flags.
    #[inline]
    fn word(&self, mailbox: Ptr<u8>, ring: u8, field: usize) -> &'a AtomicU64 {
        &words_at(self.staging.field(mailbox, self.area(ring), field) + 8 * self.slot(), 1)[0]
    }

    /// Where the signature for a position goes, and where its own arrives.
    pub(super) fn signatures(&self, position: usize) -> [Card; 2] {
        let (staging, peer) = (self.staging, self.peer(position));
        if self.task.role == Role::Collective && staging.brief_bytes > 0 {
            return staging.cards(position, self.sequence);
        }
        const SKIP: usize = std::mem::offset_of!(Area, signature) - std::mem::offset_of!(Area, finished);
        let area = self.area(self.first_ring());
        [peer.outbox, peer.inbox].map(|mailbox| match staging.pool {
            Some(_) => Card(staging.field(mailbox, area, FINISHED) + SKIP),
            None if staging.note_bytes > 0 => staging.note(mailbox, self.sequence),
            None => Card(mailbox.0 + area + staging.slots_at - 32 * (1 + self.cell())),
        })
    }

    pub(super) fn post_signature(&self, position: usize) -> Result<()> {
        let mut words = self.signatures(position)[0].words().iter().zip(self.task.signature);
        words.try_for_each(|(word, value)| {
            post_ahead(self.staging, self.context, self.peer(position), word, value | signature::stamp(self.sequence))
        })
    }

    /// Sets `word` of a peer's mailbox. Over a network, `data` goes to `at` of the mailbox first.
    #[inline]
    pub(super) fn post(&self, peer: &Peer, word: &AtomicU64, value: u64, at: usize, data: &[u8]) -> Result<()> {
        let Some(segment) = self.staging.on_host.as_ref().filter(|_| peer.remote != 0) else {
            return post_ahead(self.staging, self.context, peer, word, value);
        };
        crate::fault::Point::Flag.reach();
        let signal = Signal::set(segment, far_offset(peer, word), value);
        self.context.put_signal(segment, Rank(peer.remote - 1), peer.offset as usize + at, data, signal)
    }

    /// Clears the packets of this parity, before their old tags could be valid again.
    pub(super) fn wipe(&self) {
        let positions = match self.task.role {
            Role::Collective => 0..self.staging.peers.len(),
            _ => self.task.peer.into()..self.task.peer as usize + 1,
        };
        for position in positions.filter(|&position| position != self.staging.me) {
            for ring in [self.first_ring(), self.first_ring().max(1)] {
                let first = self.peer(position).inbox.0 + self.area(ring) + size_of::<Area>();
                let packets = words_at(first, (self.staging.slots_at - size_of::<Area>()) / 8);
                packets.iter().for_each(|word| word.store(0, Relaxed));
            }
        }
        // Pairs with the peers' acquire of the next signature.
        fence(Release);
    }

    fn slot(&self) -> usize {
        (self.at.round as u32 % self.slots) as usize
    }

    /// What `arrived` and `freed` hold for this round.
    fn flag(&self) -> u64 {
        (self.sequence << 24) + u64::from(self.at.round as u32 / self.slots) + 1
    }

    fn tag(&self) -> u64 {
        (self.sequence | 1 << 31) << 32
    }

    /// Where this round's chunk lies in a mailbox.
    fn chunk_at(&self, end: End, ring: u8) -> usize {
        let span = end.part.pieces() * self.reach.piece as usize;
        if self.staging.pool.is_some() {
            let (way, area) = (self.way(end.position), usize::from(ring % 2) * 2 + (self.sequence & 1) as usize);
            way.slots_at as usize + area * way.room as usize + self.slot() * span
        } else if self.task.packets {
            self.area(ring) + size_of::<Area>() + self.cell() * self.task.cell as usize + 2 * self.at.round * span
        } else {
            self.area(ring) + self.staging.slots_at + self.slot() * span
        }
    }

    /// The addresses of this round's chunk for a peer, and of that from it.
    pub(super) fn chunks(&self, end: End, ring: u8) -> [usize; 2] {
        let Peer { inbox, outbox, .. } = end.peer;
        let (mailboxes, ring) = if self.in_place && ring == 1 { ([inbox, outbox], 0) } else { ([outbox, inbox], ring) };
        mailboxes.map(|mailbox| mailbox.0 + self.chunk_at(end, ring))
    }

    /// What says that the first round's chunk has come to a position over a network.
    pub(super) fn first_signal(&self, position: usize) -> Signal<&'a Segment> {
        let (peer, segment) = (self.peer(position), self.staging.on_host.as_ref().expect("a network ends there"));
        Signal::set(segment, far_offset(peer, self.word(peer.outbox, 0, ARRIVED)), self.flag())
    }

    pub(super) fn has_first_signal(&self, position: usize) -> bool {
        // Pairs with the signal.
        self.word(self.peer(position).inbox, 0, ARRIVED).load(Acquire) == self.flag()
    }

    pub(super) fn has_arrived(&self, end: End, ring: u8) -> bool {
        if self.task.packets {
            let packets = words_at(self.chunks(end, ring)[1], end.bytes.div_ceil(8) * 2);
            return packets.iter().rev().all(|half| (half.load(Relaxed) ^ self.tag()) >> 32 == 0);
        }
        // Pairs with `give`.
        self.word(end.peer.inbox, ring, ARRIVED).load(Acquire) == self.flag()
    }

    pub(super) fn has_room(&self, end: End, ring: u8) -> bool {
        // Pairs with `free`.
        let freed = || self.word(end.peer.inbox, ring, FREED).load(Acquire) == self.flag() - 1;
        self.task.packets || self.in_place || self.at.round < self.slots as usize || freed()
    }

    pub(super) fn free(&self, end: End, ring: u8) -> Result<()> {
        if self.task.packets || self.in_place || self.at.round + self.slots as usize >= self.task.rounds as usize {
            return Ok(());
        }
        post_ahead(self.staging, self.context, end.peer, self.word(end.peer.outbox, ring, FREED), self.flag())
    }

    /// Sends the bytes at `source`, which may be in the outbox already, as this round's chunk.
    pub(super) fn give(&self, end: End, ring: u8, source: usize) -> Result<()> {
        let (data, [place, _]) = (source_at(source, end.bytes), self.chunks(end, ring));
        if self.task.packets {
            let halves = words_at(place, data.len().div_ceil(8) * 2);
            let mut pieces =
                data.chunks(4).map(|piece| piece.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
            halves.iter().for_each(|half| half.store(self.tag() | pieces.next().unwrap_or(0), Relaxed));
            return Ok(());
        }
        if end.peer.remote == 0 && source != place {
            bytes_at(place, data.len()).copy_from_slice(data);
        }
        self.post(end.peer, self.word(end.peer.outbox, ring, ARRIVED), self.flag(), self.chunk_at(end, ring), data)
    }

    /// Copies this round's chunk, which has arrived, to `dest`.
    pub(super) fn take(&self, end: End, ring: u8, dest: usize) {
        let (dest, [_, at]) = (bytes_at(dest, end.bytes), self.chunks(end, ring));
        if !self.task.packets {
            return dest.copy_from_slice(source_at(at, dest.len()));
        }
        let halves = words_at(at, dest.len().div_ceil(4));
        for (piece, half) in dest.chunks_mut(4).zip(halves) {
            piece.iter_mut().zip(half.load(Relaxed).to_le_bytes()).for_each(|(to, byte)| *to = byte);
        }
    }
}

/// Sets `word` of a peer's mailbox. Over a network it rides with the next data, or leaves with a push or a wait.
#[inline]
pub(super) fn post_ahead(
    staging: &Staging,
    context: &Context,
    peer: &Peer,
    word: &AtomicU64,
    value: u64,
) -> Result<()> {
    let Some(segment) = staging.on_host.as_ref().filter(|_| peer.remote != 0) else {
        crate::fault::Point::Flag.reach();
        // Pairs with the acquire of whoever polls the word.
        word.store(value, Release);
        return Ok(());
    };
    let store = Atomic::new(Rmw::Swap, Width::W64, value);
    context.post_atomic_ahead(segment, Rank(peer.remote - 1), far_offset(peer, word), store)
}

/// Where a word of the local copy of a peer's mailbox lies in the peer's segment.
pub(super) fn far_offset(peer: &Peer, word: &AtomicU64) -> usize {
    peer.offset as usize + word.as_ptr() as usize - peer.outbox.0
}

/// A range that a run's step has to itself.
fn bytes_at<'a>(address: usize, bytes: usize) -> &'a mut [u8] {
    // SAFETY: callers pass ranges of mailboxes, the desk or the buffers promised to `Run::new`.
    if bytes == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) } }
}

/// A range that a step only reads. The caller of a collective may hold shared references to it.
pub(super) fn source_at<'a>(address: usize, bytes: usize) -> &'a [u8] {
    // SAFETY: as in `bytes_at`.
    if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, bytes) } }
}

fn words_at<'a>(address: usize, count: usize) -> &'a [AtomicU64] {
    // SAFETY: callers pass aligned ranges of mailboxes.
    unsafe { std::slice::from_raw_parts(address as *const AtomicU64, count) }
}
