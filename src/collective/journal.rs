//! Counts a communicator's calls and keeps the latest, for reports on stalls and for peers that destroy it early.
//!
//! One thread at a time writes, with plain stores. A reader that races with it may misnumber a recent call, but the
//! journal of a rank that waits is still.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::call::{Call, Kind};
use super::communicator::Communicator;
use super::probe::{Begun, Probe};
use super::signature;
use crate::health::{self, Account, Awaited, Lane, Need, Pair, Ranks, Wait, Waiting};
use crate::world::Team;
use crate::{Rank, Result};

/// The calls that are kept, as powers of two. A GPU may be stuck in one that the host made long ago.
const KEPT_ON_HOST: usize = 16;
const KEPT_ON_GPU: usize = 1024;

/// The top byte of an entry's first word holds a [`Lane`] or one of these, and `LEADS`.
const COLLECTIVE: u64 = 4;
const EMPTY: u64 = 5;
/// The call is the first of its group.
const LEADS: u64 = 8;

/// The first two words of a call's signature, with its peer as the root.
#[derive(Clone, Copy)]
struct Entry([u64; 2]);

impl Entry {
    #[inline(always)]
    fn of(call: &Call) -> Self {
        let [count, what, ..] = signature::of(call, 0);
        let track = match call.kind {
            Kind::Barrier => COLLECTIVE,
            _ if call.count == 0 => EMPTY,
            Kind::Send => Lane::Send as u64,
            Kind::Recv => Lane::Receive as u64,
            _ => COLLECTIVE,
        };
        Self([count | track << 56, if call.kind.is_pairwise() { what | u64::from(call.root.0) } else { what }])
    }

    #[inline(always)]
    fn track(self) -> u64 {
        self.0[0] >> 56 & !LEADS
    }

    fn lane(self) -> Option<Lane> {
        Lane::ALL.get(self.track() as usize).copied()
    }

    /// The place of its count: collectives come first, then a [`Pair`] for each member.
    #[inline(always)]
    fn counter(self) -> usize {
        if self.track() < COLLECTIVE { 1 + 4 * self.0[1] as u32 as usize + self.track() as usize } else { 0 }
    }

    /// What it adds to that count.
    #[inline(always)]
    fn step(self) -> u64 {
        if self.track() == Lane::Await as u64 { self.0[0] << 8 >> 8 } else { u64::from(self.track() != EMPTY) }
    }
}

struct Log {
    id: u64,
    ranks: Arc<[Rank]>,
    is_whole_world: bool,
    counts: Box<[AtomicU64]>,
    entries: Box<[[AtomicU64; 2]]>,
    written: AtomicU64,
    /// Set once a counted call may not have run.
    void: AtomicBool,
    probe: Option<Probe>,
}

/// A communicator's journal. It must be dropped before the memory that its probe reads.
pub(super) struct Journal(Arc<Log>);

impl Journal {
    /// All members pass the same `serial`, which is new to them, and `first`, the collectives that count as made.
    pub fn new(team: &Team, serial: u32, first: u64, probe: Option<Probe>) -> Self {
        let probe = probe.filter(|_| team.size() > 1);
        let kept = if probe.is_some() { KEPT_ON_GPU } else { KEPT_ON_HOST };
        let log = Arc::new(Log {
            id: u64::from(team.world_rank(Rank(0)).0) << 32 | u64::from(serial),
            ranks: team.world_ranks().clone(),
            is_whole_world: team.size() == team.world().size(),
            counts: (0..1 + 4 * team.size()).map(|at| AtomicU64::new(if at == 0 { first } else { 0 })).collect(),
            entries: (0..kept).map(|_| Default::default()).collect(),
            written: AtomicU64::new(0),
            void: AtomicBool::new(false),
            probe,
        });
        if team.size() > 1 {
            team.world().health().activity().keep(Arc::downgrade(&log) as _);
            log.probe.iter().for_each(|_| team.world().watch_gpu());
        }
        Self(log)
    }

    /// Records the messages among `calls` that the library sends for a collective, as the executors count them too.
    pub fn record_inner<'a>(&self, calls: impl Iterator<Item = &'a Call>) {
        calls.filter(|call| call.is_inner).for_each(|call| self.0.record(Entry::of(call), false));
    }

    /// A call on the host that has been recorded, with `later` more after it on its track.
    #[cold]
    pub fn awaited(&self, call: &Call, later: usize) -> Awaited {
        self.awaited_entry(Entry::of(call), later)
    }

    fn awaited_entry(&self, entry: Entry, later: usize) -> Awaited {
        let number = self.0.counts[entry.counter()].load(Relaxed).saturating_sub(later as u64);
        Awaited::Call(self.0.clone(), [entry.0[0], entry.0[1], number])
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.0.probe.iter().for_each(Probe::close);
    }
}

