//! A communicator's fixed pool: one mailbox for each peer, in memory that the peer can write.
//!
//! A mailbox has six areas: three rings, for even and for odd calls. Every collective hears from
//! every peer, so when one starts, the areas of its parity are free without anyone asking. In a tiered team the peers
//! are the rank's positions, and messages have mailboxes apart: see `tiers/pool.rs`.
//!
//! Signatures and small packets go round the cells of their areas, so that small calls can overlap: see `batch.rs`.
//! Among CPUs, the cards of `host/note.rs` follow the areas.

use std::sync::atomic::AtomicU64;

use super::cost::{Fabric, Planner, Tuning};
use super::host::Card;
use super::layout::Layout;
use super::tiers::{HEAD, Pool, Sizes, Tiers};
use super::tuning::Rules;
use crate::device::Ptr;
use crate::device::plan::{Area, CELLS, MAX_PEERS, MAX_SLOTS, NONE, PAIR_RING, Peer, TIER_SLOTS};
use crate::gpu::Link;
use crate::world::{Region, Segment, Team};
use crate::{Error, Rank, Result};

const AREAS: usize = 2 * (PAIR_RING as usize + 1);
/// Room for the GPU executor's state. It fills what the driver's pages of 2 MiB would leave of the largest pool.
const SPARE: usize = 7 << 18;
/// In a tiered team, that state for each rank: its mailbox, two tallies and its pieces.
const STATE_FOR_EACH: usize = 208;
/// Over a network, a block of this size no longer gains by sharing a put with its signature, as it is copied for that.
const FAR_BRIEF: usize = 16 << 10;
/// How many cards a pair's messages go round.
pub(super) const NOTES: u64 = 8;
/// Over a network, a note of this size loses more by that copy than it gains by sharing its receipt.
const FAR_NOTE: usize = 64 << 10;

/// The fields of an [`Area`], by how many of its arrays of flags come before them.
pub(super) const ARRIVED: usize = 0;
pub(super) const FREED: usize = 1;
pub(super) const FINISHED: usize = 2;

/// The mailboxes of one rank, and all that the team has agreed on about them.
pub struct Staging {
    /// The team's positions.
    pub layout: Layout,
    /// This rank's position.
    pub me: usize,
    /// The slowest kind of link in the team.
    pub fabric: Fabric,
    /// Chooses plans that fit these mailboxes.
    pub planner: Planner,
    /// The advice that it follows.
    pub(super) rules: Rules,
    /// A collective with smaller blocks than this goes the way of `brief.rs`.
    pub(super) brief_bytes: usize,
    /// A smaller message than this goes the way of `note.rs`. It is a number of cache lines.
    pub(super) note_bytes: usize,
    /// The size of an area.
    pub area: usize,
    /// Where an area's slots start.
    pub slots_at: usize,
    /// The way to each position.
    pub peers: Vec<Peer>,
    /// What a tiered team has besides.
    pub pool: Option<Pool>,
    /// For GPUs that reach each other.
    pub on_gpu: Option<Segment>,
    /// The addresses after those mailboxes, for the GPU executor's state. Its scratch follows them.
    pub spare: std::ops::Range<usize>,
    /// For all other pairs. Over a network, copies of the peers' mailboxes follow this rank's own.
    pub on_host: Option<Segment>,
}

