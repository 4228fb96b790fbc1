//! Contexts, and the ways to memory that the CPU cannot address.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::worker::Worker;
use super::world::Shared;
use crate::api::on_stream::Target;
use crate::api::pe::Pe;
use crate::events::Span;
use crate::transport::{self, Atomic};
use crate::{Rank, Result};

/// A set of one-sided operations that are ordered and completed together.
///
/// [`Slice::via`](crate::Slice::via) puts an operation in a context. Give a thread its own, and its `quiet` does not
/// wait for the other threads' writes. Dropping a context completes its operations.
pub struct Context {
    pub(super) lane: Arc<Lane>,
    pub(super) shared: Arc<Shared>,
}

impl Context {
    /// Makes the earlier writes to each rank take effect before the later ones to that rank.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        self.lane.fence()
    }

    /// Waits until all earlier operations, non-blocking ones too, have taken effect.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.lane.quiet()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // While the lane is still listed, so that an allocation on another thread cannot miss its writes.
        _ = self.lane.quiet();
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Context").field(self.shared.pe.world()).finish()
    }
}

/// A context without its world, which holds the default one.
pub(super) struct Lane {
    pub route: Arc<Route>,
}

impl Lane {
    pub fn new(pe: &Arc<Pe>) -> Self {
        let ((worker, gets, any_gets), [context, fetching]) =
            (Default::default(), [(); 2].map(|()| pe.world().context()));
        Self { route: Arc::new(Route { worker, context, fetching, gets, any_gets, pe: pe.clone() }) }
    }

    #[inline]
    pub fn fence(&self) -> Result<()> {
        self.route.drain();
        self.route.context.fence()
    }

    #[inline]
    pub fn quiet(&self) -> Result<()> {
        let _span = Span::call("quiet");
        self.route.drain();
        self.route.context.quiet()
    }

    #[inline]
    pub fn quiet_before_barrier(&self) -> Result<()> {
        self.route.drain();
        self.route.context.quiet_before_barrier()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        _ = self.quiet();
    }
}

/// Takes the outcome of a get, and owns its buffer until then.
type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// The most gets that are under way. One more first completes them.
const MAX_GETS: usize = 1024;

/// Reaches any rank's heap. Offsets are in bytes. Its lane completes its gets before it goes.
pub(super) struct Route {
    pub worker: Worker,
    pub context: transport::Context,
    /// For the gets that are started, so that one from a rank that has left fails nothing else.
    fetching: transport::Context,
    gets: Mutex<Vec<(Rank, Done)>>,
    any_gets: AtomicBool,
    pe: Arc<Pe>,
}

impl Route {
    /// Writes `data`, and then applies `signal` to the word at its offset.
    pub fn put(&self, rank: Rank, offset: usize, data: &[u8], signal: Option<(usize, Atomic)>) -> Result<()> {
        let (_span, segment) = (Span::call("put"), &**self.pe.heap().segment());
        match signal {
            Some((word, atomic)) if !segment.is_native() => self.context.put_signal(
                segment,
                rank,
                offset,
                data,
                transport::Signal { segment, offset: word, atomic },
            ),
            _ => {
                self.context.put(segment, rank, offset, data)?;
                signal.map_or(Ok(()), |(word, atomic)| self.atomic(rank, word, atomic, false).map(drop))
            }
        }
    }

    pub fn get(&self, rank: Rank, offset: usize, data: &mut [u8]) -> Result<()> {
        let _span = Span::call("get");
        self.context.get(&**self.pe.heap().segment(), rank, offset, data)
    }

    /// Whether `rank` exists, and is reached over a network.
    pub fn is_far(&self, rank: Rank) -> bool {
        rank.index() < self.pe.all().size() && self.pe.heap().segment().mapped(rank).is_none()
    }

    /// Asks such a rank for `data`.
    ///
    /// # Safety
    /// `data` is writable and otherwise unused for as long as `done` lives.
    pub unsafe fn start_get(&self, rank: Rank, offset: usize, data: *mut [u8], done: Done) -> Result<()> {
        let _span = Span::call("get");
        // SAFETY: the caller's promise, and `settle` keeps `done` until a quiet has returned.
        unsafe { self.fetching.start_get(&**self.pe.heap().segment(), rank, offset, data) }?;
        let mut gets = self.gets.lock();
        gets.push((rank, done));
        self.any_gets.store(true, Ordering::Relaxed);
        if gets.len() > MAX_GETS {
            drop(gets);
            self.settle(None);
        }
        Ok(())
    }

    /// Completes the gets from one rank, or from all.
    pub fn settle(&self, only: Option<Rank>) {
        // Held throughout, so that another thread's quiet does not return before these are done.
        let gets = &mut *self.gets.lock();
        let chosen = |rank: &Rank| only.is_none_or(|only| only == *rank);
        let mut ranks: Vec<_> = gets.iter().map(|(rank, _)| *rank).filter(chosen).collect();
        ranks.dedup();
        // A context keeps the ranks of a quiet that fails, and so can be asked which of them it was.
        let all = self.fetching.quiet_on(&ranks);
        let outcome = |rank| all.clone().or_else(|_| self.fetching.quiet_on(&[rank]));
        gets.extract_if(.., |(rank, _)| chosen(rank)).for_each(|(rank, done)| done(outcome(rank)));
        // Pairs with the load in `drain`.
        self.any_gets.store(!gets.is_empty(), Ordering::Release);
    }

    /// Has the worker do that, or does it here if no thread can be started.
    pub fn settle_later(self: Arc<Self>, rank: Rank) {
        let route = self.clone();
        self.worker.add(Box::new(move || route.settle(Some(rank)))).unwrap_or_else(|_| self.settle(Some(rank)));
    }

    /// Waits for the non-blocking calls so far.
    #[inline]
    fn drain(&self) {
        self.worker.drain();
        // Pairs with the store in `settle`, which another thread may have run.
        if self.any_gets.load(Ordering::Acquire) {
            self.settle(None);
        }
    }

    /// Gives the word's old value, if `fetch` is set.
    pub fn atomic(&self, rank: Rank, offset: usize, atomic: Atomic, fetch: bool) -> Result<u64> {
        let (_span, segment) = (Span::call("atomic"), &**self.pe.heap().segment());
        match (segment.is_native(), fetch) {
            (true, _) => self.pe.atomic(Target { segment, rank, offset }, atomic),
            (false, true) => self.context.atomic(segment, rank, offset, atomic),
            (false, false) => self.context.post_atomic(segment, rank, offset, atomic).and(Ok(0)),
        }
    }
}