/// Records the calls of a group, and has `run` run them.
#[inline(always)]
pub(super) fn recorded<'a>(
    group: impl Iterator<Item = (&'a Communicator, &'a Call)> + Clone,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut before = std::ptr::null();
    for (communicator, call) in group.clone() {
        communicator.journal.0.record(Entry::of(call), !std::ptr::eq(before, communicator));
        before = communicator;
    }
    // Not `inspect_err`, whose copy of the result stalls on the store of its tag.
    let Err(error) = run() else { return Ok(()) };
    group.for_each(|(on, _)| on.journal.0.void.store(true, Relaxed));
    Err(error)
}

impl Communicator {
    /// Records a signal to a member, or a wait for `count` of its signals, which on the host lasts as the result does.
    pub fn record_signal(&self, lane: Lane, peer: Rank, count: u64) -> Option<Waiting<'_>> {
        let entry = Entry([count | (lane as u64) << 56, peer.0.into()]);
        self.journal.0.record(entry, true);
        let waits_here = lane == Lane::Await && self.journal.0.probe.is_none();
        waits_here.then(|| self.team.world().health().activity().announce(self.journal.awaited_entry(entry, 0)))
    }

    /// Tells the peers that its calls so far were the last, and waits for them as [`flush`](Self::flush) does. A kernel
    /// cannot tell a late peer from one that has gone, so a peer that has made more calls fails the world.
    pub fn part(&self) -> Result<()> {
        let log = &self.journal.0;
        let tell = |counts: Vec<u64>| {
            let pair = |peer| log.member(peer).map(|member| pair_of(&counts, member));
            if !log.void.load(Relaxed) {
                self.team.world().part(log.id, counts[0], pair);
            }
        };
        match log.probe.as_ref().filter(|probe| probe.has_graphs()) {
            // Before the wait: this rank's kernels may be stuck behind a peer's call that it never made.
            None => tell(log.made()),
            // Only the GPU counts replays, and nobody the signals in them.
            Some(probe) => self.flush().and_then(|()| probe.read()).map(|begun| tell(spread(&begun, u64::MAX)))?,
        }
        self.flush()
    }
}

fn pair_of(counts: &[u64], member: usize) -> Pair {
    std::array::from_fn(|lane| counts[1 + 4 * member + lane])
}

/// A GPU's counts in the journal's order, with `signals` as those sent.
fn spread(begun: &Begun, signals: u64) -> Vec<u64> {
    let pairs = begun.messages.iter().flat_map(|&[sends, receives]| [sends, receives, signals, 0]);
    [begun.collectives].into_iter().chain(pairs).collect()
}

impl Log {
    #[inline(always)]
    fn record(&self, entry: Entry, leads: bool) {
        let (written, count) = (self.written.load(Relaxed), &self.counts[entry.counter()]);
        let [first, second] = &self.entries[written as usize & (self.entries.len() - 1)];
        first.store(entry.0[0] | (u64::from(leads) * LEADS) << 56, Relaxed);
        second.store(entry.0[1], Relaxed);
        self.written.store(written + 1, Relaxed);
        count.store(count.load(Relaxed) + entry.step(), Relaxed);
    }

    fn member(&self, rank: Rank) -> Option<usize> {
        self.ranks.iter().position(|&member| member == rank)
    }

    fn made(&self) -> Vec<u64> {
        self.counts.iter().map(|count| count.load(Relaxed)).collect()
    }

    fn has_graphs(&self) -> bool {
        self.probe.as_ref().is_some_and(Probe::has_graphs)
    }

    /// The calls that are sure to run. With graphs those are the ones that the GPU had begun at the last sample.
    fn certain(&self) -> Vec<u64> {
        match self.probe.as_ref().filter(|probe| probe.has_graphs()) {
            Some(probe) => probe.begun().map_or_else(|| vec![0; self.counts.len()], |begun| spread(&begun, 0)),
            None => self.made(),
        }
    }

    /// Up to `most` calls with their numbers, the latest first.
    fn latest(&self, most: usize) -> Vec<(Entry, u64)> {
        let (mut counts, written) = (self.made(), self.written.load(Relaxed) as usize);
        let places = (0..written).rev().take(most.min(self.entries.len()));
        let entries =
            places.map(|at| Entry(self.entries[at % self.entries.len()].each_ref().map(|it| it.load(Relaxed))));
        let numbered = entries.filter_map(|entry| {
            let count = counts.get_mut(entry.counter())?;
            Some((entry, std::mem::replace(count, count.saturating_sub(entry.step()))))
        });
        numbered.collect()
    }

    /// The name and number of a call, and whom it needs.
    fn title(&self, entry: Entry, number: Option<u64>) -> (String, Need) {
        let (shown, number) = (number.map_or(String::new(), |number| format!(" {number}")), number.unwrap_or(0));
        let Some(lane) = entry.lane() else { return (format!("collective{shown}"), Need::Collective(self.id, number)) };
        let peer = self.ranks[entry.counter().saturating_sub(1) / 4];
        let [name, way] = [["message", "to"], ["message", "from"], ["signal", "to"], ["signal", "from"]][lane as usize];
        (format!("{name}{shown} {way} rank {peer}"), Need::Call(self.id, peer, lane, number))
    }

