//! Drives a group's calls on the host side by side: a track for the collectives, and one for each peer and direction.

use super::start::Started;
use super::{Desk, Progress};
use crate::Result;
use crate::collective::call::{Call, Kind};
use crate::collective::communicator::Communicator;
use crate::health::Waiting;
use crate::world::Backoff;

/// A call, and whether this is the addition of its bias.
type Job<'a> = (&'a Call, bool);

/// Calls that may run at once, sorted by their tracks.
pub(in crate::collective) struct Phase<'a>(Vec<Job<'a>>);

impl<'a> Phase<'a> {
    pub fn new(communicator: &Communicator, calls: impl Iterator<Item = &'a Call>) -> Self {
        let jobs = |call: &'a Call| [(call, false), (call, true)].into_iter().take(1 + usize::from(call.bias != 0));
        let mut jobs: Vec<_> = calls.flat_map(jobs).collect();
        jobs.sort_by_key(|(call, _)| communicator.shift(call).map(|shift| (shift, call.kind == Kind::Recv)));
        Self(jobs)
    }

    fn tracks(&'a self, communicator: &'a Communicator) -> Vec<Track<'a>> {
        communicator.journal.record_inner(self.0.iter().map(|(call, _)| *call));
        let key = |(call, _): &Job| call.kind.is_pairwise().then_some((call.kind, call.root));
        let books = &mut *communicator.books.lock();
        let track = |waiting: &'a [Job]| {
            let is_messages = key(&waiting[0]).is_some();
            let desk =
                if is_messages { books.spare_desks.pop().unwrap_or_default() } else { std::mem::take(&mut books.desk) };
            Track { communicator, waiting, run: None, desk, is_messages, stuck: None }
        };
        self.0.chunk_by(|a, b| key(a) == key(b)).map(track).collect()
    }
}

/// Calls that run one after another.
struct Track<'a> {
    communicator: &'a Communicator,
    waiting: &'a [Job<'a>],
    run: Option<(Started<'a>, &'a Call)>,
    desk: Desk,
    is_messages: bool,
    stuck: Option<Waiting<'a>>,
}

impl Communicator {
    /// Runs recorded calls that need no arranging. Small sends go first, and mostly leave one receive to wait for.
    ///
    /// # Safety
    /// As for [`submit`](crate::collective::submit).
    #[inline(always)]
    pub(in crate::collective) unsafe fn run_together<'a>(
        &self,
        calls: impl Iterator<Item = &'a Call> + Clone,
    ) -> Result<()> {
        self.team.world().health().check()?;
        let (mut books, mut sent) = (self.books.lock(), 0);
        // SAFETY: the caller's promise.
        unsafe {
            for call in calls.clone().filter(|call| call.kind == Kind::Send) {
                if !self.run_at_once(&mut books, call)? {
                    break;
                }
                sent += 1;
            }
            let mut rest = calls.filter(move |call| {
                let is_sent = call.kind == Kind::Send && sent > 0;
                sent -= usize::from(is_sent);
                !is_sent
            });
            if rest.clone().nth(1).is_none() {
                self.context.push();
                rest.next().map_or(Ok(()), |call| self.run_alone(&mut books, call))?;
                self.context.push();
                return Ok(());
            }
            drop(books);
            drive(&[(self, [Phase::new(self, rest)])])
        }
    }
}

/// Runs the phases of ranks on the host, all ranks at once.
///
/// # Safety
/// As for [`submit`](crate::collective::submit).
pub(in crate::collective) unsafe fn drive<'a>(
    batches: &'a [(&'a Communicator, impl AsRef<[Phase<'a>]>)],
) -> Result<()> {
    batches.iter().try_for_each(|(communicator, _)| communicator.team.world().health().check())?;
    let Some((first, _)) = batches.first() else { return Ok(()) };
    let mut ranks: Vec<_> =
        batches.iter().map(|(communicator, phases)| (*communicator, phases.as_ref().iter(), Vec::new())).collect();
    let (mut backoff, mut failure) = (Backoff::new(first.team.world().health()), None);
    let push = || batches.iter().for_each(|(communicator, _)| communicator.context.push());
    while !ranks.is_empty() {
        let mut progress = Progress::Stuck;
        // A communicator that fails ends only its own calls.
        ranks.retain_mut(|(communicator, phases, tracks)| {
            if tracks.is_empty() {
                *tracks = phases.next().map_or_else(Vec::new, |phase| phase.tracks(communicator));
            }
            tracks.retain_mut(|track| {
                // SAFETY: the caller's promise.
                let advanced = unsafe { track.turn(&backoff) };
                progress = progress.max(*advanced.as_ref().unwrap_or(&Progress::Done));
                let Err(error) = advanced else { return track.run.is_some() || !track.waiting.is_empty() };
                *phases = Default::default();
                failure.get_or_insert(error);
                false
            });
            !tracks.is_empty() || phases.len() > 0
        });
        if progress != Progress::Stuck {
            backoff.reset();
            continue;
        }
        // The wait serves only the first world. Each track finds its own world's failure in the next round.
        push();
        if backoff.snooze().is_err() {
            std::thread::yield_now();
        }
    }
    push();
    failure.map_or(Ok(()), Err)
}

impl Track<'_> {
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
            let start = |&(call, bias)| unsafe {
                (self.communicator.start(&mut self.communicator.books.lock(), call, bias, &mut self.desk), call)
            };
            self.run = self.waiting.split_off_first().map(start);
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

impl Drop for Track<'_> {
    fn drop(&mut self) {
        let (desk, books) = (std::mem::take(&mut self.desk), &mut *self.communicator.books.lock());
        if self.is_messages { books.spare_desks.push(desk) } else { books.desk = desk }
    }
}
