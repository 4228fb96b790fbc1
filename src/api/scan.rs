//! Scans, and reductions by any function, which fold on the host in rank order.

use std::hash::Hash;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{null_mut, slice_from_raw_parts};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::together::{Exchange, compare, digest, is_wide, unlike};
use crate::collective::{Call, Communicator, Kind};
use crate::device::element::DataType;
use crate::world::Segment;
use crate::{Rank, Result};

/// A fold in which a member gets no more than this from all together takes one hop.
const GATHERED_BYTES: usize = 16 << 10;
/// A longer one goes in pieces of this size, which stay in the cache.
const PIECE_BYTES: usize = 256 << 10;
/// In a wide team, a fold of no more than this from each member is gathered, since slices of it would be tiny.
const SHORT_BYTES: usize = 4 << 10;

/// A fold of no more than this travels with the check of its arguments, in the signature's cache line.
const CHECKED_BYTES: usize = 24;
/// A fold in mapped memory keeps the totals of this many elements at once, in the first cache.
const TILE: usize = 2048;

/// The segment and offset of a member's source and of its destination, if both are symmetric memory on the host.
pub type Places<'a> = Option<[(&'a Segment, usize); 2]>;

/// Whose elements go into a member's result.
#[derive(Clone, Copy, Debug)]
pub enum Span<T> {
    /// Every member's.
    All,
    /// Those up to and with its own.
    Inclusive,
    /// Those before its own. The first member gets this value.
    Exclusive(T),
}

impl<T: Copy> Span<T> {
    /// Replaces each member's row of `width` elements with its result.
    fn apply(self, rows: &mut [T], width: usize, combine: &impl Fn(T, T) -> T) {
        for start in (width..rows.len()).step_by(width) {
            let (before, row) = rows[start - width..start + width].split_at_mut(width);
            row.iter_mut().zip(before).for_each(|(next, total)| *next = combine(*total, *next));
        }
        let last = rows.len() - width;
        match self {
            Self::All => (0..last).step_by(width).for_each(|start| rows.copy_within(last.., start)),
            Self::Inclusive => {}
            Self::Exclusive(zero) => {
                rows.copy_within(..last, width);
                rows[..width].fill(zero);
            }
        }
    }

    /// Writes the results at `indices` for all of `size` members, whose source and destination `buffers` gives. A
    /// null destination is left out.
    ///
    /// # Safety
    /// Those are as [`fold`] needs them, and nobody else uses these elements.
    unsafe fn apply_in_place(
        self,
        size: usize,
        buffers: impl Fn(usize) -> (*const T, *mut T),
        indices: Range<usize>,
        combine: &impl Fn(T, T) -> T,
    ) {
        let mut tiles = [[MaybeUninit::<T>::uninit(); TILE]; 2];
        let [total, before] = tiles.each_mut().map(|tile| tile.as_mut_ptr().cast::<T>());
        for start in indices.clone().step_by(TILE) {
            let width = TILE.min(indices.end - start);
            // SAFETY: the caller's promise, and the first member fills the tiles before they are read.
            unsafe {
                for member in 0..size {
                    let (source, dest) = buffers(member);
                    match self {
                        Self::Exclusive(zero) if member == 0 => (0..width).for_each(|at| before.add(at).write(zero)),
                        Self::Exclusive(_) => before.copy_from(total, width),
                        _ => {}
                    }
                    if member == 0 {
                        total.copy_from(source.add(start), width);
                    } else {
                        let pairs =
                            from_raw_parts_mut(total, width).iter_mut().zip(from_raw_parts(source.add(start), width));
                        pairs.for_each(|(total, next)| *total = combine(*total, *next));
                    }
                    match self {
                        Self::All => {}
                        _ if dest.is_null() => {}
                        Self::Inclusive => dest.add(start).copy_from(total, width),
                        Self::Exclusive(_) => dest.add(start).copy_from(before, width),
                    }
                }
                if let Self::All = self {
                    let dests = (0..size).map(|member| buffers(member).1).filter(|dest| !dest.is_null());
                    dests.for_each(|dest| dest.add(start).copy_from(total, width));
                }
            }
        }
    }

