//! Calls with a root in one copy, for members on the host that map each other: all use the root's buffer where it lies.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::together::{gather, same};
use crate::collective::{Call, Communicator, Kind};
use crate::gpu::Stream;
use crate::world::Context;
use crate::{Rank, Result};

/// From this size of a block on, a call gains more by one copy than it loses by two barriers.
pub const BYTES: usize = 8 << 10;

/// Does a broadcast, a scatter or a gather. `place`, a segment's id and an offset, is that of the buffer of the root's
/// that the others use, and of another member's output. Gives false, and does nothing else, if one that is needed is
/// missing.
///
/// # Safety
/// The CPU can use the call's buffers. The output of a broadcast's root is 0 if it wants no copy.
pub unsafe fn run(with: &Communicator, context: &Context, call: &Call, place: Option<(u32, usize)>) -> Result<bool> {
    let (team, &Call { kind, input, output, root, .. }, bytes) = (with.team(), call, call.bytes());
    let (segment, offset) = place.map_or((u64::MAX, 0), |(segment, offset)| (segment.into(), offset as u64));
    let what = (u64::from(root.0) << 8 | kind as u64) << 1 | u64::from(output == 0);
    let all = gather(with, [bytes as u64, what, segment, offset])?;
    let name = |what: u64| Kind::ALL.get(usize::from((what >> 1) as u8)).map_or("another call", |kind| kind.name());
    let arguments = |words: &[u64; 4]| (name(words[1]), words[0], words[1] >> 9);
    same(team, "kind, size in bytes and root of a call", all.iter().map(arguments))?;
    let [_, idle, segment, offset] = all[root.index()];
    if segment == u64::MAX || kind == Kind::Broadcast && all.iter().any(|words| words[2] == u64::MAX) {
        return Ok(false);
    }
    let (segment, owner) = (segment as u32, team.world_rank(root));
    let offset = offset as usize + if kind == Kind::Broadcast { 0 } else { team.rank().index() * bytes };
    // The root of a broadcast that has nothing else to do writes the end of everyone's copy.
    let pushed = if kind == Kind::Broadcast && idle & 1 == 1 { bytes / team.size() / 64 * 64 } else { 0 };
    // SAFETY: the caller's promise, and a barrier has no buffers.
    unsafe {
        if kind == Kind::Gather {
            context.put(segment, owner, offset, from_raw_parts(input as _, bytes))?;
        } else if output != 0 {
            context.get(segment, owner, offset, from_raw_parts_mut(output as _, bytes - pushed))?;
        } else {
            let end = from_raw_parts((input + bytes - pushed) as _, pushed);
            for (rank, &[.., segment, offset]) in Rank::all(team.size()).zip(&all).filter(|(rank, _)| *rank != root) {
                context.put(segment as u32, team.world_rank(rank), offset as usize + bytes - pushed, end)?;
            }
        }
        with.submit(&Call::BARRIER, Stream::NULL).and(Ok(true))
    }
}
