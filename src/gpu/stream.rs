//! Streams, events and graphs that free themselves.

use std::sync::Arc;
use std::time::Duration;

use super::Gpu;
use super::api::{self, Api, Raw, Stream};
use super::table::{Failure, receive};
use crate::{Error, Result};

/// A stream that does not wait for the default one.
pub struct OwnedStream(Arc<Gpu>, Stream);

/// A point in a stream.
pub struct Event(Arc<Gpu>, Raw);

/// Captured work, ready to launch.
pub struct Graph(Arc<Gpu>, Raw);

impl Gpu {
    /// Makes calls with this GPU current, whoever is capturing.
    pub fn call<T>(&self, calls: impl FnOnce(&Api) -> Result<T, Failure>) -> Result<T> {
        let _entered = self.enter_relaxed()?;
        Ok(calls(self.api())?)
    }

    /// Makes a stream.
    pub fn stream(self: &Arc<Self>) -> Result<OwnedStream> {
        self.stream_of_priority(0)
    }

    /// Makes a stream whose kernels pass those of ordinary streams.
    pub fn urgent_stream(self: &Arc<Self>) -> Result<OwnedStream> {
        self.stream_of_priority(-1)
    }

    fn stream_of_priority(self: &Arc<Self>, priority: i32) -> Result<OwnedStream> {
        // SAFETY: the call writes one handle.
        let make = |api: &Api| unsafe { receive(|out| api.stream_create(out, api::STREAM_NON_BLOCKING, priority)) };
        Ok(OwnedStream(self.clone(), self.call(make)?))
    }

    /// Makes an event. One that is `timed` costs more to record.
    pub fn event(self: &Arc<Self>, timed: bool) -> Result<Event> {
        let flags = if timed { 0 } else { api::EVENT_DISABLE_TIMING };
        // SAFETY: the call writes one handle.
        Ok(Event(self.clone(), self.call(|api| unsafe { receive(|out| api.event_create(out, flags)) })?))
    }

    /// Waits for all that is in a stream.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: a `Stream` is a live handle.
        self.call(|api| unsafe { api.stream_synchronize(stream) })
    }

    /// Whether all that is in a stream has run.
    pub fn is_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: a `Stream` is a live handle.
        self.call(|api| ready(unsafe { api.stream_query(stream) }))
    }

    /// Enqueues a copy between ranges that kernels can reach.
    ///
    /// # Safety
    /// Both ranges stay allocated until the copy has run.
    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.api().copy_on_device(to, from, bytes, stream) }.map_err(Error::from)
    }

    /// Enqueues the filling of a range with one byte.
    ///
    /// # Safety
    /// The range stays allocated until that has run.
    pub unsafe fn fill(&self, address: usize, byte: u8, bytes: usize, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.api().fill(address, byte, bytes, stream) }.map_err(Error::from)
    }

    /// Makes a graph of what `enqueue` puts in `stream`.
    pub fn capture(self: &Arc<Self>, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (_entered, api) = (self.enter()?, self.api());
        // SAFETY: the capture ends on the thread that began it, and its graph is destroyed once.
        unsafe {
            api.capture_begin(stream, api::CAPTURE_THREAD_LOCAL)?;
            let enqueued = enqueue();
            let graph = receive(|out| api.capture_end(stream, out));
            let executable = enqueued.and_then(|()| Ok(receive(|out| api.graph_instantiate(out, graph?, 0))?));
            _ = graph.map(|graph| api.graph_destroy(graph));
            Ok(Graph(self.clone(), executable?))
        }
    }
}

fn ready(query: Result<(), Failure>) -> Result<bool, Failure> {
    query.map(|()| true).or_else(|failure| if failure.code == api::NOT_READY { Ok(false) } else { Err(failure) })
}

impl OwnedStream {
    /// Its handle, valid until it is dropped.
    pub fn raw(&self) -> Stream {
        self.1
    }

    /// Waits for all that is in it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize(self.1)
    }
}

impl Event {
    /// Its handle, valid until it is dropped.
    pub fn raw(&self) -> Raw {
        self.1
    }

    /// Moves it to the present end of a stream of its GPU.
    pub fn record(&self, stream: Stream) -> Result<()> {
        let _entered = self.0.enter()?;
        // SAFETY: both handles are live.
        unsafe { self.0.api().event_record(self.1, stream) }.map_err(Error::from)
    }

    /// Makes what is later put in `stream` wait for it.
    pub fn hold(&self, stream: Stream) -> Result<()> {
        let _entered = self.0.enter()?;
        // SAFETY: both handles are live.
        unsafe { self.0.api().stream_wait_event(stream, self.1, 0) }.map_err(Error::from)
    }

    /// Whether its stream has reached it.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        self.0.call(|api| ready(unsafe { api.event_query(self.1) }))
    }

    /// Waits until its stream reaches it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.0.call(|api| unsafe { api.event_synchronize(self.1) })
    }

    /// Waits for it, and gives the time since `start`. Both are timed events.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.synchronize()?;
        // SAFETY: both handles are live, and the call writes one number.
        let milliseconds = self.0.call(|api| unsafe { receive(|out| api.event_elapsed(out, start.1, self.1)) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Graph {
    /// Enqueues the captured work.
    ///
    /// # Safety
    /// All that the work uses is still alive, until it has run.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        let _entered = self.0.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.0.api().graph_launch(self.1, stream) }.map_err(Error::from)
    }
}

macro_rules! destroyed_by {
    ($($owner:ty: $destroy:ident),*) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                // SAFETY: the handle is owned, and drivers keep it until its pending work is done.
                _ = self.0.call(|api| unsafe { api.$destroy(self.1) });
            }
        }
    )*};
}

destroyed_by!(OwnedStream: stream_destroy, Event: event_destroy, Graph: executable_destroy);