    fn describe(&self, entry: Entry, number: Option<u64>) -> String {
        let end = if entry.lane() == Some(Lane::Receive) { Kind::Recv } else { Kind::Send };
        let (call, (title, _)) = (signature::describe(entry.0[0], entry.0[1], end), self.title(entry, number));
        match entry.lane() {
            Some(Lane::Signal | Lane::Await) => title,
            None if entry.track() == EMPTY => format!("{call}, which is empty and so meets no call of the others"),
            _ => format!("{title}, {call}"),
        }
    }

    fn wait(&self, text: String, need: Need) -> Wait {
        let team = || format!(", in the team of {}", self.ranks.iter().copied().collect::<Ranks>());
        Wait { what: format!("in {text}{}", if self.is_whole_world { String::new() } else { team() }), need }
    }
}

impl health::Journal for Log {
    fn id(&self) -> u64 {
        self.id
    }

    fn account(&self, calls: usize) -> Account {
        let (counts, mut pairs) = (self.certain(), BTreeMap::<_, Vec<_>>::new());
        for (member, &rank) in self.ranks.iter().enumerate().filter(|(member, _)| pair_of(&counts, *member) != [0; 4]) {
            pairs.entry(pair_of(&counts, member)).or_default().push(rank);
        }
        // The host's numbers leave replays out.
        let describe = |(entry, number)| self.describe(entry, (!self.has_graphs()).then_some(number));
        Account {
            id: self.id,
            members: self.ranks.iter().copied().collect(),
            made: counts[0],
            begun: self.probe.as_ref().and_then(Probe::begun).map_or(counts[0], |begun| begun.collectives),
            pairs: pairs.into_iter().map(|(pair, ranks)| (pair, ranks.into_iter().collect())).collect(),
            recent: self.latest(calls).into_iter().rev().map(describe).collect(),
        }
    }

    fn explain(&self, [count, what, number]: [u64; 3]) -> Wait {
        let entry = Entry([count, what]);
        self.wait(self.describe(entry, Some(number)), self.title(entry, Some(number)).1)
    }

    fn sample(&self) {
        self.probe.iter().for_each(Probe::sample);
    }

    fn stuck_since(&self) -> Option<Instant> {
        self.probe.as_ref()?.stuck_since()
    }

    fn suspects(&self) -> Vec<Wait> {
        let Some(begun) = self.stuck_since().and(self.probe.as_ref().and_then(Probe::begun)) else { return Vec::new() };
        let (counts, has_graphs) = (spread(&begun, 0), self.has_graphs());
        let mut calls: Vec<_> = if has_graphs {
            let track = |at: u64| at.checked_sub(1).map_or([COLLECTIVE << 56, 0], |at| [(at % 4) << 56, at / 4]);
            (0..).zip(&counts).filter(|(_, count)| **count > 0).map(|(at, &count)| (Entry(track(at)), count)).collect()
        } else {
            // Launches run one at a time, so it is in the last group that has begun, or before the next.
            let mut calls = self.latest(usize::MAX);
            let has_begun = |(entry, number): &(Entry, u64)| entry.step() > 0 && *number <= counts[entry.counter()];
            let last = calls.iter().position(has_begun).unwrap_or(calls.len());
            let leader = calls[last..].iter().position(|(entry, _)| entry.0[0] >> 56 & LEADS != 0);
            calls.truncate(leader.map_or(calls.len(), |leader| last + leader + 1));
            calls.into_iter().rev().filter(|(entry, _)| entry.step() > 0).collect()
        };
        // A small send that has begun may be over, though its receive has not been made.
        calls.sort_by_key(|(entry, number)| entry.lane() == Some(Lane::Send) && *number <= counts[entry.counter()]);
        let wait = |(entry, number): (Entry, u64)| {
            let (title, need) = self.title(entry, Some(number));
            self.wait(
                if has_graphs { title + ", counting graphs' replays" } else { self.describe(entry, Some(number)) },
                need,
            )
        };
        let made = if has_graphs { String::new() } else { format!(" of {}", self.counts[0].load(Relaxed)) };
        let what = format!("for the GPU, which has begun {}{made} collectives", begun.collectives);
        [Wait { what, need: Need::Unknown }].into_iter().chain(calls.into_iter().map(wait)).collect()
    }

    fn unmet(&self, peer: Rank, collectives: u64, theirs: Pair) -> Option<String> {
        let (counts, member) = (self.certain(), self.member(peer).filter(|_| !self.void.load(Relaxed))?);
        let names = ["its receive", "its send", "", "its signal"];
        let pairs =
            Lane::ALL.map(|lane| (pair_of(&counts, member)[lane as usize], lane.met_by(theirs), names[lane as usize]));
        let (_, met, what) =
            [(counts[0], collectives, "collective")].into_iter().chain(pairs).find(|it| it.0 > it.1)?;
        Some(format!("{what} number {}", met + 1))
    }
}
