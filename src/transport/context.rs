//! One-sided operations from the host, alike for mapped and network peers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};

use parking_lot::Mutex;

use super::segment::{Exposed, SegmentRef, Spot};
use super::{Atomic, Location, Network, Rmw, Transport, Width};
use crate::{Rank, Result};

/// What a put does to an aligned 8-byte word of its target once the data is there.
#[derive(Clone, Copy, Debug)]
pub struct Signal<S> {
    /// The word's segment, which need not be the data's.
    pub segment: S,
    /// Where in it.
    pub offset: usize,
    /// What to do to the word.
    pub atomic: Atomic,
}

impl<S> Signal<S> {
    /// Stores `value`.
    #[inline]
    pub fn set(segment: S, offset: usize, value: u64) -> Self {
        Self { segment, offset, atomic: Atomic::new(Rmw::Swap, Width::W64, value) }
    }

    /// Adds `value`.
    #[inline]
    pub fn add(segment: S, offset: usize, value: u64) -> Self {
        Self { segment, offset, atomic: Atomic::new(Rmw::Add, Width::W64, value) }
    }
}

/// An ordering domain. Ranks are those of the world, and offsets count from the start of the target's region.
///
/// The target makes no call. An atomic on GPU memory is applied by its owner's host, so it is atomic against others
/// that go this way, but not against a kernel's own instructions.
pub struct Context {
    transport: Arc<Transport>,
    /// The ranks on which writes over the network may be under way.
    unflushed: Mutex<BTreeSet<Rank>>,
    any_unflushed: AtomicBool,
    /// One of them that no flush has begun on, which spares a run of writes to it the lock; else [`NOBODY`].
    latest: AtomicU32,
}

const NOBODY: u32 = u32::MAX;

