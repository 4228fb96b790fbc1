//! Runs a group of calls, on any mix of communicators, so that none waits for a later one.

use std::collections::HashMap;

use super::batch::Batches;
use super::brief::Brief;
use super::call::{Call, Kind};
use super::communicator::{Books, Communicator};
use super::host::{Advance, Desk, Progress, Run};
use super::journal;
use super::launch::Launcher;
use super::observe;
use super::task::Planning;
use crate::device::plan::{Role, Step, Task};
use crate::gpu::Stream;
use crate::health::Waiting;
use crate::world::Backoff;
use crate::{Error, Rank, Result};

/// A call, the communicator that it is made on, and its stream, which ranks on the host ignore.
pub type Request<'a> = (&'a Communicator, Call, Stream);

/// Runs calls that have passed [`Communicator::check`]. Ranks on a GPU return once they are
/// enqueued, and ranks on the host when they are done.
///
/// A communicator's collectives run in order, and so do the messages of each pair. Messages to and
/// from different peers do not wait for each other.
///
/// # Safety
/// Each call's memory is valid, and nothing else uses it, until the call has run.
#[inline]
pub unsafe fn submit(group: &[Request]) -> Result<()> {
    if let [(communicator, call, _)] = group
        && Brief::serves(&communicator.staging, call)
        && (call.bias == 0 && communicator.has_work(call) && !crate::events::is_on())
    {
        // SAFETY: the caller's promise.
        return unsafe { communicator.run_brief(call) };
    }
    // SAFETY: the caller's promise.
    unsafe { submit_any(group) }
}

unsafe fn submit_any(group: &[Request]) -> Result<()> {
    let _seen = crate::events::is_on().then(|| observe::start(group));
    // SAFETY: the caller's promise.
    journal::recorded(group.iter().map(|(communicator, call, _)| (*communicator, call)), || unsafe { run(group) })
}

#[inline(always)]
unsafe fn run(group: &[Request]) -> Result<()> {
    if let &[(communicator, ref call, stream)] = group
        && (call.root != communicator.team.rank() || !call.kind.is_pairwise())
        && !communicator.exchanges(call)
    {
        // SAFETY: the caller's promise.
        return if communicator.has_work(call) { unsafe { communicator.run_one(call, stream) } } else { Ok(()) };
    }
    if let [(communicator, first, _), (other, second, _)] = group
        && (std::ptr::eq(*communicator, *other) && communicator.is_shift([first, second]))
    {
        // SAFETY: the caller's promise.
        return unsafe { communicator.run_shift([first, second]) };
    }
    // SAFETY: the caller's promise.
    unsafe { submit_many(group) }
}

