//! One rank's connections to the others: it joins, passes letters, spreads failures and says goodbye.
//!
//! The tree that the rendezvous built stays, and a ring joins the ranks in their order, so every rank is watched by two
//! others at least. Other links are made on first use, or to get past a rank that has left or is stopped.

mod calls;
mod herald;
mod mend;
mod porter;
mod progress;
mod shifts;
mod standby;

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::porter::Porter;
use super::id::{Contents, Keeper};
use super::link::{Callee, Landing, Link};
use super::message::{Card, Message, encode};
use super::switchboard::{End, Operator, Switchboard};
use super::{Origin, UniqueId, interface, process, rendezvous, spawn};
use crate::health::Health;
use crate::{Error, Rank, Result, settings};

/// How often a wait looks at what does not wake it.
const GLANCE: Duration = Duration::from_millis(50);

/// So many calls fit in the queue of a listener. In a larger world the further ranks call this far apart, because a
/// call that finds the queue full waits for seconds.
const CROWD: (usize, Duration) = (1024, Duration::from_micros(50));

/// What a higher layer does in the rank's event loop.
pub trait Service: Send + Sync {
    /// Handles a frame from [`Link::send_data`]. An error ends the link and fails the world.
    fn serve(&self, from: Rank, link: &Link, frame: &[u8]) -> Result<()>;
    /// Takes a large frame of `length` by its `start`, if its body can go straight to its place.
    fn land(&self, from: Rank, start: &[u8], length: usize) -> Result<Option<Box<dyn Landing>>>;
}

/// Takes a letter and its sender, in the event loop. An error ends the link and fails the world.
type Listener = Box<dyn Fn(Rank, &[u8]) -> Result<()> + Send + Sync>;

/// How a rank joins.
pub struct Joining<'a> {
    /// Who it is.
    pub card: Card,
    /// The number of ranks.
    pub size: usize,
    /// How long to wait for them.
    pub timeout: Duration,
    /// Whether the thread must wake now and then to look for a kernel's fault.
    pub has_kernels: bool,
    /// Asked now and then for a reason to give up.
    pub hopeless: &'a dyn Fn() -> Option<Error>,
}

/// A message between two ranks. Only those on one node can pass a descriptor.
pub struct Letter {
    /// What it says.
    pub bytes: Vec<u8>,
    /// What it encloses.
    pub descriptor: Option<OwnedFd>,
}

/// Two ranks that call each other at once have two links. Each sends on the first that it knew of.
#[derive(Default)]
struct Peer {
    route: Option<Arc<Link>>,
    open_links: usize,
    /// Why its links end.
    fate: Option<Fate>,
    /// What it has said that it exits with.
    status: Option<u8>,
}

#[derive(Clone)]
enum Fate {
    Left,
    /// It no longer listens: it has left or died.
    Absent,
    Died(Error),
}

