//! One connection, TCP or Unix: it never blocks, any thread may send, and frames pass only after the handshake.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::errno::Errno;
use nix::sys::socket;
use parking_lot::Mutex;
use serde::Serialize;

use super::bursts::Bursts;
use super::frame::{self, Inbox, Keeper, LARGE, MAX_HEAD, Outbox};
use super::handshake::{Handshake, Identity, STEP, Stranger};
use super::message::{Message, encode};
use super::process::Socket;
use super::stream::{self, DESCRIPTORS};
use crate::{Rank, Result};

const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// Frames are gathered into writes of up to this many bytes.
const BATCH: usize = 60 << 10;

/// How soon a frame must leave.
#[derive(Clone, Copy, PartialEq)]
pub enum Haste {
    /// At once.
    Now,
    /// In a burst, it may wait for company until the event loop's next turn.
    Soon,
    /// With the next frame that is not held, or a flush.
    Held,
}

/// Where the body of a large frame goes, without passing through the link's own buffer.
pub trait Landing: Send {
    /// The body's size.
    fn bytes(&self) -> usize;
    /// Where it may be written for now; None once it is no longer wanted.
    fn address(&self) -> Option<usize>;
    /// All of it is there.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Whom an outgoing link calls.
#[derive(Clone, Copy)]
pub(super) struct Callee {
    /// None for the rendezvous.
    pub rank: Option<Rank>,
    pub name: u128,
    /// None for the Unix socket that goes by `name`.
    pub address: Option<SocketAddr>,
}

/// A connection to another rank or to the rendezvous.
pub struct Link {
    pub(super) token: usize,
    /// None if the other end called.
    pub(super) callee: Option<Callee>,
    pub(super) identity: OnceLock<Identity>,
    pub(super) incoming: Mutex<Incoming>,
    outgoing: Mutex<Outgoing>,
    backlog: AtomicUsize,
    /// Unhurried frames since an urgent one, or since a caller or the event loop last looked for an answer.
    burst: AtomicU32,
    /// The bytes of frames that the socket has taken; all there can be, once it is closed.
    left: AtomicU64,
    registry: Arc<Registry>,
}

#[derive(Default)]
pub(super) struct Incoming {
    pub inbox: Inbox,
    /// Each arrives no later than the frame that claims it.
    pub descriptors: VecDeque<OwnedFd>,
    pub frames: u64,
    pub calls: u32,
    /// The socket of a proven TCP connection, which carries no descriptors.
    pub plain: Option<RawFd>,
    /// Those that found something.
    pub reads: u64,
    /// The body under way, and how much of it has come.
    pub landing: Option<(Box<dyn Landing>, usize)>,
}

impl Incoming {
    /// Has the rest of the large frame that has begun go to `landing`.
    pub fn divert(&mut self, landing: Box<dyn Landing>) {
        let (start, length) = self.inbox.large_start().expect("the caller has seen it");
        let here = &start[length - landing.bytes()..];
        if let Some(address) = landing.address() {
            // SAFETY: the landing has room for the whole body, and this is its start.
            unsafe { (address as *mut u8).copy_from_nonoverlapping(here.as_ptr(), here.len()) };
        }
        self.landing = Some((landing, here.len()));
        self.inbox.clear();
        self.frames += 1;
    }

    /// Finishes a body that has landed. The frames behind it come after that.
    pub fn settle(&mut self) -> Result<()> {
        let landed = self.landing.take_if(|(landing, done)| *done == landing.bytes());
        landed.map_or(Ok(()), |(landing, _)| landing.finish())
    }
}

/// What one read found.
#[derive(PartialEq)]
pub(super) enum Read {
    Nothing,
    /// Less than there was room for, so most likely all there is.
    Some,
    Plenty,
}

#[derive(Default)]
struct Outgoing {
    /// None once closed.
    socket: Option<Socket>,
    /// While there is one, frames are held back.
    handshake: Option<Handshake>,
    steps: VecDeque<u8>,
    frames: Outbox,
    descriptors: VecDeque<OwnedFd>,
    /// Why a write failed. What the other end sent before is still read.
    broken: Option<Errno>,
    /// If the last frame may take more records: its key, and the bytes that wait before it.
    open: Option<(u32, usize)>,
    bursts: Bursts,
}

impl Outgoing {
    fn sever(&mut self, cause: Errno) {
        self.broken = Some(cause);
        // The reader then meets the end of the stream, and reports the cause.
        self.socket.iter().for_each(|socket| _ = socket::shutdown(socket.raw(), socket::Shutdown::Both));
    }
}

impl Link {
    pub(super) fn new(token: usize, callee: Option<Callee>, registry: Arc<Registry>) -> Self {
        let (identity, incoming, outgoing, backlog, burst, left) = Default::default();
        Self { token, callee, identity, incoming, outgoing, backlog, burst, left, registry }
    }