unsafe fn submit_many(group: &[Request]) -> Result<()> {
    let mut batches: Vec<Batch> = Vec::new();
    for &(communicator, call, stream) in group.iter().filter(|(communicator, call, _)| communicator.has_work(call)) {
        let known = batches.iter().position(|batch| std::ptr::eq(batch.communicator, communicator));
        let index = known.unwrap_or_else(|| {
            batches.push(Batch { communicator, calls: Vec::new(), streams: Vec::new() });
            batches.len() - 1
        });
        batches[index].calls.push(call);
        if !batches[index].streams.contains(&stream) {
            batches[index].streams.push(stream);
        }
    }
    batches.iter_mut().try_for_each(Batch::arrange)?;
    let (mut on_gpu, mut on_host) = (Vec::new(), Vec::new());
    for Batch { communicator, calls, streams } in &batches {
        match (communicator.team.world().place().gpu(), communicator.phases(calls)?) {
            (Some(_), phases) => on_gpu.push((communicator, phases, streams)),
            (None, phases) => on_host.push((*communicator, phases)),
        }
    }
    // In turns: one GPU's queue could fill with launches that wait for another's.
    for phase in 0..on_gpu.iter().map(|(_, phases, _)| phases.len()).max().unwrap_or(0) {
        for (communicator, phases, streams) in on_gpu.iter().filter(|(_, phases, _)| phase < phases.len()) {
            communicator.journal.record_inner(&phases[phase]);
            // SAFETY: the caller's promise.
            unsafe { communicator.launch(&phases[phase], streams)? };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { drive(&on_host) }
}

/// One communicator's part of a group.
struct Batch<'a> {
    communicator: &'a Communicator,
    calls: Vec<Call>,
    streams: Vec<Stream>,
}

impl Communicator {
    /// How far a message travels round the ranks. Both its ends get the same answer.
    fn shift(&self, call: &Call) -> Option<usize> {
        let (size, me, peer) = (self.team.size(), self.team.rank().index(), call.root.index());
        call.kind
            .is_pairwise()
            .then(|| (size + if call.kind == Kind::Send { peer } else { 2 * me + size - peer } - me) % size)
    }

    /// Collectives, then each pair's first message by its shift, then each pair's second, and so on.
    pub(super) fn in_shared_order(&self, calls: Vec<Call>) -> impl Iterator<Item = Call> {
        let mut seen = HashMap::new();
        let mut key = |call: &Call| {
            let shift = self.shift(call)?;
            let earlier = seen.entry((call.kind, shift)).and_modify(|count| *count += 1).or_insert(0usize);
            Some((*earlier, shift, call.kind == Kind::Recv))
        };
        let mut keyed: Vec<_> = calls.into_iter().map(|call| (key(&call), call)).collect();
        keyed.sort_by_key(|(key, _)| *key);
        keyed.into_iter().map(|(_, call)| call)
    }

    /// Fails the world with an error that a run found, so that the peers hear of it.
    fn fatal<T>(&self, outcome: Result<T>) -> Result<T> {
        let health = self.team.world().health();
        // A peer may have been first. The call then gives the error that the world keeps.
        outcome.inspect_err(|error| health.fail(error.clone())).or_else(|error| health.check().and(Err(error)))
    }

    /// The call is recorded while its signature travels.
    unsafe fn run_brief(&self, call: &Call) -> Result<()> {
        self.team.world().health().check()?;
        let books = &mut *self.books.lock();
        // SAFETY: the caller's promise.
        let brief = unsafe { self.start_brief(books, call) };
        journal::recorded([(self, call)].into_iter(), || self.complete(brief, &mut books.desk, call))
    }

    unsafe fn run_one(&self, call: &Call, stream: Stream) -> Result<()> {
        let health = self.team.world().health();
        if self.team.world().place().gpu().is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.launch(std::slice::from_ref(call), &[stream]) };
        }
        health.check()?;
        let books = &mut *self.books.lock();
        let mut desk = std::mem::take(&mut books.desk);
        for bias in [false, true].into_iter().take(1 + usize::from(call.bias != 0)) {
            // SAFETY: the caller's promise.
            self.complete(unsafe { self.start(books, call, bias, &mut desk) }, &mut desk, call)?;
        }
        books.desk = desk;
        Ok(())
    }

    /// Whether these are a send to a peer and a receive from one, on the host: the commonest group.
    fn is_shift(&self, calls: [&Call; 2]) -> bool {
        let is_message = |call: &&Call| call.kind.is_pairwise() && call.root != self.team.rank() && self.has_work(call);
        self.team.world().place().gpu().is_none() && calls[0].kind != calls[1].kind && calls.iter().all(is_message)
    }

    /// Such a group has nothing to arrange, and allocates nothing.
    unsafe fn run_shift(&self, calls: [&Call; 2]) -> Result<()> {
        let health = self.team.world().health();
        health.check()?;
        let mut books = self.books.lock();
        let mut tracks = calls.map(|call| {
            let mut desk = books.spare_desks.pop().unwrap_or_default();
            // SAFETY: the caller's promise.
            let run = Some((unsafe { self.start(&mut books, call, false, &mut desk) }, call));
            Track { communicator: self, waiting: Vec::new(), run, desk, stuck: None }
        });
        drop(books);
        let mut backoff = Backoff::new(health);
        while tracks.iter().any(Track::is_live) {
            let mut progress = Progress::Stuck;
            for track in tracks.iter_mut().filter(|track| track.is_live()) {
                // SAFETY: the caller's promise.
                progress = progress.max(unsafe { track.turn(&backoff) }?);
            }
            rest(&mut backoff, progress);
        }
        self.books.lock().spare_desks.extend(tracks.iter_mut().map(|track| std::mem::take(&mut track.desk)));
        Ok(())
    }

    /// Waits for the end of a call on the host.
    #[inline(always)]
    fn complete(&self, mut run: impl Advance, desk: &mut Desk, call: &Call) -> Result<()> {
        let mut backoff = Backoff::new(self.team.world().health());
        loop {
            match self.advance(&mut run, desk, call, backoff.is_sleeping()) {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Moved) => backoff.reset(),
                Ok(Progress::Stuck) => backoff.snooze_for(|| self.journal.awaited(call, 0))?,
                Err(error) => return self.fatal(Err(error)),
            }
        }
    }

    /// Does all that is ready. A call that is `late` fails if it waits for a member that has left.
    #[inline(always)]
    fn advance(&self, run: &mut impl Advance, desk: &mut Desk, call: &Call, late: bool) -> Result<Progress> {
        // All that a member sent is here once it is known to have left.
        let absent = if late { run.unheard() } else { None };
        let gone = absent.and_then(|rank| self.team.world().gone(self.team.world_rank(rank)));
        match (run.advance(desk)?, gone) {
            (Progress::Stuck, Some(cause)) if run.unheard() == absent => {
                Err(Error::Remote(format!("{cause} before this {}", call.kind.name())))
            }
            (progress, _) => Ok(progress),
        }
    }

    #[inline(always)]
    unsafe fn start_brief<'a>(&'a self, books: &mut Books, call: &'a Call) -> Brief<'a> {
        books.sequences[0] += 1;
        // SAFETY: the caller's promise.
        unsafe { Brief::start(&self.staging, &self.context, call, books.sequences[0] - 1) }
    }

    /// Starts a call on the host, or with `bias` the addition that follows it.
    unsafe fn start<'a>(&'a self, books: &mut Books, call: &'a Call, bias: bool, desk: &mut Desk) -> Started<'a> {
        if !bias && Brief::serves(&self.staging, call) {
            // SAFETY: the caller's promise.
            return Started::Brief(unsafe { self.start_brief(books, call) });
        }
        let planning = Planning { staging: &self.staging, windows: &books.windows };
        let task = if bias { planning.bias(call, &mut desk.steps) } else { planning.task(call, &mut desk.steps) };
        let sequence = match task.0.role {
            Role::Local => &mut 0,
            _ => &mut books.sequences[planning.tally(call)],
        };
        *sequence += 1;
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(&self.staging, &self.context, task, &desk.steps, call, *sequence - 1) };
        Started::Planned(run.offer(call, &books.reachable))
    }

    /// Enqueues arranged calls in as few launches as hold them. They wait for all `streams`, and hold all back.
    unsafe fn launch(&self, calls: &[Call], streams: &[Stream]) -> Result<()> {
        self.team.world().health().check()?;
        let Books { windows, desk, gpu: Some((launcher, order)), .. } = &mut *self.books.lock() else { return Ok(()) };
        let (planning, (&stream, others)) =
            (Planning { staging: &self.staging, windows }, (&streams[0], &streams[1..]));
        others.iter().try_for_each(|&other| order.link(other, stream))?;
        launcher.clear();
        let batches = Batches::new(planning, calls);
        order.run(stream, |mut overlaps| {
            // SAFETY: the caller's promise.
            let mut flush = |launcher: &mut Launcher| unsafe { launcher.flush(stream, &mut overlaps) };
            for (index, call) in calls.iter().enumerate() {
                let (task, before) =
                    (planning.task(call, &mut desk.steps), index.checked_sub(1).map(|index| &calls[index]));
                let reduces = (call.kind.reduces() || call.kind == Kind::Recv && task.0.role == Role::Local)
                    .then_some(call.datatype);
                if !joins(launcher, before, (call, &task.0, &desk.steps), |count| batches.admits(index, count)) {
                    flush(launcher)?;
                }
                launcher.push(task, &desk.steps, reduces)?;
                if call.bias != 0 {
                    flush(launcher)?;
                    launcher.push(planning.bias(call, &mut desk.steps), &desk.steps, reduces)?;
                    flush(launcher)?;
                }
            }
            flush(launcher)
        })?;
        others.iter().try_for_each(|&other| order.link(stream, other))
    }
}

