//! Memory that every rank has registered, so that plans can use it without staging.

use std::ops::Range;
use std::sync::Arc;

use super::staging::Staging;
use crate::Rank;
use crate::device::Ptr;
use crate::world::{Segment, Team};

/// A window that all ranks have mapped.
pub(super) struct Mapped {
    pub id: u32,
    range: Range<usize>,
    /// For each position, what to add to an address here to get the same place there.
    pub deltas: Vec<u64>,
    /// Where the GPU has its copy of them.
    pub on_gpu: Option<Ptr<u64>>,
}

impl Mapped {
    /// `segment` belongs to `team` or to a team that includes it. The same on every rank: `None` if
    /// plans cannot use it.
    pub fn new(
        team: &Team,
        staging: &Staging,
        segment: &Arc<Segment>,
        index_of: impl Fn(Rank) -> Rank,
    ) -> Option<Self> {
        let base = segment.local().address();
        let bases: Option<Vec<_>> =
            (0..team.size()).map(|position| segment.mapped(index_of(staging.layout.rank(position)))).collect();
        let bases = bases.filter(|bases| bases.iter().all(|base| base % 16 == 0))?;
        // Beyond the shortest member's end, ranks would disagree on whether a buffer is in the window.
        let bytes = Rank::all(team.size()).filter_map(|rank| segment.len_of(index_of(rank))).min().unwrap_or(0);
        let deltas: Vec<_> = bases.iter().map(|peer| peer.wrapping_sub(base) as u64).collect();
        Some(Self { id: segment.id(), range: base..base + bytes, deltas, on_gpu: None })
    }

    /// The offset of a range that lies in it.
    pub fn offset_of(&self, address: usize, bytes: usize) -> Option<usize> {
        let inside = self.range.contains(&address) && bytes <= self.range.end - address;
        inside.then(|| address - self.range.start)
    }

    /// The table of deltas, where this rank's executor can read it.
    pub fn table(&self) -> Ptr<u64> {
        self.on_gpu.unwrap_or(Ptr::at(self.deltas.as_ptr() as usize))
    }
}