impl Staging {
    /// Collective. The team takes the fewest `blocks` of any member, and the `tuning` of its first.
    pub fn new(team: &Team, blocks: usize, tuning: Tuning) -> Result<Self> {
        let (size, place, members) = (team.size(), team.world().place(), team.members());
        let layout = Layout::new(members.iter().map(|member| member.node));
        let others = || Rank::all(size).filter(|&rank| rank != team.rank());
        // Only what is not a plain link between two GPUs of this node needs telling.
        let near = |rank: &Rank| team.node_of(*rank) == team.node_of(team.rank());
        let slow: Vec<_> = others()
            .filter(near)
            .filter(|&rank| place.gpu().is_some() && fabric_to(team, rank) >= Fabric::HostMemory)
            .collect();
        let alone = if place.gpu().is_some() { Fabric::OneGpu } else { Fabric::Cpu };
        let own = others().filter(near).map(|rank| fabric_to(team, rank)).max().unwrap_or(alone);
        let all = team.all_gather((own, blocks, tuning, slow))?;
        let within = all.iter().map(|member| member.0).max().unwrap_or(own);
        let fabric = if layout.nodes().len() > 1 { Fabric::Network } else { within };
        let (blocks, tuning) = (all.iter().map(|member| member.1).min().unwrap_or(blocks), all[0].2);
        let gpus = members.iter().filter(|member| member.gpu.is_some()).count();
        let planner = Planner::new(fabric, size, blocks, tuning);
        let mut planner = if gpus == 0 { planner.for_cpus() } else { planner };
        let mut pool = None;
        if layout.is_tiered() {
            let tiers = Tiers::new(&layout)?;
            let sizes = Sizes::new(&tiers, &layout, within, blocks, tuning);
            planner.blocks = sizes.blocks;
            pool = Some(Pool::new(tiers, sizes, &layout, team.rank(), gpus < size || within >= Fabric::HostMemory));
        }
        let positions = pool.as_ref().map_or(size, |pool| pool.seat.size());
        let limit = if gpus > 0 { MAX_PEERS as usize } else { NONE as usize / 2 };
        team.agree(if positions <= limit {
            Ok(())
        } else {
            Err(Error::Usage(format!(
                "a rank would deal with {positions} others, past the limit of {limit}: use fewer on a node"
            )))
        })?;

        // A mapping works in one direction only if the two see each other differently: then neither uses it.
        let by_gpu = |a: Rank, b: Rank| {
            let [x, y] = [a, b].map(|rank| &members[rank.index()]);
            let sees = |from: Rank, to: Rank| !all[from.index()].3.contains(&to);
            x.gpu.is_some() && y.gpu.is_some() && x.node == y.node && sees(a, b) && sees(b, a)
        };
        let slots_at = (size_of::<Area>() + planner.packet_bytes + 32 * CELLS as usize).next_multiple_of(512);
        let area = if pool.is_some() { HEAD } else { slots_at + planner.slot_bytes.next_multiple_of(512) };
        let is_flat = fabric == Fabric::Network && pool.is_none();
        let (brief_bytes, note_bytes) = match is_flat && gpus == 0 && tuning == Tuning::default() {
            true => (FAR_BRIEF, FAR_NOTE),
            false => (planner.brief_bytes, planner.brief_bytes.next_multiple_of(Card::LINE)),
        };
        let notes = if note_bytes > 0 { NOTES as usize * (Card::LINE + note_bytes) } else { 0 };
        let (me, mailbox) = (team.rank(), AREAS * area + notes);
        // The mailboxes in the host's segment and in the GPU's, the GPU executor's state, and a block's scratch.
        let (host_bytes, gpu_bytes, state, scratch) = match &pool {
            Some(pool) => {
                let state = (STATE_FOR_EACH * size + (64 << 10)).next_multiple_of(512);
                (pool.bytes(false), pool.bytes(true), state, pool.tiers.depth() * pool.sizes.chunk())
            }
            None => {
                let (all, uses_gpu) = (mailbox * (size - 1), others().any(|rank| by_gpu(me, rank)));
                (all, if uses_gpu { all } else { 0 }, SPARE, layout.depth() * planner.slot_bytes)
            }
        };
        let bytes = gpu_bytes + state + planner.blocks * scratch;
        let on_gpu = (size > 1 && gpus > 0)
            .then(|| team.expose_with(Region::new(place, bytes), |rank| by_gpu(me, rank)))
            .transpose()?;
        let on_host = (size > 1 && !(Fabric::OneGpu..Fabric::HostMemory).contains(&fabric)).then(|| {
            let bytes = if fabric == Fabric::Network { 2 * host_bytes } else { host_bytes };
            team.expose_with(Region::pinned(place, bytes), |rank| !by_gpu(me, rank))
        });
        let on_host = on_host.transpose()?;
        let bases = [&on_host, &on_gpu].map(|segment| segment.as_ref().map_or(0, |segment| segment.local().address()));
        let spare = if on_gpu.is_some() { bases[1] + gpu_bytes..bases[1] + gpu_bytes + state } else { 0..0 };

        let peer = |rank: Rank, offsets: &dyn Fn(bool) -> [usize; 2]| {
            let segment = if by_gpu(me, rank) { &on_gpu } else { &on_host };
            let Some(segment) = segment.as_ref().filter(|_| rank != me) else {
                return Ok(Peer { rank: rank.0, ..Peer::default() });
            };
            let [here, there] = offsets(by_gpu(me, rank));
            let inbox = segment.local().address() + here;
            let (outbox, remote) = match segment.mapped(rank) {
                Some(base) => (base + there, 0),
                None if fabric == Fabric::Network && !by_gpu(me, rank) => {
                    (inbox + host_bytes, team.world_rank(rank).0 + 1)
                }
                None => {
                    return Err(Error::System(format!(
                        "cannot map the memory of {}",
                        team.world().describe(team.world_rank(rank))
                    )));
                }
            };
            Ok(Peer { inbox: Ptr::at(inbox), outbox: Ptr::at(outbox), rank: rank.0, remote, offset: there as u64 })
        };
        let me = pool.as_ref().map_or(layout.position(me), |pool| pool.seat.me);
        let among_all = |position: usize| {
            let ends = [(position, me), (me, position)];
            peer(layout.rank(position), &|_| ends.map(|(from, at)| (from - usize::from(from > at)) * mailbox))
        };
        let peers = team.agree(match &mut pool {
            Some(pool) => pool.connect(&layout, bases, peer),
            None => (0..size).map(among_all).collect(),
        })?;
        Ok(Self {
            layout,
            me,
            fabric,
            planner,
            rules: Rules::default(),
            brief_bytes,
            note_bytes,
            area,
            slots_at,
            peers,
            pool,
            on_gpu,
            spare,
            on_host,
        })
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        Rank(self.peers[self.me].rank)
    }

