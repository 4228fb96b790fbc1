//! Host memory that is pinned for GPUs, and kept for the next use.
//!
//! To unpin, a driver waits for every running kernel and holds up all launches meanwhile, so one world's end could
//! deadlock another. Nothing is therefore unpinned while the process has a world on a GPU, and small things never.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Courier;
use super::host::{self, Mapping};
use crate::Result;
use crate::bootstrap::Origin;
use crate::device::alarm::Alarm;
use crate::gpu::{Gpu, Pinned};
use crate::health::Health;

/// This process's own blocks stay pinned for good up to this size.
const SMALL: usize = 1 << 20;

struct Pool {
    holds: usize,
    /// By their file's inode, so a peer's block is known when it is offered again.
    blocks: BTreeMap<u64, Arc<Block>>,
    /// By address. [`Health`] reuses its pages and never unmaps them.
    alarms: BTreeMap<usize, Pinned>,
    /// What the driver has been told to unpin.
    leaving: Vec<Weak<Mapping>>,
}

static POOL: Mutex<Pool> =
    Mutex::new(Pool { holds: 0, blocks: BTreeMap::new(), alarms: BTreeMap::new(), leaving: Vec::new() });

/// A whole memory file, pinned. In one made here, the last word counts the peers that may be using it.
struct Block {
    mapping: Arc<Mapping>,
    pinned: Pinned,
}

/// Keeps everything pinned while it lives.
pub struct Hold(Origin);

impl Hold {
    fn new(pool: &mut Pool) -> Self {
        pool.holds += 1;
        Self(Origin::here())
    }

    /// Lets a new world's kernels start, and gives the address at which they see its alarm.
    pub fn for_world(gpu: &Arc<Gpu>, health: &Health) -> Result<(Self, usize)> {
        let hold = Self::new(&mut POOL.lock());
        let unpinned = || POOL.lock().leaving.iter().all(|mapping| mapping.strong_count() == 0).then_some(());
        health.sleep_until(Duration::from_millis(1), unpinned)?;
        health.alarm().courier.store(Courier::of(gpu)?.address.0 as u64, Ordering::Relaxed);
        let (alarm, mut pool) = (std::ptr::from_ref(health.alarm()) as usize, POOL.lock());
        pool.leaving.clear();
        let pinned = pool.alarms.remove(&alarm).map_or_else(|| gpu.pin(alarm as _, size_of::<Alarm>(), ()), Ok)?;
        Ok((hold, pool.alarms.entry(alarm).or_insert(pinned).address()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.0.is_here() {
            return;
        }
        let mut pool = POOL.lock();
        pool.holds -= 1;
        if pool.holds == 0 {
            let stays = |mapping: &Mapping| mapping.file.is_some() && mapping.bytes <= SMALL && !is_lent(mapping);
            let going: Vec<_> = pool.blocks.extract_if(.., |_, block| !stays(&block.mapping)).collect();
            pool.leaving.extend(going.iter().map(|(_, block)| Arc::downgrade(&block.mapping)));
            drop(pool);
        }
    }
}

/// One use of a pinned block.
pub struct Pin {
    block: Arc<Block>,
    _hold: Hold,
}

impl Pin {
    /// Zeroed memory of at least `bytes`.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let needed = host::whole_pages(bytes.saturating_add(size_of::<u64>()));
        let mut pool = POOL.lock();
        let fits = |mapping: &Mapping| (needed..=needed.saturating_mul(2)).contains(&mapping.bytes);
        let free = pool.blocks.values().filter(|block| Arc::strong_count(block) == 1);
        let free =
            free.filter(|block| block.mapping.file.is_some() && fits(&block.mapping) && !is_lent(&block.mapping));
        if let Some(block) = free.min_by_key(|block| block.mapping.bytes).cloned() {
            let pin = Self { block, _hold: Hold::new(&mut pool) };
            drop(pool);
            // SAFETY: the block is at least this long, and nobody else uses it.
            unsafe { (pin.mapping().address as *mut u8).write_bytes(0, bytes) };
            return Ok(pin);
        }
        drop(pool);
        let mapping = Mapping::new(needed)?;
        Self::of(gpu, mapping.file.as_ref().expect("made here").as_fd(), |_| Ok(mapping.clone()))
    }

    /// A peer's whole file.
    pub fn import(gpu: &Arc<Gpu>, file: BorrowedFd) -> Result<Self> {
        Self::of(gpu, file, |bytes| Mapping::of(file, bytes).map(Arc::new).map_err(|cause| host::failure(bytes, cause)))
    }

    fn of(gpu: &Arc<Gpu>, file: BorrowedFd, map: impl FnOnce(usize) -> Result<Arc<Mapping>>) -> Result<Self> {
        let (inode, bytes) = host::identify(file)?;
        let mut pool = POOL.lock();
        let block = pool.blocks.get(&inode).cloned().map(Ok).unwrap_or_else(|| -> Result<_> {
            let mapping = map(bytes)?;
            Ok(Arc::new(Block { pinned: gpu.pin(mapping.address as _, bytes, mapping.clone())?, mapping }))
        })?;
        pool.blocks.insert(inode, block.clone());
        Ok(Self { block, _hold: Hold::new(&mut pool) })
    }

    /// Where it starts, as kernels see it.
    pub fn address(&self) -> usize {
        self.block.pinned.address()
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.block.mapping
    }

    /// Counts a peer that is about to map it, and will make a [`Loan`] of that.
    pub fn lend(&self) {
        borrowers(self.mapping()).fetch_add(1, Ordering::Relaxed);
    }
}

/// A peer's block, which it does not reuse while this lives: after an abort, kernels here may still write to it.
pub struct Loan(Arc<Mapping>, Origin);

impl Loan {
    /// `mapping` is of the whole file.
    pub fn new(mapping: Arc<Mapping>) -> Self {
        Self(mapping, Origin::here())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.1.is_here() {
            // Pairs with the load in `is_lent`.
            borrowers(&self.0).fetch_sub(1, Ordering::Release);
        }
    }
}

fn is_lent(mapping: &Mapping) -> bool {
    // Pairs with the subtraction at the end of a `Loan`.
    borrowers(mapping).load(Ordering::Acquire) > 0
}

fn borrowers(mapping: &Mapping) -> &AtomicU64 {
    // SAFETY: the last aligned word of a mapping lives as long as that, and no region covers it.
    unsafe { AtomicU64::from_ptr((mapping.address + (mapping.bytes.saturating_sub(8) & !7)) as *mut u64) }
}
