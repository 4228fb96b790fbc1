//! Collectives, as calls on a team's communicator.

use std::ffi::c_int;
use std::ops::Range;

use super::access::Strides;
use super::job::{Pe, with};
use super::number::Number;
use super::teams::{TeamHandle, no_such_pe};
use crate::api::scan::{self, Span};
use crate::api::{direct, together};
use crate::collective::{Call, Communicator, Kind};
use crate::device::element::{DataType, Op};
use crate::gpu::Stream;
use crate::{Error, Rank, Result};

/// Who takes part.
#[derive(Clone, Copy)]
pub enum Who {
    Team(TeamHandle),
    /// An active set: its start, the logarithm of its stride, and its size.
    Set(c_int, c_int, c_int),
}

#[inline(always)]
fn among(call: &str, who: Who, body: impl FnOnce(&Pe, &Communicator) -> Result<()>) {
    with(&call, |me| {
        let found;
        let group = match who {
            Who::Team(TeamHandle::WORLD) => &me.teams.world,
            Who::Team(team) => {
                found = me.teams.get(team)?;
                &found
            }
            Who::Set(start, log, size) => me.teams.active_set([start, log, size])?,
        };
        body(me, group.communicator(me)?)
    })
}

/// Runs a call whose buffers are valid.
#[inline(always)]
unsafe fn run(communicator: &Communicator, call: &Call) -> Result<()> {
    // SAFETY: the caller's promise; on the host it is done on return.
    unsafe { communicator.submit(together::unless_empty(call), Stream::NULL) }
}

/// Runs a call whose buffers must be symmetric.
#[inline(always)]
fn run_symmetric(me: &Pe, communicator: &Communicator, call: &Call) -> Result<()> {
    let team = communicator.team();
    let [inputs, outputs] = call.kind.blocks(team.size(), call.root == team.rank());
    me.memory.check_readable(call.input, inputs.saturating_mul(call.bytes()))?;
    me.memory.check_writable(call.output, outputs.saturating_mul(call.bytes()))?;
    // SAFETY: both have been checked.
    unsafe { run(communicator, call) }
}

fn meet(communicator: &Communicator) -> Result<()> {
    // SAFETY: it has no buffers.
    unsafe { run(communicator, &Call::BARRIER) }
}

/// Waits for the others, after completing the default context's operations if `quiet`.
#[inline(never)]
pub fn sync(call: &str, who: Who, quiet: bool) {
    among(call, who, |me, communicator| {
        if quiet {
            me.context.quiet_before_barrier()?;
        }
        meet(communicator)
    })
}

#[inline(never)]
pub fn broadcast(call: &str, who: Who, dest: usize, source: usize, bytes: usize, root: c_int) {
    among(call, who, |me, communicator| {
        let team = communicator.team();
        if root as usize >= team.size() {
            return Err(no_such_pe(root, team.size()));
        }
        let (root, is_root) = (Rank(root as u32), root as u32 == team.rank().0);
        // The root of an active set keeps its `dest`, so its input is its output.
        let keeps = is_root && (matches!(who, Who::Set(..)) || dest == source);
        me.memory.check_readable(source, if is_root { bytes } else { 0 })?;
        me.memory.check_writable(dest, if keeps { 0 } else { bytes })?;
        let call = Call::new(Kind::Broadcast, source, if keeps { source } else { dest }, bytes, DataType::U8);
        let mut call = Call { root, is_staged: true, ..call };
        // SAFETY: both have been checked.
        unsafe {
            if bytes >= direct::BYTES && communicator.shares_memory() {
                let place = me.memory.find(if is_root { source } else { dest }, bytes);
                let place = place.map(|(segment, offset)| (segment.id(), offset));
                if direct::run(
                    communicator,
                    &me.context,
                    &Call { output: if keeps { 0 } else { dest }, ..call },
                    place,
                )? {
                    return Ok(());
                }
            }
            // A plan may write that back, which a constant cannot take.
            let mut spare = Vec::<u8>::new();
            if keeps && me.memory.find(source, bytes).is_none() {
                spare.reserve(bytes);
                call.output = spare.as_mut_ptr() as usize;
            }
            run(communicator, &call)
        }
    })
}

#[inline(never)]
pub fn fcollect(call: &str, who: Who, dest: usize, source: usize, bytes: usize) {
    among(call, who, |me, to| run_symmetric(me, to, &Call::new(Kind::AllGather, source, dest, bytes, DataType::U8)))
}

#[inline(never)]
pub fn alltoall(call: &str, who: Who, dest: usize, source: usize, bytes: usize) {
    among(call, who, |me, to| run_symmetric(me, to, &Call::new(Kind::AllToAll, source, dest, bytes, DataType::U8)))
}

