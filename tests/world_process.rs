//! Worlds of processes, for what death, `fork` and the environment do. Each test starts copies of itself as ranks.

#[path = "common/ranks.rs"]
mod ranks;
#[path = "common/time.rs"]
mod time;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use farside::bootstrap::{Job, UniqueId};
use farside::transport::{Atomic, Rmw, Width};
use farside::world::{Health, Heap, Place, Region, World};
use farside::{Error, Rank, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};
use time::with_enough_time;

fn is_copy() -> bool {
    std::env::var_os("COPY").is_some()
}

/// A command that runs the current test again, behind `wrapper`.
fn copy(wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.envs([("COPY", "1"), ("NCCL_SOCKET_IFNAME", "lo"), ("FARSIDE_BOOTSTRAP_TIMEOUT", "60")]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// A copy, whose lines on standard error the test reads.
struct Process(Child, std::io::Lines<BufReader<std::process::ChildStderr>>);

impl Process {
    fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        Self(child, lines)
    }

    fn rank(id: &UniqueId, rank: usize, size: usize, node: usize) -> Self {
        let job = [
            ("ID", id.to_string()),
            ("RANK", rank.to_string()),
            ("SIZE", size.to_string()),
            ("HOST_ID", format!("node{node}")),
        ];
        Self::start(copy(&[]).envs(job.map(|(name, value)| (format!("FARSIDE_{name}"), value))))
    }

    fn job(nodes: &[usize]) -> Vec<Self> {
        let id = UniqueId::local().unwrap();
        nodes.iter().enumerate().map(|(rank, &node)| Self::rank(&id, rank, nodes.len(), node)).collect()
    }

    fn line(&mut self) -> String {
        self.1.find(|line| !matches!(line.as_deref(), Ok(""))).unwrap_or(Ok(String::new())).unwrap()
    }

    fn succeeds(mut self) {
        let said: Vec<_> = self.1.by_ref().collect();
        assert!(self.0.wait().unwrap().success(), "{said:?}");
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn join() -> Result<World> {
    let job = Job::from_launcher()?;
    World::join(&job.id, job.rank, job.size, Place::Host, Health::new())
}

fn failure(world: &World) -> Error {
    world.health().wait_until(|| false).unwrap_err()
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    Health::new().wait_until(|| holds() || start.elapsed().as_secs() > 100).unwrap();
    holds()
}

#[test]
fn a_killed_rank_is_named_on_every_survivor_and_they_go_on() {
    if is_copy() {
        let world = join().unwrap();
        eprintln!("joined");
        eprintln!("{}", failure(&world));
        let survivors: Vec<_> = Rank::all(world.size()).skip(1).collect();
        let rest = world.derive(&survivors, Place::Host, Health::new()).unwrap();
        return assert_eq!(rest.team().all_gather(world.rank()), Ok(survivors));
    }
    let mut job = Process::job(&[0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 5, 5]);
    job.iter_mut().for_each(|rank| assert_eq!(rank.line(), "joined"));
    let expected = format!("rank 0 (node0, pid {}) exited", job.remove(0).0.id());
    job.iter_mut().for_each(|rank| assert_eq!(rank.line(), expected));
    job.into_iter().for_each(Process::succeeds);
}

/// The first exchange links ranks 1 to 8 to rank 0, and the rest to rank 8.
#[test]
fn idle_ranks_hear_of_a_death_after_those_between_them_have_left() {
    if is_copy() {
        let world = join().unwrap();
        world.team().agree(Ok(())).unwrap();
        world.health().on_failure(|error| eprintln!("{error}"));
        eprintln!("joined");
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    for (waves, victim) in [([&[0][..], &[]], 10), ([&[0, 2, 3, 7, 8], &[1, 9]], 4)] {
        // A rank that leaves waits only so long for the others to close the gap.
        with_enough_time(|factor| {
            let mut job: Vec<_> = Process::job(&[0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]).into_iter().map(Some).collect();
            job.iter_mut().flatten().for_each(|rank| assert_eq!(rank.line(), "joined"));
            for wave in waves {
                let mut leaving: Vec<_> = wave.iter().map(|&rank| job[rank].take().unwrap()).collect();
                leaving.iter_mut().for_each(|rank| drop(rank.0.stdin.take()));
                leaving.into_iter().for_each(Process::succeeds);
            }
            std::thread::sleep(Duration::from_millis(200 * (factor - 1)));
            let expected = format!("pid {}) exited", job[victim].take().unwrap().0.id());
            for mut rank in job.into_iter().flatten() {
                let (input, (heard, hearing)) = (rank.0.stdin.take(), std::sync::mpsc::channel::<()>());
                std::thread::spawn(move || drop((hearing.recv_timeout(Duration::from_secs(2 * factor)), input)));
                assert!(rank.line().ends_with(&expected));
                drop(heard);
            }
        });
    }
}

/// Rank 0 is at the root of both trees, and rank 8 heads the rest of the first exchange.
#[test]
fn stopped_ranks_do_not_hold_up_the_news_of_a_death() {
    if is_copy() {
        let world = join().unwrap();
        world.team().agree(Ok(())).unwrap();
        eprintln!("joined");
        return eprintln!("{}", failure(&world));
    }
    let alone = Vec::from_iter((0..14).filter(|rank| ![2, 3, 11].contains(rank)));
    for (stopped, victim) in [(&[0][..], 3), (&[8], 10), (&[0, 1, 4, 6, 8, 9, 12], 3), (&alone, 3)] {
        with_enough_time(|factor| {
            let mut job = Process::job(&Vec::from_iter(0..14));
            job.iter_mut().for_each(|rank| assert_eq!(rank.line(), "joined"));
            std::thread::sleep(Duration::from_millis(100 * factor));
            stopped.iter().for_each(|&rank| job[rank].signal(Signal::SIGSTOP));
            job[victim].signal(Signal::SIGKILL);
            let running = |rank: &usize| *rank != victim && !stopped.contains(rank);
            let start = Instant::now();
            for rank in (0..14).filter(running) {
                while job[rank].0.try_wait().unwrap().is_none() {
                    assert!(start.elapsed().as_secs() < 3 * factor, "rank {rank} has not heard, past {stopped:?}");
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            stopped.iter().for_each(|&rank| job[rank].signal(Signal::SIGCONT));
            let expected = format!("pid {}) exited", job.remove(victim).0.id());
            job.iter_mut().for_each(|rank| assert!(rank.line().ends_with(&expected)));
        });
    }
}

#[test]
fn a_rank_killed_during_start_up_is_named() {
    if is_copy() {
        eprintln!("joining");
        return eprintln!("{}", join().unwrap_err());
    }
    with_enough_time(|factor| {
        for victim in [0, 2] {
            let id = UniqueId::local().unwrap();
            let mut job = Vec::from([0, 1, 2].map(|rank| {
                let mut process = Process::rank(&id, rank, 4, rank % 2);
                process.line();
                std::thread::sleep(Duration::from_millis(300 * factor));
                process
            }));
            let expected = format!("rank {victim} (node0, pid {}) exited", job.remove(victim).0.id());
            let mut lines: Vec<_> = job.iter_mut().map(Process::line).collect();
            let mut latecomer = Process::rank(&id, 3, 4, 0);
            latecomer.line();
            lines.push(latecomer.line());
            assert!(lines.iter().all(|line| line.starts_with(&expected)), "{lines:?}");
        }
    });
}

#[test]
fn a_kill_at_any_moment_ends_every_wait() {
    if is_copy() {
        let world = join().unwrap();
        let round = || -> Result<()> {
            let child = world.derive(&[3, 2, 1, 0].map(Rank), Place::Host, Health::new())?;
            let (segment, context) = (child.team().expose(Region::new(&Place::Host, 1 << 20))?, child.context());
            Rank::all(4).try_for_each(|peer| context.put(&segment, peer, 0, &[1; 300_000]))?;
            child.team().agree(context.quiet())
        };
        eprintln!("joined");
        let error = std::iter::repeat_with(round).find_map(Result::err).unwrap();
        assert!(matches!(error, Error::Remote(_)), "{error}");
        return eprintln!("{}", failure(&world));
    }
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..20 {
        let (mut job, victim) = (Process::job(&[0, 0, 1, 1]), random.usize(..4));
        job.iter_mut().for_each(|rank| assert_eq!(rank.line(), "joined"));
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        let expected = format!("rank {victim} (node{}, pid {}) exited", victim / 2, job.remove(victim).0.id());
        job.iter_mut().for_each(|rank| assert_eq!(rank.line(), expected));
    }
}

#[test]
fn a_stopped_rank_holds_its_sender_back_and_then_gets_everything() {
    const PIECES: usize = 256;
    if is_copy() {
        let world = join().unwrap();
        let (segment, context) = (world.team().expose(Region::new(&Place::Host, 1 << 20)).unwrap(), world.context());
        eprintln!("ready");
        if world.rank() == Rank(0) {
            std::io::stdin().read_line(&mut String::new()).unwrap();
            for _ in 0..PIECES {
                context.put(&segment, Rank(1), 8, &vec![1; 1_000_000]).unwrap();
                context.post_atomic(&segment, Rank(1), 0, Atomic::new(Rmw::Add, Width::W64, 1)).unwrap();
            }
            eprintln!("{}", context.atomic(&segment, Rank(1), 0, Atomic::new(Rmw::Load, Width::W64, 0)).unwrap());
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
            assert!(peak.parse::<usize>().unwrap() < 64 << 10, "{peak} KiB");
        }
        return world.team().agree(Ok(())).unwrap();
    }
    let mut job = Process::job(&[0, 1]);
    job.iter_mut().for_each(|rank| assert_eq!(rank.line(), "ready"));
    job[1].signal(Signal::SIGSTOP);
    drop(job[0].0.stdin.take());
    std::thread::sleep(Duration::from_secs(1));
    job[1].signal(Signal::SIGCONT);
    assert_eq!(job[0].line(), PIECES.to_string());
    job.into_iter().for_each(Process::succeeds);
}

#[test]
fn a_forked_child_neither_ends_a_rank_nor_keeps_it_alive() {
    if is_copy() {
        let world = join().unwrap();
        if world.rank() == Rank(0) {
            world.proxy().unwrap();
            // SAFETY: the children drop the world or read, and leave by `_exit`.
            unsafe {
                let ForkResult::Parent { child } = fork().unwrap() else {
                    world.health().fail(Error::Usage("only in the child".into()));
                    drop(world);
                    libc::_exit(0)
                };
                assert_eq!(nix::sys::wait::waitpid(child, None), Ok(nix::sys::wait::WaitStatus::Exited(child, 0)));
                if fork().unwrap().is_child() {
                    _ = nix::unistd::read(std::io::stdin(), &mut [0]);
                    libc::_exit(0)
                }
            }
        }
        eprintln!("{:?}", world.team().all_gather(world.rank().0));
        return eprintln!("{}", failure(&world));
    }
    let mut job = Process::job(&[0, 0, 1]);
    job.iter_mut().for_each(|rank| assert_eq!(rank.line(), "Ok([0, 1, 2])"));
    job[0].signal(Signal::SIGKILL);
    let expected = format!("rank 0 (node0, pid {}) exited", job[0].0.id());
    job[1..].iter_mut().for_each(|rank| assert_eq!(rank.line(), expected));
}

#[test]
fn a_job_makes_many_worlds_and_leaves_nothing() {
    if is_copy() {
        let held = || [count("/proc/self/fd"), count("/proc/self/task")];
        let before = held();
        for _ in 0..50 {
            let world = join().unwrap();
            let child = world.derive(&[2, 1, 0].map(Rank), Place::Host, Health::new()).unwrap();
            Heap::with_size(&child.team(), 1 << 20).unwrap();
            world.health().check().and(child.health().check()).unwrap();
        }
        assert!(eventually(|| held() == before), "{:?} after {before:?}", held());
        return assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:farside"));
    }
    Process::job(&[0, 0, 1]).into_iter().for_each(Process::succeeds);
}

#[test]
fn a_world_of_one_has_no_socket_or_thread_and_an_unused_id_lets_the_process_end() {
    if !is_copy() {
        return Process::start(&mut copy(&[])).succeeds();
    }
    let held = || [count("/proc/self/fd"), count("/proc/self/task")];
    let before = held();
    let worlds = [join().unwrap(), ranks::join(&UniqueId::new().unwrap(), 0, 1, 0).unwrap()];
    assert!(eventually(|| held() == before) && worlds[0].team().all_gather(7) == Ok(vec![7]));
    UniqueId::new().unwrap();
}

#[test]
fn no_rank_is_connected_to_all() {
    if !is_copy() {
        return Process::start(&mut copy(&[])).succeeds();
    }
    let worlds = ranks::world(&Vec::from_iter(0..100), |world| world.team().agree(Ok(world.clone())).unwrap());
    // Six of its own, and both ends of its link in the ring and of those to its parent in each of two trees. Some of
    // these are one link, and some two, if both ends call at once.
    assert!(eventually(|| count("/proc/self/fd") < 14 * worlds.len() + 16), "{}", count("/proc/self/fd"));
}

#[test]
fn wrong_settings_name_the_variable() {
    if is_copy() {
        let heap = || Heap::new(&join()?.team());
        return eprintln!("{}", UniqueId::new().and_then(|_| heap()).err().unwrap());
    }
    for (name, value, complaint) in [
        ("NCCL_SOCKET_IFNAME", "nope0", "lo (127.0.0.1)"),
        ("NCCL_SOCKET_FAMILY", "AF_UNIX", "AF_INET6"),
        ("NCCL_COMM_ID", "127.0.0.1", "a port"),
        ("FARSIDE_TRANSPORT", "pigeon", "auto, tcp, verbs or plugin"),
        ("SHMEM_SYMMETRIC_SIZE", "100T", "does not fit"),
        ("ROCSHMEM_HEAP_SIZE", "lots", "a size such as"),
    ] {
        let line = Process::start(copy(&[]).env(name, value)).line();
        assert!(line.contains(name) && line.contains(complaint), "{line}");
    }
}

/// Runs the current test in a network namespace of its own, after `setup`.
fn in_namespace(setup: &str) -> Command {
    let mut command = copy(&["unshare", "-rn", "sh", "-ec", &format!("ip link set lo up; {setup}; exec \"$@\""), "sh"]);
    command.env_remove("NCCL_SOCKET_IFNAME");
    command
}

#[test]
fn one_loopback_address_is_enough() {
    if is_copy() {
        let id = UniqueId::new().unwrap();
        ranks::threads(3, |rank| ranks::join(&id, rank, 3, rank / 2).unwrap().team().agree(Ok(())).unwrap());
        return eprintln!("{id:?}");
    }
    let only_v6 = "ip address del 127.0.0.1/8 dev lo";
    for (setup, fixed, address) in
        [("ip -6 address flush lo", "", "127.0.0.1:"), (only_v6, "", "[::1]:"), (only_v6, "[::1]:29400", "[::1]:29400")]
    {
        let line = Process::start(in_namespace(setup).env("NCCL_COMM_ID", fixed)).line();
        assert!(line.starts_with(&format!("UniqueId({address}")), "{line}");
    }
}

#[test]
fn a_silent_network_is_reported_on_both_sides() {
    if !is_copy() {
        return Process::start(in_namespace("true").env("FARSIDE_HEARTBEAT_TIMEOUT", "6s")).succeeds();
    }
    let worlds = ranks::world(&[0, 1], |world| world.team().agree(Ok(world.clone())).unwrap());
    let segments = ranks::threads(2, |rank| worlds[rank].team().expose(Region::new(&Place::Host, 8)).unwrap());
    assert!(Command::new("ip").args(["link", "set", "lo", "down"]).status().unwrap().success());
    // One side has data under way, the other is idle.
    worlds[0].context().put(&segments[0], Rank(1), 0, &[1]).unwrap();
    for (world, peer) in worlds.iter().zip([1, 0]) {
        assert!(eventually(|| world.health().check().is_err()), "{world:?} has not noticed");
        assert!(failure(world).to_string().contains(&format!("cannot reach {}", world.describe(Rank(peer)))));
    }
}
