//! Which of a link's unhurried frames wait for company. No I/O.
//!
//! A write costs about as much as its way to the peer, so a put that leaves at once makes the quiet after it twice as
//! slow. But one that waits may wait for the progress thread. So the first frames of a burst leave at once, unless the
//! bursts before it have all been followed promptly by an urgent frame.

use std::time::{Duration, Instant};

use super::link::Haste;

/// The first frames of a burst.
const FIRST: u32 = 4;
/// How soon after a burst's start is prompt, and how many such bursts make a habit.
const PROMPT: Duration = Duration::from_micros(50);
const HABIT: u32 = 16;

#[derive(Default)]
pub struct Bursts {
    /// The start of the burst that no urgent frame has followed yet.
    start: Option<Instant>,
    prompt: u32,
}

impl Bursts {
    /// Whether a frame may wait, after so many unhurried ones `before` it. `has_company` if others wait already.
    #[inline]
    pub fn may_wait(&mut self, haste: Haste, before: u32, has_company: bool, now: impl FnOnce() -> Instant) -> bool {
        match haste {
            Haste::Held => true,
            Haste::Now => {
                if let Some(start) = self.start.take() {
                    self.prompt = if before > 0 && now() - start < PROMPT { HABIT.min(self.prompt + 1) } else { 0 };
                }
                false
            }
            Haste::Soon => {
                // Without company, something else has sent the frames that waited.
                if (before == 0 || self.prompt == HABIT && !has_company) && self.start.replace(now()).is_some() {
                    self.prompt = 0;
                }
                before >= FIRST || self.prompt == HABIT
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a lone put waits, which a quiet follows after so many microseconds, or never.
    fn waits(bursts: &mut Bursts, quiet: Option<u64>) -> bool {
        let now = Instant::now();
        let waits = bursts.may_wait(Haste::Soon, 0, false, || now);
        quiet.inspect(|&after| assert!(!bursts.may_wait(Haste::Now, 1, waits, || now + Duration::from_micros(after))));
        waits
    }

    #[test]
    fn a_put_waits_only_while_quiets_keep_following_promptly() {
        for exception in [None, Some(1000)] {
            let bursts = &mut Bursts::default();
            assert!((0..HABIT).all(|_| !waits(bursts, Some(5))) && waits(bursts, Some(5)));
            assert!(waits(bursts, exception) && (0..HABIT).all(|_| !waits(bursts, Some(5))));
        }
    }
}
