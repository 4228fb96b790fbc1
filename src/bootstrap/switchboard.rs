//! The event loop of a rank or a rendezvous: it accepts and makes connections, drops strangers and delivers frames.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Registry, Token, Waker, unix::SourceFd};
use nix::errno::Errno;
use nix::sys::socket::{self, Backlog, SockFlag, setsockopt, sockopt};
use parking_lot::Mutex;

use super::handshake::{Handshake, Secret};
use super::link::{Callee, Incoming, Landing, Link, Read};
use super::message::{Message, decode};
use super::process::Socket;
use crate::{Error, Rank, Result, settings};

/// Beyond this many callers that have proved nothing, besides those expected, the oldest is dropped once it has had `GRACE`.
pub const MAX_UNPROVEN: usize = 128;
const GRACE: Duration = Duration::from_millis(100);
/// How often a call is made whose handshake the callee cuts short.
const CALLS: u32 = 64;
/// A link that has brought this many turns' frames in a row is read without asking first, so often between turns.
const STREAK: u32 = 4;
const GLIMPSES: u32 = 16;
/// The token of the waker and the listeners.
const DOOR: Token = Token(0);

/// Why a link has ended.
pub enum End {
    /// The other end said so.
    Goodbye,
    /// The other end does not share the secret.
    Stranger,
    /// It closed, broke, or never came about.
    Lost(io::Error),
    /// The other end sent something wrong.
    Invalid(Error),
}

impl End {
    /// Whether the other end's socket is closed, as opposed to out of reach.
    pub fn is_closed(cause: &io::Error) -> bool {
        use ErrorKind::*;
        matches!(cause.kind(), UnexpectedEof | ConnectionReset | ConnectionRefused | BrokenPipe)
    }
}

/// What is done with the links' events. No lock on sending is held during a call.
pub trait Handler {
    /// The handshake has succeeded.
    fn opened(&mut self, link: &Arc<Link>) -> Result<()>;
    /// A frame has arrived. An error ends the link.
    fn message(
        &mut self,
        link: &Arc<Link>,
        message: Message,
        body: &[u8],
        descriptors: &mut VecDeque<OwnedFd>,
    ) -> Result<()>;
    /// Where the body of a large frame of `length` should go, given the frame's `start`. None for the usual way.
    fn land(&mut self, _link: &Link, _start: &[u8], _length: usize) -> Result<Option<Box<dyn Landing>>> {
        Ok(None)
    }
    /// The last call for a link that was opened or dialled. `heard` tells whether any frame came.
    fn ended(&mut self, link: &Arc<Link>, end: End, heard: bool);
}

/// The side that any thread may use.
pub struct Switchboard {
    registry: Arc<Registry>,
    waker: Waker,
    secret: Secret,
    name: u128,
    rank: Rank,
    /// A sixth of how long a host may be silent.
    heartbeat: Duration,
    next_token: AtomicUsize,
    links: Mutex<BTreeMap<usize, Arc<Link>>>,
}

/// The side that runs the loop.
pub struct Operator {
    pub board: Arc<Switchboard>,
    /// How many members of the job may call at once. On a crowded node each can take long to answer.
    pub expected: usize,
    /// With this many links open, further callers wait in the system's queue.
    pub capacity: usize,
    poll: Poll,
    events: Events,
    listeners: Vec<Socket>,
    unproven: VecDeque<(Arc<Link>, Instant)>,
    /// Links that may have more to read.
    unfinished: Vec<usize>,
    /// The link that was last heard, and how often in a row.
    favourite: Option<(Arc<Link>, u32)>,
    glimpses: u32,
    callers_wait: bool,
    last_heartbeat: Instant,
}

fn unix_address(name: u128) -> io::Result<std::os::unix::net::SocketAddr> {
    std::os::unix::net::SocketAddr::from_abstract_name(format!("farside-{name:032x}"))
}

