//! Which network joins each pair of ranks: a plugin, else verbs, else TCP.
//!
//! Each rank's card says what it offers, and a pair takes the first network on both cards, so its two ends agree without
//! a word. Memory that is mapped never gets here; what a node's ranks cannot map goes over their Unix socket.

use std::sync::Arc;

use super::streams::Streams;
use super::{Atomic, Location, Network, Segments, Sockets};
use crate::bootstrap::{Card, Mesh, digest};
use crate::health::{Chores, Health};
use crate::memory::Place;
use crate::settings::{self, Transport};
use crate::{Error, Rank, Result};

/// A kind of network. A pair prefers them in this order, which is also that of [`Card::networks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A net plugin.
    Plugin,
    /// InfiniBand or RoCE.
    Verbs,
    /// Sockets.
    Tcp,
}

impl Route {
    const ALL: [Self; 3] = [Self::Plugin, Self::Verbs, Self::Tcp];

    /// The route between two ranks, if they have one in common.
    #[inline]
    pub fn between(one: &Card, other: &Card) -> Option<Self> {
        let (ours, theirs) = (one.networks, other.networks);
        let shared = |&route: &Self| ours[route as usize] != 0 && ours[route as usize] == theirs[route as usize];
        if one.is_near(other) { Some(Self::Tcp) } else { Self::ALL.into_iter().find(shared) }
    }

    /// Its name in messages.
    pub fn name(self) -> &'static str {
        ["net plugin", "verbs", "TCP"][self as usize]
    }
}

/// A network that this process has found, and as yet has done nothing with.
pub trait Provider: Send + Sync {
    /// What it is, for people.
    fn describe(&self) -> String;
    /// Two ranks can talk if this is equal: a plugin's name, or a link layer.
    fn fabric(&self) -> &str;
    /// Starts one rank's end. It is called only if some peer is reached this way.
    fn start(&self, ends: &Ends) -> Result<Arc<dyn Backend>>;
}

/// A provider, or why there is none.
pub type Found = Result<Arc<dyn Provider>, String>;

/// What a back end is built on.
#[derive(Clone)]
pub struct Ends {
    /// The authenticated links, over which it makes its connections with [`Mesh::call`].
    pub mesh: Arc<Mesh>,
    /// The rank's health.
    pub health: Arc<Health>,
    /// What the rank has exposed.
    pub segments: Arc<Segments>,
}

/// One rank's end of a network other than sockets. Waiting callers do its [`Chores`]; it has its own thread for the rest.
pub trait Backend: Network + Chores {
    /// Answers a peer's [`Mesh::call`] whose topic is this back end's [`Route`]. It runs in the event loop.
    fn accept(&self, from: Rank, request: &[u8]) -> Result<Vec<u8>>;
    /// This rank has freed a segment.
    fn freed(&self, _segment: u32) {}
    /// Delivers what was sent, unless the world has failed. The rank then says goodbye, and drops this.
    fn drain(&self);
}

/// The networks that a rank may use, and why it may not use the others.
pub struct Offers {
    /// The plugin and verbs.
    found: [Found; 2],
    /// The setting that asks for one route alone, and that route.
    only: Option<(String, Route)>,
    /// A setting that names what is not there. It matters only to a rank that needs a network.
    mistake: Option<Error>,
}

impl Offers {
    /// Looks for networks, as far as `transport` and the settings allow.
    pub fn find(transport: Transport, place: &Place) -> Result<Self> {
        // A broken file is refused also where no network is needed.
        crate::topology::Topology::get()?;
        let net = settings::NET.given()?;
        let named = net.as_ref().map(|name| match &*name.to_lowercase() {
            "socket" | "tcp" => Route::Tcp,
            "ib" | "verbs" => Route::Verbs,
            _ => Route::Plugin,
        });
        let only = match transport {
            Transport::Auto => named.zip(net.as_ref()).map(|(route, name)| (format!("NCCL_NET={name}"), route)),
            Transport::Tcp => Some(("FARSIDE_TRANSPORT=tcp".into(), Route::Tcp)),
            Transport::Verbs => Some(("FARSIDE_TRANSPORT=verbs".into(), Route::Verbs)),
            Transport::Plugin => Some(("FARSIDE_TRANSPORT=plugin".into(), Route::Plugin)),
        };
        let look = |route| match (&only, route) {
            (Some((setting, only)), _) if *only != route => Ok(Err(format!("{setting} rules it out"))),
            (_, Route::Verbs) if settings::IB_DISABLE.get()? => Ok(Err("NCCL_IB_DISABLE is set".into())),
            (_, Route::Verbs) => super::verbs::find(place),
            _ => super::plugin::find(place, net.as_deref().filter(|_| named == Some(Route::Plugin))),
        };
        let found = [Route::Plugin, Route::Verbs].map(look);
        let mistake = found.iter().find_map(|found| found.as_ref().err().cloned());
        Ok(Self { found: found.map(|found| found.unwrap_or_else(|error| Err(error.to_string()))), only, mistake })
    }

