//! Packs tasks into launches of the GPU executor.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::mem::offset_of;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::burst;
use super::cost::Fabric;
use super::probe::{Begun, Reader};
use super::staging::Staging;
use super::tiers::{LANES, Sizes};
use super::window::Mapped;
use crate::device::Ptr;
use crate::device::element::DataType;
use crate::device::plan::*;
use crate::gpu::{Function, Gpu, GpuId, Stream, Unit};
use crate::memory::Courier;
use crate::world::World;
use crate::{Error, Result};

/// The executor's kernels for each [`DataType`] in turn: those of tiered teams, or of all others.
pub fn units(tiered: bool) -> Vec<Unit<'static>> {
    const TYPES: [&str; DataType::ALL.len()] =
        ["u8", "u8", "u32", "u32", "u64", "u64", "F16", "float", "double", "Bf16", "E4m3", "E5m2"];
    let entries = if tiered {
        &["farside_tiers"][..]
    } else {
        &["farside_execute", "farside_execute_any", "farside_burst", "farside_burst_any"]
    };
    // A source for each keeps more cores busy. The macro that defines a kernel has its name.
    let unit = |name, entry: &'static str| Unit {
        source: format!(
            "#include \"farside/executor.hpp\"\nusing namespace farside;\n{}({name})\n",
            entry.to_uppercase()
        ),
        entry,
    };
    TYPES.iter().flat_map(|name| entries.iter().map(move |entry| unit(name, entry))).collect()
}

/// Loads them once for each GPU, with its first communicator: a later load could wait behind a spinning kernel.
fn kernels(gpu: &Arc<Gpu>, tiered: bool) -> Result<Arc<[Function]>> {
    type Loaded = HashMap<(GpuId, bool), Arc<[Function]>>;
    static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock();
    // A part of a tiered team may be one that is not.
    for tiered in [false, tiered] {
        if let Entry::Vacant(place) = loaded.entry((gpu.info().id, tiered)) {
            let units = units(tiered);
            let logging = |(kernel, unit): (_, &Unit)| Function {
                logs: matches!(unit.entry, "farside_execute_any" | "farside_tiers"),
                ..kernel
            };
            gpu.prepare_logs()?;
            place.insert(gpu.load(&units)?.into_iter().zip(&units).map(logging).collect());
        }
    }
    Ok(loaded[&(gpu.info().id, tiered)].clone())
}

/// The bytes of plain data, for a driver to copy.
fn bytes_of<T>(items: &[T]) -> &[u8] {
    // SAFETY: the range is that of the slice, and only the driver reads it.
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) }
}

const TASK_WORDS: usize = size_of::<Task>() / 8;
const STEP_WORDS: usize = size_of::<Step>() / 8;
const BURST_WORDS: usize = size_of::<Burst>() / 8;
const REACH_WORDS: usize = size_of::<Reach>() / 8;
/// The most steps in a plan of a tiered team that has a GPU.
pub const MAX_STEPS: usize = (BODY_WORDS as usize - TASK_WORDS - REACH_WORDS - 1) / STEP_WORDS;

/// The distance between tallies, and the first of a message's numbers that is used.
fn tally_of(staging: &Staging) -> (usize, usize) {
    match staging.pool {
        Some(_) => (TALLY_TAIL as usize, (MAX_BLOCKS - LANE_SLOTS) as usize),
        None => (size_of::<Tally>(), 0),
    }
}

/// Tasks that the same blocks run one after another.
#[derive(Clone, Copy)]
struct Track {
    key: (Role, u32),
    head: usize,
    tail: usize,
    /// The most blocks that one of its tasks can keep busy, and that all of them can have.
    wanted: usize,
    limit: usize,
    bytes: u64,
    blocks: usize,
}

/// One communicator's launch under construction.
pub(super) struct Launcher {
    gpu: Arc<Gpu>,
    kernels: Arc<[Function]>,
    /// The threads of a block that move data.
    workers: usize,
    /// In a tiered team, where `Reach::ways` and `Reach::owners` lie.
    tiers: Option<(Ptr<Way>, Ptr<u32>)>,
    /// The addresses for the windows' tables, which follow the peers and the tallies.
    tables: Range<usize>,
    budget: usize,
    launch: Box<Launch>,
    used: usize,
    tracks: Vec<Track>,
    datatype: Option<DataType>,
    /// Whether every track is one burst.
    quick: bool,
    /// Whether the kernel for plain bursts can run them too.
    plain: bool,
    /// Whether every address and length is a multiple of 16.
    aligned: bool,
}

