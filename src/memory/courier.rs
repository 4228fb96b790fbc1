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

use parking_lot::{Condvar, Mutex};

use super::host::Mapping;
use crate::bootstrap::spawn;
use crate::device::Ptr;
use crate::device::courier::CourierDesk;
use crate::gpu::{Function, Gpu, GpuId, OwnedStream, Unit};
use crate::{Error, Result};

/// The most bytes in one copy, and where they lie after the desk.
const PIECE: usize = 256 << 10;
const DATA: usize = 256;
const THREADS: u32 = 256;
/// How long a thread yields before it naps, and how long the launching thread outlasts the last copy.
const ALERT: Duration = Duration::from_micros(300);
const LIFE: Duration = Duration::from_millis(50);

static ALL: LazyLock<Mutex<HashMap<GpuId, &'static Courier>>> = LazyLock::new(Mutex::default);

/// A GPU's courier. It lasts: to unpin memory is to wait for every spinning kernel.
pub struct Courier {
    gpu: Arc<Gpu>,
    kernel: Function,
    stream: OwnedStream,
    mapping: Arc<Mapping>,
    /// The desk as kernels see it.
    pub(super) address: Ptr<CourierDesk>,
    /// Held for the whole of a copy.
    turn: Mutex<()>,
    has_thread: Mutex<bool>,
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
                let (gpu, mapping) = (gpu.shared()?, Mapping::new(DATA + PIECE + 16)?);
                let (kernel, stream) = (gpu.load(&[Self::unit()])?[0], gpu.urgent_stream()?);
                let address = Ptr::at(ManuallyDrop::new(gpu.pin(mapping.address as _, mapping.bytes, ())?).address());
                let (turn, has_thread, bell, failure) = Default::default();
                let courier = Self { gpu, kernel, stream, mapping, address, turn, has_thread, bell, failure };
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
        ((self.mapping.address + DATA + address % 16) as _, self.address.0 + DATA + address % 16)
    }

    fn desk(&self) -> &CourierDesk {
        // SAFETY: the mapping lasts, and only the atomic fields are used through this.
        unsafe { &*(self.mapping.address as *const CourierDesk) }
    }

    fn copy(&'static self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let check = || self.failure.get().cloned().map_or(Ok(()), Err);
        check()?;
        // Zero is no number.
        let (desk, number) = (self.mapping.address as *mut CourierDesk, self.desk().asked.load(Relaxed).wrapping_add(1).max(1));
        // SAFETY: no copy is open, so no kernel reads these.
        unsafe { ((*desk).to, (*desk).from, (*desk).bytes) = (Ptr::at(to), Ptr::at(from), bytes as u32) };
        let mut has_thread = self.has_thread.lock();
        if !*has_thread {
            spawn("farside-courier", || self.run().unwrap_or_else(|error| _ = self.failure.set(error)))?;
        }
        // Pairs with the load in `take_copy`.
        self.desk().asked.store(number, Release);
        *has_thread = true;
        drop(has_thread);
        self.bell.notify_one();
        let start = Instant::now();
        // Pairs with the kernels' store.
        while self.desk().done.load(Acquire) != number {
            check()?;
            rest(start);
        }
        Ok(())
    }

    /// Launches the kernel for each copy that finds none awake. Only this thread can be held up in the driver.
    fn run(&self) -> Result<()> {
        let (desk, stream) = (self.desk(), self.stream.raw());
        let is_open = || desk.asked.load(Relaxed) != desk.done.load(Relaxed);
        let (mut seen, mut since, mut launched) = (0, Instant::now(), 0);
        loop {
            let asked = desk.asked.load(Relaxed);
            if std::mem::replace(&mut seen, asked) != asked {
                since = Instant::now();
            }
            if !is_open() && since.elapsed() > ALERT {
                let mut has_thread = self.has_thread.lock();
                if !is_open() && self.bell.wait_for(&mut has_thread, LIFE).timed_out() && !is_open() {
                    *has_thread = false;
                    return Ok(());
                }
                continue;
            }
            // A kernel that has ended with a fault is found here.
            let is_lost = is_open() && since.elapsed() > ALERT && self.gpu.is_idle(stream)?;
            if is_lost || is_open() && launched != asked && desk.awake.load(Relaxed) == 0 {
                launched = asked;
                // SAFETY: the desk lasts, and names only ranges that its callers vouch for until they are done.
                unsafe { self.gpu.launch(&self.kernel, 1, THREADS, &self.address.0.to_ne_bytes(), stream)? };
            }
            rest(since);
        }
    }
}

fn rest(since: Instant) {
    if since.elapsed() < ALERT { std::thread::yield_now() } else { std::thread::sleep(ALERT / 6) }
}
