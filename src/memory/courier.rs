//! Reads and writes GPU memory for peers and for the watch, whatever the program is doing meanwhile.
//!
//! The driver's own copies wait behind a copy that the program has queued after a running kernel, and all its calls wait
//! while the program frees memory or first uses a kernel. If the running kernel is waiting for this very write, that never
//! ends. So a copy is left at a desk in pinned memory, for the first of three:
//!
//! 1. a small kernel, which a thread launches;
//! 2. if the GPU has no room for that, the driver, once a trial copy has shown that it is not held up;
//! 3. if both are held up, any kernel that has waited long.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use parking_lot::{Condvar, Mutex};

use crate::bootstrap::spawn;
use crate::device::Ptr;
use crate::device::courier::CourierDesk;
use crate::gpu::table::receive;
use crate::gpu::{Function, Gpu, GpuId, OwnedStream, Unit};
use crate::{Error, Result};

/// The most bytes in one copy, and where they lie after the desk.
const PIECE: usize = 256 << 10;
const DATA: usize = 256;
const THREADS: u32 = 64;
/// Outlasts a small copy, and the launch of its kernel.
const SPIN: Duration = Duration::from_micros(60);
/// How long a copy may take before the thread is rung again, and how long that outlasts the last ring.
const PATIENCE: Duration = Duration::from_micros(500);
const LIFE: Duration = Duration::from_millis(50);

static ALL: LazyLock<Mutex<HashMap<GpuId, &'static Courier>>> = LazyLock::new(Mutex::default);

