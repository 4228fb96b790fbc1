//! The loads, stores and atomics with which an operation ends, in memory that this process has mapped.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Rmw;
use crate::Result;
use crate::gpu::Gpu;
use crate::memory::Courier;

/// The size of an atomic's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Width {
    /// Four bytes.
    W32 = 4,
    /// Eight bytes.
    W64 = 8,
}

/// An atomic operation on an aligned word. To set a word, swap and ignore the result.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Atomic {
    /// What to do.
    #[serde(with = "Named")]
    pub op: Rmw,
    /// The word's size. A narrow one uses the low halves of the values.
    pub width: Width,
    /// What to write or combine.
    pub value: u64,
    /// What [`Rmw::CompareSwap`] must find.
    pub expected: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Rmw")]
enum Named {
    Load,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
}

impl Atomic {
    /// Any operation but a compare-and-swap.
    #[inline]
    pub const fn new(op: Rmw, width: Width, value: u64) -> Self {
        Self { op, width, value, expected: 0 }
    }

    /// Writes `value` if the word holds `expected`.
    #[inline]
    pub const fn compare_swap(width: Width, expected: u64, value: u64) -> Self {
        Self { op: Rmw::CompareSwap, width, value, expected }
    }

    /// Gives the word's old value, unless `fetch` is false.
    ///
    /// # Safety
    /// `address` is an aligned, writable word.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, address: usize, fetch: bool) -> u64 {
        // Each write releases the puts before it, to the acquiring load of whoever waits on the word.
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the caller's promise.
                let (word, value) = (unsafe { <$atomic>::from_ptr(address as _) }, self.value as _);
                match self.op {
                    Rmw::Load => word.load(Acquire),
                    Rmw::Swap if !fetch => {
                        word.store(value, Release);
                        0
                    }
                    Rmw::Swap => word.swap(value, AcqRel),
                    Rmw::CompareSwap => {
                        word.compare_exchange(self.expected as _, value, AcqRel, Acquire).unwrap_or_else(|old| old)
                    }
                    Rmw::Add => word.fetch_add(value, AcqRel),
                    Rmw::And => word.fetch_and(value, AcqRel),
                    Rmw::Or => word.fetch_or(value, AcqRel),
                    Rmw::Xor => word.fetch_xor(value, AcqRel),
                }
            }};
        }
        match self.width {
            Width::W32 => on!(AtomicU32).into(),
            Width::W64 => on!(AtomicU64),
        }
    }

    /// The owner's agent: applies it to GPU memory by copies. Atomic against other calls of this, not against kernels.
    pub(super) fn apply_in(self, gpu: &Gpu, address: usize, fetch: bool) -> Result<u64> {
        static AGENT: Mutex<()> = Mutex::new(());
        #[repr(align(8))]
        #[derive(Clone, Copy)]
        struct Word([u8; 8]);
        let (_agent, bytes, mut word) = (AGENT.lock(), self.width as usize, Word([0; 8]));
        let blind = self.op == Rmw::Swap && !fetch;
        if !blind {
            Courier::of(gpu)?.read(address, &mut word.0[..bytes])?;
        }
        let before = word;
        // SAFETY: the word is aligned and local.
        let old = unsafe { self.apply(&raw mut word as usize, true) };
        if blind || word.0 != before.0 {
            Courier::of(gpu)?.write(address, &word.0[..bytes])?;
        }
        Ok(old)
    }
}

/// Runs `$word` with the atomic and plain types of that size if the range is one aligned word, else `$bytes`.
macro_rules! by_size {
    ($address:expr, $length:expr, |$atomic:ident, $plain:ident| $word:expr, $bytes:expr) => {
        by_size!($address, $length, $atomic, $plain, $word, $bytes; 8 AtomicU64 u64, 4 AtomicU32 u32, 2 AtomicU16 u16, 1 AtomicU8 u8)
    };
    ($address:expr, $length:expr, $atomic:ident, $plain:ident, $word:expr, $bytes:expr; $($size:literal $a:ident $p:ident),*) => {
        match $length {
            $($size if $address.is_multiple_of($size) => {
                type $atomic = $a;
                type $plain = $p;
                $word
            })*
            _ => $bytes,
        }
    };
}

/// A `memmove` for memory that others may write meanwhile.
///
/// The compiler assumes that the source of a copy it knows does not change, and may read it again in place of the
/// result. So this one is a call to a function that it cannot name.
///
/// # Safety
/// `from` is readable and `to` writable for `bytes`.
#[inline(always)]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    let mut memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    if bytes > PIECE {
        // SAFETY: the caller's promise.
        return unsafe { copy_long(to, from, bytes) };
    }
    // SAFETY: the assembly is empty, and the call is the caller's promise.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) memmove, options(pure, readonly, nostack, preserves_flags));
        memmove(to.cast(), from.cast(), bytes);
    }
}

/// Past the size of a core's own cache, glibc leaves the string instructions, which are faster until the last level is
/// outgrown too. Pieces keep it to them.
const PIECE: usize = 256 << 10;

#[inline(never)]
unsafe fn copy_long(to: *mut u8, from: *const u8, bytes: usize) {
    let in_pieces = bytes <= 32 * PIECE && (to as usize).abs_diff(from as usize) >= bytes;
    let piece = if in_pieces { PIECE } else { bytes };
    let memmove = std::hint::black_box::<unsafe extern "C" fn(_, _, _) -> _>(libc::memmove);
    for at in (0..bytes).step_by(piece) {
        // SAFETY: the caller's promise.
        unsafe { memmove(to.add(at).cast(), from.add(at).cast(), piece.min(bytes - at)) };
    }
}

/// Copies `data` to `address`. An aligned word is stored whole and once, so that a waiter may poll it.
///
/// # Safety
/// The range is writable.
#[inline(always)]
pub(crate) unsafe fn store(address: usize, data: &[u8]) {
    // SAFETY: the caller's promise; `data` has the word's size.
    unsafe {
        by_size!(
            address,
            data.len(),
            |Word, Plain| Word::from_ptr(address as _).store(data.as_ptr().cast::<Plain>().read_unaligned(), Relaxed),
            copy(address as _, data.as_ptr(), data.len())
        )
    }
}

/// Copies from `address` to `data`. An aligned word is loaded whole.
///
/// # Safety
/// The range is readable.
#[inline(always)]
pub(crate) unsafe fn load(address: usize, data: &mut [u8]) {
    // SAFETY: the caller's promise; `data` has the word's size.
    unsafe {
        by_size!(
            address,
            data.len(),
            |Word, Plain| data.as_mut_ptr().cast::<Plain>().write_unaligned(Word::from_ptr(address as _).load(Relaxed)),
            copy(data.as_mut_ptr(), address as _, data.len())
        )
    }
    complete_get();
}

/// Keeps later accesses behind the loads of a get, which is done on return. x86 keeps that order by itself.
#[inline(always)]
pub(crate) fn complete_get() {
    // Pairs with the writer's `Context::fence`, for a program that gets a flag and then the data.
    std::sync::atomic::fence(Acquire);
}
