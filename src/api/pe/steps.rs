//! Shows reports on stalls how far a team's collectives inside kernels have got.
//!
//! The host does not know when the program's kernels run. It reads how many steps they have begun, and as no member
//! finishes a step that another has not begun, one that is ahead of another and stays there is waiting for it.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::Rank;
use crate::device::state::TeamState;
use crate::gpu::Gpu;
use crate::health::{Account, Journal, Need, Ranks, Wait};
use crate::memory::Courier;
use crate::world::Team;

/// Keeps a team's steps under watch. It must be dropped before the team's state is.
pub(super) struct Steps(Arc<Count>);

struct Count {
    id: u64,
    members: Ranks,
    /// Where the team's state is. Held during a read.
    source: Mutex<Option<(Arc<Gpu>, usize)>>,
    /// The steps begun, and since when samples have found that number.
    seen: Mutex<(u64, Option<Instant>)>,
}

impl Steps {
    /// `slot` is the same on all members, and `state` the address of the team's [`TeamState`].
    pub fn watch(team: &Team, slot: usize, state: usize) -> Option<Self> {
        let gpu = team.world().place().gpu().filter(|_| team.size() > 1)?;
        let count = Arc::new(Count {
            // No communicator's has the top bit.
            id: 1 << 63 | u64::from(team.world_rank(Rank(0)).0) << 32 | slot as u64,
            members: team.world_ranks().iter().copied().collect(),
            source: Mutex::new(Some((gpu.clone(), state))),
            seen: Mutex::default(),
        });
        team.world().health().activity().keep(Arc::downgrade(&count) as _);
        team.world().watch_gpu();
        Some(Self(count))
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        *self.0.source.lock() = None;
    }
}

impl Journal for Count {
    fn id(&self) -> u64 {
        self.id
    }

    fn account(&self, _: usize) -> Account {
        let begun = self.seen.lock().0;
        Account { id: self.id, members: self.members.clone(), made: begun, begun, ..Account::default() }
    }

    fn sample(&self) {
        const SYNCS: usize = std::mem::offset_of!(TeamState, syncs);
        const { assert!(std::mem::offset_of!(TeamState, rounds) == SYNCS + 8) };
        let (source, mut bytes) = (self.source.lock(), [0; 12]);
        if source
            .as_ref()
            .is_some_and(|(gpu, state)| Courier::of(gpu).and_then(|it| it.read(state + SYNCS, &mut bytes)).is_ok())
        {
            let (syncs, rounds): (u64, u32) =
                (bytemuck::pod_read_unaligned(&bytes[..8]), bytemuck::pod_read_unaligned(&bytes[8..]));
            let (begun, mut seen) = (syncs + u64::from(rounds), self.seen.lock());
            *seen = (begun, (begun == seen.0 && begun > 0).then(|| seen.1.unwrap_or_else(Instant::now)));
        }
    }

    fn stuck_since(&self) -> Option<Instant> {
        self.seen.lock().1
    }

    fn may_be_idle(&self) -> bool {
        true
    }

    fn suspects(&self) -> Vec<Wait> {
        let (begun, since) = *self.seen.lock();
        let what = format!("in or after step {begun} of kernels' collectives among {}", self.members);
        since.map(|_| Wait { what, need: Need::Step(self.id, begun) }).into_iter().collect()
    }
}
