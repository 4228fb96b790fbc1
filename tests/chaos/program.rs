//! Random programs. All ranks draw the same steps from a seed, and each checks its own part against the reference.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use farside::api::regroup;
use farside::collective::{Call, Communicator, Kind, Options};
use farside::device::element::DataType;
use farside::transport::{Atomic, Rmw, Signal, Width};
use farside::world::{Context, Health, Region, Segment, Team, World};
use farside::{Error, Rank, Result};
use fastrand::Rng;

use crate::reference;
use crate::team::{Case, Member, on_card};

const PLANS: [&str; 6] =
    ["", "", "one-hop,packets", "two-hop,packets", "one-hop,slots,chunk=512", "two-hop,slots,chunk=768,depth=1"];
/// The teams that a rank holds at once. The first is that of all ranks.
const TEAMS: usize = 4;
/// A member's segment has a lane for each member to write: a counter, a signal, and then data.
const LANE: usize = 16 + 40_000;

/// The calls that this process has made.
pub static CALLS: AtomicU64 = AtomicU64::new(0);

pub struct Program<'a> {
    member: &'a Member<'a>,
    seed: u64,
    /// Whether it favours many small calls over few large ones.
    brisk: bool,
    circles: [Option<Circle>; TEAMS],
}

/// A team, and what its memory must hold.
struct Circle {
    comm: Communicator,
    nodes: Vec<usize>,
    segment: Segment,
    context: Context,
    /// This rank's lane at each member, and each member's here.
    theirs: Vec<Vec<u8>>,
    mine: Vec<Vec<u8>>,
}

/// What one rank does to its lane at another.
enum Access {
    Put(usize, Vec<u8>),
    PutSignal(usize, Vec<u8>),
    Get(usize, usize),
    Add(u64),
    FetchAdd(u64),
}

/// Whether an injected allocation failure caused `error`.
pub fn is_shortage(error: &Error) -> bool {
    error.to_string().contains("Cannot allocate memory")
}

impl<'a> Program<'a> {
    pub fn new(member: &'a Member<'a>, seed: u64, brisk: bool) -> Self {
        Self { member, seed, brisk, circles: Default::default() }
    }

    /// Step 0 sets up the team of all ranks.
    pub fn step(&mut self, step: u64) -> Result<()> {
        let random = &mut Rng::with_seed(self.seed << 32 ^ step);
        if step == 0 {
            self.circles[0] = Some(Circle::new(self.member.world.team(), self.member.nodes.to_vec(), random)?);
            return Ok(());
        }
        let (slot, other) = (random.usize(..TEAMS + 2).saturating_sub(2), random.usize(1..TEAMS));
        let splits = random.usize(..if self.brisk { 2000 } else { 6 }) == 0;
        // Threads on one card share a driver, which may hold one's allocation up behind another's waiting kernel.
        let member = self.member;
        let stand_still = || (splits && on_card()).then(|| member.meet());
        stand_still();
        match &self.circles[slot] {
            Some(circle) if splits => self.circles[other] = circle.split(random)?,
            None if splits => self.circles[other] = None,
            Some(circle) if random.usize(..4) == 0 => self.one_sided(slot, random.u64(..), circle.nodes.len())?,
            Some(circle) => self.group(circle, random)?,
            None => {}
        }
        stand_still();
        Ok(())
    }

    /// Drops every team but the first, and meets all ranks.
    pub fn gather(&mut self) -> Result<()> {
        self.circles[1..].fill_with(|| None);
        on_card().then(|| self.member.meet());
        self.circles[0].as_ref().unwrap().barrier(self.member)
    }

    /// Aborts all its worlds, as a program does when one has failed.
    pub fn abort(&self, error: &Error) {
        let worlds = self.circles.iter().flatten().map(|circle| circle.comm.team().world());
        worlds.chain([&self.member.world]).for_each(|world| world.health().fail(error.clone()));
    }

    /// Starts again without `dead`, and makes some calls.
    pub fn shrink(&mut self, dead: usize) -> Result<()> {
        let (world, random) = (&self.member.world, &mut Rng::with_seed(self.seed));
        let stay: Vec<_> = Rank::all(world.size()).filter(|rank| rank.index() != dead).collect();
        let rest: World = regroup::select(&world.team(), stay.clone(), Health::new())?;
        let circle =
            Circle::new(rest.team(), stay.iter().map(|rank| self.member.nodes[rank.index()]).collect(), random)?;
        self.group(&circle, random)?;
        circle.barrier(self.member)
    }

