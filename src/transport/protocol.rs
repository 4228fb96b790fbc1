//! One-sided operations as messages, for any network that delivers them in order. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::questions::Questions;
use super::segment::{Exposed, Segments, Spot};
use super::{Atomic, Location};
use crate::bootstrap::{Landing, decode};
use crate::memory::Courier;
use crate::{Error, Rank, Result};

/// The most data in one message. Larger operations are cut up.
pub const PIECE: usize = 1 << 20;

/// The head of a message. A request with a `ticket` is answered under that ticket.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Head {
    /// The body is the data.
    Put {
        at: Location,
        signal: Option<(Location, Atomic)>,
    },
    Get {
        at: Location,
        bytes: usize,
        ticket: u64,
    },
    Atomic {
        at: Location,
        atomic: Atomic,
        ticket: Option<u64>,
    },
    Flush {
        ticket: u64,
    },
    /// The body is the data or the old value.
    Answer {
        ticket: u64,
    },
    /// The segment has been freed.
    Refusal {
        ticket: u64,
    },
    /// The body is a list of small puts, each its [`record`] and its data.
    Puts {
        segment: u32,
    },
}

/// What goes before the data of one of [`Head::Puts`]. None if that is not small.
#[inline]
pub fn record(offset: usize, data: &[u8]) -> Option<u64> {
    (data.len() < 1 << 8 && offset < 1 << 56).then_some((offset << 8 | data.len()) as u64)
}

/// Runs `each` on the offset and data of each put in a list.
#[inline(always)]
fn for_records(mut list: &[u8], mut each: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    while !list.is_empty() {
        let put = list.split_first_chunk().and_then(|(word, rest)| {
            Some((u64::from_le_bytes(*word) as usize >> 8, rest.split_at_checked(word[0].into())?))
        });
        let (offset, (data, rest)) = put.ok_or_else(|| Error::Usage("a list of puts is cut short".into()))?;
        each(offset, data)?;
        list = rest;
    }
    Ok(())
}

/// A rank's end of the protocol: it applies peers' requests to what the rank has exposed, and takes their answers.
///
/// A message that is malformed or out of range is an error, and touches no memory.
pub struct Responder {
    rank: Rank,
    segments: Arc<Segments>,
    pub(super) questions: Arc<Questions>,
}

/// The body of an answer.
pub enum Body<'a> {
    /// Bytes that must be copied.
    Passing(&'a [u8]),
    /// Bytes of this segment, which stay in place while it is held.
    Exposed(&'a [u8], &'a Arc<Exposed>),
}

/// The checked place of a body that has yet to arrive.
pub struct Arrival {
    address: usize,
    bytes: usize,
    purpose: Purpose,
}

enum Purpose {
    Put(Arc<Segments>, Arc<Exposed>, Option<Word>),
    Answer(Arc<Questions>, u64),
}

/// A checked word, and what to do to it.
struct Word {
    segment: Arc<Exposed>,
    rank: Rank,
    offset: usize,
    atomic: Atomic,
}

impl Word {
    fn apply(&self, fetch: bool) -> Result<u64> {
        self.segment.word(self.rank, self.offset, self.atomic)?.apply(self.atomic, fetch)
    }
}

impl Responder {
    /// Serves `segments`, which are those of `rank`.
    pub fn new(rank: Rank, segments: Arc<Segments>) -> Self {
        Self { rank, segments, questions: Arc::default() }
    }

    /// Handles a whole message.
    pub(super) fn handle(
        &self,
        from: Rank,
        message: &[u8],
        reply: impl FnOnce(Head, Body) -> Result<()>,
    ) -> Result<()> {
        let (head, body) = decode(message)?;
        self.apply(from, head, body, reply)
    }

