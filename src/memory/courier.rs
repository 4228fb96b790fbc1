//! Reads and writes GPU memory for peers and for the watch, whatever the program is doing meanwhile.
//!
//! The driver's own copies wait behind a copy that the program has queued after a running kernel, and all its calls wait
//! while the program frees memory or first uses a kernel. If the running kernel is waiting for this very write, that never
//! ends. So a copy is left at a desk in pinned memory. A thread launches a kernel to make it; should that be held up, any
//! kernel that has waited long makes it instead, and the late one finds nothing to do.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use parking_lot::{Condvar, Mutex};

use crate::bootstrap::spawn;
use crate::device::Ptr;
use crate::device::courier::CourierDesk;
use crate::gpu::{Function, Gpu, GpuId, OwnedStream, Unit};
use crate::{Error, Result};

/// The most bytes in one copy, and where they lie after the desk.
const PIECE: usize = 256 << 10;
const DATA: usize = 256;
const THREADS: u32 = 256;
/// How long a copy may take before the thread is rung again, and how long that outlasts the last ring.
const PATIENCE: Duration = Duration::from_micros(500);
const LIFE: Duration = Duration::from_millis(50);

static ALL: LazyLock<Mutex<HashMap<GpuId, &'static Courier>>> = LazyLock::new(Mutex::default);

/// A GPU's courier. It lasts: to unpin memory is to wait for every spinning kernel.
pub struct Courier {
    gpu: Arc<Gpu>,
    kernel: Function,
    stream: OwnedStream,
    /// The desk as the CPU sees it.
    host: usize,
    /// The desk as kernels see it.
    pub(super) address: Ptr<CourierDesk>,
    /// Held for the whole of a copy.
    turn: Mutex<()>,
    /// Whether the launching thread, if there is one, has been rung.
    thread: Mutex<Option<bool>>,
    bell: Condvar,
    failure: OnceLock<Error>,
}

impl Courier {
    /// Its kernel.
    pub fn unit() -> Unit<'static> {
        let source = "#include \"farside/courier.hpp\"\n\
                      FARSIDE_KERNEL(256) farside_courier(farside::CourierDesk* desk) { farside::courier(desk); }\n";
        Unit { source: source.into(), entry: "farside_courier" }
    }

    /// The GPU's first world makes it, since that can wait for running kernels.
    pub fn of(gpu: &Gpu) -> Result<&'static Self> {
        match ALL.lock().entry(gpu.info().id) {
            Entry::Occupied(known) => Ok(known.get()),
            Entry::Vacant(place) => {
                let (gpu, memory) = (gpu.shared()?, MmapMut::map_anon(DATA + PIECE + 16));
                let (kernel, stream) = (gpu.load(&[Self::unit()])?[0], gpu.urgent_stream()?);
                let mut memory = memory.map_err(Error::cannot("map memory"))?;
                let host = memory.as_mut_ptr() as usize;
                let address = Ptr::at(ManuallyDrop::new(gpu.pin(host as _, memory.len(), memory)?).address());
                let (turn, thread, bell, failure) = Default::default();
                let courier = Self { gpu, kernel, stream, host, address, turn, thread, bell, failure };
                Ok(place.insert(Box::leak(Box::new(courier))))
            }
        }
    }

    /// Copies to the GPU's memory. The data is there on return.
    pub fn write(&'static self, to: usize, data: &[u8]) -> Result<()> {
        (to..).step_by(PIECE).zip(data.chunks(PIECE)).try_for_each(|(to, piece)| {
            let (_turn, (here, there)) = (self.turn.lock(), self.place(to));
            // SAFETY: the place has room for a piece, and no copy is open.
            unsafe { here.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            self.copy(to, there, piece.len())
        })
    }

    /// Copies from the GPU's memory.
    pub fn read(&'static self, from: usize, data: &mut [u8]) -> Result<()> {
        (from..).step_by(PIECE).zip(data.chunks_mut(PIECE)).try_for_each(|(from, piece)| {
            let (_turn, (here, there)) = (self.turn.lock(), self.place(from));
            // SAFETY: the copy is complete, and has filled so much of the place.
            self.copy(there, from, piece.len()).map(|()| unsafe { here.copy_to(piece.as_mut_ptr(), piece.len()) })
        })
    }

    /// Where data for `address` lies, aligned like it, for the CPU and for kernels.
    fn place(&self, address: usize) -> (*mut u8, usize) {
        ((self.host + DATA + address % 16) as _, self.address.0 + DATA + address % 16)
    }

    fn desk(&self) -> &CourierDesk {
        // SAFETY: the mapping lasts, and only the atomic fields are used through this.
        unsafe { &*(self.host as *const CourierDesk) }
    }

    fn copy(&'static self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let check = || self.failure.get().cloned().map_or(Ok(()), Err);
        check()?;
        // Zero is no number.
        let (desk, number) = (self.host as *mut CourierDesk, self.desk().asked.load(Relaxed).wrapping_add(1).max(1));
        // SAFETY: no copy is open, so no kernel reads these.
        unsafe { ((*desk).to, (*desk).from, (*desk).bytes) = (Ptr::at(to), Ptr::at(from), bytes as u32) };
        // Pairs with the load in `take_copy`.
        self.desk().asked.store(number, Release);
        let (start, mut due) = (Instant::now(), None);
        // Pairs with the kernels' store.
        while self.desk().done.load(Acquire) != number {
            check()?;
            let waited = start.elapsed();
            if due.map_or(self.desk().awake.load(Relaxed) == 0 || waited > PATIENCE, |due| waited > due) {
                due = Some(waited + PATIENCE);
                // Without a thread this time, the next ring or a waiting kernel will do.
                _ = self.ring();
            }
            if waited < PATIENCE { std::thread::yield_now() } else { std::thread::sleep(PATIENCE / 10) }
        }
        Ok(())
    }

    fn ring(&'static self) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            spawn("farside-courier", || self.run().unwrap_or_else(|error| _ = self.failure.set(error)))?;
        }
        *thread = Some(true);
        self.bell.notify_one();
        Ok(())
    }

    /// Launches the kernel when rung for a new copy, or for one that it has missed. Only this thread can be held up in
    /// the driver, and it learns there of a kernel's fault.
    fn run(&self) -> Result<()> {
        let (stream, mut launched) = (self.stream.raw(), 0);
        loop {
            let mut thread = self.thread.lock();
            self.bell.wait_while_for(&mut thread, |thread| *thread == Some(false), LIFE);
            *thread = (*thread == Some(true)).then_some(false);
            if thread.is_none() {
                return Ok(());
            }
            drop(thread);
            let asked = self.desk().asked.load(Relaxed);
            if std::mem::replace(&mut launched, asked) != asked || self.gpu.is_idle(stream)? {
                // SAFETY: the desk lasts, and names only ranges that its callers vouch for until they are done.
                unsafe { self.gpu.launch(&self.kernel, 1, THREADS, &self.address.0.to_ne_bytes(), stream)? };
            }
        }
    }
}
