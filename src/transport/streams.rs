//! Spreads kernels' large transfers over several TCP connections, each with a thread at either end: one thread moves only
//! about 2 GB/s through a socket. The threads start with the first such transfer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::protocol::{Head, PIECE, Responder};
use super::wire::Wire;
use super::{Atomic, Location, Network, Route, Sockets};
use crate::bootstrap::{Haste, LARGE, Link, Mesh, Porter, decode, encode};
use crate::health::Health;
use crate::memory::Mapping;
use crate::{Error, Rank, Result, settings};

/// Further peers keep to their one link.
const MAX_PEERS: usize = 32;

/// One rank's porters, and their links.
pub struct Streams {
    mesh: Arc<Mesh>,
    responder: Arc<Responder>,
    health: Arc<Health>,
    count: usize,
    porters: OnceLock<Result<Vec<Porter>>>,
    /// For each peer, a link of each porter; none if either rank has no cores to spare.
    links: Mutex<HashMap<Rank, Arc<[Lane]>>>,
    turn: AtomicUsize,
}

/// One porter's link to a peer, how many puts it was given, and how many of them are known to have arrived.
struct Lane {
    link: Arc<Link>,
    given: AtomicU64,
    arrived: AtomicU64,
}

/// That link, to ask questions on.
struct Stream<'a>(&'a Streams, &'a Porter, &'a Arc<Link>);

impl Streams {
    pub fn new(Sockets { mesh, responder, health }: &Sockets) -> Result<Self> {
        let here = mesh.table().iter().filter(|card| card.machine == mesh.card().machine).count();
        // SAFETY: it has no preconditions.
        let share = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize / here;
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(share);
        // The program and the proxy keep a core each, and more threads than half of the rest only slow each other.
        let spare = (cores.saturating_sub(2) / 2).min(4);
        let count = settings::SOCKET_THREADS.given()?.flatten().map_or(spare, |count| count.min(16) as usize);
        let (mesh, responder, health, (porters, links, turn)) =
            (mesh.clone(), responder.clone(), health.clone(), Default::default());
        Ok(Self { mesh, responder, health, count, porters, links, turn })
    }

    fn porters(&self) -> Result<&[Porter]> {
        let start = || (0..self.count).map(|_| Porter::start(&self.mesh, self.responder.clone())).collect();
        self.porters.get_or_init(start).as_deref().map_err(Error::clone)
    }

    /// Answers a peer that asks where the porters listen.
    pub fn accept(&self) -> Result<Vec<u8>> {
        Ok(encode(&self.porters()?.iter().map(|porter| porter.address).collect::<Vec<_>>()))
    }

    fn links_to(&self, rank: Rank) -> Result<Arc<[Lane]>> {
        let mut links = self.links.lock();
        if !links.contains_key(&rank) && links.len() < MAX_PEERS {
            let answer = self.mesh.call(rank, Route::Tcp as u8, &[])?;
            let theirs: Vec<SocketAddr> = answer.map_or(Ok(Vec::new()), |bytes| decode(&bytes).map(|(all, _)| all))?;
            let pairs = self.porters()?.iter().zip(theirs.iter().cycle());
            let lane = |link| Lane { link, given: 0.into(), arrived: 0.into() };
            let lanes = pairs.map(|(porter, &address)| porter.dial(rank, address).map(lane));
            links.insert(rank, lanes.collect::<Result<_>>()?);
        }
        Ok(links.get(&rank).cloned().unwrap_or_default())
    }

    /// As [`Network::put_lent`]. False if it has left the put to the pair's own link.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn put(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<bool> {
        let (address, bytes) = (data.as_ptr() as usize, data.len());
        let suits = self.count > 0 && (LARGE..=PIECE).contains(&bytes);
        let Some(mapping) = suits.then(|| Mapping::holding(address, bytes)).flatten() else { return Ok(false) };
        // The caller takes its share, after the porters'.
        let (links, index) = (self.links_to(to)?, self.turn.fetch_add(1, Relaxed) % (self.count + 1));
        let Some(Lane { link, given, .. }) = links.get(index) else { return Ok(false) };
        let link = link.clone();
        // SAFETY: the mapping keeps the bytes in place.
        self.porters()?[index].give(move || unsafe {
            let data = std::slice::from_raw_parts(address as *const u8, bytes);
            link.lend_data(&Head::Put { at, signal }, data, Some(mapping), Haste::Now).map(drop)
        });
        // Pairs with the load in `flush`, whose question then follows the put.
        given.fetch_add(1, Release);
        Ok(true)
    }

    /// Waits until all puts to these ranks have arrived. A link that has had none since costs no round trip.
    pub fn flush(&self, ranks: &[Rank]) -> Result<()> {
        let Some(Ok(porters)) = self.porters.get() else { return Ok(()) };
        let flush = |rank: &Rank| {
            let lanes = self.links.lock().get(rank).cloned().unwrap_or_default();
            porters.iter().zip(&*lanes).try_for_each(|(porter, Lane { link, given, arrived })| {
                let given = given.load(Acquire);
                // Pairs with the store below, which another thread may have made.
                if arrived.load(Acquire) < given {
                    Stream(self, porter, link).flush(&[*rank])?;
                    arrived.fetch_max(given, Release);
                }
                Ok(())
            })
        };
        // Every rank is seen to, even after an error, so that nothing stays under way.
        ranks.iter().map(flush).fold(Ok(()), Result::and)
    }
}

/// Only for questions without a body.
impl Wire for Stream<'_> {
    fn parts(&self) -> (&Mesh, &Health, &Responder) {
        (&self.0.mesh, &self.0.health, &self.0.responder)
    }

    fn send(&self, _: Rank, &head: &Head, _: &[u8], haste: Haste) -> Result<()> {
        let link = self.2.clone();
        self.1.give(move || link.send_data(&head, &[], haste));
        self.0.health.check()
    }

    fn release(&self) {}

    fn recall(&self, _: Rank) {}
}