/// A GPU's courier. It lasts: to unpin memory is to wait for every spinning kernel.
pub struct Courier {
    gpu: Arc<Gpu>,
    kernel: Function,
    stream: OwnedStream,
    /// A word of GPU memory for trial copies.
    trial: usize,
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
                      extern \"C\" { __device__ farside::u64 farside_trial; }\n\
                      FARSIDE_KERNEL(64) farside_courier(farside::CourierDesk* desk) { farside::courier(desk); }\n";
        Unit { source: source.into(), entry: "farside_courier" }
    }

    /// The GPU's first world makes it, since that can wait for running kernels.
    pub fn of(gpu: &Gpu) -> Result<&'static Self> {
        static MAKING: Mutex<()> = Mutex::new(());
        let known = || ALL.lock().get(&gpu.info().id).copied();
        let _making = known().is_none().then(|| MAKING.lock());
        if let Some(courier) = known() {
            return Ok(courier);
        }
        let (gpu, memory) = (gpu.shared()?, MmapMut::map_anon(DATA + PIECE + 16));
        let (kernel, stream) = (gpu.load(&[Self::unit()])?[0], gpu.urgent_stream()?);
        let name = c"farside_trial".as_ptr();
        // SAFETY: the module stays loaded, and the call writes an address and a size.
        let trial = gpu.call(|api| unsafe { receive(|out| api.module_global(out, &mut 0, kernel.module, name)) })?;
        let mut memory = memory.map_err(Error::cannot("map memory"))?;
        let host = memory.as_mut_ptr() as usize;
        let address = Ptr::at(ManuallyDrop::new(gpu.pin(host as _, memory.len(), memory)?).address());
        let (id, (turn, thread, bell, failure)) = (gpu.info().id, Default::default());
        let courier = Self { gpu, kernel, stream, trial, host, address, turn, thread, bell, failure };
        Ok(ALL.lock().entry(id).or_insert(Box::leak(Box::new(courier))))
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
        // SAFETY: the mapping lasts, and all its fields are atomic.
        unsafe { &*(self.host as *const CourierDesk) }
    }

    fn copy(&'static self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let (desk, check) = (self.desk(), || self.failure.get().cloned().map_or(Ok(()), Err));
        check()?;
        // Zero is no number.
        let number = desk.asked.load(Relaxed).wrapping_add(1).max(1);
        desk.to.store(to as u64, Relaxed);
        desk.from.store(from as u64, Relaxed);
        desk.bytes.store(bytes as u32, Relaxed);
        desk.withdrawn.store(number.wrapping_sub(1), Relaxed);
        // Pairs with the loads in `take_copy` and `run`.
        desk.asked.store(number, Release);
        let (start, mut due) = (Instant::now(), None);
        // Pairs with the store of whoever makes the copy.
        while desk.done.load(Acquire) != number {
            check()?;
            let waited = start.elapsed();
            if due.map_or(desk.awake.load(Relaxed) == 0 || waited > PATIENCE, |due| waited > due) {
                due = Some(waited + PATIENCE);
                // Without a thread this time, the next ring or a waiting kernel will do.
                _ = self.ring();
                if waited > 4 * PATIENCE {
                    desk.overdue.store(1, Relaxed);
                }
            }
            // On a busy core, a yield would cost a whole time slice.
            if waited < SPIN { std::hint::spin_loop() } else { std::thread::sleep(SPIN / 4) }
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

    /// Has the open copy made whenever it is rung. Only this thread can be held up in the driver, and it learns there of
    /// a kernel's fault.
    fn run(&self) -> Result<()> {
        let (stream, mut launched, mut starved) = (self.stream.raw(), 0, false);
        loop {
            let mut thread = self.thread.lock();
            self.bell.wait_while_for(&mut thread, |thread| *thread == Some(false), LIFE);
            *thread = (*thread == Some(true)).then_some(false);
            if thread.is_none() {
                return Ok(());
            }
            drop(thread);
            // Pairs with the store in `copy`.
            let asked = self.desk().asked.load(Acquire);
            let (is_new, is_idle) = (std::mem::replace(&mut launched, asked) != asked, self.gpu.is_idle(stream)?);
            starved = !is_idle && self.desk().awake.load(Relaxed) == 0 && (starved || !is_new);
            if starved {
                self.copy_by_driver(asked)?;
            } else if is_new || is_idle {
                // SAFETY: the desk lasts, and names only ranges that its callers vouch for until they are done.
                unsafe { self.gpu.launch(&self.kernel, 1, THREADS, &self.address.0.to_ne_bytes(), stream)? };
            }
        }
    }

    fn copy_by_driver(&self, number: u32) -> Result<()> {
        let desk = self.desk();
        // They are another copy's only if this one is over, and then it cannot be withdrawn.
        let [to, from] = [&desk.to, &desk.from].map(|end| end.load(Relaxed) as usize);
        let writes = from == self.place(to).1;
        let copy = |address, data: &mut [u8]| {
            if writes { self.gpu.write(address, data) } else { self.gpu.read(address, data) }
        };
        copy(self.trial, &mut [0; 8])?;
        if self.withdraw(number)? {
            let address = if writes { to } else { from };
            // SAFETY: the copy is this thread's, and so is its place.
            copy(address, unsafe {
                std::slice::from_raw_parts_mut(self.place(address).0, desk.bytes.load(Relaxed) as usize)
            })?;
            desk.overdue.store(0, Relaxed);
            // Pairs with the load in `copy`.
            desk.done.store(number, Release);
        }
        Ok(())
    }

    /// Whether no kernel has made that copy, or ever will.
    fn withdraw(&self, number: u32) -> Result<bool> {
        let (desk, has_reached) =
            (self.desk(), |count: &AtomicU32| count.load(Relaxed).wrapping_sub(number) as i32 >= 0);
        if has_reached(&desk.done) {
            return Ok(false);
        }
        desk.withdrawn.store(number, Relaxed);
        // Pairs with the fences in `take_copy`: one side sees the other.
        fence(SeqCst);
        while has_reached(&desk.taken) && desk.declined.load(Relaxed) != number {
            if has_reached(&desk.done) {
                return Ok(false);
            }
            self.gpu.is_idle(self.stream.raw())?;
            std::thread::yield_now();
        }
        Ok(true)
    }
}
