//! Shows launches in a trace, each timed by an event before it and one after it. Nothing here waits for the GPU.
//!
//! Events tell only the time between them. A launch is put on the host's clock by its distance from the stream's last
//! one, but no earlier than it was enqueued and no later than it was seen to have ended.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::Launch;
use super::steps::Log;
use super::{Event, Gpu, Stream};
use crate::Result;
use crate::events::{self, trace::Trace};

/// Launches go untimed while this many on their stream have yet to end, and on streams past this many.
const MAX_PENDING: usize = 4096;
const MAX_TRACKS: usize = 1024;
/// Above every thread's id.
const FIRST_TRACK: u32 = 1 << 24;

struct Timed {
    name: String,
    blocks: u32,
    enqueued: u64,
    events: [Event; 2],
    log: Option<Log>,
}

/// The launches of one stream.
struct Track {
    gpu: Arc<Gpu>,
    stream: Stream,
    pending: VecDeque<Timed>,
    /// The end of the last that has ended.
    last: Option<(Event, u64)>,
    spare: Vec<Event>,
}

static TRACKS: Mutex<Vec<Track>> = Mutex::new(Vec::new());

/// Runs `launch`, which adds `kernel` to its stream with the arguments that it is given. A launch that is being captured is not timed.
#[cold]
pub(super) fn timed(
    gpu: &Arc<Gpu>,
    kernel: &Launch,
    logs: bool,
    launch: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let &Launch { stream, blocks, args, .. } = kernel;
    let Some(trace) = events::trace().filter(|_| matches!(gpu.capturing(stream), Ok(None))) else {
        return launch(args);
    };
    let Some((track, events)) = prepare(trace, gpu, stream) else { return launch(args) };
    let (name, enqueued) = (events::current_call().unwrap_or_else(|| "kernel".into()), trace.now());
    let (log, with_log) = logs.then(|| Log::attach(gpu, args)).flatten().unzip();
    let started = events[0].record(stream);
    launch(with_log.as_deref().unwrap_or(args))?;
    if started.and_then(|()| events[1].record(stream)).is_ok() {
        TRACKS.lock()[track].pending.push_back(Timed { name, blocks, enqueued, events, log });
    }
    Ok(())
}

/// The stream's track, and two events.
fn prepare(trace: &Trace, gpu: &Arc<Gpu>, stream: Stream) -> Option<(usize, [Event; 2])> {
    let tracks = &mut *TRACKS.lock();
    let index = tracks.iter().position(|it| Arc::ptr_eq(&it.gpu, gpu) && it.stream == stream).unwrap_or(tracks.len());
    if index == tracks.len() && index < MAX_TRACKS {
        tracks.push(Track { gpu: gpu.clone(), stream, pending: VecDeque::new(), last: None, spare: Vec::new() });
        trace.name_track(FIRST_TRACK + index as u32, &format!("GPU {} stream {index}", gpu.info().ordinal));
        trace.poll_with(collect);
    }
    let track = tracks.get_mut(index).filter(|track| track.pending.len() < MAX_PENDING)?;
    let mut event = || track.spare.pop().or_else(|| gpu.event(true).ok());
    Some((index, [event()?, event()?]))
}

/// Adds the launches that have ended to the trace.
fn collect() {
    let Some(trace) = events::trace() else { return };
    let count = TRACKS.lock().len();
    // A launch at a time, so that no new one waits long for the lock.
    for index in 0..count {
        while TRACKS.lock()[index].collect(trace, FIRST_TRACK + index as u32).is_some() {}
    }
}

impl Track {
    fn collect(&mut self, trace: &Trace, number: u32) -> Option<()> {
        self.pending.front()?.events[1].is_done().ok().filter(|&is_done| is_done)?;
        let (Timed { name, blocks, enqueued, events: [before, after], log }, now) =
            (self.pending.pop_front()?, trace.now());
        let between = |from: &Event, to: &Event| to.since(from).map_or(0, |time| time.as_nanos() as u64);
        let (free, gap) = self.last.as_ref().map_or((0, 0), |(last, time)| (*time, between(last, &before)));
        let length = between(&before, &after);
        let start = (free + gap).min(now.saturating_sub(length)).max(enqueued).max(free);
        let times = [start, start + length];
        let steps = || log.into_iter().for_each(|log| log.show(trace, number, times));
        trace.span(number, times, ("gpu", &name), &[("blocks", blocks.into())], steps);
        let older = self.last.replace((after, start + length)).map(|(event, _)| event);
        self.spare.extend(older.into_iter().chain([before]));
        Some(())
    }
}