impl Switchboard {
    /// Calls `callee`. Frames can be sent at once; they leave after the handshake.
    pub fn dial(&self, callee: Callee) -> io::Result<Arc<Link>> {
        self.add(Some(callee), Self::connect(callee)?)
    }

    fn connect(callee: Callee) -> io::Result<Socket> {
        match callee.address {
            Some(address) => Socket::open(|| TcpStream::connect(address)),
            None => Socket::open(|| UnixStream::connect_addr(&unix_address(callee.name)?)),
        }
    }

    fn add(&self, callee: Option<Callee>, socket: Socket) -> io::Result<Arc<Link>> {
        let link = Arc::new(Link::new(self.next_token.fetch_add(1, Ordering::Relaxed), callee, self.registry.clone()));
        let mut links = self.links.lock();
        self.attach(&link, socket)?;
        links.insert(link.token, link.clone());
        Ok(link)
    }

    fn attach(&self, link: &Link, socket: Socket) -> io::Result<()> {
        if setsockopt(&socket, sockopt::TcpNoDelay, &true).is_ok() {
            // The peer's kernel answers these probes, so a stopped or slow rank is not taken for dead.
            let period = self.heartbeat.as_secs() as u32;
            setsockopt(&socket, sockopt::TcpKeepIdle, &period)?;
            setsockopt(&socket, sockopt::TcpKeepInterval, &period)?;
            setsockopt(&socket, sockopt::TcpKeepCount, &4)?;
            setsockopt(&socket, sockopt::KeepAlive, &true)?;
        }
        let name = link.callee.map_or(self.name, |callee| callee.name);
        let handshake =
            Handshake::new(&self.secret, name, link.callee.is_some(), self.rank).map_err(io::Error::other)?;
        link.attach(socket, handshake)
    }

    /// Another event loop for the same rank, which listens at a port of `ip`.
    pub fn listen_again(&self, ip: IpAddr) -> Result<(Operator, SocketAddr)> {
        Operator::listen((ip, 0).into(), self.secret, 0, self.rank)
    }

    /// The links to members of the job.
    pub fn links(&self) -> Vec<Arc<Link>> {
        let links = self.links.lock();
        links.values().filter(|link| link.callee.is_some() || link.identity.get().is_some()).cloned().collect()
    }

    /// A descriptor that is readable when the operator's next turn would find events.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.registry.as_fd()
    }

    /// Ends the operator's current turn.
    pub fn wake(&self) {
        _ = self.waker.wake();
    }

    fn remove(&self, link: &Link) {
        self.links.lock().remove(&link.token);
        link.close();
    }
}

impl Operator {
    /// Listens at `address`, and on a Unix socket unless `name` is 0. Also gives the address with its port.
    pub fn listen(address: SocketAddr, secret: Secret, name: u128, rank: Rank) -> Result<(Self, SocketAddr)> {
        let heartbeat = Duration::from_secs((settings::HEARTBEAT.get()?.as_secs() / 6).clamp(1, 3600));
        let open = || {
            let mut bound = address;
            let tcp = || TcpListener::bind(address).and_then(|tcp| tcp.local_addr().map(|at| bound = at).and(Ok(tcp)));
            let mut listeners = vec![Socket::open(tcp)?];
            if name != 0 {
                listeners.push(Socket::open(|| UnixListener::bind_addr(&unix_address(name)?))?);
            }
            let poll = Poll::new()?;
            let registry = Arc::new(poll.registry().try_clone()?);
            for listener in &listeners {
                socket::listen(listener, Backlog::MAXALLOWABLE)?;
                registry.register(&mut SourceFd(&listener.raw()), DOOR, Interest::READABLE)?;
            }
            let (waker, next_token, links) = (Waker::new(&registry, DOOR)?, AtomicUsize::new(1), Mutex::default());
            let board = Arc::new(Switchboard { registry, waker, secret, name, rank, heartbeat, next_token, links });
            let (events, (unproven, unfinished, callers_wait)) = (Events::with_capacity(64), Default::default());
            Ok((
                Self {
                    board,
                    expected: 0,
                    capacity: usize::MAX,
                    poll,
                    events,
                    listeners,
                    unproven,
                    unfinished,
                    favourite: None,
                    glimpses: 0,
                    callers_wait,
                    last_heartbeat: Instant::now(),
                },
                bound,
            ))
        };
        open().map_err(|cause: io::Error| {
            let advice = match cause.kind() {
                ErrorKind::AddrInUse => {
                    ": another job uses that port, or two processes are rank 0: give each job its own, with \
                     --rendezvous or FARSIDE_COMM_ID"
                }
                ErrorKind::AddrNotAvailable => ": rank 0 must run on the host that has this address",
                _ if cause.raw_os_error() == Some(libc::EMFILE) => ": raise `ulimit -n`",
                _ => "",
            };
            Error::System(format!("cannot listen at {address}: {cause}{advice}"))
        })
    }