    /// Makes the `check` of a fold's arguments with the source enclosed, and if they are alike, writes the result.
    ///
    /// # Safety
    /// As for [`fold`], and `on` encloses that much.
    unsafe fn enclose(
        self,
        on: &Communicator,
        check: &Call,
        (source, dest): (*const T, *mut T),
        count: usize,
        combine: &impl Fn(T, T) -> T,
    ) -> Result<bool> {
        let (size, me) = (on.team().size(), on.team().rank().index());
        let (to, needed) = if let Self::All = self { (0..size, size) } else { (me..size, me + 1) };
        // SAFETY: the caller's promise. Members with the same digest have enclosed as many elements.
        unsafe {
            on.run_enclosing(check, (slice_from_raw_parts(source.cast(), count * size_of::<T>()), to), |enclosure| {
                let all = from_raw_parts(check.output as *const [u64; 4], size);
                let are_alike = all.iter().all(|theirs| theirs[0] == all[me][0]);
                let buffers = |member| (enclosure(member).cast(), if member == me { dest } else { null_mut() });
                self.apply_in_place(needed, buffers, 0..if are_alike { count } else { 0 }, combine);
                are_alike
            })
        }
    }

    /// A scan in which each member passes its totals on to the next, piece by piece.
    ///
    /// # Safety
    /// As for [`fold`].
    unsafe fn pass_on(
        self,
        with: &impl Exchange,
        (source, dest): (*const T, *mut T),
        count: usize,
        combine: &impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (size, me, most) = (with.team().size(), with.team().rank().index(), PIECE_BYTES / size_of::<T>());
        let mut piece = Vec::<T>::with_capacity(most.min(count));
        // SAFETY: the caller's promise, and a member reads its piece only once it has received it.
        unsafe {
            let message = |kind, peer: usize, data: *const T, width: usize| {
                let call = Call::new(kind, data as usize, data as usize, width * size_of::<T>(), DataType::U8);
                with.exchange(Call { root: Rank(peer as u32), ..call })
            };
            for start in (0..count).step_by(most) {
                let (width, piece, own, dest) =
                    (most.min(count - start), piece.as_mut_ptr(), source.add(start), dest.add(start));
                if me == 0 {
                    message(Kind::Send, 1, own, width)?;
                    self.apply_in_place(1, |_| (own, dest), 0..width, combine);
                    continue;
                }
                message(Kind::Recv, me - 1, piece, width)?;
                let is_inclusive = matches!(self, Self::Inclusive);
                for at in 0..width {
                    let (before, total) = (*piece.add(at), combine(*piece.add(at), *own.add(at)));
                    (*piece.add(at), *dest.add(at)) = (total, if is_inclusive { total } else { before });
                }
                if me + 1 < size {
                    message(Kind::Send, me + 1, piece, width)?;
                }
            }
        }
        Ok(())
    }
}

