//! A team with its staging and its executor.

use std::sync::Arc;

use parking_lot::Mutex;

use super::call::{Call, Factor, Kind};
use super::cost::{Choice, Fabric, Tuning};
use super::host::{Desk, Reachable};
use super::journal::Journal;
use super::launch::Launcher;
use super::observe::Observer;
use super::probe::Probe;
use super::signature;
use super::staging::Staging;
use super::task::Planning;
use super::tuning::Rules;
use super::window::Mapped;
use crate::device::element::Op;
use crate::gpu::{Order, Stream};
use crate::transport::Proxy;
use crate::world::{Context, Region, Segment, Team};
use crate::{Error, Result, settings};

/// What a rank may choose for a communicator.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The most thread blocks in a launch. The team takes the lowest of its members'.
    pub max_blocks: Option<usize>,
    /// As `FARSIDE_PLAN`. The team takes its first member's.
    pub plan: Option<String>,
    /// What traces and profilers call it.
    pub name: String,
    /// The number of the first collective, the same on all ranks, so that tests can reach the wrap of a tag.
    pub first_sequence: u64,
}

/// Runs collectives, sends and receives for one rank of a team.
pub struct Communicator {
    /// First, because it reads the staging.
    pub(super) journal: Journal,
    pub(super) observer: Observer,
    pub(super) team: Team,
    pub(super) context: Context,
    pub(super) books: Arc<Mutex<Books>>,
    pub(super) staging: Staging,
}

/// All that calls change.
pub(super) struct Books {
    pub windows: Vec<Mapped>,
    /// The windows that peers on the host write over a network.
    pub reachable: Vec<Reachable>,
    pub desk: Desk,
    /// For messages that run side by side.
    pub spare_desks: Vec<Desk>,
    /// On the host, the next call's number: for collectives, then for each position's sends and receives.
    pub sequences: Vec<u64>,
    /// Where there are notes, for each position and parity, one more than the last message sent through that area.
    pub areas: Vec<[u64; 2]>,
    pub gpu: Option<(Launcher, Order)>,
    /// For users' own algorithms.
    pub scratch: Option<Region>,
}

/// Memory that a communicator's plans may use without staging, until this is dropped.
pub struct Window {
    books: std::sync::Weak<Mutex<Books>>,
    segment: Arc<Segment>,
}

/// No call has more bytes in a buffer, which keeps every count and round number within its field.
const MAX_BYTES: usize = 1 << 40;

impl Communicator {
    /// Collective.
    pub fn new(team: Team, options: &Options) -> Result<Self> {
        let _span = crate::events::Span::call("new communicator");
        let (world, me) = (team.world(), team.rank());
        let gpu = world.place().gpu();
        let choices = || {
            // Ranks wait for each other's blocks, so all that share a GPU must fit on it at once.
            let sharers = team.members().iter().filter(|member| member.gpu == team.members()[me.index()].gpu).count();
            let resident = gpu.map_or(usize::MAX, |gpu| gpu.info().multiprocessors / sharers);
            let blocks =
                [options.max_blocks, settings::MAX_BLOCKS.given()?].into_iter().flatten().fold(resident, usize::min);
            Ok((blocks, Tuning::given(options.plan.as_deref())?))
        };
        let random = getrandom::u64().unwrap_or_default();
        let outcome: Result<_> = choices();
        // Plugins know a communicator by a number that its members share.
        let id = team.combine(outcome.clone().and(Ok(random)), |first, _| first)?;
        let (blocks, tuning) = outcome?;
        let mut staging = Staging::new(&team, blocks, tuning)?;
        let executor =
            gpu.map(|gpu| Ok((Launcher::new(world, gpu, &staging, options.first_sequence)?, Order::new(gpu)?)));
        let parts = executor.transpose().and_then(|gpu| Ok((gpu, Observer::new(&team, &staging, &options.name, id)?)));
        let own = parts.as_ref().map_err(Error::clone).and_then(|_| Rules::gather(&team, &staging, id));
        let (rules, differ) = team.combine(own.map(|rules| (rules, false)), |first, later| {
            let differ = first.1 || later.1 || first.0 != later.0;
            (first.0, differ)
        })?;
        if me.index() == 0 {
            rules.log(team.size());
            if differ {
                tracing::warn!(
                    "the ranks' tuner plugins, tuning tables, NCCL_ALGO or NCCL_PROTO differ: all follow rank 0's"
                );
            }
        }
        staging.rules = rules;
        let (gpu, observer) = parts?;
        world.health().explain_with(Box::new(signature::explain));
        let mut sequences = vec![0; 1 + 2 * team.size()];
        sequences[0] = options.first_sequence;
        tracing::info!(
            "rank {me} of {} plans for {:?} with {} blocks",
            team.size(),
            staging.fabric,
            staging.planner.blocks
        );
        let probe = gpu.as_ref().map(|(launcher, order)| Probe::new(order, launcher.reader(&staging)));
        let serial = staging.on_gpu.iter().chain(&staging.on_host).next().map_or(0, Segment::id);
        let journal = Journal::new(&team, serial, options.first_sequence, probe);
        let books = Books {
            windows: Vec::new(),
            reachable: Vec::new(),
            desk: Desk::default(),
            spare_desks: Vec::new(),
            sequences,
            areas: vec![[0; 2]; if staging.note_bytes > 0 { team.size() } else { 0 }],
            gpu,
            scratch: None,
        };
        Ok(Self { journal, observer, context: world.context(), books: Arc::new(Mutex::new(books)), staging, team })
    }

