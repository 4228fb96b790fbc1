//! Puts, gets and atomics on one peer: by its NIC alone where that is right, else with its CPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engine::Engine;
use super::inbound::Registered;
use super::objects::Address;
use super::requests::{DEPOT, Key, MESSAGE, Reach, Request, SMALL};
use super::sender::{Sender, Step, Stop};
use crate::bootstrap::{decode, encode};
use crate::transport::{Atomic, Location, Rmw, Route, Width};
use crate::{Error, Rank};

/// From this size on, waiting for the NIC to fetch a segment's bytes is taken to be quicker than copying them.
const IN_PLACE: usize = 64 << 10;

/// A connection, and the keys that its target has lent.
pub struct Outbound {
    peer: Rank,
    pub sender: Sender,
    keys: BTreeMap<u32, Key>,
    /// This rank's segments that requests under way may use.
    in_use: BTreeMap<u32, Arc<Registered>>,
}

impl Outbound {
    pub fn connect(engine: &Arc<Engine>, peer: Rank) -> Step<Self> {
        if engine.ends.mesh.gone(peer).is_some() {
            return Err(Stop::Left);
        }
        let wire = engine.add_wire(peer, None)?;
        let answer = engine.ends.mesh.call(peer, Route::Verbs as u8, &encode(&wire.pair.address))?.ok_or(Stop::Left)?;
        let ((address, anchor), _): ((Address, Key), _) = decode(&answer)?;
        wire.pair.connect(&address, &engine.name(peer))?;
        let max_message = address.max_message.min(wire.pair.address.max_message);
        Ok(Self {
            peer,
            sender: Sender::new(engine.clone(), wire, anchor, max_message),
            keys: BTreeMap::new(),
            in_use: BTreeMap::new(),
        })
    }

    /// Data that is `lent` may be read after the call.
    pub fn put(&mut self, at: Location, data: &[u8], signal: Option<(Location, Atomic)>, lent: bool) -> Step {
        let (key, word) = (self.key(at)?, signal.map(|(word, _)| self.key(word)).transpose()?);
        let needs_cpu =
            word.zip(signal).is_some_and(|(word, (_, atomic))| !is_plain(word, atomic) && !is_the_nics(word, atomic));
        if data.len() <= SMALL && (key.reach == Reach::Depot || needs_cpu || self.sender.prefers_messages()) {
            return self.sender.tell(Request::Put { at, in_depot: None, signal }, data);
        }
        let source = self.local_key(data, if lent { MESSAGE + 1 } else { IN_PLACE });
        let write = |sender: &mut Sender, piece: &[u8]| match source {
            Some(source) => sender.write_in_place(key, piece, source).map(Some),
            None => sender.write(key, piece).and(Ok(None)),
        };
        let mut last = None;
        if key.reach == Reach::Depot {
            // Each write waits until the message before it has emptied the depot.
            for (index, piece) in data.chunks(DEPOT).enumerate() {
                last = write(&mut self.sender, piece)?;
                let at = Location { offset: at.offset + index * DEPOT, ..at };
                self.sender.tell(Request::Put { at, in_depot: Some(piece.len()), signal: None }, &[])?;
            }
        } else {
            last = write(&mut self.sender, data)?;
        }
        signal.map_or(Ok(0), |(word, atomic)| self.atomic(word, atomic, false))?;
        last.filter(|_| !lent).map_or(Ok(()), |request| self.sender.await_request(request))
    }

    pub fn get(&mut self, at: Location, data: &mut [u8]) -> Step {
        let (key, local) = (self.key(at)?, self.local_key(data, IN_PLACE));
        if key.reach != Reach::Depot {
            return self.sender.read(key, data, local);
        }
        data.chunks_mut(DEPOT).enumerate().try_for_each(|(index, piece)| {
            let request = Request::Get { at: Location { offset: at.offset + index * DEPOT, ..at }, bytes: piece.len() };
            match piece.len() {
                ..=SMALL => self.fetch(request, piece),
                _ => self.fetch(request, &mut []).and_then(|()| self.sender.read(key, piece, local)),
            }
        })
    }