    /// Starts, or starts again, on `socket`.
    pub(super) fn attach(&self, socket: Socket, handshake: Handshake) -> io::Result<()> {
        let mut out = self.outgoing.lock();
        self.registry.register(&mut SourceFd(&socket.raw()), Token(self.token), BOTH)?;
        out.steps = handshake.greeting().into();
        (out.socket, out.handshake, out.broken) = (Some(socket), Some(handshake), None);
        Ok(())
    }

    /// The rank at the other end, if there is one and it is known.
    pub fn peer(&self) -> Option<Rank> {
        self.callee.map_or_else(|| self.identity.get().map(|identity| identity.rank), |callee| callee.rank)
    }

    /// Bytes that the socket has not taken yet.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    /// The memory that they take here.
    pub fn footprint(&self) -> usize {
        self.outgoing.lock().frames.footprint()
    }

    /// Sends a frame to the peer's [`Service`](super::Service), with a copy of `body`. `head` must be small.
    pub fn send_data(&self, head: &impl Serialize, body: &[u8], haste: Haste) -> Result<()> {
        self.post(data_head(head, &mut [0; _]), body.len(), haste, |out| out.frames.copy(body)).map(drop)
    }

    /// Like [`send_data`](Self::send_data), for a body that is a list of records, each a word and a few bytes. While
    /// frames are gathered, the records that follow each other with one `key`, which stands for `head`, share a frame.
    #[inline]
    pub fn send_record(&self, (key, head): (u32, &impl Serialize), word: u64, data: &[u8], haste: Haste) -> Result<()> {
        let add = |out: &mut Outgoing| {
            out.frames.copy(&word.to_le_bytes());
            out.frames.copy(data);
        };
        let mut out = self.outgoing.lock();
        if let Some((_, before)) = out.open.filter(|open| open.0 == key) {
            add(&mut out);
            out.frames.stretch(before);
            if out.frames.waiting() >= BATCH {
                self.drain(&mut out);
            }
            return Ok(());
        }
        drop(out);
        let (buffer, bytes) = (&mut [0; _], 8 + data.len());
        let head = data_head(head, buffer);
        let start = |out: &mut Outgoing| {
            out.open = Some((key, out.frames.waiting() - head.len() - 4));
            add(out);
        };
        self.post(head, bytes, haste, start).map(drop)
    }

    /// Like [`send_data`](Self::send_data), but a large `body` leaves from where it is, and at once. Gives the mark
    /// to wait for with [`has_sent`](Self::has_sent).
    ///
    /// # Safety
    /// `body` stays readable while `keeper` lives; without one, until the mark or a [`recall`](Self::recall).
    pub unsafe fn lend_data(
        &self,
        head: &impl Serialize,
        body: &[u8],
        keeper: Option<Keeper>,
        haste: Haste,
    ) -> Result<u64> {
        if body.len() < LARGE {
            return self.send_data(head, body, haste).and(Ok(0));
        }
        // SAFETY: the caller's promise.
        self.post(data_head(head, &mut [0; _]), body.len(), Haste::Now, |out| unsafe { out.frames.lend(body, keeper) })
    }

    /// Whether the link has no more use for what was lent up to `mark`.
    #[inline]
    pub fn has_sent(&self, mark: u64) -> bool {
        // Pairs with the stores in `drain` and `close`.
        self.left.load(Ordering::Acquire) >= mark
    }

    /// False from just after the event loop has heard of its end.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        !self.has_sent(u64::MAX)
    }