/// A rank's end of a world of several.
pub struct Mesh {
    card: Card,
    size: usize,
    health: Arc<Health>,
    board: Arc<Switchboard>,
    table: OnceLock<Arc<[Card]>>,
    peers: Mutex<HashMap<Rank, Peer>>,
    /// The peers' routes, for looking up without a lock. None changes once it is set.
    routes: Box<[OnceLock<Arc<Link>>]>,
    mail: Mutex<HashMap<(Rank, u64), VecDeque<Letter>>>,
    /// The ranks that somebody is known to have called in vain.
    refusing: Mutex<HashSet<Rank>>,
    /// The failure as peers are told it.
    news: OnceLock<Error>,
    /// Why the last call to the rendezvous came to nothing.
    unanswered: Mutex<Option<End>>,
    listener: OnceLock<(u64, Listener)>,
    answerer: OnceLock<calls::Answerer>,
    shifts: shifts::Shifts,
    /// The process that joined.
    pub origin: Origin,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Mesh {
    /// Meets the other ranks.
    pub fn join(id: &UniqueId, joining: Joining, health: Arc<Health>, service: Arc<dyn Service>) -> Result<Arc<Self>> {
        let Joining { mut card, size, timeout, has_kernels, hopeless } = joining;
        let id = id.contents();
        if id.keeper == Keeper::Nobody {
            return Err(Error::Argument(format!("the unique id is for a world of one, not of {size}")));
        }
        process::make_room(size);
        let ip = interface::towards(id.address.ip())?;
        if id.keeper == Keeper::RankZero && card.rank == Rank(0) {
            let ip = if id.everywhere { interface::any(id.address.ip()) } else { id.address.ip() };
            rendezvous::start((ip, id.address.port()).into(), id.secret)?;
        }
        let (mut operator, address) = Operator::listen((ip, 0).into(), id.secret, card.name, card.rank)?;
        (card.address, operator.expected) = (address, size);
        let board = operator.board.clone();
        let (table, peers, mail, refusing, news, unanswered, thread) = Default::default();
        let (shifts, origin) = (shifts::Shifts::new()?, Origin::here());
        let mesh = Arc::new(Self {
            card,
            size,
            health,
            board,
            table,
            peers,
            routes: Rank::all(size).map(|_| OnceLock::new()).collect(),
            mail,
            refusing,
            news,
            unanswered,
            listener: OnceLock::new(),
            answerer: OnceLock::new(),
            shifts,
            origin,
            thread,
        });
        let weak = Arc::downgrade(&mesh);
        mesh.health.on_failure(move |error| weak.upgrade().iter().for_each(|mesh| mesh.spread(error)));
        let progress = progress::Progress::new(mesh.clone(), service, id.address, has_kernels);
        *mesh.shifts.work.lock() = Some((operator, progress, standby::Standby::new(Instant::now())));
        let theirs = mesh.clone();
        let thread = spawn("farside", move || {
            if catch_unwind(AssertUnwindSafe(|| theirs.shifts.run(theirs.board.events()))).is_err() {
                theirs.health.fail(Error::System("the progress thread panicked: please report this".into()));
            }
        });
        *mesh.thread.lock() = Some(thread.inspect_err(|_| *mesh.shifts.work.lock() = None)?);
        if let Err(error) = mesh.meet(&id, timeout, hopeless).and_then(|()| mesh.join_ring()) {
            mesh.health.fail(error.clone());
            mesh.close();
            if matches!(error, Error::Usage(_)) && mesh.news.get() == Some(&error) {
                rendezvous::linger(id.address, id.secret);
            }
            return Err(error);
        }
        Ok(mesh)
    }

    fn meet(&self, id: &Contents, timeout: Duration, hopeless: &dyn Fn() -> Option<Error>) -> Result<()> {
        let (start, address, lasting) = (Instant::now(), id.address, id.keeper == Keeper::Launcher);
        std::thread::sleep(CROWD.1 * self.card.rank.0.saturating_sub(CROWD.0 as u32));
        let is_crowded = |cause: &std::io::Error| self.size > CROWD.0 && cause.kind() == std::io::ErrorKind::TimedOut;
        let cause = loop {
            self.health.check()?;
            let end = match self.board.dial(Callee { rank: None, name: 0, address: Some(address) }) {
                Err(cause) => End::Lost(cause),
                Ok(link) => {
                    link.say(&Message::Register { card: self.card.clone(), size: self.size, timeout, lasting });
                    let called = Instant::now();
                    let outcome = self.health.sleep_until(GLANCE, || {
                        // The rendezvous keeps the time, because it knows who is missing.
                        let silent = called.elapsed() > timeout + Duration::from_secs(2);
                        let silent = silent.then(|| End::Lost(std::io::ErrorKind::TimedOut.into()));
                        if self.table.get().is_some() {
                            return Some(None);
                        }
                        hopeless().into_iter().for_each(|error| self.relay(error));
                        self.unanswered.lock().take().or(silent).map(Some)
                    });
                    let Some(end) = outcome? else { return Ok(()) };
                    end
                }
            };
            match end {
                End::Lost(cause)
                    if (id.keeper == Keeper::RankZero || is_crowded(&cause)) && start.elapsed() < timeout =>
                {
                    std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), GLANCE));
                }
                End::Lost(cause) => break cause,
                _ => {
                    return Err(Error::Usage(format!(
                        "what listens at {address} does not share this job's secret: another job or program has \
                         that port, or FARSIDE_TOKEN differs between ranks"
                    )));
                }
            }
        };
        Err(match id.keeper {
            Keeper::RankZero => Error::Timeout(format!(
                "rank 0 did not open the rendezvous at {address} within {timeout:?} ({cause}): check that it starts \
                 on that host, or raise FARSIDE_BOOTSTRAP_TIMEOUT"
            )),
            _ if End::is_closed(&cause) => Error::Remote(format!(
                "the rendezvous at {address} is closed: its unique id has been used, or the process that made it exited"
            )),
            _ => Error::Remote(format!(
                "cannot reach the rendezvous at {address}: {cause}: set {} to an interface that all hosts share",
                settings::SOCKET_IFNAME.entry.names[0]
            )),
        })
    }

    /// Only the higher rank of a pair calls, so that they get one link.
    fn join_ring(&self) -> Result<()> {
        let me = self.card.rank.0;
        let lower = me.checked_sub(1).into_iter().chain((me as usize + 1 == self.size).then_some(0));
        lower.map(Rank).try_for_each(|rank| self.route(rank).map(drop))
    }

    /// This rank's card.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Every rank's card, in order.
    pub fn table(&self) -> &Arc<[Card]> {
        self.table.get().expect("set before `join` returns")
    }

    /// The link on which to send to `rank`, made if need be. None if nothing listens there any more.
    #[inline]
    pub fn route(&self, rank: Rank) -> Result<Option<&Arc<Link>>> {
        self.routes[rank.index()].get().map_or_else(|| self.first_route(rank), |link| Ok(Some(link)))
    }

    #[cold]
    fn first_route(&self, rank: Rank) -> Result<Option<&Arc<Link>>> {
        let link = self.route_to(&self.table()[rank.index()])?;
        Ok(link.map(|link| self.routes[rank.index()].get_or_init(|| link)))
    }

    fn route_to(&self, card: &Card) -> Result<Option<Arc<Link>>> {
        let mut peers = self.peers.lock();
        let peer = peers.entry(card.rank).or_default();
        if peer.route.is_none() && peer.fate.is_none() {
            match self.board.dial(self.callee(card)) {
                Ok(link) => (peer.route, peer.open_links) = (Some(link), peer.open_links + 1),
                Err(cause) if End::is_closed(&cause) => {
                    peer.fate = Some(Fate::Absent);
                    drop(peers);
                    if !card.is_near(&self.card) && self.table.get().is_some() {
                        self.refused(self.card.rank, card.rank);
                    }
                    return Ok(None);
                }
                Err(cause) => return Err(self.unreachable(card, &cause)),
            }
        }
        Ok(peer.route.clone())
    }

    fn callee(&self, card: &Card) -> Callee {
        Callee { rank: Some(card.rank), name: card.name, address: (!card.is_near(&self.card)).then_some(card.address) }
    }

    /// Passes on that a call was refused. A rank that has left never hears of it; one behind a firewall does.
    fn refused(&self, caller: Rank, callee: Rank) {
        if callee == self.card.rank {
            let (me, card) = (&self.card, self.table.get().and_then(|table| table.get(caller.index())));
            let caller = card.map_or_else(|| format!("rank {caller}"), Card::to_string);
            self.relay(Error::Remote(format!(
                "{caller} cannot reach {me} at {}, which is listening: a firewall refuses the call: open the ports \
                 between these hosts, or choose another network with FARSIDE_SOCKET_IFNAME",
                me.address
            )));
        } else if self.refusing.lock().insert(callee) {
            let links = self.board.links().into_iter().filter(|link| link.peer().is_some());
            links.for_each(|link| link.say(&Message::Refused { caller, callee }));
        }
    }

    fn unreachable(&self, card: &Card, cause: &std::io::Error) -> Error {
        let advice = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "raise `ulimit -n`",
            _ => "check that host, the network and FARSIDE_SOCKET_IFNAME",
        };
        Error::Remote(format!("{} cannot reach {card} at {}: {cause}: {advice}", self.card, card.address))
    }

    fn refusal(&self, who: impl std::fmt::Display, cause: &Error) -> Error {
        Error::Remote(format!("{} refused a message from {who}: {cause}", self.card))
    }

    /// Why nothing more will come from `rank`, if that is so.
    pub fn gone(&self, rank: Rank) -> Option<Error> {
        // A peer is not gone while a link to it is open, which is quicker to see.
        if self.routes.get(rank.index()).and_then(OnceLock::get).is_some_and(|link| link.is_open()) {
            return None;
        }
        let fate = self.peers.lock().get(&rank).filter(|peer| peer.open_links == 0)?.fate.clone()?;
        Some(match fate {
            Fate::Died(error) => error,
            Fate::Absent => Error::Remote(format!("{} has left the world or exited", self.table()[rank.index()])),
            Fate::Left => Error::Remote(format!("{} has left the world", self.table()[rank.index()])),
        })
    }

    /// Whether `rank` was lost without a goodbye.
    pub fn has_died(&self, rank: Rank) -> bool {
        self.peers.lock().get(&rank).is_some_and(|peer| matches!(peer.fate, Some(Fate::Died(_))))
    }

    /// Whether [`receive`](Self::receive) would give a letter at once.
    pub fn has_letter(&self, from: Rank, channel: u64) -> bool {
        self.mail.lock().contains_key(&(from, channel))
    }

    /// Sends a letter, also after the world has failed. Letters to one rank keep their order.
    pub fn send(&self, to: Rank, channel: u64, bytes: &[u8], descriptor: Option<OwnedFd>) -> Result<()> {
        let head = encode(&Message::Mail { channel, with_descriptor: descriptor.is_some() });
        self.route(to)?.map_or(Ok(()), |link| link.send(&head, bytes, descriptor))
    }

    /// Waits for the next letter from a rank on a channel, until that rank is gone or `health` fails.
    pub fn receive(&self, from: Rank, channel: u64, health: &Health) -> Result<Letter> {
        let (start, mut gone_since) = (Instant::now(), None);
        // Only this world's health is rung when a letter comes.
        let period = if std::ptr::eq(health, &*self.health) { GLANCE } else { Duration::from_micros(200) };
        health.sleep_until(period, || {
            let gone = self.gone(from);
            let mut mail = self.mail.lock();
            if let Some(letters) = mail.get_mut(&(from, channel)) {
                let letter = letters.pop_front();
                if letters.is_empty() {
                    mail.remove(&(from, channel));
                }
                return letter.map(Ok);
            }
            drop(mail);
            match gone {
                // It may have left because of a failure that is still on its way here, and says more.
                Some(gone) => (gone_since.get_or_insert_with(Instant::now).elapsed() >= GLANCE).then_some(Err(gone)),
                // A sender that is late may have left, which only a link to it would show.
                None => (start.elapsed() >= GLANCE).then(|| self.route(from).err())?.map(Err),
            }
        })?
    }

    /// Lets peers add `status` to their report of this process's end.
    pub fn announce_exit(&self, status: u8) {
        let links = if self.origin.is_here() { self.board.links() } else { Vec::new() };
        links.iter().filter(|link| link.peer().is_some()).for_each(|link| link.say(&Message::Exiting(status)));
    }

    /// The ranks that this one has a link to.
    pub fn linked(&self) -> HashSet<Rank> {
        let links = if self.origin.is_here() { self.board.links() } else { Vec::new() };
        let counts = |peer: &Rank| peer.index() < self.size && self.peers.lock().contains_key(peer);
        links.iter().filter_map(|link| link.peer()).filter(counts).collect()
    }

    /// Has the letters of one channel given to `listener` as they come.
    pub fn listen(&self, channel: u64, listener: impl Fn(Rank, &[u8]) -> Result<()> + Send + Sync + 'static) {
        _ = self.listener.set((channel, Box::new(listener)));
    }

    /// Fails the world with an error that already says whose it is.
    fn relay(&self, error: Error) {
        _ = self.news.set(error.clone());
        self.health.fail(error);
    }

    fn spread(&self, error: &Error) {
        if !self.origin.is_here() {
            return;
        }
        let news = self.news.get_or_init(|| Error::Remote(format!("{} failed: {error}", self.card)));
        self.board.links().iter().for_each(|link| link.say(&Message::Failed(news.clone())));
        // For the herald, even if no peer answers.
        self.board.wake();
    }

    /// Delivers what is queued, unless the world has failed, says goodbye and stops the thread.
    pub fn close(&self) {
        // In a forked child the thread does not exist, and its share of this keeps everything as it is.
        if !self.origin.is_here() {
            return;
        }
        self.shifts.close();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != std::thread::current().id()) {
            _ = thread.join();
        }
    }
}