    /// Chunks of scratch that a round needs.
    pub fn depth(&self) -> usize {
        self.pool.as_ref().map_or_else(|| self.layout.depth(), |pool| pool.tiers.depth())
    }

    /// Whether a rank writes to a peer where it has last read from it. Among CPUs that is up to three times as fast,
    /// because the reader of a changed cache line then owns it.
    #[inline(always)]
    pub fn writes_back(&self) -> bool {
        self.planner.brief_bytes > 0
    }

    /// In a team of CPUs without tiers, the cards by which collective number `sequence` goes to a position and comes from
    /// it. Where it [writes back](Self::writes_back), the two swap with each call.
    #[inline(always)]
    pub(super) fn cards(&self, position: usize, sequence: u64) -> [Card; 2] {
        let Peer { inbox, outbox, .. } = self.peers[position];
        let areas = match (sequence & 1, self.writes_back()) {
            (0, _) => [outbox.0, inbox.0],
            (_, true) => [inbox.0, outbox.0],
            (_, false) => [outbox.0 + self.area, inbox.0 + self.area],
        };
        areas.map(|area| Card(area + std::mem::offset_of!(Area, signature)))
    }

    /// In such a team, the card of a mailbox for message number `sequence`.
    #[inline(always)]
    pub(super) fn note(&self, mailbox: Ptr<u8>, sequence: u64) -> Card {
        Card(mailbox.0 + AREAS * self.area + (sequence % NOTES) as usize * (Card::LINE + self.note_bytes))
    }

    /// The address of a field of the head at `area` of a mailbox.
    #[inline(always)]
    pub(super) fn field(&self, mailbox: Ptr<u8>, area: usize, field: usize) -> usize {
        mailbox.0 + area + 8 * field * if self.pool.is_some() { TIER_SLOTS } else { MAX_SLOTS } as usize
    }

    /// The count of finished messages in a mailbox and the grant of a lane, which both parities share.
    #[inline(always)]
    pub(super) fn receipts(&self, mailbox: Ptr<u8>) -> &[AtomicU64; 2] {
        // SAFETY: this keeps the mailbox mapped.
        unsafe { &*(self.field(mailbox, 2 * PAIR_RING as usize * self.area, FINISHED) as *const _) }
    }
}

/// The slowest kind of link in a team, by which a tuning table knows it. Collective.
pub fn fabric_of(team: &Team) -> Result<Fabric> {
    let alone = if team.world().place().gpu().is_some() { Fabric::OneGpu } else { Fabric::Cpu };
    let others = Rank::all(team.size()).filter(|&rank| rank != team.rank());
    team.combine(Ok(others.map(|rank| fabric_to(team, rank)).max().unwrap_or(alone)), Fabric::max)
}

fn fabric_to(team: &Team, rank: Rank) -> Fabric {
    let on_gpu = [rank, team.rank()].map(|rank| team.members()[rank.index()].gpu.is_some());
    match (team.link_to(rank), on_gpu) {
        (Link::Network, _) => Fabric::Network,
        (_, [false, false]) => Fabric::Cpu,
        (Link::Shared, [true, true]) => Fabric::OneGpu,
        (Link::Nvlink, [true, true]) => Fabric::Nvlink,
        (Link::Xgmi, [true, true]) => Fabric::Xgmi,
        (Link::Pcie, [true, true]) => Fabric::Pcie,
        _ => Fabric::HostMemory,
    }
}
