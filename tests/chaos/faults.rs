//! Jobs of processes that run a random program while a seeded fault strikes one of them.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use farside::bootstrap::UniqueId;
use farside::fault::{self, Point};
use fastrand::Rng;

use crate::held::Held;
use crate::program::Program;
use crate::rig;
use crate::team::Setup;

const STEPS: u64 = 24;
/// The step in which a rank waits for the test.
const IDLE: u64 = STEPS + 1;
/// What a rank's verdict starts with.
const VERDICT: &str = "verdict: ";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// Nothing but the delays that most runs have.
    Calm,
    /// An allocation fails.
    Shortage,
    /// A connection breaks.
    Cut,
    /// The victim is killed at a named point.
    Death,
    /// It is killed wherever it is, some microseconds into a step.
    Kill,
}

/// All that a seed decides.
#[derive(Debug)]
struct Plot {
    seed: u64,
    nodes: Vec<usize>,
    on_gpu: u64,
    fault: Fault,
    victim: usize,
    /// The fault is due in this step, once this many more points have passed.
    step: u64,
    points: i64,
    /// One point in this many has a delay.
    delays: u64,
}

impl Plot {
    fn new(seed: u64) -> Self {
        use Fault::*;
        let mut random = Rng::with_seed(!seed);
        let (count, most) = random.choice([(1, 6), (1, 6), (2, 3), (2, 3), (3, 3), (4, 2), (5, 1), (10, 1)]).unwrap();
        let mut nodes: Vec<_> = (0..count).flat_map(|node| vec![node; random.usize(most.min(2)..=most)]).collect();
        random.shuffle(&mut nodes);
        let on_gpu = if seed % 7 == 6 && nodes.len() <= 6 { random.u64(..) | random.u64(..) } else { 0 };
        let fault = [Calm, Death, Shortage, Kill, Cut, Death][seed as usize % 6];
        let step = if random.usize(..5) == 0 { 0 } else { random.u64(..STEPS) };
        let scale = if fault == Shortage { 3 } else { random.u32(..8) };
        let (victim, points) = (random.usize(..nodes.len()), random.i64(0..1 << scale));
        Self { seed, nodes, on_gpu, fault, victim, step, points, delays: random.choice([u64::MAX, 8, 64]).unwrap() }
    }

    fn is_deadly(&self) -> bool {
        matches!(self.fault, Fault::Death | Fault::Kill)
    }

