//! Who runs a rank's event loop: a caller that is waiting anyway, else the progress thread.
//!
//! Waking a thread takes longer than a message does, so while callers poll the sockets the thread stands by and
//! only looks in every [`STANDBY`]. That is the longest that a request waits after the last caller has gone.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::Mesh;
use super::progress::Progress;
use crate::bootstrap::link::Link;
use crate::bootstrap::switchboard::Operator;
use crate::health::Chores;
use crate::{Error, Rank, Result};

const STANDBY: Duration = Duration::from_micros(500);

/// The flags are sequentially consistent: a caller sees `watching`, or the thread sees `relieved`.
pub struct Shifts {
    /// None once the thread has begun to close.
    pub work: Mutex<Option<(Operator, Progress)>>,
    /// A caller has polled since the thread last looked.
    relieved: AtomicBool,
    /// The thread is waiting for events, and would miss those that a caller takes.
    watching: AtomicBool,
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
        let (work, relieved, watching, closing, holding, any_holding) = Default::default();
        Ok(Self { work, relieved, watching, closing, call, holding, any_holding })
    }

    /// The thread's whole life. `events` is readable when the operator has something to do.
    pub fn run(&self, events: BorrowedFd) {
        while !self.closing.load(SeqCst) {
            // Waiting for a caller that is at it would only take its core.
            let patience = self.work.try_lock().and_then(|mut work| {
                let (operator, progress) = work.as_mut()?;
                progress.turn(operator, Duration::ZERO);
                Some(progress.patience().min(operator.patience()))
            });
            self.watching.store(true, SeqCst);
            let stand_by = self.relieved.swap(false, SeqCst) || patience.is_none();
            self.watching.fetch_and(!stand_by, SeqCst);
            let mut awaited = [self.call.as_fd(), events].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let (count, limit) = patience.filter(|_| !stand_by).map_or((1, STANDBY), |patience| (2, patience));
            _ = ppoll(&mut awaited[..count], Some(limit.into()), None);
            self.watching.store(false, SeqCst);
            if awaited[0].any() == Some(true) {
                _ = self.call.read();
            }
        }
        self.push();
        let work = self.work.lock().take();
        work.into_iter().for_each(|(operator, progress)| progress.leave(operator));
    }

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
    fn poll(&self) -> bool {
        let shifts = &self.shifts;
        shifts.push();
        let Some(mut work) = shifts.work.try_lock() else { return false };
        let busy = work.as_mut().is_some_and(|(operator, progress)| progress.glimpse(operator));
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
