//! Non-blocking transfers. Each owns its buffer, so they need no unsafe code and no destructor has to run.

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::context::Route;
use super::{Signal, Slice};
use crate::{Error, Rank, Result};

/// A network takes a transfer of less than this sooner than a thread wakes.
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
pub struct Pending<T> {
    /// The buffer, if the transfer was done at once.
    data: Vec<T>,
    queued: Option<Box<Queued<T>>>,
}

#[derive(Debug)]
struct Queued<T> {
    coming: Receiver<Result<Vec<T>>>,
    come: Option<Result<Vec<T>>>,
    /// The way to a rank whose answers nobody has been asked to await.
    unawaited: Option<(Weak<Route>, Rank)>,
}

impl<T> Pending<T> {
    #[inline(always)]
    fn of(queued: Box<Queued<T>>) -> Self {
        Self { data: Vec::new(), queued: Some(queued) }
    }

    /// Whether [`wait`](Self::wait) would return at once. Asked again and again, it becomes true.
    pub fn is_done(&mut self) -> bool {
        self.queued.as_mut().is_none_or(|queued| queued.look(Route::settle_later))
    }

    /// Waits until a get has filled the buffer, or a put has no more use for it, and gives it back.
    #[inline(always)]
    pub fn wait(self) -> Result<Vec<T>> {
        self.queued.map_or(Ok(self.data), |queued| queued.wait())
    }
}

impl<T> Queued<T> {
    /// Whether the outcome has come. If not, `settle` sees to it that it does.
    fn look(&mut self, settle: impl FnOnce(Arc<Route>, Rank)) -> bool {
        self.come = self.come.take().or_else(|| self.coming.try_recv().ok());
        if let Some((route, rank)) = self.unawaited.take().filter(|_| self.come.is_none())
            && let Some(route) = route.upgrade()
        {
            settle(route, rank);
        }
        self.come.is_some()
    }

    #[inline(never)]
    fn wait(mut self) -> Result<Vec<T>> {
        self.look(|route, rank| route.settle(Some(rank)));
        self.come.unwrap_or_else(|| self.coming.recv().map_err(Error::cannot("finish a transfer"))?)
    }
}

/// Non-blocking forms, which only a fence or a quiet orders. A copy to or from mapped host memory is made at once, and a
/// network is handed one of under 256 KiB at once; verbs also completes such a get. A thread of the context does the others.
impl<T: Pod + Send> Slice<'_, T> {
    /// Starts a [`put`](Self::put).
    #[inline(always)]
    pub fn start_put(self, at: usize, data: Vec<T>) -> Result<Pending<T>> {
        if self.is_quick(&data) {
            return self.put(at, &data).map(|()| Pending { data, queued: None });
        }
        let (rank, offset) = (self.rank, self.locate(at, data.len())?);
        self.start(data, move |route, data| route.put(rank, offset, cast_slice(data), None)).map(Pending::of)
    }

    /// Starts a [`put_signal`](Self::put_signal).
    #[inline(always)]
    pub fn start_put_signal(self, at: usize, data: Vec<T>, signal: Signal) -> Result<Pending<T>> {
        if self.is_quick(&data) {
            return self.put_signal(at, &data, signal).map(|()| Pending { data, queued: None });
        }
        let (rank, offset, signal) = (self.rank, self.locate(at, data.len())?, signal.locate(self)?);
        self.start(data, move |route, data| route.put(rank, offset, cast_slice(data), Some(signal))).map(Pending::of)
    }

    /// Starts a [`get`](Self::get) that fills `data`.
    #[inline(always)]
    pub fn start_get(self, at: usize, mut data: Vec<T>) -> Result<Pending<T>> {
        if self.is_mapped() {
            return self.get(at, &mut data).map(|()| Pending { data, queued: None });
        }
        self.ask(self.locate(at, data.len())?, data).map(Pending::of)
    }

    #[inline(always)]
    fn is_quick(self, data: &[T]) -> bool {
        self.is_mapped() || size_of_val(data) < HANDED_OVER && self.lane.route.is_far(self.rank)
    }

    #[inline(never)]
    fn ask(self, offset: usize, mut data: Vec<T>) -> Result<Box<Queued<T>>> {
        let (route, rank) = (&self.lane.route, self.rank);
        if !self.is_quick(&data) {
            return self.start(data, move |route, data| route.get(rank, offset, cast_slice_mut(data)));
        }
        let (place, (sender, coming)): (*mut [u8], _) = (cast_slice_mut(&mut data), sync_channel(1));
        let done = Box::new(move |result: Result<()>| _ = sender.send(result.and(Ok(data))));
        // SAFETY: `done` owns the elements.
        unsafe { route.start_get(rank, offset, place, done) }?;
        Ok(Box::new(Queued { coming, come: None, unawaited: Some((Arc::downgrade(route), rank)) }))
    }

    #[inline(never)]
    fn start(
        self,
        mut data: Vec<T>,
        transfer: impl FnOnce(&Route, &mut [T]) -> Result<()> + Send + 'static,
    ) -> Result<Box<Queued<T>>> {
        self.check_rank()?;
        let (route, (sender, coming)) = (self.lane.route.clone(), sync_channel(1));
        self.lane.route.worker.add(Box::new(move || _ = sender.send(transfer(&route, &mut data).and(Ok(data)))))?;
        Ok(Box::new(Queued { coming, come: None, unawaited: None }))
    }
}
