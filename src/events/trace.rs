//! `FARSIDE_TRACE`: turns events into Chrome's JSON format, which Perfetto reads, and has a thread write them out.
//!
//! A span is a begin and an end, so that a call which never returned shows too. No caller waits for the file.

use std::cell::Cell;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::file::{SEPARATOR, SharedFile};
use super::{Details, Spawn, Value};
use crate::{Error, Rank, Result, settings};

/// How often events are written out, and so the most that a killed process loses.
const PERIOD: Duration = Duration::from_millis(20);
/// While this much waits to be written, new events are counted and dropped.
const MAX_HELD: usize = 16 << 20;
/// Longer texts are cut.
const MAX_TEXT: usize = 4096;

/// One process's part of a trace.
pub struct Trace {
    path: String,
    file: SharedFile,
    limit: u64,
    pid: u32,
    /// A moment, and its nanoseconds in the trace.
    anchor: (Instant, u64),
    held: Mutex<Held>,
    wake: Condvar,
    /// What is being written.
    leaving: Mutex<Vec<u8>>,
    is_full: AtomicBool,
    /// The size of the process's first world, and its ranks in worlds of that size.
    ranks: Mutex<(usize, Vec<Rank>)>,
    poll: OnceLock<fn()>,
}

#[derive(Default)]
struct Held {
    events: Vec<u8>,
    dropped: u64,
}

impl Trace {
    pub(super) fn start(spawn: Spawn) -> Result<Option<Self>> {
        let Some(path) = settings::TRACE.given()? else { return Ok(None) };
        let (host, pid) = (nix::unistd::gethostname().unwrap_or_default(), std::process::id());
        let path = path.replace("%h", &host.to_string_lossy()).replace("%p", &pid.to_string());
        let limit = settings::TRACE_SIZE.get()? as u64;
        let file =
            SharedFile::open(&path).map_err(Error::cannot(format_args!("write the trace {path} (FARSIDE_TRACE)")))?;
        // The quickest of a few readings of both clocks is one that the scheduler did not come between.
        let readings = [(); 8].map(|()| (Instant::now(), SystemTime::now(), Instant::now()));
        let (moment, time, _) = readings.into_iter().min_by_key(|(start, _, end)| *end - *start).unwrap_or(readings[0]);
        let anchor = (moment, time.duration_since(file.epoch).unwrap_or_default().as_nanos() as u64);
        spawn("farside-trace", || {
            while let Ok(super::Listeners { trace: Some(trace), .. }) = super::LISTENERS.wait() {
                trace.wake.wait_for(&mut trace.held.lock(), PERIOD);
                trace.poll();
                trace.flush();
            }
        })?;
        extern "C" fn at_exit() {
            super::flush();
        }
        // SAFETY: the handler is sound at any time, and the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
        let (held, wake, leaving, is_full, ranks, poll) = Default::default();
        Ok(Some(Self { path, file, limit, pid, anchor, held, wake, leaving, is_full, ranks, poll }))
    }

    /// Nanoseconds since the trace began.
    pub fn now(&self) -> u64 {
        self.anchor.1 + self.anchor.0.elapsed().as_nanos() as u64
    }

    /// Names the process after its `rank` in a world of `size`, unless an earlier world had another size.
    pub fn introduce(&self, rank: Rank, size: usize, host: &str) {
        let (first_size, ranks) = &mut *self.ranks.lock();
        if ranks.is_empty() || (*first_size == size && !ranks.contains(&rank)) {
            *first_size = size;
            ranks.push(rank);
            ranks.sort();
            let numbers: Vec<_> = ranks.iter().map(Rank::to_string).collect();
            let name = format!("rank {} ({host}, pid {})", numbers.join(", "), self.pid);
            self.add('M', 0, None, ("", "process_name"), &[("name", name.into())]);
            self.add('M', 0, None, ("", "process_sort_index"), &[("sort_index", ranks[0].0.into())]);
        }
    }

    /// Names a track, whose number is no thread's.
    pub fn name_track(&self, track: u32, name: &str) {
        self.add('M', track, None, ("", "thread_name"), &[("name", name.into())]);
    }

    /// Adds a span that is over to a track, with those that `within` adds.
    pub fn span(
        &self,
        track: u32,
        [start, end]: [u64; 2],
        title: (&str, &str),
        details: Details,
        within: impl FnOnce(),
    ) {
        let has_begun = self.add('B', track, Some(start), title, details);
        within();
        if has_begun {
            self.add('E', track, Some(end), ("", ""), &[]);
        }
    }

