//! Whether a rank's world has failed, and the host waits that end when it does.

mod activity;
mod kernels;
mod ranks;

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use memmap2::MmapMut;
use parking_lot::{Condvar, Mutex};

pub use self::activity::{Account, Activity, Awaited, Journal, Lane, Need, Pair, Wait, Waiting, tell};
pub use self::ranks::Ranks;
use crate::device::alarm::Alarm;
use crate::{Error, Result};

/// Turns a kernel's [`Alarm::fault`] into an error.
pub type Explain = Box<dyn Fn(&[u64; 8]) -> Error + Send + Sync>;
type Watcher = Box<dyn Fn(&Error) + Send + Sync>;

/// Work that a waiting thread can take off a background thread.
pub trait Chores: Send + Sync {
    /// Does what there is, without blocking. False if there was nothing.
    fn poll(&self) -> bool;
    /// The waiting thread is going to sleep.
    fn hand_back(&self);
}

/// The pages of alarms that are not in use. None is unmapped, because a GPU may have it pinned.
static SPARE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The first failure of one rank of one world. A failure is final.
pub struct Health {
    /// A page of its own, so that it can be pinned for a GPU.
    alarm: &'static Alarm,
    error: OnceLock<Error>,
    explain: Mutex<Option<Explain>>,
    watchers: Mutex<Vec<Watcher>>,
    followers: Mutex<Vec<Arc<Health>>>,
    crowded: AtomicBool,
    /// Waits in a row that [`linger`](Self::linger) has not ended.
    misses: AtomicU32,
    chores: OnceLock<Weak<dyn Chores>>,
    rings: AtomicU64,
    sleepers: AtomicU32,
    bell: (Mutex<()>, Condvar),
    activity: Activity,
}

impl Health {
    /// Make it before joining, so that another thread can end a start-up that takes too long.
    pub fn new() -> Arc<Self> {
        let map =
            || ManuallyDrop::new(MmapMut::map_anon(size_of::<Alarm>()).expect("out of memory")).as_mut_ptr() as usize;
        let page = SPARE.lock().pop().unwrap_or_else(map) as *mut Alarm;
        // SAFETY: the page is aligned, large enough, stays mapped and has no other user; zeroes are a valid Alarm.
        let alarm = unsafe {
            page.write_bytes(0, 1);
            &*page
        };
        Arc::new(Self {
            alarm,
            error: OnceLock::new(),
            explain: Mutex::default(),
            watchers: Mutex::default(),
            followers: Mutex::default(),
            crowded: AtomicBool::new(false),
            misses: AtomicU32::new(0),
            chores: OnceLock::new(),
            rings: AtomicU64::new(0),
            sleepers: AtomicU32::new(0),
            bell: Default::default(),
            activity: Activity::new(),
        })
    }

    /// The words shared with kernels.
    #[inline]
    pub fn alarm(&self) -> &Alarm {
        self.alarm
    }

    /// What reports on stalls say of this rank.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Brings what that says of the waits in the program's kernels up to date. One thread calls it, now and then.
    pub fn sample_kernels(&self) {
        self.activity.in_kernel.lock().sample(self.alarm);
    }

    /// Fails the world, unless it has failed already: tells the peers, stops kernels and ends every host wait.
    pub fn fail(&self, error: Error) {
        let error = self.kernel_fault().unwrap_or(error);
        if self.error.set(error.clone()).is_ok() {
            tracing::warn!("{error}");
            crate::events::trace().inspect(|trace| trace.fail(&error));
            // Peers come first: a thread that sees the failure may end the process, which would hide the cause.
            self.watchers.lock().iter().for_each(|watcher| watcher(&error));
            self.followers.lock().iter().for_each(|follower| follower.fail(error.clone()));
        }
        // Pairs with the load in `check`.
        self.alarm().abort.store(1, Ordering::Release);
        self.ring();
    }