    /// Its team.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Whether all its members are on the host and map each other's memory.
    pub fn shares_memory(&self) -> bool {
        self.staging.fabric == Fabric::Cpu
    }

    /// The GPU memory that this rank holds for it.
    pub fn gpu_bytes(&self) -> usize {
        let pool = self.staging.on_gpu.as_ref().map(Segment::local).filter(|pool| pool.gpu().is_some());
        pool.map_or(0, Region::len)
    }

    /// How a call that passes [`check`](Self::check) would be done.
    pub fn describe(&self, call: &Call) -> Choice {
        Planning { staging: &self.staging, windows: &self.books.lock().windows }.choose(call)
    }

    /// Refuses a call that must not be submitted to `stream`.
    #[inline]
    pub fn check(&self, call: &Call, stream: Stream) -> Result<()> {
        // Among CPUs, the search for what is wrong would take a good part of a small call's time.
        let size = self.staging.layout.size();
        let has_buffers = (call.input != 0 || call.kind == Kind::Recv) && (call.output != 0 || call.kind == Kind::Send);
        let is_plain = self.staging.brief_bytes > 0 && has_buffers && call.op() != Op::PreMulSum;
        let fits = call.root.index() < size && call.bytes().saturating_mul(size) <= MAX_BYTES;
        if is_plain && fits { Ok(()) } else { self.examine(call, stream) }
    }

    fn examine(&self, call: &Call, stream: Stream) -> Result<()> {
        let (size, name) = (self.team.size(), call.kind.name());
        if call.root.index() >= size {
            let who = if call.kind.is_pairwise() { "peer" } else { "root" };
            return Err(Error::Argument(format!(
                "the {who} of a {name} is {}, but the ranks are 0 to {}",
                call.root.0 as i32,
                size - 1
            )));
        }
        if call.kind.blocks(size, true).iter().any(|blocks| blocks.saturating_mul(call.bytes()) > MAX_BYTES) {
            return Err(Error::Argument(format!(
                "a count of {} makes a buffer of the {name} larger than the limit of 1 TiB",
                call.count
            )));
        }
        let [inputs, outputs] = call.kind.blocks(size, call.root == self.team.rank());
        let factor = match (call.op(), call.reduction.factor) {
            (Op::PreMulSum, Factor::At(address)) => Some(address),
            _ => None,
        };
        let used = [
            ("send buffer", (inputs > 0).then_some(call.input)),
            ("receive buffer", (outputs > 0).then_some(call.output)),
            ("bias", (call.bias != 0).then_some(call.bias)),
            ("scalar", factor),
        ];
        for (what, address) in
            used.into_iter().filter_map(|(what, address)| Some((what, address.filter(|_| call.count > 0)?)))
        {
            if address == 0 {
                return Err(Error::Argument(format!("the {what} of a {name} is null")));
            }
            // Memory that a graph allocates has no pages while it is being captured.
            if let Some(gpu) = self.team.world().place().gpu()
                && !gpu.reaches(address)
                && gpu.capturing(stream)?.is_none()
            {
                let ordinal = gpu.info().ordinal;
                return Err(Error::Argument(format!(
                    "GPU {ordinal} cannot reach the {what} of a {name}, at {address:#x}: pass its own, managed or pinned memory"
                )));
            }
        }
        Ok(())
    }

