//! Groups: what a thread has asked for since `ncclGroupStart`, and how it is then run.
//!
//! Outside a group, a call is run as a group of one.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::comm::Comm;
use super::config::{Fields, Versioned};
use super::given;
use super::one_sided::Step;
use super::status::Status;
use crate::collective::{Call, Communicator, Request, submit};
use crate::gpu::Stream;
use crate::memory::Place;
use crate::{Error, Result};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

/// The lists keep their memory from one group to the next.
#[derive(Default)]
struct Group {
    /// The references are into `held`.
    calls: Vec<Request<'static>>,
    held: Vec<Arc<Comm>>,
    steps: Vec<Step>,
    jobs: Vec<Job>,
    /// The first error that was fatal to a call's communicator. The group's end repeats it.
    failure: Option<Error>,
}

/// Work that waits for other ranks, which this same thread may have to start.
pub struct Job {
    /// The communicator on which it is collective. One communicator's jobs run in order.
    on: Arc<Comm>,
    /// The communicator that it starts, if another.
    child: Option<Arc<Comm>>,
    work: Option<Box<dyn FnOnce() -> Result<()> + Send>>,
}

impl Job {
    pub fn new(on: &Arc<Comm>, child: Option<Arc<Comm>>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        let job = Self { on: on.clone(), child, work: Some(Box::new(work)) };
        job.comms().for_each(|comm| _ = comm.jobs.fetch_add(1, Relaxed));
        job
    }

    /// Adds it to the thread's group, or without one runs it.
    pub fn start(self) -> Result<Status> {
        if !is_open() {
            return run_jobs(vec![self]);
        }
        GROUP.with_borrow_mut(|group| group.jobs.push(self));
        Ok(Status::Success)
    }

    fn comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        [&self.on].into_iter().chain(&self.child)
    }

    fn run(mut self) -> Result<()> {
        let panicked = |_| Err(Error::System("a bug in farside stopped the call: please report it".into()));
        let result =
            self.work.take().map_or(Ok(()), |work| catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked));
        if let Err(error) = &result {
            // A caller that has gone on can learn of an error only as the communicator's failure.
            let returned = self.on.config.blocking && self.on.opened().is_ok();
            self.comms().skip(returned.into()).for_each(|comm| comm.health.fail(error.clone()));
        }
        result
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.work.is_some() {
            self.comms().for_each(|comm| comm.health.fail(Error::System("cannot start a thread for the call".into())));
        }
        // Pairs with the acquire in `Comm::in_progress`.
        self.comms().for_each(|comm| _ = comm.jobs.fetch_sub(1, Release));
    }
}

/// Runs each communicator's jobs on a thread of their own, and waits for those of blocking communicators.
pub fn run_jobs(mut jobs: Vec<Job>) -> Result<Status> {
    /// Lets the next jobs start, also if these never ran.
    struct Turn(Arc<OnceLock<()>>);
    impl Drop for Turn {
        fn drop(&mut self) {
            _ = self.0.set(());
        }
    }
    let (mut result, mut threads) = (Ok(Status::Success), Vec::new());
    while let Some(comm) = jobs.first().map(|job| job.on.clone()) {
        let own: Vec<_> = jobs.extract_if(.., |job| Arc::ptr_eq(&job.on, &comm)).collect();
        let turn = Turn(Arc::default());
        let earlier = comm.turn.lock().replace(turn.0.clone());
        let run = move || {
            let _turn = (turn, earlier.map(|earlier| *earlier.wait()));
            own.into_iter().map(Job::run).reduce(Result::and).unwrap_or(Ok(()))
        };
        if comm.config.blocking && jobs.is_empty() {
            result = run().and(result);
            break;
        }
        match std::thread::Builder::new().name("farside-call".into()).spawn(run) {
            Ok(thread) if comm.config.blocking => threads.push(thread),
            Ok(_) => result = result.and(Ok(Status::InProgress)),
            Err(cause) => result = Err(Error::cannot("start a thread")(cause)),
        }
    }
    for thread in threads.into_iter().rev() {
        result = thread.join().unwrap_or(Ok(())).and(result);
    }
    result
}

pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Checks that `comm` takes work. If not, the thread's group cannot end in success either.
#[inline]
pub fn usable(comm: &Comm) -> Result<&Communicator> {
    comm.usable().inspect_err(|error| {
        if is_open() && !matches!(error, Error::Argument(_)) {
            GROUP.with_borrow_mut(|group| _ = group.failure.get_or_insert_with(|| error.clone()));
        }
    })
}

/// Adds a checked call to the thread's group, or without one submits it.
///
/// # Safety
/// The call's buffers are valid until it has run.
#[inline(always)]
pub unsafe fn enqueue(comm: &Arc<Comm>, call: &Call, stream: Stream) -> Result<()> {
    let communicator = comm.opened()?;
    if !is_open() {
        // SAFETY: the caller's promise.
        return unsafe { communicator.submit(call, stream) };
    }
    GROUP.with_borrow_mut(|group| {
        if !group.held.last().is_some_and(|last| Arc::ptr_eq(last, comm)) {
            group.held.push(comm.clone());
        }
        // SAFETY: `held` keeps the communicator in place for as long as `calls` has it.
        group.calls.push((unsafe { &*std::ptr::from_ref(communicator) }, *call, stream));
    });
    Ok(())
}

/// Adds a one-sided call to the thread's group, or without one runs it.
pub fn take(step: Step) -> Result<()> {
    if !is_open() {
        return step.run();
    }
    GROUP.with_borrow_mut(|group| match step.comm.place {
        // A wait holds its thread, and the signal may come from a later call of this group.
        Place::Host => group.jobs.push(Job::new(&step.comm.clone(), None, || step.run())),
        Place::Gpu(_) => group.steps.push(step),
    });
    Ok(())
}

/// Runs `calls`, which only enqueues, within a group.
pub fn together(calls: impl FnOnce() -> Result<()>) -> Result<Status> {
    DEPTH.set(DEPTH.get() + 1);
    let result = calls();
    result.and(end(launch))
}

fn launch(group: &mut Group) -> Result<()> {
    // SAFETY: `enqueue`'s callers vouched for the buffers.
    unsafe { submit(&group.calls) }?;
    group.steps.drain(..).try_for_each(Step::run)
}

/// Closes a group. The outermost one's calls go to `act`.
fn end(act: impl FnOnce(&mut Group) -> Result<()>) -> Result<Status> {
    let unmatched = || Error::Usage("this thread has no group to end: call ncclGroupStart first".into());
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(unmatched)?);
    if is_open() {
        return Ok(Status::Success);
    }
    // Exit handlers run after the thread's variables have been destroyed.
    let mut group = GROUP.try_with(RefCell::take).unwrap_or_default();
    let called = act(&mut group);
    group.steps.clear();
    group.calls.clear();
    group.held.clear();
    let status = run_jobs(std::mem::take(&mut group.jobs));
    let result = group.failure.take().map_or(called, Err).and(status);
    _ = GROUP.try_with(|place| place.replace(group));
    result
}

/// `ncclSimInfo_t`.
#[repr(C)]
struct SimInfo {
    head: Versioned,
    microseconds: f32,
}

export! {
    fn ncclGroupStart() {
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        end(launch)
    }

    fn ncclGroupSimulateEnd(info: *mut SimInfo) {
        end(|Group { calls, .. }| {
            // SAFETY: the caller passes an `ncclSimInfo_t`.
            let fields = given(unsafe { Fields::of(info.cast(), 0x7468_5283, "NCCL_SIM_INFO_INITIALIZER") }?, "info")?;
            require!(fields.head.size >= size_of::<SimInfo>(), "info.size is too small for an ncclSimInfo_t");
            // Ranks of one thread run side by side, and each one's calls in turn.
            let total = |on| calls.iter().filter(|(of, ..)| std::ptr::eq(*of, on)).map(|(on, call, _)| on.describe(call).microseconds).sum();
            // SAFETY: `size` covers the field.
            unsafe { (*info).microseconds = calls.iter().map(|(on, ..)| total(*on)).fold(0.0, f32::max) };
            Ok(())
        })
    }
}