    /// The failure, if there has been one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        // Pairs with the store in `fail`, or a kernel's.
        if self.alarm().abort.load(Ordering::Acquire) == 0 { Ok(()) } else { Err(self.failure()) }
    }

    #[cold]
    fn failure(&self) -> Error {
        if self.error.get().is_none() {
            self.fail(Error::Gpu("a kernel aborted the world".into()));
        }
        self.error.wait().clone()
    }

    fn kernel_fault(&self) -> Option<Error> {
        // Pairs with the kernel's release store, which follows its writes to `fault`.
        if self.alarm().faulted.load(Ordering::Acquire) == 0 {
            return None;
        }
        // SAFETY: a reference is valid to read; volatile, because a kernel wrote it.
        let fault = unsafe { std::ptr::read_volatile(&self.alarm().fault) };
        let unexplained = || Error::Gpu(format!("a kernel reported the fault {fault:x?}"));
        Some(self.explain.lock().as_ref().map_or_else(unexplained, |explain| explain(&fault)))
    }

    /// Sets how a kernel's fault becomes the error. `explain` must not call back into this `Health`.
    pub fn explain_with(&self, explain: Explain) {
        *self.explain.lock() = Some(explain);
    }

    /// Has `watcher` called on the thread that fails the world, before waits end.
    pub fn on_failure(&self, watcher: impl Fn(&Error) + Send + Sync + 'static) {
        self.watchers.lock().push(Box::new(watcher));
    }

    /// Runs `work`, and meanwhile passes a failure on to `follower`.
    pub fn leading<T>(&self, follower: &Arc<Health>, work: impl FnOnce() -> T) -> T {
        self.followers.lock().push(follower.clone());
        self.error.get().into_iter().for_each(|error| follower.fail(error.clone()));
        let outcome = work();
        self.followers.lock().retain(|other| !Arc::ptr_eq(other, follower));
        outcome
    }

    /// Says that this node has more ranks than cores, so that waits give theirs up at once.
    pub fn set_crowded(&self, crowded: bool) {
        self.crowded.store(crowded, Ordering::Relaxed);
    }

    /// What [`set_crowded`](Self::set_crowded) said.
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Ordering::Relaxed)
    }

    /// Gives waits something to do.
    pub fn set_chores(&self, chores: Weak<dyn Chores>) {
        _ = self.chores.set(chores);
    }

    /// Serves the network once, if there is one; false if nothing had arrived. Waits do this themselves, and a call
    /// that programs repeat in a loop of their own is quicker for it.
    #[inline]
    pub fn poll(&self) -> bool {
        self.chores().is_some_and(|chores| chores.poll())
    }

    /// For a call that programs repeat until it succeeds, when it has not: serves the network, and lets another rank
    /// run if there are too few cores.
    #[inline]
    pub fn relax(&self) -> Result<()> {
        if !self.poll() && self.crowded.load(Ordering::Relaxed) {
            std::thread::yield_now();
        }
        self.check()
    }

    #[inline]
    fn chores(&self) -> Option<Arc<dyn Chores>> {
        self.chores.get()?.upgrade()
    }

    /// Waits for a condition that a peer or a kernel makes true by writing memory. However long, it is no stall.
    #[inline]
    pub fn wait_until(&self, done: impl FnMut() -> bool) -> Result<()> {
        self.wait(done, Backoff::snooze)
    }

    /// The same, for something whose absence is a stall.
    #[inline]
    pub fn wait_for(&self, awaited: impl Fn() -> Awaited, done: impl FnMut() -> bool) -> Result<()> {
        self.wait(done, |backoff| backoff.snooze_for(&awaited))
    }

    #[inline(always)]
    fn wait<'a>(
        &'a self,
        mut done: impl FnMut() -> bool,
        pause: impl Fn(&mut Backoff<'a>) -> Result<()>,
    ) -> Result<()> {
        if self.crowded.load(Ordering::Relaxed) && (done() || self.linger(&mut done)) {
            return Ok(());
        }
        let mut backoff = Backoff::new(self);
        while !done() {
            pause(&mut backoff)?;
        }
        Ok(())
    }

    /// Spins for about as long as a switch of threads takes, in case the one peer that matters has a core too.
    /// While that keeps failing, it is tried only now and then.
    fn linger(&self, done: &mut impl FnMut() -> bool) -> bool {
        let misses = self.misses.load(Ordering::Relaxed);
        let spins = if misses < 4 || misses.is_multiple_of(16) { 128 } else { 0 };
        let found = (0..spins).any(|_| {
            std::hint::spin_loop();
            done()
        });
        self.misses.store(if found { 0 } else { misses.wrapping_add(1) }, Ordering::Relaxed);
        found
    }

    /// Sleeps until `ready` gives a value. It is asked after each [`ring`](Self::ring), and every `period`.
    pub fn sleep_until<T>(&self, period: Duration, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            let rings = self.rings();
            if let Some(value) = ready() {
                return Ok(value);
            }
            self.check()?;
            self.chores().iter().for_each(|chores| chores.hand_back());
            self.sleep(rings, period);
        }
    }

    /// Wakes the sleeping waits, because something has arrived.
    pub fn ring(&self) {
        // Sequentially consistent with `sleep`: it sees this ring, or this sees the sleeper.
        self.rings.fetch_add(1, Ordering::SeqCst);
        if self.sleepers.load(Ordering::SeqCst) > 0 {
            drop(self.bell.0.lock());
            self.bell.1.notify_all();
        }
    }

    fn rings(&self) -> u64 {
        // Pairs with the addition in `ring`.
        self.rings.load(Ordering::SeqCst)
    }

    fn sleep(&self, rings_seen: u64, limit: Duration) {
        let mut guard = self.bell.0.lock();
        // Pairs with the load in `ring`.
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        if self.rings() == rings_seen {
            self.bell.1.wait_for(&mut guard, limit);
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        SPARE.lock().push(std::ptr::from_ref(self.alarm) as usize);
    }
}

