//! Finds the small collectives of a group that a GPU can run side by side.
//!
//! Each rank decides for itself, since nothing that its peers see depends on it. A rank starts call *k* only after it has
//! finished call *k* − `CELLS`, which shows that all peers have finished *k* − 2 `CELLS`, the last to use that cell.
//! Larger packets cover the cells and count on calls that end in order, so the first and the last of a run go alone.

use std::ops::Range;

use super::call::{Call, Factor};
use super::task::Planning;

/// What a call writes, and what it reads.
struct Footprint {
    output: Range<usize>,
    inputs: [Range<usize>; 2],
}

impl Footprint {
    fn spares(&self, other: &Self) -> bool {
        let apart = |range: &Range<usize>| range.start >= self.output.end || range.end <= self.output.start;
        apart(&other.output) && other.inputs.iter().all(apart)
    }
}

/// The footprints of those of a group's calls that are small collectives.
pub(super) struct Batches(Vec<Option<Footprint>>);

impl Batches {
    pub fn new(planning: Planning, calls: &[Call]) -> Self {
        let staging = planning.staging;
        let footprint = |call: &Call| {
            let is_plain = call.bias == 0 && call.program.is_none() && !call.kind.is_pairwise();
            (is_plain && staging.planner.cell(&planning.choose(call)) > 0).then(|| {
                let [inputs, outputs] = call.kind.blocks(staging.layout.size(), call.root == staging.rank());
                let range = |start, bytes| if bytes == 0 { 0..0 } else { start..start + bytes };
                let factor =
                    if let Factor::At(at) = call.reduction.factor { at..at + call.datatype.bytes() } else { 0..0 };
                let input = range(call.input, inputs * call.bytes());
                Footprint { output: range(call.output, outputs * call.bytes()), inputs: [input, factor] }
            })
        };
        Self(if calls.len() < 4 { Vec::new() } else { calls.iter().map(footprint).collect() })
    }

    /// Whether a call may run beside the `count` before it, which may run beside each other.
    pub fn admits(&self, index: usize, count: usize) -> bool {
        let run = index.checked_sub(count + 1).and_then(|first| self.0.get(first..index + 2));
        let Some([Some(_), before @ .., Some(own), Some(_)]) = run else { return false };
        before.iter().all(|other| other.as_ref().is_some_and(|other| own.spares(other) && other.spares(own)))
    }
}
