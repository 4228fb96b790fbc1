//! Starts a call on the host in the way that suits it, and waits for one that runs alone.

use super::brief::Brief;
use super::note::Note;
use super::{Advance, Desk, Progress, Run};
use crate::collective::call::Call;
use crate::collective::communicator::{Books, Communicator};
use crate::collective::journal;
use crate::collective::plan::Algorithm;
use crate::collective::staging::NOTES;
use crate::collective::task::Planning;
use crate::device::plan::Role;
use crate::world::Backoff;
use crate::{Error, Rank, Result};

/// From this size of a block on, a plan on windows can beat the two copies of a brief call.
const WINDOWED: usize = 16 << 10;

/// A call on the host that is under way.
#[expect(clippy::large_enum_variant, reason = "a call allocates nothing")]
pub(super) enum Started<'a> {
    Brief(Brief<'a>),
    Note(Note<'a>),
    Planned(Run<'a>),
}

impl Advance for Started<'_> {
    fn advance(&mut self, desk: &mut Desk) -> Result<Progress> {
        match self {
            Self::Brief(brief) => brief.advance(desk),
            Self::Note(note) => note.advance(desk),
            Self::Planned(run) => run.advance(desk),
        }
    }

    fn unheard(&self) -> Option<Rank> {
        match self {
            Self::Brief(brief) => brief.unheard(),
            Self::Note(note) => note.unheard(),
            Self::Planned(run) => run.unheard(),
        }
    }
}

/// The unsafe functions need what [`submit`](crate::collective::submit) is promised.
impl Communicator {
    /// Fails the world with an error that a run found, so that the peers hear of it.
    pub(super) fn fatal<T>(&self, outcome: Result<T>) -> Result<T> {
        let health = self.team.world().health();
        // A peer may have been first. The call then gives the error that the world keeps.
        outcome.inspect_err(|error| health.fail(error.clone())).or_else(|error| health.check().and(Err(error)))
    }

    /// Whether `call` is one for [`run_brief`](Self::run_brief).
    #[inline(always)]
    pub(in crate::collective) fn is_brief(&self, call: &Call) -> bool {
        Brief::serves(&self.staging, call) && call.bytes() < WINDOWED && call.bias == 0 && self.has_work(call)
    }

    /// Records and runs a small collective. It is recorded while its signature travels.
    pub(in crate::collective) unsafe fn run_brief(&self, call: &Call) -> Result<()> {
        self.team.world().health().check()?;
        let books = &mut *self.books.lock();
        // SAFETY: the caller's promise.
        let brief = &mut unsafe { self.start_brief(books, call) };
        journal::recorded([(self, call)].into_iter(), || self.complete(brief, &mut books.desk, call))
    }

    /// Runs a call that has been recorded.
    #[inline(always)]
    pub(in crate::collective) unsafe fn run_alone(&self, books: &mut Books, call: &Call) -> Result<()> {
        match self.note(books, call) {
            Some(mut note) => {
                books.sequences[note.tally()] += 1;
                self.complete(&mut note, &mut books.desk, call)
            }
            // SAFETY: the caller's promise.
            None => unsafe { self.run_planned(books, call) },
        }
    }

    unsafe fn run_planned(&self, books: &mut Books, call: &Call) -> Result<()> {
        let mut desk = std::mem::take(&mut books.desk);
        for bias in [false, true].into_iter().take(1 + usize::from(call.bias != 0)) {
            // SAFETY: the caller's promise.
            self.complete(&mut unsafe { self.start(books, call, bias, &mut desk) }, &mut desk, call)?;
        }
        books.desk = desk;
        Ok(())
    }

    /// Does `call` if it is a small message that need not wait.
    #[inline(always)]
    pub(super) unsafe fn run_at_once(&self, books: &mut Books, call: &Call) -> Result<bool> {
        let Some(note) = self.note(books, call) else { return Ok(false) };
        // SAFETY: the caller's promise.
        let is_done = unsafe { note.attempt() }.or_else(|error| self.fatal(Err(error)))?;
        books.sequences[note.tally()] += u64::from(is_done);
        Ok(is_done)
    }

    /// Waits for the end of a call on the host.
    #[inline(always)]
    pub(super) fn complete(&self, run: &mut impl Advance, desk: &mut Desk, call: &Call) -> Result<()> {
        let mut backoff = Backoff::new(self.team.world().health());
        loop {
            match self.advance(run, desk, call, backoff.is_sleeping()) {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Moved) => backoff.reset(),
                Ok(Progress::Stuck) => backoff.snooze_for(|| self.journal.awaited(call, 0))?,
                Err(error) => return self.fatal(Err(error)),
            }
        }
    }

    /// Does all that is ready. A call that is `late` fails if it waits for a member that has left.
    #[inline(always)]
    pub(super) fn advance(&self, run: &mut impl Advance, desk: &mut Desk, call: &Call, late: bool) -> Result<Progress> {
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
    pub(super) unsafe fn start_brief<'a>(&'a self, books: &mut Books, call: &'a Call) -> Brief<'a> {
        books.sequences[0] += 1;
        // SAFETY: the caller's promise.
        unsafe { Brief::start(&self.staging, &self.context, call, books.sequences[0] - 1) }
    }

    /// `call` as the next message of its pair, if it is a small one.
    #[inline(always)]
    fn note<'a>(&'a self, books: &Books, call: &'a Call) -> Option<Note<'a>> {
        let note = Note { staging: &self.staging, context: &self.context, call, sequence: 0 };
        Note::serves(&self.staging, call).then(|| Note { sequence: books.sequences[note.tally()], ..note })
    }

    /// Starts a call, or with `bias` the addition that follows it.
    pub(super) unsafe fn start<'a>(
        &'a self,
        books: &mut Books,
        call: &'a Call,
        bias: bool,
        desk: &mut Desk,
    ) -> Started<'a> {
        let planning = Planning { staging: &self.staging, windows: &books.windows };
        let prefers_windows = || call.bytes() >= WINDOWED && planning.choose(call).algorithm == Algorithm::Window;
        if !bias && Brief::serves(&self.staging, call) && !prefers_windows() {
            // SAFETY: the caller's promise.
            return Started::Brief(unsafe { self.start_brief(books, call) });
        }
        if let Some(note) = self.note(books, call) {
            books.sequences[note.tally()] += 1;
            return Started::Note(note);
        }
        let task = if bias { planning.bias(call, &mut desk.steps) } else { planning.task(call, &mut desk.steps) };
        let next = match task.0.role {
            Role::Local => &mut 0,
            _ => &mut books.sequences[planning.tally(call)],
        };
        let sequence = std::mem::replace(next, *next + 1);
        // A send's area was last used by the message before the last, unless that was a note. Its card must be free too.
        let receipts = match books.areas.get_mut(call.root.index()) {
            Some(areas) if task.0.role == Role::Send => {
                std::mem::replace(&mut areas[sequence as usize % 2], sequence + 1)
                    .max((sequence + 1).saturating_sub(NOTES))
            }
            _ => sequence.saturating_sub(1),
        };
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(&self.staging, &self.context, task, &desk.steps, call, [sequence, receipts]) };
        Started::Planned(run.offer(call, &books.reachable))
    }
}