    /// Like [`handle`](Self::handle), for a message whose head has been read.
    pub(super) fn apply(
        &self,
        from: Rank,
        head: Head,
        body: &[u8],
        reply: impl FnOnce(Head, Body) -> Result<()>,
    ) -> Result<()> {
        head.check_body(body.len())?;
        let nothing = Body::Passing(&[]);
        match head {
            Head::Put { at, signal } if self.store(at, body, signal).is_some() => Ok(()),
            Head::Puts { segment } => {
                let Some(segment) = self.find(Location { segment, offset: 0 })? else { return Ok(()) };
                for_records(body, |offset, data| segment.spot(self.rank, offset, data.len()).map(drop))?;
                for_records(body, |offset, data| segment.spot(self.rank, offset, data.len())?.write(data))
            }
            Head::Put { at, signal } => {
                let (Some(segment), word) = (self.find(at)?, self.word(signal)?) else { return Ok(()) };
                segment.spot(self.rank, at.offset, body.len())?.write(body)?;
                word.map_or(Ok(()), |word| word.apply(false).map(drop))
            }
            Head::Get { at, bytes, ticket } => match self.find(at)? {
                None => reply(Head::Refusal { ticket }, nothing),
                Some(segment) => match segment.spot(self.rank, at.offset, bytes)? {
                    Spot::Host(range) if bytes > 8 => {
                        reply(Head::Answer { ticket }, Body::Exposed(range.as_slice(), &segment))
                    }
                    spot => reply(Head::Answer { ticket }, Body::Passing(&spot.read(bytes)?)),
                },
            },
            Head::Atomic { at, atomic, ticket } => {
                let old = self.word(Some((at, atomic)))?.map(|word| word.apply(ticket.is_some())).transpose()?;
                match (old, ticket) {
                    (Some(old), Some(ticket)) => {
                        reply(Head::Answer { ticket }, Body::Passing(&old.to_le_bytes()[..atomic.width as usize]))
                    }
                    (None, Some(ticket)) => reply(Head::Refusal { ticket }, nothing),
                    (_, None) => Ok(()),
                }
            }
            Head::Flush { ticket } => reply(Head::Answer { ticket }, nothing),
            Head::Answer { ticket } => self.questions.answer(from, ticket, Some(body)),
            Head::Refusal { ticket } => self.questions.answer(from, ticket, None),
        }
    }

    /// The most frequent put, which is right, and all in one segment of host memory. None, with nothing done, for others.
    #[inline]
    fn store(&self, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Option<()> {
        self.segments.peek(at.segment, |segment| {
            let Ok(Spot::Host(range)) = segment.spot(self.rank, at.offset, data.len()) else { return None };
            match signal.map(|(word, atomic)| (word.segment, segment.word(self.rank, word.offset, atomic), atomic)) {
                None => range.write(data),
                Some((id, Ok(Spot::Host(word)), atomic)) if id == at.segment => {
                    range.write(data);
                    word.apply(atomic, false);
                }
                Some(_) => return None,
            }
            Some(())
        })?
    }

    /// Where the body of `bytes` behind `head` goes. None if that is not host memory: then [`apply`](Self::apply) it.
    pub(super) fn expect(&self, from: Rank, head: &Head, bytes: usize) -> Result<Option<Arrival>> {
        head.check_body(bytes)?;
        let place = match *head {
            Head::Put { at, signal } => {
                let (Some(segment), word) = (self.find(at)?, self.word(signal)?) else { return Ok(None) };
                let Spot::Host(range) = segment.spot(self.rank, at.offset, bytes)? else { return Ok(None) };
                Some((range.address(), Purpose::Put(self.segments.clone(), segment, word)))
            }
            Head::Answer { ticket } => {
                let address = self.questions.place(from, ticket, bytes)?;
                address.map(|address| (address, Purpose::Answer(self.questions.clone(), ticket)))
            }
            _ => None,
        };
        Ok(place.map(|(address, purpose)| Arrival { address, bytes, purpose }))
    }

    fn word(&self, signal: Option<(Location, Atomic)>) -> Result<Option<Word>> {
        let Some((at, atomic)) = signal else { return Ok(None) };
        let Some(segment) = self.find(at)? else { return Ok(None) };
        segment.word(self.rank, at.offset, atomic)?;
        Ok(Some(Word { segment, rank: self.rank, offset: at.offset, atomic }))
    }

    /// None for a segment that has been freed: a peer that finishes its last call may still signal to it.
    fn find(&self, at: Location) -> Result<Option<Arc<Exposed>>> {
        match self.segments.find(at.segment) {
            Err(_) if self.segments.was_reserved(at.segment) => Ok(None),
            found => found.map(Some),
        }
    }
}

impl Head {
    fn check_body(&self, body: usize) -> Result<()> {
        match *self {
            Self::Get { bytes, .. } if bytes > PIECE => Err(Error::Usage(format!("it asks for {bytes} bytes at once"))),
            Self::Put { .. } | Self::Puts { .. } | Self::Answer { .. } if body <= PIECE => Ok(()),
            _ if body == 0 => Ok(()),
            _ => Err(Error::Usage(format!("{body} bytes are too many for the message {self:?}"))),
        }
    }
}

impl Landing for Arrival {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn address(&self) -> Option<usize> {
        let wanted = match &self.purpose {
            Purpose::Put(table, segment, _) => table.find(segment.id()).is_ok(),
            Purpose::Answer(questions, ticket) => questions.is_open(*ticket),
        };
        wanted.then_some(self.address)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        match (self.address(), &self.purpose) {
            (Some(_), Purpose::Put(_, _, Some(word))) => _ = word.apply(false)?,
            (_, Purpose::Put(..)) => {}
            (_, Purpose::Answer(questions, ticket)) => questions.settle(*ticket),
        }
        Ok(())
    }
}

/// For a rank's own memory, which is always mapped.
impl Spot<'_> {
    #[inline(always)]
    fn write(self, data: &[u8]) -> Result<()> {
        match self {
            Self::Host(range) => range.write(data),
            Self::Gpu(gpu, address) => Courier::of(gpu)?.write(address, data)?,
            Self::Unmapped => {}
        }
        Ok(())
    }

