//! How long the progress thread stands by while callers poll. No I/O.
//!
//! Each look that it takes can cost a caller 30 µs of its core, and each that it omits delays the requests that come
//! after the last caller has gone. So polling without a break earns it longer rests, and a break spends them: all the
//! extra delay is at most an eighth of the time spent polling.

use std::time::{Duration, Instant};

/// The rest that needs no earning.
pub const SHORTEST: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(4);
const EARNING: u32 = 8;
/// The clock is read once in this many polls.
const POLLS: u32 = 16;

/// The account of rests.
pub struct Standby {
    polls: u32,
    last: Instant,
    earned: Duration,
}

impl Standby {
    pub fn new(now: Instant) -> Self {
        Self { polls: 0, last: now, earned: Duration::ZERO }
    }

    /// Counts a caller's poll. Now and then it gives the present length of a rest.
    #[inline]
    pub fn poll(&mut self, now: impl FnOnce() -> Instant) -> Option<Duration> {
        self.polls = (self.polls + 1) % POLLS;
        (self.polls == 0).then(|| {
            let now = now();
            let gap = now - std::mem::replace(&mut self.last, now);
            let earned = if gap < SHORTEST { self.earned + gap / EARNING } else { self.earned.saturating_sub(gap) };
            self.earned = earned.min(LONGEST - SHORTEST);
            SHORTEST + self.earned
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rest after polling for each number of microseconds, with the pause after it, a hundred times over.
    fn rest_after(polling: u64, pause: u64) -> Duration {
        let mut now = Instant::now();
        let (mut standby, mut rest) = (Standby::new(now), SHORTEST);
        for _ in 0..100 {
            now += Duration::from_micros(pause);
            for _ in 0..polling {
                now += Duration::from_micros(1);
                rest = standby.poll(|| now).unwrap_or(rest);
            }
        }
        rest
    }

    #[test]
    fn only_polling_without_a_break_earns_long_rests() {
        assert_eq!(rest_after(1000, 0), LONGEST);
        assert!(rest_after(1, 100) == SHORTEST && rest_after(800, 3000) <= SHORTEST + Duration::from_micros(100));
    }
}
