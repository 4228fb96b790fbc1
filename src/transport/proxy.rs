//! The thread that does for kernels what they cannot do with loads and stores.
//!
//! It serves the requests of [`crate::device::proxy`] in the order of their tickets, through one context, so they
//! reach each target in that order, which is all that a fence or a signal needs. The writes of a batch leave together,
//! and neighbouring reads share one round trip. When idle it spins, then yields, then looks at least once a millisecond.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::{Atomic, Context, Rmw, Signal, Width};
use crate::bootstrap::{Origin, spawn};
use crate::device::proxy::{
    Errand, PROXY_ANSWERED, PROXY_BOUNCE_BYTES, PROXY_POSTED, PROXY_SLOTS, PROXY_TURNS, ProxyQueue, ProxyRequest,
};
use crate::device::{Plain, Ptr};
use crate::health::{Backoff, Health};
use crate::memory::{Place, Region};
use crate::{Rank, Result};

const SLOTS: u64 = PROXY_SLOTS as u64;
const BOUNCE: usize = PROXY_BOUNCE_BYTES as usize;
/// The pinned memory holds the bounce slots, and from here on the requests.
const REQUESTS: usize = PROXY_SLOTS as usize * BOUNCE;

/// The most operations that are held back to leave together.
const BATCH: usize = 128;

/// A running proxy. Dropping it sends what has been posted.
pub struct Proxy {
    queue: Region,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

struct Shared {
    server: Mutex<Server>,
    health: Arc<Health>,
    closing: AtomicBool,
}

struct Server {
    context: Context,
    pinned: Region,
    /// The next ticket to serve.
    head: u64,
}

/// Requests that are one operation.
struct Job {
    ticket: u64,
    /// The ticket after the last.
    end: u64,
    bytes: usize,
    /// Whether the kernel waits for data from the target.
    reads: bool,
}

impl Proxy {
    /// Starts a proxy for the kernels of `place`.
    pub fn start(place: &Place, context: Context, health: Arc<Health>) -> Result<Self> {
        let pinned = Region::pinned(place, REQUESTS + PROXY_SLOTS as usize * size_of::<ProxyRequest>())?;
        let (bounce, requests) = (Ptr::at(pinned.address()), Ptr::at(pinned.address() + REQUESTS));
        let queue = Region::new(place, size_of::<ProxyQueue>())?;
        queue.write(0, ProxyQueue { tail: 0, quiet: 0, requests, bounce }.bytes())?;
        let server = Mutex::new(Server { context, pinned, head: 0 });
        let shared = Arc::new(Shared { server, health, closing: AtomicBool::new(false) });
        let theirs = shared.clone();
        let run = move || theirs.run().unwrap_or_else(|error| theirs.health.fail(error));
        Ok(Self { queue, shared, thread: Some(spawn("farside-proxy", run)?), origin: Origin::here() })
    }

    /// The queue, as kernels see it.
    pub fn queue(&self) -> Ptr<ProxyQueue> {
        Ptr::at(self.queue.address())
    }

    /// Waits until all that kernels have posted is complete at its targets.
    pub fn quiet(&self) -> Result<()> {
        self.origin.check()?;
        self.shared.quiet().inspect_err(|error| self.shared.health.fail(error.clone()))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // A forked child has no thread to wait for.
        if !self.origin.is_here() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.closing.store(true, Ordering::Relaxed);
        self.shared.health.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) -> Result<()> {
        let mut backoff = Backoff::new(&self.health);
        while !self.closing.load(Ordering::Relaxed) {
            let served = self.server.lock().serve()?;
            if served { backoff.reset() } else { backoff.snooze()? }
        }
        self.quiet()
    }

    fn quiet(&self) -> Result<()> {
        self.health.check()?;
        let mut server = self.server.lock();
        // A kernel that is still running may hold an earlier ticket than one that has finished.
        let last = (server.head..server.head + SLOTS).rfind(|&ticket| server.posted(ticket).is_some());
        while Some(server.head) <= last {
            self.health.wait_until(|| server.posted(server.head).is_some())?;
            server.serve()?;
        }
        server.context.quiet()
    }
}

impl Server {
    fn slot(&self, ticket: u64) -> *mut ProxyRequest {
        ((self.pinned.host_address() + REQUESTS) as *mut ProxyRequest).wrapping_add((ticket % SLOTS) as usize)
    }

    /// The request with this ticket, if it is the host's turn.
    fn posted(&self, ticket: u64) -> Option<&ProxyRequest> {
        // SAFETY: the slot is in the pinned memory. Once posted, it is valid and unchanged until `pass_turns`.
        unsafe {
            // Pairs with the kernel's `pass_turn`.
            let turn = (*self.slot(ticket)).turn.load(Ordering::Acquire);
            (turn == Self::turn(ticket, PROXY_POSTED)).then(|| &*self.slot(ticket))
        }
    }

    fn turn(ticket: u64, step: u32) -> u64 {
        ticket / SLOTS * u64::from(PROXY_TURNS) + u64::from(step)
    }

