//! Works out the addresses of a plan of packets, so that the GPU need not.
//!
//! Packets never cross a network, so all ranks are on one node and a position is a rank.

use crate::device::Ptr;
use crate::device::plan::*;

/// The burst that does what `steps` do.
pub(super) fn lower(task: &Task, steps: &[Step]) -> Burst {
    let (stride, total) = (task.stride as usize, task.total as usize);
    let mask = |with: Peers| with.iter().fold(0, |mask, position| mask | 1 << position);
    let first = |slice: u16| if slice == EACH { 0 } else { slice as usize };
    let address = |Operand { buffer, slice }| {
        Ptr::at(task.buffers.get(buffer as usize).map_or(0, |base| base.0 + first(slice) * stride))
    };
    let length = |slice: u16| total.saturating_sub(first(slice) * stride).min(stride) as u32;
    let sweep = |step: &Step, operand: Operand, with: Peers, ring: u8| {
        let (bytes, each) = (length(step.extent), operand.slice == EACH);
        let mut offsets = [NO_WAY; NEAR as usize];
        with.iter().for_each(|position| {
            offsets[position] = if each { (step.slice_for(EACH, position as u32) * stride) as u32 } else { 0 }
        });
        Sweep {
            buffer: address(operand),
            bytes,
            total: if each { total as u32 } else { bytes },
            ring: ring.into(),
            cell: 0,
            offsets,
        }
    };
    let mut burst = Burst::default();
    for step in steps.iter().filter(|step| step.extent != NONE) {
        match step.action {
            Action::Scatter => burst.send = sweep(step, step.source, step.to, step.ring_out),
            Action::Gather => burst.gather = sweep(step, step.dest, step.from, step.ring_in),
            Action::Copy if address(step.source).0 == address(step.dest).0 => {}
            Action::Copy => {
                (burst.copy_from, burst.copy_to) = (address(step.source), address(step.dest));
                burst.copied = if step.extent == EACH { total as u32 } else { length(step.extent) };
            }
            Action::Fold => {
                (burst.sources, burst.dests) = (mask(step.from), mask(step.to));
                (burst.source, burst.dest) = (address(step.source), address(step.dest));
                (burst.folded, burst.flags) = (length(step.extent), step.flags);
            }
        }
    }
    burst.send.cell = task.cell;
    burst
}

/// Whether all its words are aligned and have 8 bytes.
pub(super) fn is_whole(task: &Task, burst: &Burst) -> bool {
    let places = [burst.send.buffer, burst.gather.buffer, burst.source, burst.dest, burst.copy_from, burst.copy_to];
    places.iter().fold(task.stride | task.total, |bits, place| bits | place.0 as u64).is_multiple_of(8)
}