impl Context {
    /// A new context of that rank.
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, unflushed: Mutex::default(), any_unflushed: AtomicBool::new(false), latest: NOBODY.into() }
    }

    /// Writes `data`, which may be changed on return. It has arrived after [`quiet`](Self::quiet).
    #[inline(always)]
    pub fn put(&self, segment: impl SegmentRef, rank: Rank, offset: usize, data: &[u8]) -> Result<()> {
        let segment = segment.resolve(&self.transport.segments)?;
        let Spot::Host(range) = segment.spot(rank, offset, data.len())? else {
            return self.put_far(&segment, rank, offset, data, None);
        };
        range.write(data);
        Ok(())
    }

    /// Reads into `data`.
    #[inline(always)]
    pub fn get(&self, segment: impl SegmentRef, rank: Rank, offset: usize, data: &mut [u8]) -> Result<()> {
        let segment = segment.resolve(&self.transport.segments)?;
        match segment.spot(rank, offset, data.len())? {
            Spot::Host(range) => range.read(data),
            Spot::Gpu(gpu, address) => gpu.read(address, data)?,
            Spot::Unmapped => self.network().get(rank, Location { segment: segment.id(), offset }, data)?,
        }
        Ok(())
    }

    /// Starts a [`get`](Self::get), which is done after [`quiet`](Self::quiet). A fence does not order it.
    ///
    /// # Safety
    /// `data` stays writable and otherwise unused until then.
    pub unsafe fn start_get(&self, segment: impl SegmentRef, rank: Rank, offset: usize, data: *mut [u8]) -> Result<()> {
        let exposed = segment.resolve(&self.transport.segments)?;
        // SAFETY: the caller's promise.
        unsafe {
            let Spot::Unmapped = exposed.spot(rank, offset, data.len())? else {
                return self.get(segment, rank, offset, &mut *data);
            };
            self.network().start_get(rank, Location { segment: exposed.id(), offset }, data)?;
        }
        self.note_unflushed(rank);
        Ok(())
    }

    /// Starts an [`atomic`](Self::atomic). After [`quiet`](Self::quiet), `old` holds the word's old value.
    ///
    /// # Safety
    /// As many bytes at `old` as the word has stay writable and otherwise unused until then.
    pub unsafe fn start_atomic(
        &self,
        segment: impl SegmentRef,
        rank: Rank,
        offset: usize,
        atomic: Atomic,
        old: *mut u8,
    ) -> Result<()> {
        let (segment, bytes) = (segment.resolve(&self.transport.segments)?, atomic.width as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let Spot::Unmapped = segment.word(rank, offset, atomic)? else {
                let value = self.apply(&segment, rank, offset, atomic, true);
                return value.map(|value| old.copy_from(value.to_le_bytes().as_ptr(), bytes));
            };
            let at = Location { segment: segment.id(), offset };
            self.network().start_atomic(rank, at, atomic, std::ptr::slice_from_raw_parts_mut(old, bytes))?;
        }
        self.note_unflushed(rank);
        Ok(())
    }

    /// Applies `atomic` and gives the word's old value.
    #[inline(always)]
    pub fn atomic(&self, segment: impl SegmentRef, rank: Rank, offset: usize, atomic: Atomic) -> Result<u64> {
        self.apply(&*segment.resolve(&self.transport.segments)?, rank, offset, atomic, true)
    }

    /// Starts `atomic`. It is done after [`quiet`](Self::quiet).
    #[inline(always)]
    pub fn post_atomic(&self, segment: impl SegmentRef, rank: Rank, offset: usize, atomic: Atomic) -> Result<()> {
        self.apply(&*segment.resolve(&self.transport.segments)?, rank, offset, atomic, false).map(drop)
    }

    /// Like [`post_atomic`](Self::post_atomic), but a network may hold it back, to travel with the next other operation
    /// on that rank. A [`push`](Self::push) or any wait sends it too.
    #[inline(always)]
    pub fn post_atomic_ahead(&self, segment: impl SegmentRef, rank: Rank, offset: usize, atomic: Atomic) -> Result<()> {
        let segment = segment.resolve(&self.transport.segments)?;
        let Spot::Unmapped = segment.word(rank, offset, atomic)? else {
            return self.apply(&segment, rank, offset, atomic, false).map(drop);
        };
        self.network().post_atomic_ahead(rank, Location { segment: segment.id(), offset }, atomic)?;
        self.note_unflushed(rank);
        Ok(())
    }

    /// A [`put`](Self::put) or a [`put_signal`](Self::put_signal) that a network may hold back likewise.
    pub fn put_ahead<S: SegmentRef>(
        &self,
        segment: S,
        rank: Rank,
        offset: usize,
        data: &[u8],
        signal: Option<Signal<S>>,
    ) -> Result<()> {
        self.put_by(segment, rank, offset, data, signal, |at, signal| self.network().put_ahead(rank, at, data, signal))
    }

    /// Like [`put_ahead`](Self::put_ahead), but a network may read `data` after the call, and so neither copies nor waits.
    /// Only a quiet is sure to order it.
    ///
    /// # Safety
    /// `data` stays as it is until it has arrived.
    pub unsafe fn put_lent<S: SegmentRef>(
        &self,
        segment: S,
        rank: Rank,
        offset: usize,
        data: &[u8],
        signal: Option<Signal<S>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let send = |at, signal| unsafe { self.network().put_lent(rank, at, data, signal) };
        self.put_by(segment, rank, offset, data, signal, send)
    }

    fn put_by<S: SegmentRef>(
        &self,
        segment: S,
        rank: Rank,
        offset: usize,
        data: &[u8],
        signal: Option<Signal<S>>,
        send: impl FnOnce(Location, Option<(Location, Atomic)>) -> Result<()>,
    ) -> Result<()> {
        let table = &self.transport.segments;
        let exposed = segment.resolve(table)?;
        let Spot::Unmapped = exposed.spot(rank, offset, data.len())? else {
            let plain = || self.put(segment, rank, offset, data);
            return signal.map_or_else(plain, |signal| self.put_signal(segment, rank, offset, data, signal));
        };
        let locate = |Signal { segment, offset, atomic }: Signal<S>| {
            let words = segment.resolve(table)?;
            words.word(rank, offset, atomic).and(Ok((Location { segment: words.id(), offset }, atomic)))
        };
        let signal = signal.map(locate).transpose()?;
        send(Location { segment: exposed.id(), offset }, signal)?;
        self.note_unflushed(rank);
        Ok(())
    }

    /// Sends what a network holds back.
    #[inline]
    pub fn push(&self) {
        if !self.is_flushed() {
            self.network().push();
        }
    }

    /// A [`put`](Self::put), and then the signal. Whoever reads the signal with acquire order sees the data.
    #[inline(always)]
    pub fn put_signal(
        &self,
        segment: impl SegmentRef,
        rank: Rank,
        offset: usize,
        data: &[u8],
        signal: Signal<impl SegmentRef>,
    ) -> Result<()> {
        let table = &self.transport.segments;
        let (segment, words) = (segment.resolve(table)?, signal.segment.resolve(table)?);
        match (segment.spot(rank, offset, data.len())?, words.word(rank, signal.offset, signal.atomic)?) {
            (Spot::Host(range), _) => range.write(data),
            (Spot::Gpu(gpu, address), _) => gpu.write(address, data)?,
            (Spot::Unmapped, _) => {
                let word = Location { segment: words.id(), offset: signal.offset };
                return self.put_far(&segment, rank, offset, data, Some((word, signal.atomic)));
            }
        }
        self.apply(&words, rank, signal.offset, signal.atomic, false).map(drop)
    }

    /// Makes earlier writes take effect before later ones to the same rank.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        // Pairs with the acquiring load of whoever waits on a later write.
        fence(Ordering::Release);
        // The network keeps order, but a store to a near rank's mapped memory could overtake it.
        if self.is_flushed() { Ok(()) } else { self.flush(|rank| self.network().is_near(rank)) }
    }

    /// Waits until all earlier writes have taken effect.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        // Pairs with the same fence on other ranks: two that write, quiet and read cannot both miss the other's write.
        fence(Ordering::SeqCst);
        self.quiet_before_barrier()
    }

    /// All of a [`quiet`](Self::quiet) that a barrier after it does not do itself: it orders the stores to mapped memory.
    #[inline]
    pub fn quiet_before_barrier(&self) -> Result<()> {
        if self.is_flushed() { Ok(()) } else { self.flush(|_| true) }
    }

    /// Like [`quiet`](Self::quiet), for the writes to these ranks.
    pub fn quiet_on(&self, ranks: &[Rank]) -> Result<()> {
        // As in `quiet`.
        fence(Ordering::SeqCst);
        if self.is_flushed() { Ok(()) } else { self.flush(|rank| ranks.contains(&rank)) }
    }

    #[inline(always)]
    fn apply(&self, segment: &Exposed, rank: Rank, offset: usize, atomic: Atomic, fetch: bool) -> Result<u64> {
        match segment.word(rank, offset, atomic)? {
            Spot::Host(word) => Ok(word.apply(atomic, fetch)),
            _ => self.apply_far(segment, rank, offset, atomic, fetch),
        }
    }

    #[inline(never)]
    fn apply_far(&self, segment: &Exposed, rank: Rank, offset: usize, atomic: Atomic, fetch: bool) -> Result<u64> {
        let at = Location { segment: segment.id(), offset };
        match segment.word(rank, offset, atomic)? {
            Spot::Gpu(gpu, address) if rank == self.transport.rank => atomic.apply_in(gpu, address, fetch),
            _ if fetch => self.network().atomic(rank, at, atomic),
            _ => self.network().post_atomic(rank, at, atomic).map(|()| self.note_unflushed(rank)).and(Ok(0)),
        }
    }

    #[inline(never)]
    fn put_far(
        &self,
        segment: &Exposed,
        rank: Rank,
        offset: usize,
        data: &[u8],
        signal: Option<(Location, Atomic)>,
    ) -> Result<()> {
        if let Spot::Gpu(gpu, address) = segment.spot(rank, offset, data.len())? {
            return gpu.write(address, data);
        }
        self.network().put(rank, Location { segment: segment.id(), offset }, data, signal)?;
        self.note_unflushed(rank);
        Ok(())
    }

    fn network(&self) -> &dyn Network {
        self.transport.network.as_deref().expect("a world of one has all its memory mapped")
    }

    #[inline(always)]
    fn note_unflushed(&self, rank: Rank) {
        // The network's own lock orders this: a flush that it took before the write has cleared the word by now.
        if self.latest.load(Ordering::Acquire) != rank.0 {
            self.add_unflushed(rank);
        }
    }

    fn add_unflushed(&self, rank: Rank) {
        let mut unflushed = self.unflushed.lock();
        unflushed.insert(rank);
        self.any_unflushed.store(true, Ordering::Relaxed);
        // Pairs with the load in `note_unflushed`, so that a thread which returns there sees `any_unflushed`.
        self.latest.store(rank.0, Ordering::Release);
    }

    #[inline(always)]
    fn is_flushed(&self) -> bool {
        // Pairs with the store in `flush`, which another thread may have run.
        !self.any_unflushed.load(Ordering::Acquire)
    }

    #[inline(never)]
    fn flush(&self, chosen: impl Fn(Rank) -> bool) -> Result<()> {
        // Held throughout, so that another thread's quiet does not return before this one.
        let mut unflushed = self.unflushed.lock();
        self.latest.store(NOBODY, Ordering::Relaxed);
        let ranks: Vec<_> = unflushed.iter().copied().filter(|&rank| chosen(rank)).collect();
        self.network().flush(&ranks)?;
        unflushed.retain(|&rank| !chosen(rank));
        // Pairs with the load in `is_flushed`.
        self.any_unflushed.store(!unflushed.is_empty(), Ordering::Release);
        Ok(())
    }
}
