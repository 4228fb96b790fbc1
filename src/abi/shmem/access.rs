//! Puts, gets, atomics, signals and locks.
//!
//! The call's name comes last and as one word, so that an exported function only adds it and jumps here.

// Only Rust calls the bodies.
#![allow(improper_ctypes_definitions)]

use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::contexts::Ctx;
use super::job::{Pe, unseen, with};
use super::number::Word;
use crate::api::lock::Lock;
use crate::transport::access::{complete_get, load, store};
use crate::transport::{Atomic, Rmw, Signal, Width};
use crate::world::Context;
use crate::{Error, Rank, Result};

type Name = &'static &'static str;

/// `SHMEM_SIGNAL_SET` and `SHMEM_SIGNAL_ADD`.
const SIGNALS: [Rmw; 2] = [Rmw::Swap, Rmw::Add];
/// Over the network, a strided get fetches this much at once, gaps included.
const SPAN_BYTES: usize = 64 << 10;

/// Where a range of a PE is mapped. Without one, a call takes the long way, which also finds what is wrong.
#[inline(always)]
fn near(address: usize, bytes: usize, pe: c_int, ctx: Ctx) -> Option<usize> {
    unseen()?.memory.pointer(address, bytes, ctx.rank_of(pe)?)
}

/// Like [`near`], for an aligned `T`.
#[inline(always)]
fn near_word<T>(address: usize, pe: c_int, ctx: Ctx) -> Option<usize> {
    unseen()?.memory.word::<T>(address, ctx.rank_of(pe)?)
}

/// Runs `body` with the context behind `ctx`, and the rank of its PE `pe`.
#[inline(always)]
fn towards<T>(pe: c_int, ctx: Ctx, call: Name, body: impl FnOnce(&Pe, &Context, Rank) -> Result<T>) -> T {
    with(
        call,
        #[inline(always)]
        |me| {
            let (context, rank) = ctx.route(me, pe)?;
            body(me, context, rank)
        },
    )
}

#[inline(always)]
fn write(me: &Pe, context: &Context, rank: Rank, dest: usize, data: &[u8]) -> Result<()> {
    let (segment, offset) = me.memory.locate(dest, data.len())?;
    context.put(segment, rank, offset, data)
}

#[inline(always)]
fn read(me: &Pe, context: &Context, rank: Rank, source: usize, data: &mut [u8]) -> Result<()> {
    match me.memory.find(source, data.len()) {
        Some((segment, offset)) => context.get(segment, rank, offset, data),
        None => me.memory.read_constant(source, data),
    }
}

/// Refuses a local buffer that cannot be one.
#[inline(always)]
fn check_buffer(address: usize, bytes: usize) -> Result<()> {
    #[cold]
    fn refuse(address: usize, bytes: usize) -> Error {
        Error::Argument(format!("the local buffer, {bytes} bytes at {address:#x}, is null or too large"))
    }
    if address == 0 || bytes > isize::MAX as usize { Err(refuse(address, bytes)) } else { Ok(()) }
}

#[inline(never)]
pub unsafe fn put(dest: usize, source: *const u8, bytes: usize, pe: c_int, ctx: Ctx, call: Name) {
    // SAFETY: the caller's promise, and the range is mapped.
    unsafe {
        match near(dest, bytes, pe, ctx).filter(|_| !source.is_null()) {
            Some(at) => store(at, from_raw_parts(source, bytes)),
            None => put_far(dest, source, bytes, pe, ctx, call),
        }
    }
}

#[inline(never)]
unsafe fn put_far(dest: usize, source: *const u8, bytes: usize, pe: c_int, ctx: Ctx, call: Name) {
    towards(pe, ctx, call, |me, context, rank| {
        if bytes == 0 {
            return Ok(());
        }
        check_buffer(source as usize, bytes)?;
        // SAFETY: the caller's promise.
        write(me, context, rank, dest, unsafe { from_raw_parts(source, bytes) })
    })
}