    /// Waits until the calls so far have run, and their data has left this rank.
    pub fn flush(&self) -> Result<()> {
        self.books.lock().flush()?;
        self.team.world().running_proxy().map_or(Ok(()), Proxy::quiet)?;
        self.team.world().health().check()
    }

    /// Gives the kernels that `launch` adds to `stream` their turn among its calls, so that `flush` waits for them.
    pub fn in_order(&self, stream: Stream, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        match &mut self.books.lock().gpu {
            Some((_, order)) => order.run(stream, |_| launch()),
            None => launch(),
        }
    }

    /// Makes a window of shareable memory. Collective. Plans use it only if it is `symmetric`: all ranks
    /// promise to pass the same offsets in it.
    pub fn register(&self, address: usize, bytes: usize, symmetric: bool) -> Result<Window> {
        let segment = Arc::new(self.team.expose(Region::borrowed(self.team.world().place(), address, bytes))?);
        self.team.agree(if symmetric { self.window(segment, |rank| rank) } else { Ok(self.handle(segment)) })
    }

    /// Makes a window of a segment of the whole world, such as its heap. Every member does the same, in its own time.
    pub fn attach(&self, segment: Arc<Segment>) -> Result<Window> {
        self.window(segment, |rank| self.team.world_rank(rank))
    }

    fn window(&self, segment: Arc<Segment>, index_of: impl Fn(crate::Rank) -> crate::Rank) -> Result<Window> {
        if segment.wholly_mapped()
            && self.staging.fabric < Fabric::HostMemory
            && let Some(mut mapped) = Mapped::new(&self.team, &self.staging, &segment, index_of)
        {
            let Books { windows, gpu, .. } = &mut *self.books.lock();
            mapped.on_gpu =
                gpu.as_ref().map(|(launcher, _)| launcher.keep(&mapped.deltas, windows)).transpose()?.flatten();
            windows.push(mapped);
        } else if self.staging.brief_bytes > 0 && self.staging.fabric == Fabric::Network {
            let (start, bytes) = (segment.local().host_address(), segment.local().len());
            self.books.lock().reachable.push((segment.id(), start..start + bytes));
        }
        Ok(self.handle(segment))
    }

    fn handle(&self, segment: Arc<Segment>) -> Window {
        Window { books: Arc::downgrade(&self.books), segment }
    }

    /// Whether there is anything to do for `call`. An empty one is dropped without a word to the peers.
    pub(super) fn has_work(&self, call: &Call) -> bool {
        call.count > 0 || call.kind == Kind::Barrier
    }
}

impl Books {
    fn flush(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |(_, order)| order.flush())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        _ = self.flush();
        // What was handed to the network still lies in the staging.
        if self.staging.fabric == Fabric::Network {
            _ = self.team.world().running_proxy().map(Proxy::quiet);
            _ = self.context.quiet();
        }
    }
}

impl Window {
    /// Its memory on every rank.
    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(books) = self.books.upgrade() {
            let mut books = books.lock();
            _ = books.flush();
            books.windows.retain(|window| window.id != self.segment.id());
            books.reachable.retain(|window| window.0 != self.segment.id());
        }
    }
}