/// A scan or an all-reduce of `count` elements, which `combine` folds from the left in rank order. Members must
/// agree on the count, the type and `what`, which `describe` puts in words around those.
///
/// # Safety
/// The CPU can read `source` and write `dest`, which are aligned, and are equal or do not overlap. Any bits are a `T`.
/// `places` are theirs.
pub unsafe fn fold<T: Copy>(
    with: &impl Exchange,
    (what, describe): (impl Hash, impl Fn(&str) -> String),
    span: Span<T>,
    (source, dest): (*const T, *mut T),
    places: Places,
    count: usize,
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let (size, me, bytes) = (with.team().size(), with.team().rank().index(), count * size_of::<T>());
    // The exchanges move bytes, so their signatures would not show another type or operation.
    let element = std::any::type_name::<T>();
    let (mut own, is_tiny) = ([digest((what, count, element)), 0, 0, 0], bytes <= CHECKED_BYTES);
    let places = places.filter(|places| places.iter().all(|(segment, _)| segment.wholly_mapped()));
    let places = places.filter(|_| !is_tiny && !is_wide(with.team()));
    if let Some([(from, read), (to, written)]) = places {
        own = [own[0], (u64::from(from.id()) + 1) << 32 | u64::from(to.id()), read as u64, written as u64];
    }
    let mut all = vec![own; if is_wide(with.team()) && !is_tiny { 0 } else { size }];
    // SAFETY: the caller's promise, and `all` has a block for each member if it is used.
    unsafe {
        if is_tiny && bytes > 0 {
            own[1..].as_mut_ptr().cast::<u8>().copy_from(source.cast(), bytes);
        }
        if all.is_empty() {
            all = compare(with, own)?;
        } else {
            // Signed, so that no other exchange passes for it.
            let (own, all) = (own.as_ptr() as usize, all.as_mut_ptr() as usize);
            let check = Call::new(Kind::AllGather, own, all, 1 + CHECKED_BYTES / 8, DataType::I64);
            match with.on_host().filter(|on| !is_tiny && on.encloses(&check, bytes)) {
                Some(on) if span.enclose(on, &check, (source, dest), count, &combine)? => return Ok(()),
                Some(_) => {}
                None => with.exchange(check)?,
            }
        }
    }
    if all.iter().any(|theirs| theirs[0] != own[0]) {
        let odd = with.team().disagreement(describe(&format!("{count} {element}")))?;
        odd.map_or(Ok(()), |odd| Err(unlike("collective call", odd)))?;
    }
    if is_tiny {
        for at in 0..count {
            // SAFETY: each member's words hold `count` elements.
            let element = |words: &[u64; 4]| unsafe { words[1..].as_ptr().cast::<T>().add(at).read_unaligned() };
            let total = |members: usize| all[..members].iter().map(element).reduce(&combine);
            let result = match span {
                Span::All => total(size),
                Span::Inclusive => total(me + 1),
                Span::Exclusive(zero) => total(me).or(Some(zero)),
            };
            // SAFETY: the caller's promise.
            result.into_iter().for_each(|result| unsafe { dest.add(at).write(result) });
        }
        return Ok(());
    }
    if let Some([(from, _), (to, _)]) = places.filter(|_| all.iter().all(|theirs| theirs[1] == own[1])) {
        let buffers = |member: usize| {
            let rank = with.team().world_rank(Rank(member as u32));
            let base = |segment: &Segment| segment.mapped(rank).expect("the member has said that it is on the host");
            ((base(from) + all[member][2] as usize) as _, (base(to) + all[member][3] as usize) as _)
        };
        let share = count.div_ceil(size).next_multiple_of(64);
        // SAFETY: each member has promised its buffers until the barrier, which has none, and the shares are apart.
        unsafe {
            span.apply_in_place(size, buffers, me * share..count.min((me + 1) * share), &combine);
            return with.exchange(Call::BARRIER);
        }
    }
    let call = |kind, input: *const T, output: *mut T, count: usize| Call {
        is_staged: true,
        ..Call::new(kind, input as usize, output as usize, count * size_of::<T>(), DataType::U8)
    };
    // SAFETY: the caller's promise covers `count` elements, and each vector has a row for each member.
    unsafe {
        if bytes * size <= GATHERED_BYTES || bytes <= SHORT_BYTES && is_wide(with.team()) {
            let most = (PIECE_BYTES / size_of::<T>() / size).clamp(1, count);
            let mut rows = vec![std::mem::zeroed::<T>(); most * size];
            for start in (0..count).step_by(most) {
                let width = most.min(count - start);
                with.exchange(call(Kind::AllGather, source.add(start), rows.as_mut_ptr(), width))?;
                span.apply(&mut rows[..width * size], width, &combine);
                dest.add(start).copy_from(rows[me * width..].as_ptr(), width);
            }
            return Ok(());
        }
        // That moves half the bytes, but the last member starts only after a piece's way along the line.
        let is_long = size == 2 || size > 2 && bytes >= size * PIECE_BYTES;
        if is_long && !matches!(span, Span::All) && with.team().members().iter().all(|member| member.gpu.is_none()) {
            return span.pass_on(with, (source, dest), count, &combine);
        }
        // Each member folds one slice of a piece for all.
        let most = (PIECE_BYTES / size_of::<T>()).min(count).div_ceil(size).max(1) * size;
        let mut rows = vec![std::mem::zeroed::<T>(); most];
        let mut padded;
        for start in (0..count).step_by(most) {
            let length = most.min(count - start);
            let width = length.div_ceil(size);
            let (mut input, mut output) = (source.add(start), dest.add(start));
            let is_copied = length < width * size;
            if is_copied {
                padded = from_raw_parts(input, length).to_vec();
                padded.resize(width * size, std::mem::zeroed());
                output = padded.as_mut_ptr();
                input = output;
            }
            with.exchange(call(Kind::AllToAll, input, rows.as_mut_ptr(), width))?;
            span.apply(&mut rows[..width * size], width, &combine);
            with.exchange(call(Kind::AllToAll, rows.as_ptr(), output, width))?;
            if is_copied {
                dest.add(start).copy_from(output, length);
            }
        }
    }
    Ok(())
}