/// The pauses of a polling loop: it spins, then yields, then sleeps for up to a millisecond at a time.
pub struct Backoff<'a> {
    health: &'a Health,
    step: u32,
    rings: u64,
    /// How often it has given way since the last progress.
    idle: u32,
    waiting: Option<Waiting<'a>>,
}

impl<'a> Backoff<'a> {
    /// About 50 µs, which outlasts a peer's large copy: on a busy machine, a yield can cost a whole time slice.
    const SPINS: u32 = 2048;
    const YIELDS: u32 = 2048;
    /// A count of its own, because a yield may take a time slice and traffic keeps a wait from sleeping.
    const LONG: u32 = 64;

    /// Starts with the shortest pause.
    #[inline]
    pub fn new(health: &'a Health) -> Self {
        Self { health, step: 0, rings: 0, idle: 0, waiting: None }
    }

    /// Goes back to the shortest pause, after progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.step, self.idle, self.waiting) = (0, 0, None);
    }

    /// Pauses once. Fails if the world has, though not while it still spins.
    #[inline]
    pub fn snooze(&mut self) -> Result<()> {
        self.step = self.step.saturating_add(1);
        if self.step < Self::SPINS && !self.health.crowded.load(Ordering::Relaxed) {
            match self.health.chores() {
                None => std::hint::spin_loop(),
                // A look at the sockets takes as long as many pauses.
                Some(chores) => self.step = (self.step + 7 * u32::from(!chores.poll())).min(Self::SPINS),
            }
            return Ok(());
        }
        self.give_way()
    }

    /// Pauses once, and makes the wait known to reports on stalls once it is long.
    #[inline]
    pub fn snooze_for(&mut self, awaited: impl FnOnce() -> Awaited) -> Result<()> {
        if self.is_long() && self.waiting.is_none() {
            self.waiting = Some(self.health.activity.announce(awaited()));
        }
        self.snooze()
    }

    /// Whether the wait is worth announcing.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.idle >= Self::LONG
    }

    /// Whether the wait has grown so long that a slow check costs nothing more.
    #[inline]
    pub fn is_sleeping(&self) -> bool {
        self.step > Self::SPINS + Self::YIELDS
    }

    fn give_way(&mut self) -> Result<()> {
        self.idle = self.idle.saturating_add(1);
        self.health.check()?;
        match self.step.checked_sub(Self::SPINS + Self::YIELDS) {
            None if self.health.poll() => self.step = self.step.min(Self::SPINS),
            None => std::thread::yield_now(),
            Some(0) => self.health.chores().iter().for_each(|chores| chores.hand_back()),
            Some(naps) => self.health.sleep(self.rings, Duration::from_micros(20 + u64::from(naps / 4).min(980))),
        }
        self.rings = self.health.rings();
        Ok(())
    }
}
