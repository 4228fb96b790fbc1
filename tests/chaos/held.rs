//! What this process holds of the system's resources.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Held {
    pub descriptors: usize,
    pub threads: usize,
    /// Mappings of shared memory.
    pub shared: usize,
}

impl Held {
    pub fn now() -> Self {
        let count = |folder| std::fs::read_dir(folder).unwrap().count();
        let shared = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        Self { descriptors: count("/proc/self/fd"), threads: count("/proc/self/task"), shared }
    }

    /// Waits until no more is held than was then.
    pub fn await_return(self) {
        await_fall("descriptors", || Self::now().descriptors, self.descriptors);
        await_fall("threads", || Self::now().threads, self.threads);
        await_fall("shared mappings", || Self::now().shared, self.shared);
    }
}

/// Waits until a count is down to `most`, since threads end in their own time.
pub fn await_fall(what: &str, count: impl Fn() -> usize, most: usize) {
    let start = Instant::now();
    while count() > most {
        assert!(start.elapsed().as_secs() < 30, "{} {what}, not {most}", count());
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The bytes that `malloc` has given out and not got back.
pub fn allocated() -> usize {
    // SAFETY: it only reads the allocator's books.
    let books = unsafe { libc::mallinfo2() };
    books.uordblks + books.hblkhd
}

/// The bytes in memory. With a card only private ones count, since its pool of pinned memory is in memory whole.
pub fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .split(if crate::team::on_card() { "RssAnon:" } else { "VmRSS:" })
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        << 10
}

/// Runs `body` in a process of its own, in which no other test holds anything.
#[track_caller]
pub fn alone(body: impl FnOnce()) {
    crate::rig::in_child("alone", |child| child.env("NCCL_SOCKET_IFNAME", "lo"), body);
}