/// Whether a task can go in the same launch as the call `before` it. `overlaps` says whether it may run beside so many
/// of the calls before it.
fn joins(
    launcher: &Launcher,
    before: Option<&Call>,
    (call, task, steps): (&Call, &Task, &[Step]),
    overlaps: impl Fn(usize) -> bool,
) -> bool {
    let fits = || launcher.fits(1, steps.len(), call.kind.reduces().then_some(call.datatype));
    match (before.map(|before| before.kind.is_pairwise()), call.kind) {
        (None, _) => true,
        // A send leaves room for the receive of its shift: apart, a ring of sends could wait for ever.
        (Some(true), Kind::Send) => launcher.fits(2, 2, None),
        (Some(true), _) => launcher.fits(1, 1, None),
        (Some(false), _) if task.role != Role::Collective => false,
        (Some(false), _) if task.packets => launcher.has_cell() && fits() && overlaps(launcher.bursts()),
        (Some(false), _) => launcher.bursts() == 0 && fits(),
    }
}

impl Batch<'_> {
    /// Puts collectives first, then messages in an order that all ranks share, so that it can be cut
    /// into launches anywhere. A message to oneself becomes one copy.
    fn arrange(&mut self) -> Result<()> {
        let (communicator, me) = (self.communicator, self.communicator.team.rank());
        let mut calls = communicator.in_shared_order(std::mem::take(&mut self.calls));
        while let Some(mut call) = calls.next() {
            if call.kind.is_pairwise() && call.root == me {
                let matches = |other: &Call| {
                    (other.kind, other.root, other.count, other.datatype) == (Kind::Recv, me, call.count, call.datatype)
                };
                let receive = calls.next().filter(|other| call.kind == Kind::Send && matches(other)).ok_or_else(|| {
                    Error::Usage(format!("rank {me} has a {} to itself without its other end, of the same count and type, in the same group", call.kind.name()))
                })?;
                call.output = receive.output;
            }
            self.calls.push(call);
        }
        Ok(())
    }
}

