//! The process's watch over its worlds: it reports stalls, answers `farside status`, and notices a call that a peer
//! which has destroyed the communicator will never meet.
//!
//! It has threads of its own while there is a world of several ranks. The one that answers never blocks, so a second
//! talks to the GPU's driver.

mod door;
mod report;
mod survey;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::door::Door;
pub use self::door::Process;
pub use self::report::{Condition, Status};
use self::survey::{Census, Note, Question, State, Surveyed, Surveys};
use crate::bootstrap::{Mesh, Origin, decode, digest, encode, spawn};
use crate::health::{Health, Need, Pair, tell};
use crate::{Error, Rank, Result, settings};

/// The channel of the watches' letters.
const CHANNEL: u64 = u64::from_le_bytes(*b"watching");
/// The time between looks, at most, and while something is under way.
const SLOW: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(100);
/// The calls of each communicator that `farside status` shows.
const RECENT: usize = 8;

type Posts = Mutex<BTreeMap<u64, Watched>>;
/// A world's place in the order of joining, its id and its status.
type Reply = Sender<(u64, u64, Status)>;

enum Event {
    Note(u64, Rank, Note),
    /// A caller wants the status of all worlds but these.
    Status(Vec<u64>, Reply),
    End,
}

struct Watch {
    posts: Arc<Posts>,
    events: Sender<Event>,
    /// The time between looks when nothing is under way.
    period: Duration,
    /// Its drop ends the thread that samples GPUs.
    sampler: OnceLock<Sender<()>>,
    _door: Option<Door>,
    origin: Origin,
}

/// Keeps one rank of a world under watch.
pub(super) struct Post {
    watch: Option<Arc<Watch>>,
    key: u64,
    mesh: Arc<Mesh>,
}

struct Watched {
    /// The same on all ranks of the world.
    id: u64,
    mesh: Arc<Mesh>,
    health: Arc<Health>,
    limit: Duration,
    surveys: Surveys,
    replies: BTreeMap<Question, Reply>,
    /// When it last answered for a report.
    told: Option<Instant>,
    /// Whether the last look found a wait overdue. One look could be that of a process that has just been continued.
    suspected: bool,
    /// When the wait began that this rank's report is about, and whether that has been printed.
    stall: Option<(Instant, bool)>,
    sequel: Option<Sequel>,
    partings: Vec<(Rank, u64, u64, Pair)>,
}

/// Ranks answer at different moments and may go on afterwards, so the rank that asked last asks again, ever more
/// rarely, while its wait lasts. It reports a change that it has found twice, since the first may be the stall's end.
struct Sequel {
    /// When it asked.
    asked: Instant,
    /// How long after that it asks again.
    pause: Duration,
    /// The [`Status::outline`] of its report and of the latest answers, once it has reported.
    outlines: Option<[u64; 2]>,
}

impl Sequel {
    /// Takes a survey's outcome, and tells whether to report it.
    fn is_news(&mut self, status: &Status) -> bool {
        let now = status.outline();
        let kept = self.outlines.filter(|&[reported, latest]| now == reported || now != latest);
        self.outlines = Some([kept.map_or(now, |[reported, _]| reported), now]);
        kept.is_none()
    }
}

impl Post {
    pub fn new(mesh: &Arc<Mesh>, health: &Arc<Health>) -> Result<Self> {
        static CURRENT: Mutex<Weak<Watch>> = Mutex::new(Weak::new());
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let (limit, key) = (settings::STALL_TIMEOUT.get()?, KEYS.fetch_add(1, Ordering::Relaxed));
        let mut current = CURRENT.lock();
        let known = current.upgrade();
        let watch = known.clone().filter(|watch| watch.origin.is_here()).map_or_else(|| Watch::start(limit), Ok)?;
        *current = Arc::downgrade(&watch);
        drop(current);

        let watched = Watched {
            id: digest(&mesh.table()[0].name),
            mesh: mesh.clone(),
            health: health.clone(),
            limit: if limit.is_zero() { Duration::MAX } else { limit },
            surveys: Surveys::new(mesh.card().rank, mesh.table().len()),
            replies: BTreeMap::new(),
            told: None,
            suspected: false,
            stall: None,
            sequel: None,
            partings: Vec::new(),
        };
        watch.posts.lock().insert(key, watched);
        let events = watch.events.clone();
        mesh.listen(CHANNEL, move |from, bytes| Ok(_ = events.send(Event::Note(key, from, decode(bytes)?.0))));
        Ok(Self { watch: Some(watch), key, mesh: mesh.clone() })
    }