    /// For [`Card::networks`].
    pub fn summary(&self) -> [u16; 3] {
        let fabric = |found: &Found| found.as_ref().map_or(0, |found| (digest(&found.fabric()) as u16).max(1));
        let tcp = self.only.as_ref().is_none_or(|(_, only)| *only == Route::Tcp);
        [fabric(&self.found[0]), fabric(&self.found[1]), tcp.into()]
    }

    /// Each route, and what serves it or why nothing does.
    pub fn list(&self) -> impl Iterator<Item = (Route, Result<String, String>)> {
        Route::ALL.into_iter().map(|route| match (self.found.get(route as usize), &self.only) {
            (Some(found), _) => (route, found.as_ref().map(|found| found.describe()).map_err(String::clone)),
            (None, Some((setting, only))) if *only != route => (route, Err(format!("{setting} rules it out"))),
            (None, _) => (route, Ok("sockets".into())),
        })
    }

    /// The route to a rank like this one on another node. Fails if a setting asks for one that is not there.
    pub fn first(&self) -> Result<Route> {
        self.mistake.clone().map_or(Ok(()), Err)?;
        let first = self.list().find_map(|(route, found)| found.ok().and(Some(route)));
        first.ok_or_else(|| {
            let (setting, route) = self.only.as_ref().expect("only a setting rules out TCP");
            let why = self.found[*route as usize].as_ref().err().map_or("", String::as_str);
            let is_a_name = *route == Route::Plugin && setting.starts_with("NCCL_NET");
            let others = if is_a_name { " set it to Socket or IB," } else { "" };
            let name = route.name();
            Error::Usage(format!("{setting} asks for {name}, but {why}: mend that,{others} or unset the variable"))
        })
    }

    /// Why `route` is taken and none before it.
    fn reason(&self, route: Route) -> String {
        let passed = self.list().take(route as usize).map(|(other, found)| {
            format!("no {}: {}", other.name(), found.err().as_deref().unwrap_or("those ranks lack it, or have another"))
        });
        match (&self.only, route) {
            (Some((setting, _)), _) => format!("{setting} asks for it"),
            (None, Route::Plugin) => "it is installed".into(),
            (None, _) => format!("there is {}", passed.collect::<Vec<_>>().join("; and ")),
        }
    }
}

/// Sends each operation down its pair's route.
pub struct Router {
    /// Before the back ends, so that peers have the goodbye when their connections end.
    sockets: Sockets,
    backends: Arc<Backends>,
    mesh: Arc<Mesh>,
}

/// Those that some peer is reached by.
struct Backends {
    started: [Option<Arc<dyn Backend>>; 2],
    /// If some peer is reached by TCP. A look at the sockets costs a system call, which other waits are spared.
    mesh: Option<Arc<Mesh>>,
    streams: Streams,
}

impl Router {
    /// Starts the networks that the world's cards call for. A failure is told to the peers.
    pub fn start(offers: &Offers, sockets: Sockets, ends: Ends) -> Result<Self> {
        let backends =
            Arc::new(Backends::start(offers, &sockets, &ends).inspect_err(|error| ends.health.fail(error.clone()))?);
        if backends.mesh.is_some() || backends.each().next().is_some() {
            ends.health.set_chores(Arc::downgrade(&backends) as _);
        }
        let weak = Arc::downgrade(&backends);
        ends.mesh.answer_calls(Box::new(move |from, topic, request| {
            let answer = weak.upgrade().and_then(|backends| match backends.started.get(topic as usize) {
                Some(backend) => Some(backend.as_ref()?.accept(from, request)),
                None => Some(backends.streams.accept()),
            });
            answer.unwrap_or_else(|| Err(Error::Usage("it calls on a network that is not in use".into())))
        }));
        let weak = Arc::downgrade(&backends);
        ends.segments
            .on_free(Box::new(move |id| weak.upgrade().iter().flat_map(|it| it.each()).for_each(|it| it.freed(id))));
        Ok(Self { sockets, backends, mesh: ends.mesh })
    }

