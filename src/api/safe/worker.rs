//! The thread that makes a context's non-blocking copies.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::{Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// A thread, started on first use, that does jobs in order.
#[derive(Default)]
pub(super) struct Worker {
    thread: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
    added: AtomicU64,
    /// How many of those are known to be done.
    drained: AtomicU64,
}

impl Worker {
    pub fn add(&self, job: Job) -> Result<()> {
        let mut thread = self.thread.lock();
        let (jobs, _) = match &mut *thread {
            Some(thread) => thread,
            none => {
                let (sender, jobs) = channel::<Job>();
                let work = move || jobs.into_iter().for_each(|job| job());
                none.insert((sender, crate::bootstrap::spawn("farside-copy", work)?))
            }
        };
        self.added.fetch_add(1, Ordering::Relaxed);
        jobs.send(job).map_err(Error::cannot("start a transfer"))
    }

    /// Waits for the jobs so far.
    #[inline]
    pub fn drain(&self) {
        // Pairs with the release in `await_jobs`, which another thread may have run.
        if self.drained.load(Ordering::Acquire) != self.added.load(Ordering::Relaxed) {
            self.await_jobs();
        }
    }

    fn await_jobs(&self) {
        let (sender, ended) = channel::<()>();
        let added = self.thread.lock().as_ref().map_or(0, |(jobs, _)| {
            _ = jobs.send(Box::new(|| drop(sender)));
            self.added.load(Ordering::Relaxed)
        });
        _ = ended.recv();
        // Pairs with the load in `drain`.
        self.drained.fetch_max(added, Ordering::Release);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.thread.get_mut().take() {
            drop(jobs);
            // A job may have held the last handle on this.
            _ = (thread.thread().id() != std::thread::current().id()).then(|| thread.join());
        }
    }
}