impl Launcher {
    /// `sequence` is the number of the first collective.
    pub fn new(world: &World, gpu: &Arc<Gpu>, staging: &Staging, sequence: u64) -> Result<Self> {
        // SAFETY: all its fields are numbers.
        let mut launch: Box<Launch> = Box::new(unsafe { std::mem::zeroed() });
        let Staging { peers, planner, pool, spare, .. } = staging;
        let (mut tables, mut tiers) = (spare.clone(), None);
        if peers.len() > 1 {
            let mut image = Vec::new();
            // Gives the address of what it adds, which is padded with zeros to `bytes` at least.
            let mut add = |parts: &[&[u8]], bytes: usize| {
                let at = image.len();
                parts.iter().for_each(|part| image.extend(*part));
                image.resize(image.len().max(at + bytes).next_multiple_of(256), 0);
                spare.start + at
            };
            let mail = pool.as_ref().map_or(&[][..], |pool| &pool.mail);
            launch.peers = Ptr::at(add(&[bytes_of(peers), bytes_of(mail)], 0));
            let tallies = size_of::<Tally>() + 2 * staging.layout.size() * tally_of(staging).0;
            launch.tallies = Ptr::at(add(&[bytes_of(&[sequence; MAX_BLOCKS as usize])], tallies));
            tiers = pool
                .as_ref()
                .map(|pool| (Ptr::at(add(&[bytes_of(&pool.ways)], 0)), Ptr::at(add(&[bytes_of(&pool.owners)], 0))));
            assert!(image.len() <= spare.len(), "the staging has room for the executor's state");
            tables.start += image.len();
            gpu.write(spare.start, &image)?;
            (launch.size, launch.me, launch.depth) = (peers.len() as u16, staging.me as u16, staging.depth() as u8);
            (launch.alarm, launch.area, launch.slots_at, launch.scratch) =
                (world.alarm(), staging.area as u32, staging.slots_at as u32, Ptr::at(spare.end));
        }
        for (position, peer) in peers.iter().enumerate().take(NEAR as usize) {
            (launch.inboxes[position], launch.outboxes[position]) = (peer.inbox, peer.outbox);
        }
        launch.copies = planner.blocks as u8;
        if let Some(segment) = staging.on_host.as_ref().filter(|_| staging.fabric == Fabric::Network) {
            launch.host_skew = segment.local().host_address().wrapping_sub(segment.local().address()) as u64;
            (launch.proxy, launch.segment) = (world.proxy()?, segment.id().into());
        }
        let (tracks, budget) = (Vec::with_capacity(MAX_BLOCKS as usize), planner.blocks);
        Ok(Self {
            gpu: gpu.clone(),
            kernels: kernels(gpu, pool.is_some())?,
            // As `WORKERS` in slots.hpp.
            workers: MAX_THREADS as usize
                >> u32::from(["gfx906", "gfx908"].iter().any(|small| gpu.info().arch.starts_with(small))),
            tiers,
            budget,
            launch,
            used: 0,
            tracks,
            datatype: None,
            tables,
            quick: true,
            plain: true,
            aligned: true,
        })
    }

    /// What reads, from another thread, how many calls the GPU has begun. Only for a team of several.
    pub fn reader(&self, staging: &Staging) -> Reader {
        let (gpu, tallies, size) = (self.gpu.clone(), self.launch.tallies.0, staging.layout.size());
        let positions: Vec<_> = crate::Rank::all(size).map(|rank| staging.layout.position(rank)).collect();
        let (each, first) = tally_of(staging);
        Box::new(move || {
            let mut words = vec![0u64; (size_of::<Tally>() + 2 * size * each) / 8];
            Courier::of(&gpu)?.read(tallies, bytemuck::cast_slice_mut(&mut words))?;
            let begun = |tally: usize| words[tally * each / 8 + if tally > 0 { first } else { 0 }];
            let pair = |position: &usize| [Role::Send, Role::Recv].map(|role| begun(2 * position + role as usize));
            Ok(Begun { collectives: begun(0), messages: positions.iter().map(pair).collect() })
        })
    }