    #[inline]
    fn backend(&self, rank: Rank) -> Option<&dyn Backend> {
        self.backends.each().next()?;
        let route = Route::between(self.mesh.card(), &self.mesh.table()[rank.index()])?;
        self.backends.started.get(route as usize)?.as_deref()
    }

    #[inline]
    fn to(&self, rank: Rank) -> &dyn Network {
        self.backend(rank).map_or(&self.sockets, |backend| backend)
    }
}

impl Backends {
    fn start(offers: &Offers, sockets: &Sockets, ends: &Ends) -> Result<Self> {
        let (me, mut counts) = (ends.mesh.card(), [0usize; 3]);
        for peer in ends.mesh.table().iter().filter(|peer| peer.rank != me.rank && !peer.is_near(me)) {
            let Some(route) = Route::between(me, peer) else {
                offers.first()?;
                let lacks = offers
                    .list()
                    .map(|(route, found)| format!("{}: {}", route.name(), found.unwrap_or_else(|why| why)));
                return Err(Error::Usage(format!(
                    "{me} and {peer} have no network in common (here, {}): compare `farside info` on both hosts, and \
                     give all ranks the same FARSIDE_TRANSPORT and NCCL_NET",
                    lacks.collect::<Vec<_>>().join("; ")
                )));
            };
            counts[route as usize] += 1;
        }
        if counts != [0; 3] {
            offers.first()?;
        }
        let mut started = [None, None];
        for (route, found) in offers.list().filter(|&(route, _)| counts[route as usize] > 0) {
            let (rank, count, name) = (me.rank, counts[route as usize], route.name());
            let what =
                if route == Route::Tcp { format!("from {}", me.address.ip()) } else { found.unwrap_or_default() };
            tracing::info!("rank {rank} reaches {count} more by {name} ({what}), because {}", offers.reason(route));
            if let Some(Ok(provider)) = offers.found.get(route as usize) {
                started[route as usize] = Some(provider.start(ends)?);
            }
        }
        Ok(Self {
            started,
            mesh: (counts[Route::Tcp as usize] > 0).then(|| ends.mesh.clone()),
            streams: Streams::new(sockets)?,
        })
    }

    #[inline]
    fn each(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.started.iter().flatten()
    }
}

impl Chores for Backends {
    fn poll(&self) -> bool {
        self.each().fold(self.mesh.as_ref().is_some_and(|mesh| mesh.poll()), |busy, backend| backend.poll() | busy)
    }

    fn hand_back(&self) {
        self.mesh.iter().for_each(|mesh| mesh.hand_back());
        self.each().for_each(|backend| backend.hand_back());
    }
}

impl Network for Router {
    fn put(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        self.to(to).put(to, at, data, signal)
    }

    fn get(&self, from: Rank, at: Location, data: &mut [u8]) -> Result<()> {
        self.to(from).get(from, at, data)
    }

    fn atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<u64> {
        self.to(to).atomic(to, at, atomic)
    }

    fn post_atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()> {
        self.to(to).post_atomic(to, at, atomic)
    }

    fn post_atomic_ahead(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()> {
        self.to(to).post_atomic_ahead(to, at, atomic)
    }

    fn put_ahead(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        self.to(to).put_ahead(to, at, data, signal)
    }

    unsafe fn put_lent(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        let by_tcp = self.backend(to).is_none() && !self.sockets.is_near(to);
        // SAFETY: the caller's promise.
        unsafe {
            if by_tcp && self.backends.streams.put(to, at, data, signal)? {
                return Ok(());
            }
            self.to(to).put_lent(to, at, data, signal)
        }
    }

    fn push(&self) {
        self.sockets.push();
        self.backends.each().for_each(|backend| backend.push());
    }

    unsafe fn start_get(&self, from: Rank, at: Location, data: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.to(from).start_get(from, at, data) }
    }

    unsafe fn start_atomic(&self, to: Rank, at: Location, atomic: Atomic, old: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.to(to).start_atomic(to, at, atomic, old) }
    }

    fn flush(&self, ranks: &[Rank]) -> Result<()> {
        let Some(&first) = ranks.first() else { return Ok(()) };
        self.mesh.origin.check()?;
        let alike = |rank: &Rank| std::ptr::addr_eq(self.to(*rank), self.to(first));
        if ranks.iter().all(alike) {
            return self.backends.streams.flush(ranks).and(self.to(first).flush(ranks));
        }
        let (these, others): (Vec<_>, Vec<_>) = ranks.iter().copied().partition(alike);
        self.flush(&these).and(self.flush(&others))
    }

    fn is_near(&self, rank: Rank) -> bool {
        self.to(rank).is_near(rank)
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.backends.each().for_each(|backend| backend.drain());
    }
}