    /// Refuses further callers.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// How soon the next turn is due, even without events.
    pub fn patience(&self) -> Duration {
        match (self.unfinished.is_empty(), self.callers_wait) {
            (false, _) => Duration::ZERO,
            (true, true) => GRACE / 10,
            (true, false) => self.board.heartbeat,
        }
    }

    /// Handles what happens within `timeout`; false if nothing does. Fails if a caller cannot be taken.
    pub fn turn(&mut self, timeout: Duration, handler: &mut impl Handler) -> Result<bool> {
        let heartbeat = self.board.heartbeat;
        if self.last_heartbeat.elapsed() >= heartbeat {
            self.last_heartbeat = Instant::now();
            self.board
                .links()
                .iter()
                .filter(|link| link.is_silent(4 * heartbeat))
                .for_each(|link| link.sever(Errno::ETIMEDOUT));
        }
        // The only error that can occur is an interruption, which leaves no events.
        let timeout = timeout.min(self.patience());
        _ = self.poll.poll(&mut self.events, Some(timeout));
        let mut ready = std::mem::take(&mut self.unfinished);
        ready.extend(self.events.iter().map(|event| event.token().0));
        for (index, &token) in ready.iter().enumerate() {
            self.callers_wait |= token == DOOR.0;
            let link = self.board.links.lock().get(&token).cloned();
            let Some(link) = link.filter(|_| !ready[..index].contains(&token)) else { continue };
            link.flush();
            let heard = self.serve(&link, handler) && link.identity.get().is_some();
            match &mut self.favourite {
                _ if !link.is_open() => self.favourite = None,
                _ if !heard => {}
                Some((favourite, streak)) if favourite.token == token => *streak = streak.saturating_add(1),
                other => *other = Some((link, 1)),
            }
        }
        if self.callers_wait {
            self.accept()
                .map_err(|cause| Error::System(format!("cannot accept a connection: {cause}: check `ulimit -n`")))?;
        }
        Ok(!ready.is_empty())
    }

    /// For a caller that polls: mostly reads the link on which all the talk is, if there is one, which saves a system
    /// call for each message. True if something came; None if a [`turn`](Self::turn) is due instead.
    #[inline(always)]
    pub fn glimpse(&mut self, handler: &mut impl Handler) -> Option<bool> {
        self.glimpses = (self.glimpses + 1) % GLIMPSES;
        let favourite = self.favourite.take_if(|(_, streak)| *streak >= STREAK && self.glimpses > 0)?;
        favourite.0.nudge();
        let heard = self.serve(&favourite.0, handler);
        self.favourite = Some(favourite).filter(|(link, _)| link.is_open());
        Some(heard)
    }