/// A call on the host that is under way.
#[expect(clippy::large_enum_variant, reason = "a call allocates nothing")]
enum Started<'a> {
    Brief(Brief<'a>),
    Planned(Run<'a>),
}

impl Advance for Started<'_> {
    fn advance(&mut self, desk: &mut Desk) -> Result<Progress> {
        match self {
            Self::Brief(brief) => brief.advance(desk),
            Self::Planned(run) => run.advance(desk),
        }
    }

    fn unheard(&self) -> Option<Rank> {
        match self {
            Self::Brief(brief) => brief.unheard(),
            Self::Planned(run) => run.unheard(),
        }
    }
}

/// Calls on the host that run one after another.
struct Track<'a> {
    communicator: &'a Communicator,
    /// Each call, and whether this is the addition of its bias; last first.
    waiting: Vec<(&'a Call, bool)>,
    run: Option<(Started<'a>, &'a Call)>,
    desk: Desk,
    stuck: Option<Waiting<'a>>,
}

/// A track for the collectives among `calls`, and one for each peer and direction.
fn tracks_of<'a>(communicator: &'a Communicator, calls: &'a [Call]) -> Vec<Track<'a>> {
    communicator.journal.record_inner(calls);
    let (mut tracks, mut known) = (Vec::new(), HashMap::new());
    for call in calls.iter().rev() {
        let index = *known.entry(call.kind.is_pairwise().then_some((call.kind, call.root))).or_insert_with(|| {
            tracks.push(Track { communicator, waiting: Vec::new(), run: None, desk: Desk::default(), stuck: None });
            tracks.len() - 1
        });
        tracks[index].waiting.extend((call.bias != 0).then_some((call, true)).into_iter().chain([(call, false)]));
    }
    tracks
}