/// Without `WAITS`, `dest` is filled by the next quiet.
#[inline(never)]
pub unsafe fn get<const WAITS: bool>(dest: *mut u8, source: usize, bytes: usize, pe: c_int, ctx: Ctx, call: Name) {
    // SAFETY: the caller's promise, and the range is mapped.
    unsafe {
        match near(source, bytes, pe, ctx).filter(|_| !dest.is_null()) {
            Some(at) => load(at, from_raw_parts_mut(dest, bytes)),
            None => get_far::<WAITS>(dest, source, bytes, pe, ctx, call),
        }
    }
}

#[inline(never)]
unsafe fn get_far<const WAITS: bool>(dest: *mut u8, source: usize, bytes: usize, pe: c_int, ctx: Ctx, call: Name) {
    towards(pe, ctx, call, |me, context, rank| {
        if bytes == 0 {
            return Ok(());
        }
        check_buffer(dest as usize, bytes)?;
        // SAFETY: the caller's promise.
        unsafe {
            match me.memory.find(source, bytes).filter(|_| !WAITS) {
                Some((segment, offset)) => {
                    context.start_get(segment, rank, offset, slice_from_raw_parts_mut(dest, bytes))
                }
                None => read(me, context, rank, source, from_raw_parts_mut(dest, bytes)),
            }
        }
    })
}

/// The long way of each call on one number has C's convention, so that it cannot unwind and is reached by a jump.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn put_one<T: Copy>(dest: usize, value: T, pe: c_int, ctx: Ctx, call: Name) {
    #[cold]
    #[inline(never)]
    extern "C" fn far<T>(dest: usize, value: T, pe: c_int, ctx: Ctx, call: Name) {
        // SAFETY: the bytes of a number.
        unsafe { put_far(dest, (&raw const value).cast(), size_of::<T>(), pe, ctx, call) }
    }
    let Some(at) = near_word::<T>(dest, pe, ctx) else { return far(dest, value, pe, ctx, call) };
    // SAFETY: it is mapped and aligned. A volatile store of a word is one instruction, so that a waiter may poll it.
    unsafe { (at as *mut T).write_volatile(value) }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn get_one<T: Default>(source: usize, pe: c_int, ctx: Ctx, call: Name) -> T {
    #[cold]
    #[inline(never)]
    extern "C" fn far<T: Default>(source: usize, pe: c_int, ctx: Ctx, call: Name) -> T {
        let mut value = T::default();
        // SAFETY: the bytes of a number, for which any will do.
        unsafe { get_far::<true>((&raw mut value).cast(), source, size_of::<T>(), pe, ctx, call) };
        value
    }
    let Some(at) = near_word::<T>(source, pe, ctx) else { return far(source, pe, ctx, call) };
    // SAFETY: it is mapped and aligned, and any bits are a number.
    let value = unsafe { (at as *const T).read_volatile() };
    complete_get();
    value
}

/// `count` blocks of `block` elements, each of `element` bytes. Their starts lie `dst` and `sst` elements apart.
#[derive(Clone, Copy)]
pub struct Strides {
    pub dest: usize,
    pub source: usize,
    pub dst: isize,
    pub sst: isize,
    pub element: usize,
    pub block: usize,
    pub count: usize,
}

impl Strides {
    /// The same bytes in as few blocks as possible, with strides in bytes.
    fn in_bytes(self) -> Self {
        let [dst, sst] = [self.dst, self.sst].map(|stride| stride.saturating_mul(self.element as isize));
        let block = self.block.saturating_mul(self.element);
        let (block, count) = match block {
            0 => (0, 0),
            _ if dst == sst && dst as usize == block => (block.saturating_mul(self.count), self.count.min(1)),
            _ => (block, self.count),
        };
        Self { dst, sst, element: 1, block, count, ..self }
    }

    /// Where a block goes, and where it comes from.
    fn at(&self, index: usize) -> [usize; 2] {
        [(self.dest, self.dst), (self.source, self.sst)]
            .map(|(base, stride)| base.wrapping_add_signed(stride.wrapping_mul(index as isize)))
    }

    /// Calls `each` with every block's destination, source and size, which is a constant for single numbers.
    #[inline(always)]
    fn each(&self, mut each: impl FnMut([usize; 2], usize) -> Result<()>) -> Result<()> {
        let mut blocks = (0..self.count).map(|index| self.at(index));
        match self.block {
            1 => blocks.try_for_each(|places| each(places, 1)),
            2 => blocks.try_for_each(|places| each(places, 2)),
            4 => blocks.try_for_each(|places| each(places, 4)),
            8 => blocks.try_for_each(|places| each(places, 8)),
            bytes => blocks.try_for_each(|places| each(places, bytes)),
        }
    }