    fn accept(&mut self) -> io::Result<()> {
        self.unproven.retain(|(link, _)| link.identity.get().is_none() && Arc::strong_count(link) > 1);
        let mut more = false;
        for listener in &self.listeners {
            loop {
                if self.unproven.len() >= MAX_UNPROVEN + self.expected {
                    let Some((oldest, _)) = self.unproven.pop_front_if(|(_, since)| since.elapsed() > GRACE) else {
                        more = true;
                        break;
                    };
                    self.board.remove(&oldest);
                }
                if self.board.links.lock().len() >= self.capacity {
                    more = true;
                    break;
                }
                let caller = Socket::open(|| {
                    let raw = socket::accept4(listener.raw(), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?;
                    // SAFETY: the descriptor is new.
                    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
                });
                match caller {
                    Ok(caller) => self.unproven.push_back((self.board.add(None, caller)?, Instant::now())),
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                    Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                    Err(cause) => self.board.remove(&self.unproven.pop_front().ok_or(cause)?.0),
                }
            }
        }
        self.callers_wait = more;
        Ok(())
    }

    /// False if nothing has come.
    #[inline(always)]
    fn serve(&mut self, link: &Arc<Link>, handler: &mut impl Handler) -> bool {
        let incoming = &mut *link.incoming.lock();
        let before = incoming.reads;
        match Self::receive(link, incoming, handler) {
            Ok(more) => self.unfinished.extend((more && !self.unfinished.contains(&link.token)).then_some(link.token)),
            Err(end) => {
                self.end(link, incoming, end, handler);
                return true;
            }
        }
        incoming.reads != before
    }

    #[cold]
    fn end(&mut self, link: &Arc<Link>, incoming: &mut Incoming, mut end: End, handler: &mut impl Handler) {
        // A callee that is flooded with strangers may have dropped this call with them.
        if let (Some(callee), None, End::Lost(cause)) = (link.callee, link.identity.get(), &end)
            && End::is_closed(cause)
            && cause.kind() != ErrorKind::ConnectionRefused
        {
            *incoming = Incoming { calls: incoming.calls + 1, ..Default::default() };
            if incoming.calls == CALLS {
                end = End::Stranger;
            } else {
                let again = Switchboard::connect(callee).and_then(|socket| self.board.attach(link, socket));
                let Err(cause) = again else { return };
                end = End::Lost(cause);
            }
        }
        if link.callee.is_some() || link.identity.get().is_some() {
            handler.ended(link, end, incoming.frames > 0);
        }
        self.board.remove(link);
        *incoming = Incoming::default();
    }

    /// Handles a fair share of what has arrived. True if there may be more.
    #[inline(always)]
    fn receive(link: &Arc<Link>, incoming: &mut Incoming, handler: &mut impl Handler) -> Result<bool, End> {
        for _ in 0..16 {
            let read = link.read(incoming).map_err(End::Lost)?;
            if read == Read::Nothing {
                return Ok(false);
            }
            incoming.settle().map_err(End::Invalid)?;
            while link.identity.get().is_none()
                && let Some(step) = incoming.inbox.take()
            {
                link.shake(incoming, step).map_err(|_| End::Stranger)?;
                if link.identity.get().is_some() {
                    handler.opened(link).map_err(End::Invalid)?;
                }
                link.flush();
            }
            while link.identity.get().is_some()
                && let Some(frame) = incoming.inbox.frame().map_err(End::Invalid)?
            {
                incoming.frames += 1;
                match decode(frame).map_err(End::Invalid)? {
                    (Message::Goodbye, _) => return Err(End::Goodbye),
                    (message, body) => {
                        handler.message(link, message, body, &mut incoming.descriptors).map_err(End::Invalid)?
                    }
                }
            }
            if let (Some(_), Some((start, length))) = (link.identity.get(), incoming.inbox.large_start())
                && let Some(landing) = handler.land(link, start, length).map_err(End::Invalid)?
            {
                incoming.divert(landing);
            }
            // The answers to all that was read leave together.
            if link.backlog() > 0 {
                link.flush();
            }
            // The read that finds nothing is left to the next turn, because a caller may be waiting for what has come.
            if read == Read::Some {
                break;
            }
        }
        Ok(true)
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.stop_listening();
        std::mem::take(&mut *self.board.links.lock()).values().for_each(|link| link.close());
    }
}