    /// Starts the ranks and judges what they say.
    fn stage(&self) -> Result<(), String> {
        let (id, folder) = (UniqueId::local().unwrap(), tempfile::tempdir().unwrap());
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
            command.env("CHAOS_RANK", format!("{} {rank} {id}", self.seed)).env("TMPDIR", folder.path());
            command.env("NCCL_SOCKET_IFNAME", "lo").current_dir(folder.path());
            if self.on_gpu != 0 {
                command.envs(rig::environment()).env("RIG_MULTIPROCESSORS", "3");
            }
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            (BufReader::new(child.stderr.take().unwrap()), child, String::new())
        };
        let mut ranks: Vec<_> = (0..self.nodes.len()).map(start).collect();
        // No rank ends before all have spoken, so none is saved from a hang by another's exit.
        for (output, _, said) in &mut ranks {
            while !said.contains(VERDICT) && output.read_line(said).unwrap() > 0 {}
        }
        ranks.iter_mut().for_each(|(_, child, _)| drop(child.stdin.take()));
        let victim = format!("pid {})", ranks[self.victim].1.id());
        let (mut is_right, mut report) = (true, String::new());
        for (rank, (mut output, mut child, mut said)) in ranks.into_iter().enumerate() {
            output.read_to_string(&mut said).unwrap();
            let status = child.wait().unwrap();
            let verdict = said.lines().find_map(|line| line.strip_prefix(VERDICT)).unwrap_or_default();
            let fits = match self.fault {
                Fault::Calm => verdict == "done",
                Fault::Shortage => verdict == "done" || verdict.contains("Cannot allocate memory"),
                Fault::Cut => !verdict.is_empty(),
                Fault::Death | Fault::Kill => verdict.contains(&victim),
            };
            let is_dead = self.is_deadly() && rank == self.victim;
            is_right &= if is_dead { status.signal() == Some(libc::SIGKILL) } else { fits && status.success() };
            report += &format!("rank {rank}, pid {}, {status}: {}\n", child.id(), said.trim());
        }
        // The rig's compiler works in files, and may be killed at that.
        is_right &= self.on_gpu != 0 || std::fs::read_dir(folder.path()).unwrap().count() == 0;
        if is_right { Ok(()) } else { Err(format!("TEST_SEED={} replays {self:?}\n{report}", self.seed)) }
    }

    /// Plays one rank.
    fn act(&'static self, rank: usize, id: &UniqueId) {
        std::thread::spawn(|| {
            let patience = std::env::var("TEST_PATIENCE").map_or(600, |seconds| seconds.parse().unwrap());
            loop {
                let last = STEP.load(Relaxed);
                std::thread::sleep(Duration::from_secs(patience));
                if last == STEP.load(Relaxed) && last != IDLE {
                    eprintln!("stuck in step {last}");
                    std::process::exit(3)
                }
            }
        });
        let (before, barrier) = (Held::now(), Barrier::new(1));
        assert!(fault::inject(move |point| self.strikes(rank, point)), "only a debug build has points for faults");
        let verdict = |text: String| {
            eprintln!("{VERDICT}{text}");
            STEP.store(IDLE, Relaxed);
            std::io::stdin().read_line(&mut String::new()).unwrap();
            STEP.store(IDLE + 1, Relaxed);
        };
        match (Setup { on_gpu: self.on_gpu, ..Setup::host(&self.nodes) }).join(id, rank, &barrier) {
            Err(error) => verdict(error.to_string()),
            Ok(member) => {
                let mut program = Program::new(&member, self.seed, false);
                let outcome = (0..STEPS).try_for_each(|step| {
                    STEP.store(step, Relaxed);
                    program.step(step)
                });
                if self.is_deadly() && rank == self.victim {
                    die();
                }
                let outcome = outcome.and_then(|()| program.gather()).inspect_err(|error| program.abort(error));
                STEP.store(STEPS, Relaxed);
                // A victim that got past the first step has seen every rank join.
                if self.is_deadly() && self.step > 0 {
                    program.shrink(self.victim).unwrap();
                }
                verdict(outcome.map_or_else(|error| error.to_string(), |()| "done".into()));
            }
        }
        // A driver keeps threads and memory of its own.
        if self.on_gpu >> rank & 1 == 0 {
            before.await_return();
        }
    }

    fn strikes(&self, rank: usize, point: Point) -> bool {
        static PASSED: AtomicI64 = AtomicI64::new(0);
        static ALL: AtomicU64 = AtomicU64::new(0);
        // Before the rendezvous knows a rank, its death is like a late start, and the time limit reports it.
        static IS_KNOWN: AtomicBool = AtomicBool::new(false);
        let mut random = Rng::with_seed(self.seed << 40 ^ (rank as u64) << 32 ^ ALL.fetch_add(1, Relaxed));
        if random.u64(..self.delays) == 0 {
            std::thread::sleep(Duration::from_micros(random.u64(..1000)));
        }
        IS_KNOWN.fetch_or(point == Point::Welcome, Relaxed);
        let counts = match self.fault {
            Fault::Calm => false,
            Fault::Shortage => point == Point::Allocation,
            Fault::Cut => point == Point::Frame,
            Fault::Death | Fault::Kill => true,
        };
        let is_armed =
            rank == self.victim && IS_KNOWN.load(Relaxed) && (self.step..STEPS).contains(&STEP.load(Relaxed));
        let is_due = counts && is_armed && PASSED.fetch_add(1, Relaxed) == self.points;
        match self.fault {
            Fault::Death if is_due => die(),
            Fault::Kill if is_due => drop(std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(random.u64(..2000)));
                die()
            })),
            _ => return is_due,
        }
        false
    }
}

/// The step that this rank is in.
static STEP: AtomicU64 = AtomicU64::new(0);

fn die() -> ! {
    _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    unreachable!()
}

/// Runs these seeds, or those that `TEST_SEED` gives as `17` or `0..500`.
fn run(seeds: impl Iterator<Item = u64>) {
    if let Ok(part) = std::env::var("CHAOS_RANK") {
        let [seed, rank, id] = part.split(' ').collect::<Vec<_>>()[..] else { panic!("{part}") };
        return Box::leak(Box::new(Plot::new(seed.parse().unwrap()))).act(rank.parse().unwrap(), &id.parse().unwrap());
    }
    let seeds: Vec<_> = match std::env::var("TEST_SEED").as_deref().map(|text| (text, text.split_once(".."))) {
        Ok((_, Some((first, end)))) => (first.parse().unwrap()..end.parse().unwrap()).collect(),
        Ok((seed, None)) => vec![seed.parse().unwrap()],
        Err(_) => seeds.collect(),
    };
    println!("{} seeds", seeds.len());
    let stage = |seed| Plot::new(seed).stage().inspect_err(|report| eprintln!("{report}")).is_err();
    let failed: Vec<_> = seeds.into_iter().filter(|&seed| stage(seed)).take(8).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

#[test]
fn random_programs_stay_right_or_name_their_fault() {
    run(0..24);
}

#[test]
#[ignore = "takes a minute"]
fn kills_give_no_hang_no_wrong_result_and_leave_nothing() {
    let kills = std::env::var("TEST_KILLS").map_or(100, |count| count.parse().unwrap());
    run((24..).filter(|&seed| Plot::new(seed).is_deadly()).take(kills));
}