    /// Hands back the requests before `end`.
    fn pass_turns(&mut self, end: u64) {
        for ticket in std::mem::replace(&mut self.head, end)..end {
            let slot = self.slot(ticket);
            // SAFETY: the request has been posted, so it is the host's until the store.
            unsafe {
                let step = if (*slot).reply == 0 { PROXY_TURNS } else { PROXY_ANSWERED };
                // Pairs with the kernel's `await_turn`.
                (*slot).turn.store(Self::turn(ticket, step), Ordering::Release);
            }
        }
    }

    /// The request with this ticket if it is posted, taken with those after it that are pieces of the same copy. Their
    /// bounce slots adjoin.
    fn job(&self, ticket: u64) -> Option<Job> {
        let first = self.posted(ticket)?;
        let (mut count, mut bytes) = (1, first.bytes);
        while matches!(first.errand, Errand::Put | Errand::Get)
            && bytes == count * BOUNCE as u64
            && !(ticket + count).is_multiple_of(SLOTS)
            && let Some(next) = self.posted(ticket + count)
            && (next.errand, next.rank, next.segment) == (first.errand, first.rank, first.segment)
            && next.offset == first.offset + bytes
        {
            (count, bytes) = (count + 1, bytes + next.bytes);
        }
        let reads = matches!(first.errand, Errand::Get | Errand::Load | Errand::Atomic) && first.reply != 0;
        Some(Job { ticket, end: ticket + count, bytes: bytes as usize, reads })
    }

    /// Serves a batch of requests. False if none has been posted.
    fn serve(&mut self) -> Result<bool> {
        let (start, mut next) = (self.head, self.head);
        for _ in 0..BATCH {
            let Some(job) = self.job(next) else { break };
            // A write must not overtake the reads before it, so they end their batch.
            if next > self.head && !job.reads {
                break;
            }
            let overlapped = job.reads && (next > self.head || self.job(job.end).is_some_and(|after| after.reads));
            // After a failure too, nothing may be under way when the queue is freed.
            self.perform(&job, overlapped).inspect_err(|_| _ = self.context.quiet())?;
            next = job.end;
            if !overlapped {
                self.pass_turns(next);
            }
        }
        if next > self.head {
            self.context.quiet()?;
            self.pass_turns(next);
        }
        self.context.push();
        Ok(next > start)
    }

    /// An `overlapped` read is only started.
    fn perform(&self, &Job { ticket, bytes, reads, .. }: &Job, overlapped: bool) -> Result<()> {
        crate::fault::Point::Proxy.reach();
        let (slot, context) = (self.slot(ticket), &self.context);
        // SAFETY: the request has been posted, so it and its bounce slots are the host's for now. A reply is its value.
        let (ProxyRequest { errand, atomic: op, rank, segment, words, offset, source, operand, value, .. }, reply) =
            unsafe { (slot.read(), &raw mut (*slot).value) };
        let (rank, offset) = (Rank(rank), offset as usize);
        let bounce = (self.pinned.host_address() + (ticket % SLOTS) as usize * BOUNCE) as *mut u8;
        let width = if bytes == 4 { Width::W32 } else { Width::W64 };
        let atomic = |op| Atomic { op, width, value, expected: operand };
        // SAFETY: the bounce slots, or pinned memory that the kernel leaves unchanged until it is delivered.
        let data = |from: *const u8| if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(from, bytes) } };
        let put = |from| context.put_ahead(segment, rank, offset, data(from), None);
        if reads {
            let into =
                std::ptr::slice_from_raw_parts_mut(if errand == Errand::Get { bounce } else { reply.cast() }, bytes);
            // SAFETY: as above, and `serve` keeps the request until a quiet.
            return unsafe {
                *reply = 0;
                match (errand, overlapped) {
                    (Errand::Atomic, true) => context.start_atomic(segment, rank, offset, atomic(op), reply.cast()),
                    (Errand::Atomic, false) => {
                        context.atomic(segment, rank, offset, atomic(op)).map(|old| *reply = old)
                    }
                    (_, true) => context.start_get(segment, rank, offset, into),
                    (_, false) => context.get(segment, rank, offset, &mut *into),
                }
            };
        }
        match errand {
            Errand::Put => put(bounce),
            Errand::PutSignal => {
                let (set, words) = (|at, value| Some(Signal::set(segment, at, value)), words as usize);
                // SAFETY: as for `data`.
                unsafe {
                    if words != 0 {
                        let [first @ .., last] = &*((source as usize + words - offset) as *const [u64; 4]);
                        context.put_lent(segment, rank, words, bytemuck::bytes_of(first), set(words + 24, *last))?;
                    }
                    context.put_lent(segment, rank, offset, data(source as _), set(operand as usize, value))
                }
            }
            // A word may be a flag, and an atomic releases the puts before it.
            Errand::Store if bytes >= 4 => context.post_atomic_ahead(segment, rank, offset, atomic(Rmw::Swap)),
            Errand::Store => put(value.to_le_bytes().as_ptr()),
            Errand::Atomic => context.post_atomic_ahead(segment, rank, offset, atomic(op)),
            Errand::Quiet => context.quiet(),
            // Nobody waits for what these would read.
            Errand::Get | Errand::Load => Ok(()),
        }
    }
}
