//! The bench in host memory, timed by the clock.

use std::cell::Cell;
use std::time::Instant;

use farside::gpu::Stream;
use farside::memory::{Place, Region};
use farside::{Error, Result};

use super::case::Needs;
use super::data::{PERIOD, Piece};
use super::measure::{Bench, EVICTION, Work};

/// A line of the cache.
#[derive(Clone, Default)]
#[repr(align(64))]
struct Line(Cell<u8>);

pub struct HostBench {
    buffers: [Region; 2],
    patterns: Vec<u8>,
    differences: Cell<u64>,
    /// Written to push all else out of the caches.
    scratch: Vec<Line>,
}

impl HostBench {
    pub fn new(needs: &Needs) -> Result<Self> {
        let buffers = [Region::new(&Place::Host, needs.room)?, Region::new(&Place::Host, needs.room)?];
        let scratch = vec![Line::default(); if needs.evicts { EVICTION / size_of::<Line>() } else { 0 }];
        Ok(Self { buffers, patterns: Vec::new(), differences: Cell::new(0), scratch })
    }

    /// Calls `visit` on each period of the piece, with what belongs there.
    ///
    /// # Safety
    /// As for `fill`.
    unsafe fn walk(&self, buffer: usize, piece: Piece, visit: impl Fn(&mut [u8], &[u8])) -> Result<()> {
        // SAFETY: the piece lies within the buffer, which no call is using.
        let bytes = unsafe { std::slice::from_raw_parts_mut((buffer + piece.offset) as *mut u8, piece.bytes) };
        let pattern = &self.patterns[piece.source.offset()..][..PERIOD];
        let pattern = [&pattern[piece.start..], &pattern[..piece.start]].concat();
        bytes.chunks_mut(PERIOD).for_each(|chunk| visit(chunk, &pattern[..chunk.len()]));
        Ok(())
    }
}

impl Bench for HostBench {
    fn stream(&self, _: usize) -> Stream {
        Stream::NULL
    }

    fn side_by_side(&self, _: usize, work: &dyn Fn() -> Result<()>) -> Result<()> {
        work()
    }

    unsafe fn multiply(&self, _: usize, _: usize) -> Result<()> {
        Err(Error::Usage("the matrix product needs a GPU: drop --beside".into()))
    }

    fn evict(&self) -> Result<()> {
        std::hint::black_box(&self.scratch).iter().for_each(|line| line.0.set(1));
        Ok(())
    }

    fn buffers(&self) -> [usize; 2] {
        self.buffers.each_ref().map(Region::address)
    }

    fn set_patterns(&mut self, patterns: &[u8]) -> Result<()> {
        patterns.clone_into(&mut self.patterns);
        Ok(())
    }

    unsafe fn fill(&self, buffer: usize, piece: Piece) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.walk(buffer, piece, <[u8]>::copy_from_slice) }
    }

    unsafe fn compare(&self, buffer: usize, piece: Piece) -> Result<()> {
        let count = |found: &mut [u8], wanted: &[u8]| {
            if found != wanted {
                self.differences.update(|sum| sum + found.iter().zip(wanted).filter(|(a, b)| a != b).count() as u64);
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.walk(buffer, piece, count) }
    }

    fn differences(&self) -> Result<u64> {
        Ok(self.differences.take())
    }

    fn capture<'a>(&'a self, _: Work<'a>) -> Result<Work<'a>> {
        Err(Error::Usage("graphs need a GPU: pass --modes plain".into()))
    }

    fn time(&self, warm_up: &Work, work: &Work, times: usize) -> Result<Vec<f64>> {
        warm_up()?;
        let time = |_| {
            let start = Instant::now();
            work().map(|()| start.elapsed().as_secs_f64())
        };
        (0..times).map(time).collect()
    }
}