/// An all-gather of blocks whose sizes may differ. Short ones travel with their sizes. Else each PE then puts its own on
/// all, or in a large team passes on what it has, to few.
#[inline(never)]
pub fn collect(call: &str, who: Who, dest: usize, source: usize, bytes: usize) {
    among(call, who, |me, communicator| {
        me.memory.check_readable(source, bytes)?;
        // SAFETY: it has been checked.
        let block = if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(source as *const u8, bytes) } };
        let join = |blocks: &mut dyn Iterator<Item = &[u8]>| {
            let mut end = dest;
            for block in blocks.filter(|block| !block.is_empty()) {
                me.memory.check_writable(dest, end - dest + block.len())?;
                // SAFETY: likewise.
                unsafe { (end as *mut u8).copy_from(block.as_ptr(), block.len()) };
                end += block.len();
            }
            Ok(())
        };
        let Some(sizes) = together::gather_short(communicator, block, join)? else { return Ok(()) };
        // Over a network, that needs no round trips to complete the puts.
        if !communicator.shares_memory() && sizes.iter().all(|&theirs| theirs == bytes) {
            return run_symmetric(me, communicator, &Call::new(Kind::AllGather, source, dest, bytes, DataType::U8));
        }
        let (team, context) = (communicator.team(), me.world.context());
        let ends = sizes.iter().scan(0, |end, bytes| Some(*end + bytes).inspect(|sum| *end = *sum));
        let starts: Vec<_> = std::iter::once(0).chain(ends).collect();
        let (size, own, ranks) = (team.size(), team.rank().index(), team.world_ranks());
        me.memory.check_writable(dest, starts[size])?;
        // Writes the blocks of these members, which lie at `from`, to their place on the member `to`.
        let put = |to: usize, members: Range<usize>, from: usize| match starts[members.end] - starts[members.start] {
            0 => Ok(()),
            bytes => {
                let (segment, offset) = me.memory.locate(dest + starts[members.start], bytes)?;
                // SAFETY: the source and the destination have been checked.
                context.put(segment, ranks[to % size], offset, unsafe { std::slice::from_raw_parts(from as _, bytes) })
            }
        };
        let direct = if together::is_wide(team) { 1 } else { size };
        (0..direct).try_for_each(|back| put(own + size - back, own..own + 1, source))?;
        // Each now has the blocks of `held` members from itself on, and doubles those of the member that far back.
        for held in std::iter::successors(Some(direct), |held| Some(2 * held)).take_while(|&held| held < size) {
            let end = own + held.min(size - held);
            put(own + size - held, own..end.min(size), dest + starts[own])?;
            put(own + size - held, 0..end.saturating_sub(size), dest)?;
            if 2 * held < size {
                context.quiet_before_barrier().and_then(|()| meet(communicator))?;
            }
        }
        context.quiet_before_barrier()?;
        meet(communicator)
    })
}

/// An all-to-all of strided elements, which travel packed.
#[inline(never)]
pub fn alltoalls(call: &str, who: Who, strides: Strides) {
    among(call, who, |me, communicator| {
        let Strides { dest, source, dst, sst, element, .. } = strides;
        if dst < 1 || sst < 1 {
            return Err(Error::Argument(format!("the strides are {dst} and {sst}: both must be at least 1")));
        }
        let count = strides.count.saturating_mul(communicator.team().size());
        let Some(last) = count.checked_sub(1) else { return meet(communicator) };
        let span = |stride: isize| last.saturating_mul(stride as usize).saturating_add(1).saturating_mul(element);
        me.memory.check_readable(source, span(sst))?;
        me.memory.check_writable(dest, span(dst))?;
        let mut packed = [sst, dst].map(|stride| vec![0u8; if stride == 1 { 0 } else { count * element }]);
        let place = |packed: &mut Vec<u8>, own| if packed.is_empty() { own } else { packed.as_mut_ptr() as usize };
        let (input, output) = (place(&mut packed[0], source), place(&mut packed[1], dest));
        // SAFETY: the program's arrays have been checked, and the packed ones hold `count` elements.
        unsafe {
            if input != source {
                Strides { dest: input, dst: 1, count, ..strides }.copy();
            }
            run(communicator, &Call::new(Kind::AllToAll, input, output, strides.count * element, DataType::U8))?;
            if output != dest {
                Strides { source: output, sst: 1, count, ..strides }.copy();
            }
        }
        Ok(())
    })
}

/// A reduction: by a plan if they know the type and `op`, or else with `combine`.
#[inline(always)]
pub fn reduce<T: Number>(
    call: &str,
    who: Who,
    dest: *mut T,
    source: *const T,
    count: usize,
    op: Option<Op>,
    combine: impl Fn(T, T) -> T,
) {
    #[inline(never)]
    fn planned(name: &str, who: Who, call: &Call) {
        among(name, who, |me, communicator| run_symmetric(me, communicator, call))
    }
    let Some((datatype, op)) = T::DATATYPE.zip(op) else {
        return fold(call, who, Span::All, dest, source, count, combine);
    };
    let sum = Call::new(Kind::AllReduce, source as usize, dest as usize, count, datatype);
    planned(call, who, &Call { reduction: op.into(), ..sum })
}

pub fn scan<T: Number>(call: &str, team: TeamHandle, dest: *mut T, source: *const T, count: usize, inclusive: bool) {
    let span = if inclusive { Span::Inclusive } else { Span::Exclusive(T::default()) };
    fold(call, Who::Team(team), span, dest, source, count, T::plus)
}

#[inline(never)]
fn fold<T: Number>(
    call: &str,
    who: Who,
    span: Span<T>,
    dest: *mut T,
    source: *const T,
    count: usize,
    combine: impl Fn(T, T) -> T,
) {
    among(call, who, |me, communicator| {
        let bytes = count.saturating_mul(size_of::<T>());
        me.memory.check_readable(source as usize, bytes)?;
        me.memory.check_writable(dest as usize, bytes)?;
        if !source.is_aligned() || !dest.is_aligned() {
            return Err(Error::Argument("source or dest is not aligned for its type".into()));
        }
        // Without the type's name, which may be another for the same type.
        let name = call.splitn(3, '_').last().unwrap_or(call);
        let what = (name, |elements: &str| format!("{name} of {elements}"));
        let places = me.memory.find(source as usize, bytes).zip(me.memory.find(dest as usize, bytes)).map(Into::into);
        // SAFETY: both have been checked.
        unsafe { scan::fold(communicator, what, span, (source, dest), places, count, combine) }
    })
}