    /// Like [`near`], for the first of the blocks that lie `stride` bytes apart from `first` on, if all are mapped.
    fn near(&self, first: usize, stride: isize, pe: c_int, ctx: Ctx) -> Option<usize> {
        let reach = stride.unsigned_abs().checked_mul(self.count.checked_sub(1)?)?;
        let below = if stride < 0 { reach } else { 0 };
        Some(near(first.checked_sub(below)?, reach.checked_add(self.block)?, pe, ctx)? + below)
    }

    /// Copies within this process.
    pub unsafe fn copy(self) {
        _ = self.in_bytes().each(|[dest, source], bytes| {
            // SAFETY: the caller's promise.
            unsafe { (dest as *mut u8).copy_from(source as _, bytes) };
            Ok(())
        });
    }
}

#[inline(never)]
pub unsafe fn put_blocks(strides: Strides, pe: c_int, ctx: Ctx, call: Name) {
    let strides = strides.in_bytes();
    if let Some(dest) = strides.near(strides.dest, strides.dst, pe, ctx).filter(|_| strides.source != 0) {
        // SAFETY: the caller's promise, and the blocks are mapped.
        return unsafe { Strides { dest, ..strides }.copy() };
    }
    towards(pe, ctx, call, |me, context, rank| {
        strides.each(
            #[inline(always)]
            |[dest, source], bytes| {
                check_buffer(source, bytes)?;
                // SAFETY: the caller's promise.
                write(me, context, rank, dest, unsafe { from_raw_parts(source as _, bytes) })
            },
        )
    })
}

#[inline(never)]
pub unsafe fn get_blocks(strides: Strides, pe: c_int, ctx: Ctx, call: Name) {
    let strides = strides.in_bytes();
    if let Some(source) = strides.near(strides.source, strides.sst, pe, ctx).filter(|_| strides.dest != 0) {
        // SAFETY: the caller's promise, and the blocks are mapped.
        unsafe { Strides { source, ..strides }.copy() };
        return complete_get();
    }
    towards(pe, ctx, call, |me, context, rank| {
        let at_once = SPAN_BYTES.checked_div(strides.sst as usize).unwrap_or(0);
        if at_once < 2 || strides.block > SPAN_BYTES || me.memory.pointer(strides.source, 1, rank).is_some() {
            return strides.each(
                #[inline(always)]
                |[dest, source], bytes| {
                    check_buffer(dest, bytes)?;
                    // SAFETY: the caller's promise.
                    read(me, context, rank, source, unsafe { from_raw_parts_mut(dest as _, bytes) })
                },
            );
        }
        (0..strides.count).step_by(at_once).try_for_each(|first| {
            let ([dest, source], count) = (strides.at(first), at_once.min(strides.count - first));
            let mut span = vec![0; (count - 1) * strides.sst as usize + strides.block];
            check_buffer(dest, strides.block)?;
            read(me, context, rank, source, &mut span)?;
            // SAFETY: the caller's promise, and `span` holds `count` blocks.
            unsafe { Strides { dest, source: span.as_ptr() as usize, count, ..strides }.copy() };
            Ok(())
        })
    })
}

