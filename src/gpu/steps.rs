//! The logs in which the executor's kernels note their steps while a trace is written, and how the trace shows them.

use std::alloc::Layout;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Gpu, GpuId};
use crate::device::plan::{LOG_MARKS, Launch, MARK_WAIT};
use crate::events::{self, trace::Trace};
use crate::{Error, Result};

/// Each GPU's. While all are in use, launches are shown without their steps.
const LOGS: usize = 1024;
/// The `Action`s, and then the wait.
const NAMES: [&str; MARK_WAIT as usize + 1] = ["fold", "scatter", "gather", "copy", "wait"];

type Marks = [[AtomicU64; 2]; LOG_MARKS as usize];

/// One launch's marks in pinned memory. Those that no kernel has written are 0.
pub(super) struct Log {
    gpu: GpuId,
    marks: &'static Marks,
    /// Where kernels find them.
    address: usize,
}

static FREE: LazyLock<Mutex<HashMap<GpuId, Vec<Log>>>> = LazyLock::new(Mutex::default);

impl Gpu {
    /// Makes this GPU's logs, if a trace wants them. They last: to unpin memory is to wait for every spinning kernel.
    pub(crate) fn prepare_logs(self: &Arc<Self>) -> Result<()> {
        let (gpu, mut free) = (self.info().id, FREE.lock());
        let (Some(_), Entry::Vacant(place)) = (events::trace(), free.entry(gpu)) else { return Ok(()) };
        // Whole pages, whatever their size.
        #[repr(align(65536))]
        struct All([Marks; LOGS]);
        // SAFETY: zeros are valid marks, and the memory is never freed.
        let all = unsafe { std::alloc::alloc_zeroed(Layout::new::<All>()).cast::<All>().as_ref::<'static>() };
        let All(all) = all.ok_or_else(|| Error::Exhausted("there is no memory for the trace's steps".into()))?;
        let pinned = std::mem::ManuallyDrop::new(self.pin(all.as_ptr().cast_mut().cast(), size_of_val(all), ())?);
        let addresses = (pinned.address()..).step_by(size_of::<Marks>());
        place.insert(all.iter().zip(addresses).map(|(marks, address)| Log { gpu, marks, address }).collect());
        Ok(())
    }
}

impl Log {
    /// A free one, and the arguments of an executor's kernel with its address in them.
    pub fn attach(gpu: &Gpu, args: &[u8]) -> Option<(Self, Vec<u8>)> {
        let (log, mut args) = (FREE.lock().get_mut(&gpu.info().id)?.pop()?, args.to_vec());
        args[offset_of!(Launch, log)..][..size_of::<usize>()].copy_from_slice(&log.address.to_ne_bytes());
        Some((log, args))
    }

    /// Adds the steps to a track, in the middle of their kernel's time. The kernel has ended, and the log is free again.
    pub fn show(self, trace: &Trace, track: u32, [start, end]: [u64; 2]) {
        let taken = self.marks.iter().map(|mark| mark.each_ref().map(|word| word.swap(0, Relaxed)));
        let marks: Vec<_> = taken.take_while(|&[time, _]| time != 0).collect();
        let (first, last) = marks.first().zip(marks.last()).map_or((0, 0), |(first, last)| (first[0], last[0]));
        let lead = (end - start).saturating_sub(last.saturating_sub(first)) / 2;
        let place = |time: u64| (start + lead + time.saturating_sub(first)).min(end);
        for (&[from, what], &[to, _]) in marks.iter().zip(marks.iter().skip(1)) {
            let Some(name) = NAMES.get(what as u8 as usize) else { continue };
            let details = [("step", what >> 8 & 0xff), ("ends", what >> 16 & 0xffff), ("bytes", what >> 32)];
            trace.span(
                track,
                [from, to].map(place),
                ("step", name),
                &details.map(|(key, value)| (key, value.into())),
                || (),
            );
        }
        FREE.lock().entry(self.gpu).or_default().push(self);
    }
}