    /// Puts a window's table where kernels can read it, beside those of `others`. A team of one needs none.
    pub fn keep(&self, deltas: &[u64], others: &[Mapped]) -> Result<Option<Ptr<u64>>> {
        if self.tables.is_empty() {
            return Ok(None);
        }
        let most = self.tables.len() / size_of_val(deltas);
        let taken: HashSet<_> = others.iter().map(|window| window.table().0).collect();
        let mut places = (0..most).map(|index| self.tables.start + index * size_of_val(deltas));
        let full = || Error::Exhausted(format!("this communicator holds at most {most} windows: deregister some"));
        let place = places.find(|place| !taken.contains(place)).ok_or_else(full)?;
        self.gpu.write(place, bytes_of(deltas)).map(|()| Some(Ptr::at(place)))
    }

    /// Whether `tasks` more tasks with `steps` steps in all still fit, each perhaps on a track of its own.
    /// `reduces` is their type, if they need its kernel.
    pub fn fits(&self, tasks: usize, steps: usize, reduces: Option<DataType>) -> bool {
        let plans = match self.tiers {
            Some(_) if self.tracks.len() + tasks > LANES => return false,
            Some(_) => steps * STEP_WORDS + tasks * REACH_WORDS,
            None => (steps * STEP_WORDS).max(tasks * BURST_WORDS),
        };
        self.used + tasks * (TASK_WORDS + 1) + plans <= BODY_WORDS as usize
            && (reduces.is_none() || self.datatype.is_none() || reduces == self.datatype)
    }

    /// How many tasks it holds, if each is a burst on a track of its own; else 0.
    pub fn bursts(&self) -> usize {
        if self.quick { self.tracks.len() } else { 0 }
    }

    /// Whether one more collective could run beside those.
    pub fn has_cell(&self) -> bool {
        self.bursts() < self.budget.min(CELLS as usize)
    }

    /// Adds a task, after those of the same role and peer. Collectives by packets run side by side instead.
    pub fn push(
        &mut self,
        (task, reach): (Task, Option<Reach>),
        steps: &[Step],
        reduces: Option<DataType>,
    ) -> Result<()> {
        if !self.fits(1, steps.len(), reduces) {
            return Err(Error::Usage(format!("a plan of {} steps does not fit in a launch", steps.len())));
        }
        let at = self.used;
        let burst = task.packets.then(|| Burst { earlier: self.tracks.len() as u8, ..burst::lower(&task, steps) });
        let plan = burst.as_ref().map_or(bytes_of(steps), |burst| bytes_of(std::slice::from_ref(burst)));
        let peer = if task.role == Role::Collective { 0 } else { reach.map_or(task.peer.into(), |reach| reach.entry) };
        let key = (task.role, peer);
        let known = self.tracks.iter().position(|track| track.key == key);
        let known = known.filter(|_| !task.packets || task.role != Role::Collective);
        let reach = reach.zip(self.tiers).map(|(mut reach, tables)| {
            (reach.ways, reach.owners) = tables;
            if reach.way.room == 0 {
                reach.way.slots_at += (known.unwrap_or(self.tracks.len()) * Sizes::LANE) as u32;
            }
            reach
        });
        let head = TASK_WORDS + reach.map_or(0, |_| REACH_WORDS);
        let words = &mut self.launch.body[at..at + head + plan.len() / 8];
        // SAFETY: all these types are plain and aligned to 8, and the words have room for them.
        unsafe {
            words.as_mut_ptr().cast::<Task>().write(task);
            reach.inspect(|&reach| words.as_mut_ptr().add(TASK_WORDS).cast::<Reach>().write(reach));
            words.as_mut_ptr().add(head).cast::<u8>().copy_from(plan.as_ptr(), plan.len());
        }
        self.used = (at + words.len()).next_multiple_of(2);
        self.datatype = self.datatype.or(reduces);
        self.quick &= task.packets && known.is_none();
        self.aligned &=
            task.buffers.iter().fold(task.stride | task.total, |bits, at| bits | at.0 as u64).is_multiple_of(16);
        let alone = task.role != Role::Collective || self.tracks.is_empty();
        self.plain &= burst.is_some_and(|burst| burst::is_whole(&task, &burst)) && !task.meets && alone;

        let own = Track {
            key,
            head: at,
            tail: at,
            wanted: task.blocks.into(),
            limit: task.slots.into(),
            bytes: task.total,
            blocks: 1,
        };
        let Some(index) = known else {
            self.tracks.push(own);
            return Ok(());
        };
        let old = self.tracks[index];
        self.task_at(old.tail).next = at as u16;
        let (wanted, limit) = (old.wanted.max(own.wanted), old.limit.min(own.limit));
        self.tracks[index] = Track { head: old.head, wanted, limit, bytes: old.bytes.saturating_add(own.bytes), ..own };
        Ok(())
    }