    /// Marks this moment on this thread.
    pub fn mark(&self, title: (&str, &str), details: Details) {
        self.add('i', self.thread(), Some(self.now()), title, details);
    }

    /// Marks a world's failure, which the process may not outlive by long.
    pub fn fail(&self, error: &Error) {
        self.mark(("failure", "failure"), &[("message", error.to_string().into())]);
        self.wake.notify_one();
    }

    /// Has `poll` called before each write, to add what has ended meanwhile.
    pub fn poll_with(&self, poll: fn()) {
        _ = self.poll.set(poll);
    }

    /// Calls it now.
    pub fn poll(&self) {
        self.poll.get().inspect(|poll| poll());
    }

    /// False if it was dropped, and then no end is due.
    pub(super) fn begin(&self, category: &str, name: &str, details: Details) -> bool {
        self.add('B', self.thread(), Some(self.now()), (category, name), details)
    }

    pub(super) fn end(&self) {
        self.add('E', self.thread(), Some(self.now()), ("", ""), &[]);
    }

    fn thread(&self) -> u32 {
        thread_local!(static ID: Cell<u32> = const { Cell::new(0) });
        if ID.get() == 0 {
            ID.set(nix::unistd::gettid().as_raw() as u32);
            self.name_track(ID.get(), &nix::sys::prctl::get_name().unwrap_or_default().to_string_lossy());
        }
        ID.get()
    }

    fn add(&self, phase: char, track: u32, time: Option<u64>, title: (&str, &str), details: Details) -> bool {
        if self.is_full.load(Relaxed) {
            return false;
        }
        let held = &mut *self.held.lock();
        if held.events.len() > MAX_HELD && matches!(phase, 'B' | 'i') {
            held.dropped += 1;
            return false;
        }
        _ = self.encode(&mut held.events, phase, track, time, title, details);
        true
    }

    fn encode(
        &self,
        out: &mut Vec<u8>,
        phase: char,
        track: u32,
        time: Option<u64>,
        (category, name): (&str, &str),
        details: Details,
    ) -> std::io::Result<()> {
        let text =
            |out: &mut Vec<u8>, text: &str| serde_json::to_writer(out, &text[..text.floor_char_boundary(MAX_TEXT)]);
        out.extend(SEPARATOR);
        write!(out, r#"{{"ph":"{phase}","pid":{},"tid":{track}"#, self.file.number)?;
        time.map_or(Ok(()), |time| write!(out, r#","ts":{}.{:03}"#, time / 1000, time % 1000))?;
        for (key, value) in [(r#","cat":"#, category), (r#","name":"#, name)] {
            if !value.is_empty() {
                out.extend(key.as_bytes());
                text(out, value)?;
            }
        }
        for (index, (key, value)) in details.iter().enumerate() {
            write!(out, r#"{}"{key}":"#, if index == 0 { r#","args":{"# } else { "," })?;
            match value {
                Value::String(value) => text(out, value)?,
                value => serde_json::to_writer(&mut *out, value)?,
            }
        }
        out.write_all(if details.is_empty() { b"}" } else { b"}}" })
    }

    /// Writes out the events so far.
    pub fn flush(&self) {
        // A forked child has a copy of them.
        if self.pid != std::process::id() {
            return;
        }
        let leaving = &mut *self.leaving.lock();
        let note =
            |out: &mut Vec<u8>, text: &str| _ = self.encode(out, 'i', self.pid, Some(self.now()), ("trace", text), &[]);
        // Otherwise the last write timed out, and comes first.
        if leaving.is_empty() {
            let held = &mut *self.held.lock();
            std::mem::swap(leaving, &mut held.events);
            if held.dropped > 0 {
                note(
                    leaving,
                    &format!("{} events were dropped: the file is too slow", std::mem::take(&mut held.dropped)),
                );
            }
        }
        if leaving.is_empty() || self.is_full.load(Relaxed) {
            return;
        }
        let why = match self.file.append(leaving) {
            Ok(size) if size <= self.limit => return leaving.clear(),
            Ok(_) => "it has reached FARSIDE_TRACE_SIZE".into(),
            Err(cause) if cause.kind() == ErrorKind::TimedOut => return,
            Err(cause) => cause.to_string(),
        };
        self.is_full.store(true, Relaxed);
        leaving.clear();
        note(leaving, &format!("the trace ends here: {why}"));
        _ = self.file.append(leaving);
        _ = writeln!(std::io::stderr(), "farside: the trace {} ends early: {why}", self.path);
    }
}