/// Runs the phases of ranks on the host, all ranks at once.
unsafe fn drive(batches: &[(&Communicator, Vec<Vec<Call>>)]) -> Result<()> {
    batches.iter().try_for_each(|(communicator, _)| communicator.team.world().health().check())?;
    let Some((first, _)) = batches.first() else { return Ok(()) };
    let mut ranks: Vec<_> =
        batches.iter().map(|(communicator, phases)| (*communicator, phases.iter(), Vec::new())).collect();
    let (mut backoff, mut outcome) = (Backoff::new(first.team.world().health()), Ok(()));
    while !ranks.is_empty() {
        let mut progress = Progress::Stuck;
        // A communicator that fails ends only its own calls.
        ranks.retain_mut(|(communicator, phases, tracks)| {
            if tracks.is_empty() {
                tracks.extend(phases.next().into_iter().flat_map(|calls| tracks_of(communicator, calls)));
            }
            tracks.retain_mut(|track| {
                // SAFETY: the caller's promise.
                let advanced = unsafe { track.turn(&backoff) };
                progress = progress.max(*advanced.as_ref().unwrap_or(&Progress::Done));
                if advanced.is_err() {
                    *phases = Default::default();
                }
                outcome = outcome.clone().and(advanced.clone().map(drop));
                advanced.is_ok() && track.is_live()
            });
            !tracks.is_empty() || phases.len() > 0
        });
        rest(&mut backoff, progress);
    }
    outcome
}

/// Ends a round of turns. Each track finds its own world's failure in the next.
fn rest(backoff: &mut Backoff, progress: Progress) {
    if progress != Progress::Stuck {
        backoff.reset();
    } else if backoff.snooze().is_err() {
        std::thread::yield_now();
    }
}

impl Track<'_> {
    fn is_live(&self) -> bool {
        self.run.is_some() || !self.waiting.is_empty()
    }

    /// Does all that is ready, and makes a failure or a long wait known.
    unsafe fn turn(&mut self, backoff: &Backoff) -> Result<Progress> {
        // SAFETY: the promise made to `submit`.
        let advanced = self.communicator.fatal(unsafe { self.advance(backoff.is_sleeping()) });
        self.announce(advanced == Ok(Progress::Stuck) && backoff.is_long());
        advanced
    }

    /// Keeps its call known to reports on stalls while it `is_stuck`.
    fn announce(&mut self, is_stuck: bool) {
        let Communicator { team, journal, .. } = self.communicator;
        let later = || self.waiting.iter().filter(|(_, bias)| !bias).count();
        let announce =
            |(_, call): &(_, &Call)| team.world().health().activity().announce(journal.awaited(call, later()));
        self.stuck =
            self.stuck.take().or_else(|| self.run.as_ref().filter(|_| is_stuck).map(announce)).filter(|_| is_stuck);
    }

    unsafe fn advance(&mut self, late: bool) -> Result<Progress> {
        if self.run.is_none() {
            // SAFETY: the promise made to `submit`.
            let start = |(call, bias)| unsafe {
                (self.communicator.start(&mut self.communicator.books.lock(), call, bias, &mut self.desk), call)
            };
            self.run = self.waiting.pop().map(start);
        }
        let Some((run, call)) = &mut self.run else { return Ok(Progress::Done) };
        let progress = self.communicator.advance(run, &mut self.desk, call, late)?;
        match progress {
            Progress::Done => self.run = None,
            Progress::Stuck => self.communicator.team.world().health().check()?,
            Progress::Moved => {}
        }
        Ok(progress)
    }
}