    fn task_at(&mut self, word: usize) -> &mut Task {
        // SAFETY: `push` wrote a task there.
        unsafe { &mut *self.launch.body[word..].as_mut_ptr().cast() }
    }

    /// Forgets what was pushed.
    pub fn clear(&mut self) {
        self.tracks.clear();
        (self.used, self.datatype, self.quick, self.plain, self.aligned) = (0, None, true, true, true);
    }

    /// Every track has a block, so that none waits for another. Each further one goes where a block has most to do.
    fn share_blocks(&mut self) {
        if let [only] = &mut self.tracks[..] {
            return only.blocks = self.budget.min(only.wanted).min(only.limit);
        }
        for _ in self.tracks.len()..self.budget {
            let open = self.tracks.iter_mut().filter(|track| track.blocks < track.wanted.min(track.limit));
            let load = |track: &Track| track.bytes as f32 / track.blocks as f32;
            let Some(busiest) = open.max_by(|a, b| load(a).total_cmp(&load(b))) else { break };
            busiest.blocks += 1;
        }
    }

    /// Launches what was pushed, if anything. With `overlaps`, that may precede the end of the stream's last kernel.
    ///
    /// # Safety
    /// The tasks' buffers stay valid until the launch has run.
    pub unsafe fn flush(&mut self, stream: Stream, overlaps: &mut bool) -> Result<()> {
        if self.tracks.is_empty() {
            return Ok(());
        }
        self.share_blocks();
        let (mut first, mut words) = (0, 1);
        for index in 0..self.tracks.len() {
            let track @ Track { blocks, .. } = self.tracks[index];
            self.launch.tracks[first..first + blocks].fill((track.head / 2) as u8);
            let mut at = Some(track.head);
            while let Some(task) = at.map(|word| self.task_at(word)) {
                (task.first_block, task.blocks) = (first as u16, blocks as u16);
                words = words.max((task.stride as usize).div_ceil(8 * blocks));
                at = (task.next != 0).then_some(task.next.into());
            }
            first += blocks;
        }
        self.launch.is_signed = matches!(self.datatype, Some(DataType::I8 | DataType::I32 | DataType::I64));
        self.launch.others = (self.tracks.len() - 1) as u8;
        // A burst has a thread for each word, and every block a wave more as its clerk.
        let (wave, most) = (self.gpu.info().wave, self.workers);
        let threads = wave + if self.quick { words.min(most).next_multiple_of(wave) } else { most };
        let each = self.kernels.len() / DataType::ALL.len();
        let plain = if self.quick { self.plain } else { self.aligned && crate::events::trace().is_none() };
        let form = (2 * usize::from(self.quick) + usize::from(!plain)) % each;
        let mut kernel = self.kernels[each * self.datatype.unwrap_or(DataType::F32) as usize + form];
        kernel.overlaps = std::mem::replace(overlaps, true);
        let args = &bytes_of(std::slice::from_ref(&*self.launch))[..offset_of!(Launch, body) + 8 * self.used];
        // SAFETY: the argument is the kernel's, and the caller vouches for the buffers.
        let launched = unsafe { self.gpu.launch(&kernel, first as u32, threads as u32, args, stream) };
        self.clear();
        launched
    }
}