    /// Has the journals sampled from now on.
    pub fn sample_gpus(&self) {
        let Some(watch) = &self.watch else { return };
        watch.sampler.get_or_init(|| {
            let ((alive, ended), posts, period) = (mpsc::channel(), watch.posts.clone(), watch.period);
            let sample = move || {
                while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                    let all: Vec<_> = posts.lock().values().flat_map(|it| it.health.activity().journals()).collect();
                    all.iter().for_each(|journal| journal.sample());
                }
            };
            _ = spawn("farside-sample", sample).inspect_err(|error| tracing::warn!("GPUs' stalls go unseen: {error}"));
            alive
        });
    }

    /// Gives a communicator's last counts to those of its members that this rank has a link to.
    pub fn part(&self, id: u64, collectives: u64, pair: impl Fn(Rank) -> Option<Pair>) {
        for (peer, pair) in self.mesh.linked().into_iter().filter_map(|peer| Some((peer, pair(peer)?))) {
            _ = self.mesh.send(peer, CHANNEL, &encode(&Note::Parting(id, collectives, pair)), None);
        }
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        match self.watch.take() {
            Some(watch) if watch.origin.is_here() => drop(watch.posts.lock().remove(&self.key)),
            // In a forked child its threads do not exist, and may have held its locks.
            watch => std::mem::forget(watch),
        }
    }
}

impl Watch {
    fn start(limit: Duration) -> Result<Arc<Self>> {
        let period = if limit.is_zero() { SLOW } else { (limit / 8).clamp(QUICK / 10, SLOW) };
        let ((events, inbox), posts) = (mpsc::channel(), Arc::<Posts>::default());
        let own = posts.clone();
        spawn("farside-watch", move || run(&own, &inbox, period))?;
        let _door = Door::open(events.clone()).inspect_err(|error| tracing::warn!("{error}")).ok();
        Ok(Arc::new(Self { posts, events, period, sampler: OnceLock::new(), _door, origin: Origin::here() }))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        _ = self.events.send(Event::End);
    }
}

fn run(posts: &Posts, inbox: &mpsc::Receiver<Event>, period: Duration) {
    let (mut looked, mut is_busy) = (Instant::now(), false);
    loop {
        let pause = (looked + period).saturating_duration_since(Instant::now());
        let first = inbox.recv_timeout(if is_busy { pause.min(QUICK) } else { pause });
        let (mut posts, now, mut messages) = (posts.lock(), Instant::now(), Vec::new());
        // A world is taken out while it acts, so that it can look at the others.
        let with = |posts: &mut BTreeMap<_, _>, key, act: &mut dyn FnMut(&mut Watched, &BTreeMap<_, _>)| {
            if let Some(mut watched) = posts.remove(&key) {
                act(&mut watched, posts);
                posts.insert(key, watched);
            }
        };
        let keys: Vec<_> = posts.keys().copied().collect();
        for event in first.into_iter().chain(inbox.try_iter()) {
            match event {
                Event::End => return,
                Event::Note(key, from, note) => {
                    let mut note = Some(note);
                    with(&mut posts, key, &mut |it, others| it.hear(from, note.take(), now, others));
                }
                Event::Status(mut known, reply) => keys.iter().for_each(|&key| {
                    with(&mut posts, key, &mut |it, others| {
                        if !known.contains(&it.id) {
                            known.push(it.id);
                            let question = it.survey(others, |surveys, rank| surveys.start(false, now, rank));
                            it.replies.insert(question, reply.clone());
                        }
                    })
                }),
            }
        }
        let is_due = now >= looked + period;
        (looked, is_busy) = (if is_due { now } else { looked }, false);
        let mut failures = Vec::new();
        for key in keys {
            with(&mut posts, key, &mut |it, others| {
                if is_due {
                    messages.extend(it.look(now, others));
                }
                messages.extend(it.advance(key, now, others));
                failures.extend(it.judge().map(|error| (it.health.clone(), error)));
                is_busy |= !it.surveys.is_idle() || !it.partings.is_empty();
            });
        }
        // Both can block, and a rank that leaves needs the lock.
        drop(posts);
        failures.into_iter().for_each(|(health, error)| health.fail(error));
        messages.iter().for_each(|message| tell(message));
    }
}

/// A rank as its surveys see it.
struct Voice<'a> {
    id: u64,
    mesh: &'a Mesh,
    health: &'a Health,
    told: &'a mut Option<Instant>,
    others: &'a BTreeMap<u64, Watched>,
}

impl Surveyed for Voice<'_> {
    fn send(&mut self, to: Rank, note: Note) {
        _ = self.mesh.send(to, CHANNEL, &encode(&note), None);
    }

    fn has_left(&self, rank: Rank) -> bool {
        self.mesh.gone(rank).is_some()
    }

    fn answer(&mut self, question: Question) -> Census {
        let (activity, calls) = (self.health.activity(), if question.of_stall { 1 } else { RECENT });
        if question.of_stall {
            *self.told = Some(Instant::now());
        }
        let elsewhere = self.others.values().filter(|other| other.id != self.id).find_map(|other| {
            let (mut waits, size) = (other.health.activity().waits(), other.mesh.table().len());
            waits.retain(|wait| !matches!(wait.need, Need::Step(..)));
            let wait = waits.iter().find(|wait| wait.need != Need::Unknown).or(waits.first())?;
            Some(format!("{}, in another world, of {size} ranks", wait.what))
        });
        let state = State {
            waits: activity.waits(),
            accounts: activity.journals().iter().map(|journal| journal.account(calls)).collect(),
            elsewhere,
            failure: self.health.check().err().map(|error| error.to_string()),
        };
        let waited = [false, true]
            .into_iter()
            .find_map(|or_idle| activity.beginnings(or_idle).iter().map(Instant::elapsed).max());
        Census::of(self.mesh.card().rank, Some(state), waited.unwrap_or_default())
    }
}