    fn read(self, bytes: usize) -> Result<Vec<u8>> {
        let mut data = vec![0; bytes];
        match self {
            Self::Host(range) => range.read(&mut data),
            Self::Gpu(gpu, address) => Courier::of(gpu)?.read(address, &mut data)?,
            Self::Unmapped => {}
        }
        Ok(data)
    }

    fn apply(self, atomic: Atomic, fetch: bool) -> Result<u64> {
        match self {
            Self::Host(word) => Ok(word.apply(atomic, fetch)),
            Self::Gpu(gpu, address) => atomic.apply_in(gpu, address, fetch),
            Self::Unmapped => Ok(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::encode;
    use crate::memory::{Place, Region};
    use crate::transport::{Rmw, Segment, Width};

    const GUARD: u8 = 0xa5;

    /// Exposes the middle third of 192 bytes as segment 0. The rest is [`GUARD`].
    fn exposed() -> (Region, Segment, Responder) {
        let (whole, segments) = (Region::new(&Place::Host, 192).unwrap(), Arc::new(Segments::default()));
        whole.write(0, &[[GUARD; 64], [0; 64], [GUARD; 64]].concat()).unwrap();
        let middle = Region::borrowed(&Place::Host, whole.address() + 64, 64).unwrap();
        let exposed = Exposed::new(segments.propose_id() as u32, Rank(0), 2, middle, Vec::new());
        (whole, segments.insert(exposed, [Rank(0)].into()), Responder::new(Rank(0), segments))
    }

    fn contents(region: &Region) -> Vec<u8> {
        // SAFETY: the region is host memory that no other thread uses.
        unsafe { std::slice::from_raw_parts(region.address() as _, region.len()) }.to_vec()
    }

    fn at(offset: usize) -> Location {
        Location { segment: 0, offset }
    }

    const ADD: Atomic = Atomic::new(Rmw::Add, Width::W64, 1);

    /// A list that puts eight ones at each offset.
    fn puts(offsets: &[usize]) -> Vec<u8> {
        offsets.iter().flat_map(|&offset| [record(offset, &[1; 8]).unwrap().to_le_bytes(), [1; 8]]).flatten().collect()
    }

    /// Takes a message whole, or as a network does that receives the body in place.
    fn deliver(responder: &Responder, from: Rank, message: &[u8], in_place: bool) -> Result<()> {
        if in_place {
            let (head, body) = decode(message)?;
            if let Some(arrival) = responder.expect(from, &head, body.len())? {
                // SAFETY: the responder has checked the range, which is what this tests.
                unsafe { (arrival.address().unwrap() as *mut u8).copy_from(body.as_ptr(), arrival.bytes()) };
                return Box::new(arrival).finish();
            }
        }
        responder.handle(from, message, |_, (Body::Passing(body) | Body::Exposed(body, _))| {
            assert!(body.len() <= 64 && !body.contains(&GUARD), "an answer holds what was not exposed");
            Ok(())
        })
    }

    #[test]
    fn a_request_out_of_range_is_refused_and_touches_nothing() {
        let (whole, _segment, responder) = exposed();
        let before = contents(&whole);
        for (head, body) in [
            (Head::Put { at: at(57), signal: Some((at(0), ADD)) }, 8),
            (Head::Put { at: at(usize::MAX), signal: None }, 8),
            (Head::Put { at: at(0), signal: Some((at(64), ADD)) }, 8),
            (Head::Put { at: Location { segment: 1, offset: 0 }, signal: None }, 8),
            (Head::Puts { segment: 0 }, 7),
            (Head::Get { at: at(0), bytes: 65, ticket: 0 }, 0),
            (Head::Atomic { at: at(4), atomic: ADD, ticket: Some(0) }, 0),
            (Head::Atomic { at: at(0), atomic: ADD, ticket: None }, 1),
        ] {
            let message = [encode(&head), vec![1; body]].concat();
            for in_place in [false, true] {
                assert!(deliver(&responder, Rank(1), &message, in_place).is_err(), "{head:?}");
            }
        }
        for last in [puts(&[57]), puts(&[8])[..15].to_vec()] {
            let message = [encode(&Head::Puts { segment: 0 }), puts(&[0]), last].concat();
            assert!(deliver(&responder, Rank(1), &message, false).is_err());
        }
        assert_eq!(contents(&whole), before);
    }

    #[test]
    fn a_damaged_message_is_refused_without_a_trace_or_stays_within_bounds() {
        let ((whole, _segment, responder), mut random) = (exposed(), fastrand::Rng::with_seed(5));
        let (mut refused, mut answered) = (0, 0);
        for _ in 0..30_000 {
            // SAFETY: the middle third is the segment, which no other thread uses.
            unsafe { ((whole.address() + 64) as *mut u8).write_bytes(0, 64) };
            let (before, mut answer) = (contents(&whole), [0u8; 48]);
            // SAFETY: the question is withdrawn before `answer` goes.
            let ticket = unsafe { responder.questions.open(Rank(1), &raw mut answer[16..32], false) };
            let (head, body) = match random.u8(..7) {
                0 => (Head::Put { at: at(40), signal: Some((at(8), ADD)) }, 16),
                1 => (Head::Get { at: at(8), bytes: 16, ticket }, 0),
                2 => (Head::Atomic { at: at(56), atomic: ADD, ticket: Some(ticket) }, 0),
                3 => (Head::Flush { ticket }, 0),
                4 => (Head::Answer { ticket }, 16),
                5 => (Head::Puts { segment: 0 }, 0),
                _ => (Head::Refusal { ticket }, 0),
            };
            let body = if matches!(head, Head::Puts { .. }) { puts(&[3, 56]) } else { vec![1; body] };
            let mut message = [encode(&head), body].concat();
            for _ in 0..random.u8(..4) {
                let (place, byte) = (random.usize(..=message.len().min(14)), random.u8(..) >> random.u8(..8));
                match random.u8(..5) {
                    0 => message.truncate(random.usize(..=message.len())),
                    1 => message.extend(vec![1; random.usize(..80)]),
                    2 => drop(message.splice(place..place, vec![0xff; random.usize(..10)])),
                    _ => message.get_mut(place).into_iter().for_each(|old| *old = byte),
                }
            }
            let from = Rank(1 + u32::from(random.u8(..8) == 0));
            let outcome = deliver(&responder, from, &message, random.bool());
            responder.questions.withdraw(ticket);
            let after = contents(&whole);
            assert!(after[..64] == before[..64] && after[128..] == before[128..], "{message:?}");
            assert!(answer[..16] == [0; 16] && answer[32..] == [0; 16], "{message:?}");
            assert!(answer == [0; 48] || outcome.is_ok() && from == Rank(1), "{message:?}");
            assert!(outcome.is_ok() || after == before, "{message:?}");
            (refused, answered) = (refused + u32::from(outcome.is_err()), answered + u32::from(answer != [0; 48]));
        }
        assert!(refused > 5000 && answered > 500, "{refused} refused, {answered} answered");
    }
}