    /// Some collectives and messages, of which each rank posts its own in its own order.
    fn group(&self, circle: &Circle, random: &mut Rng) -> Result<()> {
        let (member, me, size) = (self.member, circle.comm.team().rank().index(), circle.nodes.len());
        let [collectives, messages] = random.choice([[1, 0], [1, 0], [1, 0], [4, 0], [0, 1], [0, 12], [2, 5]]).unwrap();
        let (mut calls, mut expected) = (Vec::new(), Vec::new());
        member.reset();
        for _ in 0..collectives {
            let mut case = Case::random(random.u64(..1 << 50), size);
            let whole = if random.usize(..if self.brisk { 500 } else { 4 }) > 0 { 64 } else { 6000 };
            case.count = 1 + case.count % (whole / size);
            let (call, (address, wanted)) = member.prepare(&case, me, &circle.nodes);
            calls.push(call);
            expected.push((case.datatype, address, wanted, format!("{case:?}")));
        }
        for _ in 0..messages {
            let (from, to, skew) = (random.usize(..size), random.usize(..size), random.usize(..9));
            let most = if self.brisk && random.usize(..500) > 0 { 9 } else { 22 };
            let (scale, seed) = (random.u32(1..most), random.u64(..));
            let length = random.usize(..1 << scale);
            let message = |kind, peer: usize, address| Call {
                root: Rank(peer as u32),
                ..Call::new(kind, address, address, length, DataType::U8)
            };
            if me == from {
                calls.push(message(Kind::Send, to, member.store(&bytes(seed, length), skew)));
            }
            if me == to {
                let address = member.store(&vec![0; length], 8 - skew);
                calls.push(message(Kind::Recv, from, address));
                expected.push((DataType::U8, address, bytes(seed, length), format!("a message from {from}")));
            }
        }
        if me % 2 == 1 {
            calls.sort_by_key(|call| (call.kind != Kind::Recv, call.kind != Kind::Send));
        }
        CALLS.fetch_add(calls.len() as u64, Relaxed);
        member.submit(&circle.comm, &calls)?;
        for (datatype, address, wanted, what) in expected {
            reference::assert_same(datatype, &member.load(address, wanted.len()), &wanted, (what, &circle.nodes));
        }
        Ok(())
    }

    /// Each member works on its lanes at the others. Those find the data behind each last signal, and all after a barrier.
    fn one_sided(&mut self, slot: usize, seed: u64, size: usize) -> Result<()> {
        let (circle, brisk) = (self.circles[slot].as_mut().unwrap(), self.brisk);
        let team = circle.comm.team().clone();
        let (me, own) = (team.rank().index(), team.world().rank());
        let accesses = |from: usize, to: usize| Access::draw(seed ^ (from * size + to) as u64, brisk);
        for to in (0..size).map(|shift| (me + shift) % size) {
            for access in accesses(me, to) {
                access.make(circle, team.world_rank(Rank(to as u32)), me * LANE, to)?;
                access.apply(&mut circle.theirs[to]);
                CALLS.fetch_add(1, Relaxed);
            }
        }
        circle.context.push();
        let (segment, context) = (&circle.segment, &circle.context);
        let check = |from: usize, lane: &[u8], at: usize, length: usize| {
            let mut found = vec![0; length];
            context.get(segment, own, from * LANE + at, &mut found)?;
            assert!(found == lane[at..][..length], "{length} bytes at {at} of the lane of {from} are wrong");
            Ok::<_, Error>(())
        };
        for (from, lane) in circle.mine.iter_mut().enumerate() {
            let accesses = accesses(from, me);
            accesses.iter().for_each(|access| access.apply(lane));
            if let Some(Access::PutSignal(at, data)) = accesses.last() {
                let signal = || context.atomic(segment, own, from * LANE + 8, Atomic::new(Rmw::Load, Width::W64, 0));
                team.world().health().wait_until(|| signal() == Ok(word(lane, 8)))?;
                check(from, lane, *at, data.len())?;
            }
        }
        context.quiet()?;
        circle.barrier(self.member)?;
        circle.mine.iter().enumerate().try_for_each(|(from, lane)| check(from, lane, 0, LANE))?;
        circle.barrier(self.member)
    }
}

impl Circle {
    fn new(team: Team, nodes: Vec<usize>, random: &mut Rng) -> Result<Self> {
        // Counters start near where their tags, stamps or 32 bits run out.
        let first_sequence = random.choice([0, 0, 250, 1 << 30, 1 << 31, 1 << 32, 1 << 40]).unwrap();
        let options = Options {
            plan: random.choice(PLANS).map(String::from),
            // Ranks on one card are in different teams at once, and all their blocks must fit on it.
            max_blocks: on_card().then_some(8),
            first_sequence: u64::saturating_sub(first_sequence, random.u64(..6)),
            ..Options::default()
        };
        // Memory that one member lacks fails the call on all, and leaves the team fit for another try.
        fn twice<T>(make: impl Fn() -> Result<T>) -> Result<T> {
            make().or_else(|error| if is_shortage(&error) { make() } else { Err(error) })
        }
        let comm = twice(|| Communicator::new(team.clone(), &options))?;
        let segment = twice(|| team.expose(Region::new(team.world().place(), team.size() * LANE)))?;
        let lanes = vec![vec![0; LANE]; team.size()];
        Ok(Self { comm, nodes, segment, context: team.world().context(), theirs: lanes.clone(), mine: lanes })
    }