    /// Ends all use of bodies that were lent without a keeper, and of landings that are no longer wanted.
    pub fn recall(&self) {
        self.outgoing.lock().frames.recall();
        drop(self.incoming.lock());
    }

    pub(super) fn say(&self, message: &Message) {
        // Only a frame's size is ever refused, and these are small.
        _ = self.send(&encode(message), &[], None);
    }

    /// Sends one frame, and queues what the socket does not take. On a closed link it is lost.
    pub(super) fn send(&self, head: &[u8], body: &[u8], descriptor: Option<OwnedFd>) -> Result<()> {
        let add = |out: &mut Outgoing| {
            out.frames.copy(body);
            out.descriptors.extend(descriptor);
        };
        self.post(head, body.len(), Haste::Now, add).map(drop)
    }

    /// Queues a frame, whose body of `bytes` is added by `add`. Gives the place of its end in the stream.
    fn post(&self, head: &[u8], bytes: usize, haste: Haste, add: impl FnOnce(&mut Outgoing)) -> Result<u64> {
        let prefix = frame::prefix(head.len() + bytes)?;
        if crate::fault::Point::Frame.reach() {
            self.sever(Errno::ETIMEDOUT);
        }
        let out = &mut *self.outgoing.lock();
        let Some(socket) = &out.socket else { return Ok(0) };
        let before = self.burst.load(Ordering::Relaxed);
        self.burst.store(if haste == Haste::Soon { before.saturating_add(1) } else { 0 }, Ordering::Relaxed);
        out.open = None;
        let mut gather = out.bursts.may_wait(haste, before, out.frames.waiting() > 0, Instant::now)
            && out.frames.waiting() + bytes < BATCH;
        if gather && haste == Haste::Soon && out.frames.waiting() == 0 {
            // Registering again gives the event loop an event, and so it flushes.
            gather = self.registry.reregister(&mut SourceFd(&socket.raw()), Token(self.token), BOTH).is_ok();
        }
        out.frames.copy(&prefix);
        out.frames.copy(head);
        add(out);
        let end = out.frames.left() + out.frames.waiting() as u64;
        if !gather {
            self.drain(out);
        }
        self.backlog.store(out.frames.waiting(), Ordering::Relaxed);
        Ok(end)
    }

    /// Writes what is queued, as far as the socket takes it.
    pub(super) fn flush(&self) {
        let out = &mut *self.outgoing.lock();
        if out.frames.waiting() == 0 {
            self.burst.store(0, Ordering::Relaxed);
        }
        self.drain(out);
    }

    /// A quicker [`flush`](Self::flush), which may miss what another thread is adding. That thread sees to it.
    #[inline]
    pub(super) fn nudge(&self) {
        if self.backlog() > 0 { self.flush() } else { self.burst.store(0, Ordering::Relaxed) }
    }

    fn drain(&self, out: &mut Outgoing) {
        out.open = None;
        while let (Some(socket), None) = (&out.socket, out.broken) {
            let written = if !out.steps.is_empty() {
                stream::write(socket, [out.steps.make_contiguous(), &[]], &[]).map(|sent| drop(out.steps.drain(..sent)))
            } else if out.handshake.is_none() && out.frames.waiting() > 0 {
                let descriptors: Vec<_> = out.descriptors.iter().take(DESCRIPTORS).map(AsRawFd::as_raw_fd).collect();
                let mut parts = out.frames.front();
                if descriptors.len() == DESCRIPTORS {
                    // No frame may overtake its descriptor.
                    parts = [parts.iter().find_map(|part| part.get(..1)).unwrap_or_default(), &[]];
                }
                stream::write(socket, parts, &descriptors).map(|sent| {
                    out.frames.advance(sent);
                    descriptors.iter().for_each(|_| _ = out.descriptors.pop_front());
                    // Pairs with the load in `has_sent`.
                    self.left.store(out.frames.left(), Ordering::Release);
                })
            } else {
                break;
            };
            match written {
                Ok(()) => {}
                Err(Errno::EAGAIN) => break,
                Err(cause) => out.sever(cause),
            }
        }
        self.backlog.store(out.frames.waiting(), Ordering::Relaxed);
    }

