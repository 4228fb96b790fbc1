//! The bench on a GPU: filled and checked by a kernel, timed by events.

use std::cell::Cell;
use std::sync::Arc;

use farside::Result;
use farside::device::bench::{Product, Repeat};
use farside::gpu::{Buffer, Event, Function, Gpu, OwnedStream, Stream, Unit};

use super::case::Needs;
use super::data::{PERIOD, Piece, patterns_bytes};
use super::measure::{Bench, EVICTION, Work};

/// One of the kernels of `device/farside/bench.hpp`.
pub struct Kernel {
    gpu: Arc<Gpu>,
    function: Function,
    threads: usize,
    most_blocks: usize,
}

impl Kernel {
    pub fn load(gpu: &Arc<Gpu>, entry: &str, threads: usize, most_blocks: usize) -> Result<Self> {
        let function = gpu.load(&[Unit { source: super::KERNELS.into(), entry }])?[0];
        Ok(Self { gpu: gpu.clone(), function, threads, most_blocks })
    }

    /// Launches it with a thread for each of `items`, as far as its blocks go.
    ///
    /// # Safety
    /// `job` is the kernel's parameter, without padding, and what it points to outlives the run.
    pub unsafe fn launch<T>(&self, job: &T, items: usize, stream: Stream) -> Result<()> {
        let blocks = items.div_ceil(self.threads).min(self.most_blocks).max(1);
        // SAFETY: the caller's promise.
        unsafe {
            let bytes = std::slice::from_raw_parts(std::ptr::from_ref(job).cast(), size_of::<T>());
            self.gpu.launch(&self.function, blocks as u32, self.threads as u32, bytes, stream)
        }
    }
}

pub struct GpuBench {
    gpu: Arc<Gpu>,
    /// Each with an event by which others wait for it.
    lanes: Vec<(OwnedStream, Event)>,
    repeat: Kernel,
    product: Kernel,
    matrices: Buffer,
    /// Written to push all else out of the cache.
    scratch: Option<Buffer>,
    buffers: [Buffer; 2],
    patterns: Buffer,
    /// The kernel's running count, and how much of it has been reported.
    differences: (Buffer, Cell<u64>),
}

impl GpuBench {
    pub fn new(gpu: &Arc<Gpu>, needs: &Needs, ranks: usize) -> Result<Self> {
        let differences = gpu.malloc(size_of::<u64>())?;
        gpu.write(differences.address(), &0u64.to_ne_bytes())?;
        let matrix = 1f32.to_ne_bytes().repeat(needs.side.max(1).pow(2));
        let matrices = gpu.malloc(2 * matrix.len())?;
        gpu.write(matrices.address(), &matrix)?;
        Ok(Self {
            gpu: gpu.clone(),
            lanes: (0..needs.lanes).map(|_| Ok((gpu.stream()?, gpu.event(false)?))).collect::<Result<_>>()?,
            repeat: Kernel::load(gpu, "farside_bench_repeat", 256, 8 * gpu.info().multiprocessors)?,
            product: Kernel::load(gpu, "farside_bench_product", 256, usize::MAX)?,
            matrices,
            scratch: needs.evicts.then(|| gpu.malloc(EVICTION)).transpose()?,
            buffers: [gpu.malloc(needs.room)?, gpu.malloc(needs.room)?],
            patterns: gpu.malloc(patterns_bytes(ranks))?,
            differences: (differences, Cell::new(0)),
        })
    }

    /// # Safety
    /// As for `fill`.
    unsafe fn repeat(&self, buffer: usize, piece: Piece, differences: usize) -> Result<()> {
        let job = Repeat {
            at: (buffer + piece.offset) as u64,
            bytes: piece.bytes as u64,
            pattern: (self.patterns.address() + piece.source.offset()) as u64,
            period: PERIOD as u32,
            start: piece.start as u32,
            differences: differences as u64,
        };
        // SAFETY: the caller vouches for the piece, and the rest is ours.
        unsafe { self.repeat.launch(&job, piece.bytes / 16, self.stream(0)) }
    }

    /// Makes what is later put in lane `follower` wait for what is now in `leader`.
    fn link(&self, leader: usize, follower: usize) -> Result<()> {
        let (stream, event) = &self.lanes[leader];
        event.record(stream.raw()).and_then(|()| event.hold(self.stream(follower)))
    }
}

impl Bench for GpuBench {
    fn stream(&self, lane: usize) -> Stream {
        self.lanes[lane].0.raw()
    }

    fn side_by_side(&self, lanes: usize, work: &dyn Fn() -> Result<()>) -> Result<()> {
        (1..lanes).try_for_each(|lane| self.link(0, lane))?;
        let issued = work();
        issued.and((1..lanes).try_for_each(|lane| self.link(lane, 0)))
    }

    unsafe fn multiply(&self, side: usize, lane: usize) -> Result<()> {
        let job = Product { matrices: self.matrices.address() as u64, side: side as u64 };
        // SAFETY: the caller vouches for the side, and the matrices are ours.
        unsafe { self.product.launch(&job, side * side, self.stream(lane)) }
    }

    fn evict(&self) -> Result<()> {
        if let Some(scratch) = &self.scratch {
            // SAFETY: the range is the buffer, and the stream is waited for.
            unsafe { self.gpu.fill(scratch.address(), 1, EVICTION, self.stream(0)) }?;
        }
        self.gpu.synchronize(self.stream(0))
    }

    fn buffers(&self) -> [usize; 2] {
        self.buffers.each_ref().map(Buffer::address)
    }

    fn set_patterns(&mut self, patterns: &[u8]) -> Result<()> {
        self.gpu.synchronize(self.stream(0))?;
        self.gpu.write(self.patterns.address(), patterns)
    }

    unsafe fn fill(&self, buffer: usize, piece: Piece) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.repeat(buffer, piece, 0) }
    }

    unsafe fn compare(&self, buffer: usize, piece: Piece) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.repeat(buffer, piece, self.differences.0.address()) }
    }

    fn differences(&self) -> Result<u64> {
        let mut count = [0; 8];
        self.gpu.synchronize(self.stream(0))?;
        self.gpu.read(self.differences.0.address(), &mut count)?;
        let count = u64::from_ne_bytes(count);
        Ok(count - self.differences.1.replace(count))
    }

    fn capture<'a>(&'a self, work: Work<'a>) -> Result<Work<'a>> {
        let graph = self.gpu.capture(self.stream(0), work)?;
        // SAFETY: what the work uses lives for 'a, and each trial waits for the stream before it ends.
        Ok(Box::new(move || unsafe { graph.launch(self.stream(0)) }))
    }

    fn time(&self, warm_up: &Work, work: &Work, times: usize) -> Result<Vec<f64>> {
        let events = (0..=times).map(|_| self.gpu.event(true)).collect::<Result<Vec<_>>>()?;
        // The host does not wait in between, so the time to launch a graph hides behind the one before.
        for (index, event) in events.iter().enumerate() {
            if index == 0 { warm_up() } else { work() }?;
            event.record(self.stream(0))?;
        }
        events.windows(2).map(|pair| Ok(pair[1].since(&pair[0])?.as_secs_f64())).collect()
    }
}
