//! What a rank is doing: its long waits, and its communicators' journals of calls.

use std::io::Write;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Ranks;
use super::kernels::KernelWait;
use crate::Rank;

/// Prints news of a stall, whatever the level of the log: through `tracing` if that has a reader.
pub fn tell(message: &str) {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{message}");
    } else {
        _ = std::io::stderr().write_all(format!("farside: {message}\n").as_bytes());
    }
}

/// A communicator's record of its calls. Ranks are the world's.
pub trait Journal: Send + Sync {
    /// The same on all its members, and unlike that of any other communicator of the world.
    fn id(&self) -> u64;
    /// Its counts, and up to `calls` recent calls.
    fn account(&self, calls: usize) -> Account;
    /// The meaning of the words of an [`Awaited::Call`].
    fn explain(&self, _words: [u64; 3]) -> Wait {
        Wait { what: "in a call".into(), need: Need::Unknown }
    }
    /// Looks at its GPU, if it has one. The driver may block.
    fn sample(&self);
    /// Since when the samples have shown its GPU at one place.
    fn stuck_since(&self) -> Option<Instant>;
    /// Whether such a GPU may as well have nothing to do, which only the other ranks' counts can tell.
    fn may_be_idle(&self) -> bool {
        false
    }
    /// What such a GPU does, and then the calls in which it may be waiting, the likeliest first.
    fn suspects(&self) -> Vec<Wait>;
    /// A call of this rank's that `peer` has no part for, if these counts of the peer's are final.
    fn unmet(&self, _peer: Rank, _collectives: u64, _pair: Pair) -> Option<String> {
        None
    }
}

/// A rank's counts with one peer, by [`Lane`].
pub type Pair = [u64; 4];

/// A kind of call between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// Messages sent.
    Send,
    /// Messages received.
    Receive,
    /// Signals sent.
    Signal,
    /// Signals waited for.
    Await,
}

impl Lane {
    /// Every lane, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Send, Self::Receive, Self::Signal, Self::Await];

    /// How many calls of this lane a peer with these counts has met. A signal needs nobody to wait for it.
    pub fn met_by(self, theirs: Pair) -> u64 {
        if self == Self::Signal { u64::MAX } else { theirs[self as usize ^ 1] }
    }
}

/// How far a rank has got on one communicator.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    /// See [`Journal::id`].
    pub id: u64,
    /// Its ranks.
    pub members: Ranks,
    /// The collectives that the program has called.
    pub made: u64,
    /// Those that have begun to run, which on a GPU may be fewer.
    pub begun: u64,
    /// Counts that are not all 0, and the peers that they hold for.
    pub pairs: Vec<(Pair, Ranks)>,
    /// The latest calls, oldest first.
    pub recent: Vec<String>,
}

/// A wait, as other ranks are told it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Wait {
    /// What follows "waiting": `in collective 5, barrier` or `for a lock`.
    pub what: String,
    /// Who can end it.
    pub need: Need,
}

/// What other ranks must do for a wait to end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Need {
    /// Only the program knows.
    Unknown,
    /// This rank must act.
    Rank(Rank),
    /// These must all be in the same wait.
    Meeting(Ranks),
    /// All members of a communicator must reach the collective with this number.
    Collective(u64, u64),
    /// All members of a team must begin this step. If all have, this is no wait.
    Step(u64, u64),
    /// On a communicator, a peer must meet the call with this number.
    Call(u64, Rank, Lane, u64),
}

/// A wait, in a form that takes no allocation to announce.
#[derive(Clone)]
pub enum Awaited {
    /// Something that any rank may bring about, such as `a lock`.
    Thing(&'static str),
    /// Something from one rank.
    From(&'static str, Rank),
    /// An exchange by which these ranks set something up.
    Exchange(Arc<[Rank]>),
    /// A call on the host, in its journal's words.
    Call(Arc<dyn Journal>, [u64; 3]),
}

/// One rank's long waits and its journals.
pub struct Activity {
    waits: Mutex<Vec<Option<(Instant, Awaited)>>>,
    journals: Mutex<Vec<Weak<dyn Journal>>>,
    pub(super) in_kernel: Mutex<KernelWait>,
}

/// Keeps a wait known until it is dropped.
pub struct Waiting<'a>(&'a Activity, usize);

impl Activity {
    pub(super) fn new() -> Self {
        Self { waits: Mutex::new(Vec::with_capacity(4)), journals: Mutex::default(), in_kernel: Mutex::default() }
    }

    /// Makes a wait known.
    #[cold]
    pub fn announce(&self, awaited: Awaited) -> Waiting<'_> {
        let mut waits = self.waits.lock();
        let slot = waits.iter().position(Option::is_none).unwrap_or_else(|| {
            waits.push(None);
            waits.len() - 1
        });
        waits[slot] = Some((Instant::now(), awaited));
        Waiting(self, slot)
    }

    /// Adds a journal, for as long as it lives.
    pub fn keep(&self, journal: Weak<dyn Journal>) {
        let mut journals = self.journals.lock();
        journals.retain(|journal| journal.strong_count() > 0);
        journals.push(journal);
    }

    /// The journals, oldest first.
    pub fn journals(&self) -> Vec<Arc<dyn Journal>> {
        self.journals.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// When each of the present waits began, or with `or_idle` each that may be one.
    pub fn beginnings(&self, or_idle: bool) -> Vec<Instant> {
        let journals = self.journals().into_iter().filter(|journal| or_idle || !journal.may_be_idle());
        let on_host: Vec<_> = self.waits.lock().iter().flatten().map(|(since, _)| *since).collect();
        let in_kernel = self.in_kernel.lock().since();
        journals.filter_map(|journal| journal.stuck_since()).chain(on_host).chain(in_kernel).collect()
    }

    /// The present waits: the host's, oldest first, and then the GPU's.
    pub fn waits(&self) -> Vec<Wait> {
        let mut on_host: Vec<_> = self.waits.lock().iter().flatten().cloned().collect();
        on_host.sort_by_key(|(since, _)| *since);
        let on_host = on_host.into_iter().map(|(_, awaited)| match awaited {
            Awaited::Thing(what) => Wait { what: format!("for {what}"), need: Need::Unknown },
            Awaited::From(what, rank) => Wait { what: format!("for {what}"), need: Need::Rank(rank) },
            Awaited::Exchange(ranks) => Wait {
                what: "in a barrier or exchange of set-up".into(),
                need: Need::Meeting(ranks.iter().copied().collect()),
            },
            Awaited::Call(journal, words) => journal.explain(words),
        });
        let in_kernel = self.in_kernel.lock().since();
        let in_kernel =
            in_kernel.map(|_| Wait { what: "on the GPU for a peer's write to a variable".into(), need: Need::Unknown });
        on_host.chain(self.journals().iter().flat_map(|journal| journal.suspects())).chain(in_kernel).collect()
    }
}

impl Drop for Waiting<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.waits.lock()[self.1] = None;
    }
}