    /// A team in the same world, or as `ncclCommSplit` makes it, in a new one.
    fn split(&self, random: &mut Rng) -> Result<Option<Self>> {
        let (team, colors) = (self.comm.team(), random.u32(1..4));
        let mut draw = |_| ((random.usize(..8) > 0).then_some(random.u32(..colors)), random.i32(..) % 4);
        let choices: Vec<_> = (0..team.size()).map(&mut draw).collect();
        let (color, key) = choices[team.rank().index()];
        let mut fellows: Vec<_> = (0..team.size()).filter(|&rank| choices[rank].0 == color).collect();
        fellows.sort_by_key(|&rank| choices[rank].1);
        CALLS.fetch_add(1, Relaxed);
        let is_world = random.bool();
        let part = match is_world {
            true => regroup::split(team, color, key, Health::new())?.map(|world| world.team()),
            false => team.split(color.map(i64::from), key.into())?,
        };
        assert_eq!(part.as_ref().map(|part| fellows[part.rank().index()]), color.and(Some(team.rank().index())));
        let nodes = fellows.iter().map(|&rank| self.nodes[rank]).collect();
        part.map(|part| Self::new(part, nodes, random)).transpose()
    }

    fn barrier(&self, member: &Member) -> Result<()> {
        CALLS.fetch_add(1, Relaxed);
        member.submit(&self.comm, &[Call::new(Kind::Barrier, 0, 0, 0, DataType::U8)])
    }
}

impl Access {
    fn draw(seed: u64, brisk: bool) -> Vec<Self> {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(..if brisk { 24 } else { 5 });
        let access = |_| {
            let most = if random.usize(..if brisk { 200 } else { 4 }) == 0 { LANE - 16 } else { 100 };
            let length = random.usize(..=most);
            let at = random.usize(16..=LANE - length);
            match random.usize(..6) {
                0 | 1 => Self::Put(at, bytes(random.u64(..), length)),
                2 => Self::PutSignal(at, bytes(random.u64(..), length)),
                3 => Self::Get(at, length),
                4 => Self::Add(random.u64(..)),
                _ => Self::FetchAdd(random.u64(..)),
            }
        };
        (0..count).map(access).collect()
    }

    fn apply(&self, lane: &mut [u8]) {
        if let Self::Put(at, data) | Self::PutSignal(at, data) = self {
            lane[*at..][..data.len()].copy_from_slice(data);
        }
        let (at, more) = match *self {
            Self::PutSignal(..) => (8, 1),
            Self::Add(more) | Self::FetchAdd(more) => (0, more),
            _ => return,
        };
        let sum = word(lane, at).wrapping_add(more);
        lane[at..][..8].copy_from_slice(&sum.to_le_bytes());
    }

    /// On the lane at `base` of the member `to`, which is `rank` of the world.
    fn make(&self, Circle { segment, context, theirs, .. }: &Circle, rank: Rank, base: usize, to: usize) -> Result<()> {
        let add = |more| Atomic::new(Rmw::Add, Width::W64, more);
        match *self {
            Self::Put(at, ref data) => context.put(segment, rank, base + at, data)?,
            Self::PutSignal(at, ref data) => {
                context.put_signal(segment, rank, base + at, data, Signal::add(segment, base + 8, 1))?
            }
            Self::Add(more) => context.post_atomic(segment, rank, base, add(more))?,
            Self::FetchAdd(more) => assert_eq!(context.atomic(segment, rank, base, add(more))?, word(&theirs[to], 0)),
            Self::Get(at, length) => {
                let mut found = vec![0; length];
                context.quiet()?;
                context.get(segment, rank, base + at, &mut found)?;
                assert!(found == theirs[to][at..][..length], "a get of {length} bytes from {to} is wrong");
            }
        }
        context.fence()
    }
}

fn word(lane: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(lane[at..][..8].try_into().unwrap())
}

/// Seeded bytes that are quick to make and do not repeat at any power of two.
fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut period = vec![0; length.min(1021)];
    Rng::with_seed(seed).fill(&mut period);
    let mut all = period.repeat(length.div_ceil(1021));
    all.truncate(length);
    all
}
