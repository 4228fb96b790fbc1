//! Collectives built on a communicator's own: checked barriers and allocation.

use std::hash::{BuildHasher, Hash};
use std::slice::from_raw_parts;

use crate::collective::{Call, Communicator, Kind};
use crate::device::element::{DataType, Op};
use crate::gpu::Stream;
use crate::world::{Heap, Team};
use crate::{Error, Rank, Result};

/// A team of more members than this, on several nodes, avoids exchanges in which all hear from all.
const MANY: usize = 16;

/// Moves host memory between the members of a team.
pub trait Exchange {
    /// The members.
    fn team(&self) -> &Team;

    /// The communicator that does it, if this member is on the host.
    fn on_host(&self) -> Option<&Communicator>;

    /// Does an all-gather, an all-reduce, an all-to-all, a send or a receive on host memory.
    ///
    /// # Safety
    /// The CPU can read the call's input and write its output.
    unsafe fn exchange(&self, call: Call) -> Result<()>;
}

/// For a rank on the host.
impl Exchange for Communicator {
    fn team(&self) -> &Team {
        self.team()
    }

    fn on_host(&self) -> Option<&Communicator> {
        Some(self)
    }

    unsafe fn exchange(&self, call: Call) -> Result<()> {
        assert!(self.team().world().place().gpu().is_none(), "a GPU's communicator takes no host memory");
        // SAFETY: the caller's promise, and on the host the call is done on return.
        unsafe { self.submit(&call, Stream::NULL) }
    }
}

/// The collective, or a barrier in place of an empty one. A communicator drops that, and so would not notice a member
/// with a longer one.
#[inline(always)]
pub fn unless_empty(call: &Call) -> &Call {
    if call.count == 0 { &Call::BARRIER } else { call }
}

/// Every member's `words`. A barrier.
///
/// A program's own data travels as bytes, so a member that is in another call cannot pass that off as its words.
pub fn gather<const N: usize>(with: &impl Exchange, words: [u64; N]) -> Result<Vec<[u64; N]>> {
    let mut all = vec![words; with.team().size()];
    let call = Call::new(Kind::AllGather, words.as_ptr() as usize, all.as_mut_ptr() as usize, N, DataType::U64);
    // SAFETY: `all` has a block for each member.
    unsafe { with.exchange(call) }?;
    Ok(all)
}

/// A [`gather`] that brings every member's `data` to `read`, if all are short. Else it gives the lengths.
pub fn gather_short(
    with: &Communicator,
    data: &[u8],
    read: impl FnOnce(&mut dyn Iterator<Item = &[u8]>) -> Result<()>,
) -> Result<Option<Vec<usize>>> {
    let (own, mut all) = (data.len(), vec![0; with.team().size()]);
    let call = Call::new(Kind::AllGather, &raw const own as usize, all.as_mut_ptr() as usize, 1, DataType::U64);
    // SAFETY: `all` has a word for each member, and each member has enclosed as much as it says.
    unsafe {
        if !with.encloses(&call, own) {
            return with.exchange(call).and(Ok(Some(all)));
        }
        with.run_enclosing(&call, (data, 0..all.len()), |enclosure| {
            if !all.iter().all(|&bytes| with.encloses(&call, bytes)) {
                return Ok(Some(all));
            }
            let mut blocks = all.iter().enumerate().map(|(member, &bytes)| from_raw_parts(enclosure(member), bytes));
            read(&mut blocks).and(Ok(None))
        })?
    }
}

/// Whether `team` is so large that a member should talk only to a few others.
pub fn is_wide(team: &Team) -> bool {
    team.size() > MANY && team.members().iter().any(|member| member.node > 0)
}

/// Like [`gather`], but if all give the same `words`, it may give them only once.
pub fn compare<const N: usize>(with: &impl Exchange, words: [u64; N]) -> Result<Vec<[u64; N]>> {
    if is_wide(with.team()) {
        // The largest of the complements is the complement of the smallest.
        let (own, mut most) = ([words, words.map(|word| !word)], [[0; N]; 2]);
        let call = Call::new(Kind::AllReduce, own.as_ptr() as usize, most.as_mut_ptr() as usize, 2 * N, DataType::U64);
        // SAFETY: both have that many words.
        unsafe { with.exchange(Call { reduction: Op::Max.into(), ..call }) }?;
        if most == own {
            return Ok(vec![words]);
        }
    }
    gather(with, words)
}

/// Ranks built by different compilers may differ in it, which only sends them the slower way.
pub fn digest(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

/// Fails unless the members' `values` are equal.
pub fn same<T: PartialEq + std::fmt::Debug>(team: &Team, what: &str, values: impl Iterator<Item = T>) -> Result<()> {
    let mut values = Rank::all(team.size()).zip(values);
    let Some(first) = values.next() else { return Ok(()) };
    let Some(odd) = values.find(|(_, value)| *value != first.1) else { return Ok(()) };
    Err(unlike(what, [first, odd].map(|(rank, value)| (value, team.world().describe(team.world_rank(rank))))))
}

/// The error for two members' values that differ.
pub fn unlike(what: &str, values: [(impl std::fmt::Debug, String); 2]) -> Error {
    let [first, odd] = values.map(|(value, who)| format!("{value:?} on {who}"));
    Error::Usage(format!("the {what} must be the same everywhere, not {first} and {odd}"))
}

/// A barrier that fails on every member unless all give the same `words`.
pub fn alike<const N: usize>(with: &impl Exchange, what: &str, words: [u64; N]) -> Result<()> {
    same(with.team(), what, compare(with, words)?.iter())
}

/// The offset of a new block of `heap`, or `None` if `bytes` is 0. A barrier, before which `prepare` gets the offset.
///
/// It fails on all members alike, and then leaves the heap as it was.
pub fn allocate(
    with: &impl Exchange,
    heap: &Heap,
    bytes: usize,
    align: usize,
    prepare: impl FnOnce(usize) -> Result<()>,
) -> Result<Option<usize>> {
    let block = (bytes > 0).then(|| heap.allocate(bytes, align)).transpose();
    let offset = block.as_ref().ok().copied().flatten();
    // The others could not tell that this rank's heap is no longer like theirs.
    offset.map_or(Ok(()), prepare).inspect_err(|error| with.team().world().health().fail(error.clone()))?;
    let agreed = compare(with, [bytes as u64, align as u64]).and_then(|all| {
        same(with.team(), "size in bytes", all.iter().map(|words| words[0]))?;
        same(with.team(), "alignment", all.iter().map(|words| words[1]))
    });
    if let (Err(_), Some(offset)) = (&agreed, offset) {
        heap.free(offset)?;
    }
    agreed.and(block)
}

/// Frees the block at `offset`, after a barrier at which all must name it.
pub fn free(with: &impl Exchange, heap: &Heap, offset: usize) -> Result<()> {
    heap.size_of(offset)?;
    same(with.team(), "offset of a freed block", compare(with, [offset as u64])?.iter().map(|words| words[0]))?;
    heap.free(offset)
}