    /// Like `get`, but a read into a segment may go on until the next flush.
    pub fn start_get(&mut self, at: Location, data: &mut [u8]) -> Step {
        let key = self.key(at)?;
        match (key.reach != Reach::Depot).then(|| self.local_key(data, 1)).flatten() {
            Some(local) => self.sender.start_read(key, data, local),
            None => self.get(at, data),
        }
    }

    /// Waits for the flush that has begun, and for the reads that were started.
    pub fn end_flush(&mut self) -> Step {
        let flushed = self.sender.end_flush();
        match self.sender.end_reads() {
            Err(Stop::Left) => Err(self.sender.engine.left(self.peer).into()),
            reads => reads.and(flushed),
        }
    }

    /// Gives the word's old value if that is to be fetched.
    pub fn atomic(&mut self, at: Location, atomic: Atomic, fetch: bool) -> Step<u64> {
        let (key, bytes, mut old) = (self.key(at)?, atomic.width as usize, [0; 8]);
        let (direct, request) = (!self.sender.prefers_messages(), Request::Atomic { at, atomic, fetch });
        match (atomic.op, fetch) {
            (Rmw::Swap, false) if direct && is_plain(key, atomic) => {
                self.sender.write(key, &atomic.value.to_le_bytes()[..bytes])?
            }
            (Rmw::Load, _) if direct && is_word(key, atomic) => self.sender.read(key, &mut old[..bytes], None)?,
            _ if direct && is_the_nics(key, atomic) => return self.sender.atomic(key, atomic, fetch),
            (_, false) => self.sender.tell(request, &[])?,
            (_, true) => self.fetch(request, &mut old[..bytes])?,
        }
        Ok(u64::from_le_bytes(old))
    }

    /// This rank has freed the segment, and so is done with the peer's part of it.
    pub fn release(&mut self, segment: u32) -> Step {
        if let Some(_registered) = self.in_use.remove(&segment) {
            self.sender.await_all()?;
        }
        self.keys.remove(&segment).map_or(Ok(()), |_| self.sender.release(segment))
    }

    /// The key to that very place, or to the depot.
    fn key(&mut self, at: Location) -> Step<Key> {
        let key = match self.keys.get(&at.segment) {
            Some(&key) => key,
            None => {
                let answer = self.sender.ask(Request::Key { segment: at.segment })?.unwrap_or_default();
                *self.keys.entry(at.segment).or_insert(decode(&answer)?.0)
            }
        };
        Ok(if key.reach == Reach::Depot { key } else { key.at(at.offset) })
    }

    /// The key under which the NIC reaches `data`, if that lies in a segment and has at least `least` bytes.
    fn local_key(&mut self, data: &[u8], least: usize) -> Option<u32> {
        let (segment, registered) = (data.len() >= least).then(|| self.sender.engine.registry.holding(data))??;
        Some(self.in_use.entry(segment).or_insert(registered).registration.local_key)
    }

    /// Fills `data` with the answer.
    fn fetch(&mut self, request: Request, data: &mut [u8]) -> Step {
        let peer = self.peer;
        match self.sender.ask(request)? {
            Some(answer) if answer.len() == data.len() => data.copy_from_slice(&answer),
            Some(_) => return Err(Error::Remote(format!("rank {peer} sent an answer of the wrong size")).into()),
            None => return Err(Error::Argument(format!("rank {peer} has freed the memory that was asked for")).into()),
        }
        Ok(())
    }
}

/// Whether it is an aligned word of host memory, which a NIC reads and writes whole.
fn is_word(key: Key, atomic: Atomic) -> bool {
    matches!(key.reach, Reach::Host { .. }) && key.address.is_multiple_of(atomic.width as u64)
}

/// Whether a write does the work, when nothing is fetched.
fn is_plain(key: Key, atomic: Atomic) -> bool {
    atomic.op == Rmw::Swap && is_word(key, atomic)
}

/// Whether the NIC has this atomic, and it is atomic against the owner's CPU.
fn is_the_nics(key: Key, atomic: Atomic) -> bool {
    let known = atomic.width == Width::W64 && matches!(atomic.op, Rmw::Add | Rmw::CompareSwap);
    known && key.reach == Reach::Host { atomics: true } && is_word(key, atomic)
}