impl Watched {
    fn survey<T>(&mut self, others: &BTreeMap<u64, Self>, act: impl FnOnce(&mut Surveys, &mut Voice) -> T) -> T {
        let Self { id, mesh, health, told, surveys, .. } = self;
        act(surveys, &mut Voice { id: *id, mesh, health, told, others })
    }

    fn hear(&mut self, from: Rank, note: Option<Note>, now: Instant, others: &BTreeMap<u64, Self>) {
        if self.surveys.is_back(from) {
            self.told = None;
        }
        match note {
            Some(Note::Parting(id, collectives, pair)) => self.partings.push((from, id, collectives, pair)),
            Some(note) => self.survey(others, |surveys, rank| surveys.hear(from, note, now, rank)),
            None => {}
        }
    }

    /// Starts a survey if a wait is overdue. Gives the news that a stall is over.
    fn look(&mut self, now: Instant, others: &BTreeMap<u64, Self>) -> Option<String> {
        self.health.sample_kernels();
        let beginnings = self.health.activity().beginnings(true);
        let age = |since: &Instant| now.saturating_duration_since(*since);
        if self.health.activity().beginnings(false).iter().any(|since| age(since) > QUICK) {
            // Only a link shows that a peer has left, or brings its parting.
            for wait in self.health.activity().waits() {
                if let Need::Call(_, peer, ..) = wait.need {
                    _ = (peer != self.mesh.card().rank).then(|| self.mesh.route(peer));
                }
            }
        }
        // A wait that was young at the last report may have been healthy then.
        let is_news = |since: Instant| {
            self.told
                .is_none_or(|told| age(&told) >= self.limit && told.saturating_duration_since(since) < self.limit / 2)
        };
        let overdue = beginnings.iter().filter(|since| age(since) >= self.limit && is_news(**since)).min();
        let was_suspected = std::mem::replace(&mut self.suspected, overdue.is_some());
        let lasts = self.stall.is_some_and(|(since, _)| beginnings.contains(&since)) && self.surveys.is_idle();
        let is_due = |sequel: &&Sequel| lasts && self.told == Some(sequel.asked) && age(&sequel.asked) >= sequel.pause;
        let next = match overdue.filter(|_| was_suspected) {
            Some(&since) => {
                self.stall = Some((since, false));
                Some((self.limit, None))
            }
            None => self.sequel.as_ref().filter(is_due).map(|it| (it.pause.saturating_mul(2), it.outlines)),
        };
        if let Some((pause, outlines)) = next {
            let before = self.told;
            self.survey(others, |surveys, rank| surveys.start(true, now, rank));
            self.sequel = self.told.filter(|_| self.told != before).map(|asked| Sequel { asked, pause, outlines });
        }
        let (since, printed) = self.stall.take_if(|(since, _)| !beginnings.contains(since))?;
        let (me, seconds) = (self.mesh.card(), age(&since).as_secs_f64());
        (printed && self.health.check().is_ok()).then(|| format!("the stall of {me} is over after {seconds:.1} s"))
    }

    /// Moves the surveys on. Gives the report on a stall, once it is complete.
    fn advance(&mut self, key: u64, now: Instant, others: &BTreeMap<u64, Self>) -> Option<String> {
        let mut report = None;
        for (question, census) in self.survey(others, |surveys, rank| surveys.advance(now, rank)) {
            let cards = self.mesh.table();
            let place = |rank: Rank| format!("{}, pid {}", cards[rank.index()].host, cards[rank.index()].pid);
            let status = Status::new(&census, cards.len(), question.of_stall, place);
            if let Some(reply) = self.replies.remove(&question) {
                _ = reply.send((key, self.id, status));
            } else if status.groups.iter().any(|group| group.seconds >= self.limit.as_secs_f64() / 2.0) {
                self.stall.iter_mut().for_each(|(_, printed)| *printed = true);
                report = self.sequel.as_mut().is_none_or(|sequel| sequel.is_news(&status)).then(|| status.stall());
            }
        }
        report
    }

    /// The failure that a call is, if a peer has parted without meeting it.
    fn judge(&mut self) -> Option<Error> {
        if self.partings.is_empty() {
            return None;
        }
        let journals = self.health.activity().journals();
        let journal = |id| journals.iter().find(|journal| journal.id() == id);
        self.partings.retain(|&(_, id, ..)| journal(id).is_some() && self.health.check().is_ok());
        self.partings.iter().find_map(|&(peer, id, collectives, pair)| {
            let (call, peer) = (journal(id)?.unmet(peer, collectives, pair)?, &self.mesh.table()[peer.index()]);
            Some(Error::Remote(format!(
                "{peer} destroyed the communicator before {call}: make the same calls on all ranks"
            )))
        })
    }
}
