//! Checks and times one contender on one case, wherever the buffers are.

use farside::gpu::Stream;
use farside::{Rank, Result};

use super::case::{Case, GUARD, Mode, Slot};
use super::data::{PERIOD, Piece, Source};
use super::meeting::Meeting;

/// How many bytes a rank writes to push its buffers out of the cache.
pub const EVICTION: usize = 128 << 20;

/// Issues the calls that a case makes at once, on the slots of the given turn.
pub type Calls<'a> = &'a dyn Fn(usize) -> Result<()>;

/// Issues work on the bench's stream.
pub type Work<'a> = Box<dyn Fn() -> Result<()> + 'a>;

/// A GPU or the host, as the benchmark uses it. All that it does happens in order.
pub trait Bench {
    /// The stream to give to calls. Everything else happens in that of lane 0.
    fn stream(&self, lane: usize) -> Stream;
    /// Lets `work` use so many lanes, which start after what is in the first and end before what follows there.
    fn side_by_side(&self, lanes: usize, work: &dyn Fn() -> Result<()>) -> Result<()>;
    /// Issues a product of square matrices.
    ///
    /// # Safety
    /// The bench was made for this side, or a larger.
    unsafe fn multiply(&self, side: usize, lane: usize) -> Result<()>;
    /// Pushes the buffers out of the cache, and waits for that.
    fn evict(&self) -> Result<()>;
    /// The addresses of an ordinary input and output buffer.
    fn buffers(&self) -> [usize; 2];
    /// Sets the patterns that pieces refer to.
    fn set_patterns(&mut self, patterns: &[u8]) -> Result<()>;
    /// # Safety
    /// The piece lies within the buffer, and its `start` within a period.
    unsafe fn fill(&self, buffer: usize, piece: Piece) -> Result<()>;
    /// Counts the bytes that differ from what `fill` would write.
    ///
    /// # Safety
    /// As for `fill`.
    unsafe fn compare(&self, buffer: usize, piece: Piece) -> Result<()>;
    /// Waits for all work, and returns how many bytes have differed since the last call.
    fn differences(&self) -> Result<u64>;
    /// Records `work` in a graph, and returns work that launches the graph.
    fn capture<'a>(&'a self, work: Work<'a>) -> Result<Work<'a>>;
    /// Does `warm_up`, which also lines the ranks up, and then `work` so many times. Returns those seconds.
    fn time(&self, warm_up: &Work, work: &Work, times: usize) -> Result<Vec<f64>>;
}

/// A case on one rank.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub bench: &'a dyn Bench,
    pub meeting: &'a Meeting,
    pub case: Case,
    pub rank: Rank,
    pub repeats: usize,
}

impl Trial<'_> {
    /// The seconds that a turn took in each repetition.
    pub fn time(&self, calls: Calls) -> Result<Vec<f64>> {
        let batch = self.case.batch();
        let warm = self.repeated(calls, vec![0; batch])?;
        let seconds = if self.case.turns() == 1 {
            self.meeting.barrier()?;
            self.bench.time(&warm, &warm, self.repeats)?
        } else {
            let cold = self.repeated(calls, (1..=batch).collect())?;
            // A graph's first launch is slower than the others.
            cold()?;
            let once = |_| {
                self.bench.evict().and_then(|()| self.meeting.barrier())?;
                Ok(self.bench.time(&warm, &cold, 1)?[0])
            };
            (0..self.repeats).map(once).collect::<Result<_>>()?
        };
        Ok(seconds.iter().map(|seconds| seconds / batch as f64).collect())
    }

    /// As `time`, and also how many bytes were wrong.
    ///
    /// A single turn, or its graph, runs twice before the timed batches. The inputs change each time,
    /// so that data left from an earlier call or replay is wrong.
    ///
    /// # Safety
    /// The slots are the case's, in buffers that have its room.
    pub unsafe fn check_and_time(&self, slots: &[Slot], calls: Calls) -> Result<(Vec<f64>, u64)> {
        let (single, first) = (self.repeated(calls, vec![0])?, &slots[..self.case.parts()]);
        // Each call of a batch would reduce the result of the one before.
        let is_predictable = !(self.case.twists.in_place && self.case.op.is_some());
        // SAFETY: the caller's promise.
        let seconds = unsafe {
            self.check(first, true, &single)?;
            self.check(first, true, &single)?;
            self.check(slots, is_predictable, || self.time(calls))?
        };
        Ok((seconds, self.bench.differences()?))
    }

    /// Fills the slots anew, does `work`, and compares their guards, and their outputs if `is_predictable`.
    ///
    /// # Safety
    /// As for `check_and_time`.
    pub unsafe fn check<T>(&self, slots: &[Slot], is_predictable: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (case, number) = (&self.case, self.meeting.next_number());
        let shifted =
            |piece: Piece, slot: usize| Piece { start: (piece.start + 16 * (number + 7 * slot)) % PERIOD, ..piece };
        let poison = |offset, bytes| Piece { offset, bytes, source: Source::Poison, start: 0 };
        let given = Piece { source: Source::Input(self.rank), ..poison(0, case.input_bytes(self.rank)) };
        let framed = if case.twists.in_place { case.bytes() } else { case.output_bytes(self.rank) };
        let outputs = if is_predictable { case.output(self.rank) } else { Vec::new() };
        // SAFETY: the pieces lie within the slots.
        unsafe {
            for (index, slot) in slots.iter().enumerate() {
                self.bench.fill(slot.frame, poison(0, GUARD + framed + GUARD))?;
                self.bench.fill(slot.input, shifted(given, index))?;
            }
            let outcome = work()?;
            for (index, slot) in slots.iter().enumerate() {
                outputs.iter().try_for_each(|&piece| self.bench.compare(slot.output, shifted(piece, index)))?;
                [0, GUARD + framed].into_iter().try_for_each(|at| self.bench.compare(slot.frame, poison(at, GUARD)))?;
            }
            Ok(outcome)
        }
    }

    fn repeated<'a>(&'a self, calls: Calls<'a>, turns: Vec<usize>) -> Result<Work<'a>> {
        let (lanes, side) = (self.case.lanes(), self.case.twists.beside);
        let one = move |&turn: &usize| {
            if side > 0 {
                // SAFETY: the bench was made for all cases.
                unsafe { self.bench.multiply(side, lanes - 1) }?;
            }
            calls(turn)
        };
        let work = Box::new(move || self.bench.side_by_side(lanes, &|| turns.iter().try_for_each(one)));
        if self.case.mode == Mode::Plain { Ok(work) } else { self.bench.capture(work) }
    }
}
