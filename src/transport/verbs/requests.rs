//! What a NIC cannot do alone, as messages that the owner's CPU applies. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::transport::protocol::{Body, Head, Responder};
use crate::transport::{Atomic, Location, Segments};
use crate::{Error, Rank, Result};

/// The most bytes in a message.
pub const MESSAGE: usize = 256;
/// The most data that a message holds itself.
pub const SMALL: usize = MESSAGE - 64;
/// The size of a connection's depot: a buffer at the target, through which memory is reached that the NIC cannot reach.
pub const DEPOT: usize = 512 << 10;

/// The head of a message to the owner.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    /// The data is that many bytes in the depot, else the body.
    Put { at: Location, in_depot: Option<usize>, signal: Option<(Location, Atomic)> },
    /// Answered, with the data if it is small, else once it is in the depot.
    Get { at: Location, bytes: usize },
    /// Answered with the old value, if that is to be fetched.
    Atomic { at: Location, atomic: Atomic, fetch: bool },
    /// Answered.
    Flush,
    /// Answered with a [`Key`], which holds until it is given back, even if the segment is freed.
    Key { segment: u32 },
    /// Gives a key back.
    Release { segment: u32 },
}

/// None if the segment has been freed.
pub type Answer = Option<Vec<u8>>;

/// Where a peer's NIC finds some memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Key {
    pub address: u64,
    pub key: u32,
    pub reach: Reach,
}

/// What a key opens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    /// A segment in host memory, and whether the NIC's atomics on it are atomic against the CPU's.
    Host { atomics: bool },
    /// A segment in GPU memory.
    Gpu,
    /// The depot.
    Depot,
}

/// Applies requests to what a rank has exposed, as those of other networks are.
pub struct Owner(Responder);

impl Owner {
    pub fn new(rank: Rank, segments: Arc<Segments>) -> Self {
        Self(Responder::new(rank, segments))
    }

    /// Gives the answer, if one is due. A request that is out of range is an error, and touches no memory.
    pub fn apply(&self, from: Rank, request: Request, body: &[u8], depot: &mut [u8]) -> Result<Option<Answer>> {
        let (room, ticket, mut answer) = (depot.len(), 0, None);
        let too_long = |bytes| Error::Usage(format!("it moves {bytes} bytes through a buffer of {room}"));
        let (head, body, depot) = match request {
            Request::Put { at, in_depot, signal } => {
                let data = in_depot.map_or(Ok(body), |bytes| depot.get(..bytes).ok_or_else(|| too_long(bytes)))?;
                (Head::Put { at, signal }, data, None)
            }
            Request::Get { at, bytes } => {
                let place = (bytes > SMALL).then(|| depot.get_mut(..bytes).ok_or_else(|| too_long(bytes)));
                (Head::Get { at, bytes, ticket }, body, place.transpose()?)
            }
            Request::Atomic { at, atomic, fetch } => {
                (Head::Atomic { at, atomic, ticket: fetch.then_some(ticket) }, body, None)
            }
            Request::Flush => (Head::Flush { ticket }, body, None),
            Request::Key { .. } | Request::Release { .. } => return Ok(None),
        };
        self.0.apply(from, head, body, |head, (Body::Passing(data) | Body::Exposed(data, _))| {
            answer = Some(match (head, depot) {
                (Head::Refusal { .. }, _) => None,
                (_, None) => Some(data.to_vec()),
                (_, Some(depot)) => {
                    depot.copy_from_slice(data);
                    Some(Vec::new())
                }
            });
            Ok(())
        })?;
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::{decode, encode};
    use crate::memory::{Place, Region};
    use crate::transport::{Exposed, Rmw, Width};

    #[test]
    fn the_longest_head_leaves_room_for_small_data() {
        let at = Location { segment: u32::MAX, offset: usize::MAX };
        let signal = Some((at, Atomic::compare_swap(Width::W64, u64::MAX, u64::MAX)));
        assert!(encode(&Request::Put { at, in_depot: None, signal }).len() + SMALL <= MESSAGE);
    }

    #[test]
    fn answers_hold_small_data_leave_the_rest_in_the_depot_and_tell_of_a_freed_segment() {
        let (region, segments) = (Region::new(&Place::Host, 1024).unwrap(), Arc::new(Segments::default()));
        let exposed = Exposed::new(segments.propose_id() as u32, Rank(0), 1, region, Vec::new());
        let segment = segments.insert(exposed, [Rank(0)].into());
        let (owner, at) = (Owner::new(Rank(0), segments), Location { segment: 0, offset: 8 });
        let apply = |request, depot: &mut [u8]| owner.apply(Rank(1), request, &[], depot).unwrap();
        assert_eq!(apply(Request::Put { at, in_depot: Some(500), signal: None }, &mut [7; 600]), None);
        let add = |fetch| Request::Atomic { at, atomic: Atomic::new(Rmw::Add, Width::W32, 1), fetch };
        assert_eq!(apply(add(false), &mut []), None);
        assert_eq!(apply(add(true), &mut []), Some(Some(0x0707_0708u32.to_le_bytes().into())));
        assert_eq!(apply(Request::Get { at, bytes: 2 }, &mut []), Some(Some(vec![9, 7])));
        let mut depot = [1; 600];
        assert_eq!(apply(Request::Get { at, bytes: 501 }, &mut depot), Some(Some(Vec::new())));
        assert_eq!((depot[0], &depot[499..502]), (9, &[7, 0, 1][..]));
        assert_eq!(apply(Request::Flush, &mut []), Some(Some(Vec::new())));
        drop(segment);
        assert_eq!(apply(Request::Get { at, bytes: 501 }, &mut depot), Some(None));
        assert_eq!(apply(add(false), &mut []), None);
    }

    #[test]
    fn damaged_requests_stay_within_the_segment() {
        let (whole, segments) = (Region::new(&Place::Host, 3 * 256).unwrap(), Arc::new(Segments::default()));
        let middle = Region::borrowed(&Place::Host, whole.address() + 256, 256).unwrap();
        let exposed = Exposed::new(segments.propose_id() as u32, Rank(0), 1, middle, Vec::new());
        let _segment = segments.insert(exposed, [Rank(0)].into());
        let (owner, mut random) = (Owner::new(Rank(0), segments), fastrand::Rng::with_seed(5));
        let (at, atomic) = (Location { segment: 0, offset: 48 }, Atomic::compare_swap(Width::W64, 0, 1));
        let requests = [
            Request::Put { at, in_depot: None, signal: Some((at, atomic)) },
            Request::Put { at, in_depot: Some(200), signal: None },
            Request::Get { at, bytes: 200 },
            Request::Atomic { at, atomic, fetch: true },
        ];
        let refused = requests.iter().cycle().take(20_000).filter(|request| {
            let mut message = [encode(request), vec![1; 200]].concat();
            (0..random.u8(..4)).for_each(|_| message[random.usize(..12)] = random.u8(..) >> random.u8(..8));
            decode(&message).and_then(|(request, body)| owner.apply(Rank(1), request, body, &mut [1; 300])).is_err()
        });
        assert!((1000..19_000).contains(&refused.count()));
        // SAFETY: the region is host memory that no other thread uses.
        let contents = unsafe { std::slice::from_raw_parts(whole.address() as *const u8, whole.len()) };
        assert_eq!(contents.chunks(256).map(|third| third != [0; 256]).collect::<Vec<_>>(), [false, true, false]);
    }
}
