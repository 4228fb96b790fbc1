//! Non-blocking transfers. Each owns its buffer, so they need no unsafe code and no destructor has to run.

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::context::Route;
use super::{Signal, Slice};
use crate::{Error, Rank, Result};

/// A network takes a put of less than this sooner than a thread wakes.
const HANDED_OVER: usize = 256 << 10;

/// A transfer under way, which owns its buffer until [`wait`](Self::wait) gives it back.
///
/// If it is dropped or forgotten, the transfer still finishes, by the next `quiet` of its context at the latest.
///
/// ```
/// # let world = farside::World::init()?;
/// # let numbers = world.alloc::<u32>(4)?;
/// let pending = numbers.local().start_get(0, vec![1; 4])?;
/// assert_eq!(pending.wait()?, [0; 4]);
/// # Ok::<(), farside::Error>(())
/// ```
///
/// The buffer cannot be touched meanwhile, even after forgetting the transfer:
///
/// ```compile_fail,E0382
/// # let world = farside::World::init()?;
/// # let numbers = world.alloc::<u32>(4)?;
/// let buffer = vec![1; 4];
/// std::mem::forget(numbers.local().start_get(0, buffer)?);
/// println!("{buffer:?}");
/// # Ok::<(), farside::Error>(())
/// ```
///
/// Nor can it be borrowed, since forgetting would end the borrow and not the transfer:
///
/// ```compile_fail,E0308
/// # let world = farside::World::init()?;
/// # let numbers = world.alloc::<u32>(4)?;
/// let mut buffer = [1; 4];
/// std::mem::forget(numbers.local().start_get(0, &mut buffer[..])?);
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "`wait` gives the buffer back, and the error if there is one"]
pub struct Pending<T>(State<T>);

#[derive(Debug)]
enum State<T> {
    Done(Result<Vec<T>>),
    /// With the way to a rank whose answers nobody has been asked to await.
    Queued(Receiver<Result<Vec<T>>>, Option<(Weak<Route>, Rank)>),
}

impl<T> Pending<T> {
    /// Whether [`wait`](Self::wait) would return at once. Asked again and again, it becomes true.
    pub fn is_done(&mut self) -> bool {
        if let State::Queued(outcome, unawaited) = &mut self.0 {
            let Ok(outcome) = outcome.try_recv() else {
                let way = unawaited.take().and_then(|(route, rank)| Some((route.upgrade()?, rank)));
                way.into_iter().for_each(|(route, rank)| route.settle_later(rank));
                return false;
            };
            self.0 = State::Done(outcome);
        }
        true
    }

    /// Waits until a get has filled the buffer, or a put has no more use for it, and gives it back.
    #[inline]
    pub fn wait(self) -> Result<Vec<T>> {
        match self.0 {
            State::Done(outcome) => outcome,
            State::Queued(outcome, unawaited) => receive(outcome, unawaited),
        }
    }
}

#[inline(never)]
fn receive<T>(outcome: Receiver<Result<T>>, unawaited: Option<(Weak<Route>, Rank)>) -> Result<T> {
    outcome.try_recv().unwrap_or_else(|_| {
        unawaited
            .into_iter()
            .for_each(|(route, rank)| route.upgrade().iter().for_each(|route| route.settle(Some(rank))));
        outcome.recv().map_err(Error::cannot("finish a transfer"))?
    })
}

/// Non-blocking forms, which only a fence or a quiet orders. A copy to or from mapped host memory is made at once, and a
/// network is handed gets and small puts at once. A thread of the context does the others.
impl<T: Pod + Send> Slice<'_, T> {
    /// Starts a [`put`](Self::put).
    #[inline]
    pub fn start_put(self, at: usize, data: Vec<T>) -> Result<Pending<T>> {
        if self.is_quick(&data) {
            return self.put(at, &data).map(|()| Pending(State::Done(Ok(data))));
        }
        let (rank, offset) = (self.rank, self.locate(at, data.len())?);
        self.start(data, move |route, data| route.put(rank, offset, cast_slice(data), None))
    }

    /// Starts a [`put_signal`](Self::put_signal).
    #[inline]
    pub fn start_put_signal(self, at: usize, data: Vec<T>, signal: Signal) -> Result<Pending<T>> {
        if self.is_quick(&data) {
            return self.put_signal(at, &data, signal).map(|()| Pending(State::Done(Ok(data))));
        }
        let (rank, offset, signal) = (self.rank, self.locate(at, data.len())?, signal.locate(self)?);
        self.start(data, move |route, data| route.put(rank, offset, cast_slice(data), Some(signal)))
    }

    /// Starts a [`get`](Self::get) that fills `data`.
    #[inline]
    pub fn start_get(self, at: usize, mut data: Vec<T>) -> Result<Pending<T>> {
        if self.is_mapped() {
            return self.get(at, &mut data).map(|()| Pending(State::Done(Ok(data))));
        }
        let (rank, offset) = (self.rank, self.locate(at, data.len())?);
        if self.lane.route.is_far(rank) {
            return self.ask(offset, data);
        }
        self.start(data, move |route, data| route.get(rank, offset, cast_slice_mut(data)))
    }

    #[inline]
    fn is_quick(self, data: &[T]) -> bool {
        self.is_mapped() || size_of_val(data) < HANDED_OVER && self.lane.route.is_far(self.rank)
    }

    fn ask(self, offset: usize, mut data: Vec<T>) -> Result<Pending<T>> {
        let (route, (sender, outcome)) = (&self.lane.route, sync_channel(1));
        let place: *mut [u8] = cast_slice_mut(&mut data);
        let done = Box::new(move |result: Result<()>| _ = sender.send(result.and(Ok(data))));
        // SAFETY: `done` owns the elements.
        unsafe { route.start_get(self.rank, offset, place, done) }?;
        Ok(Pending(State::Queued(outcome, Some((Arc::downgrade(route), self.rank)))))
    }

    fn start(
        self,
        mut data: Vec<T>,
        transfer: impl FnOnce(&Route, &mut [T]) -> Result<()> + Send + 'static,
    ) -> Result<Pending<T>> {
        self.check_rank()?;
        let (route, (sender, outcome)) = (self.lane.route.clone(), sync_channel(1));
        self.lane.route.worker.add(Box::new(move || _ = sender.send(transfer(&route, &mut data).and(Ok(data)))))?;
        Ok(Pending(State::Queued(outcome, None)))
    }
}