#[inline(never)]
pub unsafe fn put_signal(
    dest: usize,
    source: *const u8,
    bytes: usize,
    (word, value, op): (usize, u64, c_int),
    pe: c_int,
    ctx: Ctx,
    call: Name,
) {
    towards(pe, ctx, call, |me, context, rank| {
        let unknown = || Error::Argument(format!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD"));
        let atomic = Atomic::new(*SIGNALS.get(op as usize).ok_or_else(unknown)?, Width::W64, value);
        let (segment, offset) = me.memory.locate(word, size_of::<u64>())?;
        let signal = Signal { segment, offset, atomic };
        if bytes == 0 {
            return context.put_signal(segment, rank, offset, &[], signal);
        }
        let (segment, offset) = me.memory.locate(dest, bytes)?;
        check_buffer(source as usize, bytes)?;
        // SAFETY: the caller's promise.
        context.put_signal(segment, rank, offset, unsafe { from_raw_parts(source, bytes) }, signal)
    })
}

#[inline(always)]
fn describe<T: Word>(op: Rmw, value: T, expected: T) -> Atomic {
    let width = if size_of::<T>() == 4 { Width::W32 } else { Width::W64 };
    Atomic { op, width, value: value.bits(), expected: expected.bits() }
}

/// An atomic, whose `OP` is an [`Rmw`]. It gives the old value, or without `FETCH` is complete after the next quiet.
#[inline(never)]
extern "C" fn atomic<T: Word, const OP: u8, const FETCH: bool>(
    dest: usize,
    value: T,
    expected: T,
    pe: c_int,
    ctx: Ctx,
    call: Name,
) -> T {
    #[cold]
    #[inline(never)]
    extern "C" fn far<T: Word, const OP: u8, const FETCH: bool>(
        dest: usize,
        value: T,
        expected: T,
        pe: c_int,
        ctx: Ctx,
        call: Name,
    ) -> T {
        T::with_bits(atomic_far(dest, describe(Rmw::ALL[OP as usize], value, expected), FETCH, pe, ctx, call))
    }
    let Some(at) = near_word::<T>(dest, pe, ctx) else {
        return far::<T, OP, FETCH>(dest, value, expected, pe, ctx, call);
    };
    // SAFETY: the word is mapped and aligned.
    T::with_bits(unsafe { describe(Rmw::ALL[OP as usize], value, expected).apply(at, FETCH) })
}

#[inline(never)]
fn atomic_far(dest: usize, atomic: Atomic, fetch: bool, pe: c_int, ctx: Ctx, call: Name) -> u64 {
    towards(pe, ctx, call, |me, context, rank| {
        let (segment, offset) = me.memory.locate(dest, atomic.width as usize)?;
        if fetch {
            context.atomic(segment, rank, offset, atomic)
        } else {
            context.post_atomic(segment, rank, offset, atomic).and(Ok(0))
        }
    })
}

#[inline(always)]
pub fn fetching<T: Word, const OP: u8>(dest: usize, value: T, expected: T, pe: c_int, ctx: Ctx, call: Name) -> T {
    atomic::<T, OP, true>(dest, value, expected, pe, ctx, call)
}

/// An atomic whose old value is in `old` after the next quiet.
#[inline(always)]
pub unsafe fn start_fetching<T: Word>(
    old: *mut T,
    dest: usize,
    (op, value, expected): (Rmw, T, T),
    pe: c_int,
    ctx: Ctx,
    call: Name,
) {
    #[inline(never)]
    unsafe fn far(old: *mut u8, dest: usize, atomic: Atomic, pe: c_int, ctx: Ctx, call: Name) {
        towards(pe, ctx, call, |me, context, rank| {
            let (segment, offset) = me.memory.locate(dest, atomic.width as usize)?;
            check_buffer(old as usize, atomic.width as usize)?;
            // SAFETY: the caller's promise.
            unsafe { context.start_atomic(segment, rank, offset, atomic, old) }
        })
    }
    // SAFETY: the caller's promise, and the word is mapped and aligned.
    unsafe {
        match near_word::<T>(dest, pe, ctx).filter(|_| !old.is_null()) {
            Some(at) => old.write(T::with_bits(describe(op, value, expected).apply(at, true))),
            None => far(old.cast(), dest, describe(op, value, expected), pe, ctx, call),
        }
    }
}

#[inline(always)]
pub fn posted<T: Word, const OP: u8>(dest: usize, value: T, pe: c_int, ctx: Ctx, call: Name) {
    atomic::<T, OP, false>(dest, value, value, pe, ctx, call);
}

/// Runs `body` on the lock at `address`.
pub fn on_lock<T>(call: &str, address: usize, body: impl FnOnce(Lock) -> Result<T>) -> T {
    with(&call, |me| {
        let (segment, offset) = me.memory.locate(address, size_of::<u64>())?;
        body(Lock { world: &me.world, context: &me.context, segment, offset })
    })
}