    /// Reads once. The end of the stream is an error.
    #[inline(always)]
    pub(super) fn read(&self, incoming: &mut Incoming) -> io::Result<Read> {
        let ended = || self.outgoing.lock().broken.map_or(io::ErrorKind::UnexpectedEof.into(), io::Error::from);
        // Only the event loop closes the socket, so senders need not wait for the read.
        let open = |out: &Outgoing| Some((out.socket.as_ref()?.raw(), out.handshake.is_none()));
        let opened = incoming.plain.map(|socket| (socket, true)).or_else(|| open(&self.outgoing.lock()));
        let (socket, proven) = opened.ok_or_else(ended)?;
        let (mut unwanted, mut space) = (Vec::new(), incoming.inbox.space());
        let mut body = &mut [][..];
        if let Some((landing, done)) = &incoming.landing {
            let bytes = landing.bytes() - done;
            let address = landing.address().map(|address| address + done).unwrap_or_else(|| {
                unwanted.resize(bytes, 0u8);
                unwanted.as_mut_ptr() as usize
            });
            // SAFETY: this is the rest of the landing, and whoever withdraws it waits in `recall` for this read.
            body = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) };
            // The next body may be large too, so read little more than its head.
            let little = space.len().min(2 * MAX_HEAD);
            space = &mut space[..little];
        }
        let (landed, room) = (body.len(), body.len() + space.len());
        let received = match landed {
            0 if incoming.plain.is_some() => stream::receive_plain(socket, space),
            // A stranger's descriptors are not taken. A callee's may come right behind its proof.
            _ => stream::receive(
                socket,
                [body, space],
                (proven || self.callee.is_some()).then_some(&mut incoming.descriptors),
            ),
        };
        let bytes = match received {
            Err(Errno::EAGAIN) => return Ok(Read::Nothing),
            received => received?,
        };
        incoming.reads += 1;
        incoming.landing.iter_mut().for_each(|(_, done)| *done += bytes.min(landed));
        incoming.inbox.filled(bytes.saturating_sub(landed));
        match bytes {
            0 => Err(ended()),
            _ => Ok(if bytes < room { Read::Some } else { Read::Plenty }),
        }
    }

    /// Takes the other end's next step of the handshake. What that lets out goes with the next flush.
    pub(super) fn shake(&self, incoming: &mut Incoming, step: [u8; STEP]) -> Result<(), Stranger> {
        let mut out = self.outgoing.lock();
        let (answer, identity) = out.handshake.as_mut().ok_or(Stranger)?.advance(step)?;
        out.steps.extend(answer.iter().flatten());
        if let Some(identity) = identity {
            out.handshake = None;
            incoming.plain = out.socket.as_ref().filter(|socket| stream::tune(socket)).map(Socket::raw);
            _ = self.identity.set(identity);
        }
        Ok(())
    }

    /// Whether the other host has left what was sent unacknowledged for `limit`. Keep-alive probes only cover an
    /// idle connection, and `TCP_USER_TIMEOUT` would also end one to a rank that is merely stopped.
    pub(super) fn is_silent(&self, limit: Duration) -> bool {
        let out = self.outgoing.lock();
        out.handshake.is_none() && out.socket.as_ref().is_some_and(|socket| stream::is_silent(socket, limit))
    }

    /// Makes the reader meet `cause`.
    pub(super) fn sever(&self, cause: Errno) {
        self.outgoing.lock().sever(cause);
    }

    /// Leaves it to the caller when the other end sees a link close that has ended.
    pub(super) fn take_socket(&self) -> Option<Socket> {
        self.outgoing.lock().socket.take()
    }

    /// For the event loop, which reads it no more.
    pub(super) fn close(&self) {
        *self.outgoing.lock() = Outgoing::default();
        self.backlog.store(0, Ordering::Relaxed);
        // Pairs with the load in `has_sent`.
        self.left.store(u64::MAX, Ordering::Release);
    }
}

fn data_head<'a>(head: &impl Serialize, buffer: &'a mut [u8; MAX_HEAD]) -> &'a [u8] {
    postcard::to_slice(&(Message::Data, head), buffer).expect("a small head")
}
