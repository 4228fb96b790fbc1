//! Who runs a rank's event loop: a caller that is waiting anyway, else the progress thread.
//!
//! Waking a thread takes longer than a message does, so while callers poll the sockets the thread stands by and
//! only looks in now and then. `standby.rs` says how often, and so how long a request waits after the last caller has gone.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::Mesh;
use super::progress::Progress;
use super::standby::{SHORTEST, Standby};
use crate::bootstrap::link::Link;
use crate::bootstrap::switchboard::Operator;
use crate::health::Chores;
use crate::{Error, Rank, Result};

/// The flags are sequentially consistent: a caller sees `watching`, or the thread sees `relieved`; and likewise
/// `dozing` or `hurried`.
pub struct Shifts {
    /// None once the thread has begun to close.
    pub work: Mutex<Option<(Operator, Progress, Standby)>>,
    /// A caller has polled since the thread last looked.
    relieved: AtomicBool,
    /// The thread is waiting for events, and would miss those that a caller takes.
    watching: AtomicBool,
    /// The nanoseconds for which it may stand by next time.
    rest: AtomicU32,
    /// It may be standing by for longer than the shortest time.
    dozing: AtomicBool,
    /// Frames have been left for it to send since it last looked.
    hurried: AtomicBool,
    closing: AtomicBool,
    call: EventFd,
    /// The links that may hold frames back.
    holding: Mutex<Vec<Arc<Link>>>,
    any_holding: AtomicBool,
}

impl Shifts {
    pub fn new() -> Result<Self> {
        let call = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let call = call.map_err(Error::cannot("make an event descriptor"))?;
        let (work, relieved, watching, rest, dozing, hurried, closing, holding, any_holding) = Default::default();
        Ok(Self { work, relieved, watching, rest, dozing, hurried, closing, call, holding, any_holding })
    }

    /// The thread's whole life. `events` is readable when the operator has something to do.
    pub fn run(&self, events: BorrowedFd) {
        while !self.closing.load(SeqCst) {
            // Waiting for a caller that is at it would only take its core.
            let patience = self.work.try_lock().and_then(|mut work| {
                let (operator, progress, _) = work.as_mut()?;
                progress.turn(operator, Duration::ZERO);
                Some(progress.patience().min(operator.patience()))
            });
            self.watching.store(true, SeqCst);
            let stand_by = self.relieved.swap(false, SeqCst) || patience.is_none();
            self.watching.fetch_and(!stand_by, SeqCst);
            let mut awaited = [self.call.as_fd(), events].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let (count, limit) =
                patience.filter(|_| !stand_by).map_or_else(|| (1, self.rest()), |patience| (2, patience));
            _ = ppoll(&mut awaited[..count], Some(limit.into()), None);
            self.watching.store(false, SeqCst);
            self.dozing.store(false, SeqCst);
            if awaited[0].any() == Some(true) {
                _ = self.call.read();
            }
        }
        self.push();
        let work = self.work.lock().take();
        work.into_iter().for_each(|(operator, progress, _)| progress.leave(operator));
    }

    /// How long to stand by this time.
    fn rest(&self) -> Duration {
        let rest = Duration::from_nanos(self.rest.swap(0, Relaxed).into());
        self.dozing.store(true, SeqCst);
        let is_long = !self.hurried.swap(false, SeqCst) && rest > 2 * SHORTEST;
        self.dozing.fetch_and(is_long, SeqCst);
        if is_long { rest } else { SHORTEST }
    }

    #[inline]
    fn push(&self) {
        if self.any_holding.load(Relaxed) {
            let mut holding = self.holding.lock();
            holding.drain(..).for_each(|link| link.flush());
            self.any_holding.store(false, Relaxed);
        }
    }

    pub fn close(&self) {
        self.closing.store(true, SeqCst);
        _ = self.call.write(1);
    }
}

impl Mesh {
    /// Notes that `link` holds frames back, so that a push or a wait sends them.
    pub fn hold(&self, link: &Arc<Link>) {
        let mut holding = self.shifts.holding.lock();
        if !holding.iter().any(|known| Arc::ptr_eq(known, link)) {
            holding.push(link.clone());
        }
        self.shifts.any_holding.store(true, Relaxed);
    }

    /// Notes that a link gathers frames which no caller may come to send, so that the thread soon does.
    #[inline]
    pub fn hurry(&self) {
        let shifts = &self.shifts;
        if !shifts.hurried.load(SeqCst) {
            shifts.hurried.store(true, SeqCst);
            if shifts.dozing.swap(false, SeqCst) {
                _ = shifts.call.write(1);
            }
        }
    }

    /// Sends the frames that are held back.
    pub fn push(&self) {
        self.shifts.push();
    }

    /// Like [`Link::recall`], for every link to `rank`.
    pub fn recall(&self, rank: Rank) {
        self.board.links().iter().filter(|link| link.peer() == Some(rank)).for_each(|link| link.recall());
    }
}

impl Chores for Mesh {
    #[inline]
    fn poll(&self) -> bool {
        let shifts = &self.shifts;
        shifts.push();
        let Some(mut work) = shifts.work.try_lock() else { return false };
        let Some((operator, progress, standby)) = work.as_mut() else { return false };
        if let Some(rest) = standby.poll(Instant::now) {
            shifts.rest.store(rest.as_nanos() as u32, Relaxed);
        }
        let busy = progress.glimpse(operator);
        if !shifts.relieved.load(SeqCst) {
            shifts.relieved.store(true, SeqCst);
        }
        if shifts.watching.load(SeqCst) && shifts.watching.swap(false, SeqCst) {
            _ = shifts.call.write(1);
        }
        busy
    }

    fn hand_back(&self) {
        self.push();
        if self.shifts.relieved.swap(false, SeqCst) || !self.shifts.watching.load(SeqCst) {
            _ = self.shifts.call.write(1);
        }
    }
}
