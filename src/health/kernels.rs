//! Learns from the alarm whether one of the program's kernels has long been in the same wait for a variable.
//!
//! Each time such a wait looks at the abort word, it leaves the epoch of its first look there, unless an earlier one
//! lies there already. A sample takes that away and starts a new epoch, so only the same wait can leave it again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::device::alarm::Alarm;

#[derive(Default)]
pub(super) struct KernelWait {
    /// Its epoch, and when a sample first found that.
    last: Option<(u32, Instant)>,
    /// The samples in a row that have not. One may fall between two of its looks.
    misses: u32,
}

impl KernelWait {
    pub fn sample(&mut self, alarm: &Alarm) {
        match alarm.oldest_wait.swap(0, Relaxed) {
            0 => self.misses = self.misses.saturating_add(1),
            epoch => {
                let same = self.last.filter(|(known, _)| *known == epoch);
                *self = Self { last: same.or(Some((epoch, Instant::now()))), misses: 0 };
                alarm.epoch.fetch_add(1, Relaxed);
            }
        }
    }

    pub fn since(&self) -> Option<Instant> {
        self.last.filter(|_| self.misses < 2).map(|(_, since)| since)
    }
}
