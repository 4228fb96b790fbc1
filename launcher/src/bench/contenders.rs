//! The communicators that take turns in the benchmark, the environment in which each is made, and their turns.

use std::ffi::OsStr;
use std::time::Instant;

use farside::world::Team;
use farside::{Rank, Result};

use super::case::{Collective, Mode, Needs};
use super::measure::Trial;
use super::nccl::{Communicator, Library};
use super::options::Arguments;
use super::report::{OURS, PEER};
use crate::say;

/// NCCL refuses ranks that share a GPU without the first, and hangs unless all their blocks fit on it.
/// With 8 of them its first plain launch can also hang, unless it has sized its stack at start-up.
/// For sends and receives it would round its blocks up to a power of two.
const SHARING: [&str; 4] =
    ["NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_MAX_CTAS", "NCCL_SET_STACK_SIZE", "NCCL_MAX_P2P_NCHANNELS"];

const HOST_ID: &str = "NCCL_HOSTID";

/// One column of the table.
pub struct Contender<'a> {
    pub name: String,
    library: &'a Library,
    variables: &'a [(String, String)],
    communicators: Vec<Communicator<'a>>,
}

/// Makes every variable that will change exist, so that later changes never move the table of
/// variables under another thread. Both libraries take a blank one as unset. Call it before any
/// thread is started.
pub fn prepare_environment(arguments: &Arguments) {
    for name in arguments.variant.iter().flatten().map(|(name, _)| &**name).chain(SHARING) {
        set_default(name, "");
    }
    // All ranks are on this node.
    set_default("NCCL_SOCKET_IFNAME", "lo");
    let run = arguments.runs()[arguments.run];
    if run.nodes > 1 {
        set_default(HOST_ID, "");
        set_default("NCCL_IB_DISABLE", "1");
    }
    if run.communicators > 1 {
        // Under MPS a process has only two queues, in which one stream's kernels would wait for another's.
        set_default("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    }
}

/// Makes later communicators take this rank to be on the given node.
pub fn pass_for_node(node: usize) {
    set(HOST_ID, format!("node{node}").as_ref());
}

/// Lets `users` communicators share a GPU, unless the user has said how. Returns how many blocks each may use.
pub fn share_gpu(users: usize, multiprocessors: usize) -> usize {
    let blocks = || std::env::var(SHARING[1]).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(multiprocessors);
    if users > 1 {
        set_default(SHARING[0], "1");
        set_default(SHARING[2], "1");
        set_default(SHARING[1], &(multiprocessors.min(128) / users).max(1).to_string());
        set_default(SHARING[3], &(1 << blocks().max(1).ilog2()).to_string());
    }
    blocks()
}

fn set_default(name: &str, value: &str) {
    if std::env::var_os(name).is_none_or(|old| old.is_empty()) {
        set(name, value.as_ref());
    }
}

fn set(name: &str, value: &OsStr) {
    // SAFETY: either there is one thread or the variable exists, and then the C library only
    // swaps one pointer and frees nothing.
    unsafe { std::env::set_var(name, value) }
}

/// Makes so many communicators for each of farside, the peer and the variants. Collective.
pub fn join<'a>(
    arguments: &'a Arguments,
    team: &Team,
    communicators: usize,
    ours: &'a Library,
    peer: Option<&'a Library>,
) -> Result<Vec<Contender<'a>>> {
    let plain = [Some((OURS, ours)), peer.map(|peer| (PEER, peer))].into_iter().flatten();
    let plain = plain.map(|(name, library)| (name.to_owned(), library, &[][..]));
    let variants =
        arguments.variant.iter().zip(1..).map(|(variables, number)| (format!("variant{number}"), ours, &variables[..]));
    let join = |(name, library, variables): (String, &'a Library, &'a [(String, String)])| {
        let start = Instant::now();
        let communicators = with(variables, || (0..communicators).map(|_| library.join(team)).collect::<Result<_>>())?;
        if team.rank() == Rank(0) {
            let variables: String = variables.iter().map(|(name, value)| format!(" {name}={value}")).collect();
            let (path, version, time) = (&library.path, library.version()?, start.elapsed());
            say(format_args!("  {name}:{variables} {path}, ABI {version}, joined in {} ms", time.as_millis()))?;
        }
        Ok(Contender { name, library, variables, communicators })
    };
    plain.chain(variants).map(join).collect()
}

/// Does `work` with the variables set.
fn with<T>(variables: &[(String, String)], work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = variables.iter().map(|(name, _)| (name, std::env::var_os(name).unwrap_or_default())).collect();
    variables.iter().for_each(|(name, value)| set(name, value.as_ref()));
    let outcome = work();
    before.iter().for_each(|(name, value)| set(name, value));
    outcome
}

impl<'a> Contender<'a> {
    /// Checks and times a case: the seconds of each repetition, and how many bytes were wrong.
    ///
    /// # Safety
    /// The trial's bench was made for `needs`, which cover the case, and they are the same each time.
    pub unsafe fn try_out(&self, trial: &Trial, team: &Team, needs: &Needs) -> Result<(Vec<f64>, u64)> {
        let Trial { case, bench, .. } = trial;
        if case.collective.joins() {
            // SAFETY: the caller's promise.
            return unsafe { self.try_joining(trial, team) };
        }
        let buffers = |communicator: &Communicator| match case.mode {
            Mode::Window => communicator.windows(needs.window_room),
            _ => Ok(bench.buffers()),
        };
        let buffers = self.communicators.iter().map(buffers).collect::<Result<Vec<_>>>()?;
        let slots = case.slots(trial.rank, |lane| buffers[lane]);
        let issuer = |(lane, communicator): (_, &Communicator<'a>)| {
            // SAFETY: they are given those slots, in buffers that outlast the sweep.
            Ok((unsafe { communicator.issuer(case) }?, bench.stream(lane)))
        };
        let lanes = self.communicators.iter().enumerate().map(issuer).collect::<Result<Vec<_>>>()?;
        let (parts, group) = (case.parts(), case.twists.group);
        let each = |turn: usize| {
            let mut groups = slots[turn * parts..].chunks(group).zip(&lanes);
            groups.try_for_each(|(slots, (issue, stream))| slots.iter().try_for_each(|&slot| issue(slot, *stream)))
        };
        // On host memory, calls run at once only in a group.
        let is_grouped = group > 1 || parts > 1 && bench.stream(0).0.is_null();
        let calls = |turn| if is_grouped { self.library.group(|| each(turn)) } else { each(turn) };
        // SAFETY: the caller's promise.
        let result = unsafe { trial.check_and_time(&slots, &calls) }?;
        self.communicators.iter().try_for_each(Communicator::check).map(|()| result)
    }

    /// Times a new communicator once, up to its first result: NCCL connects only when it has to.
    ///
    /// # Safety
    /// As for `try_out`.
    unsafe fn try_joining(&self, trial: &Trial, team: &Team) -> Result<(Vec<f64>, u64)> {
        trial.meeting.barrier()?;
        let start = Instant::now();
        let communicator = with(self.variables, || match trial.case.collective {
            Collective::Split => self.communicators[0].split(),
            _ => self.library.join(team),
        })?;
        let trial = Trial { case: trial.case.as_seen_by(trial.rank), rank: communicator.rank, ..*trial };
        let slots = trial.case.slots(trial.rank, |_| trial.bench.buffers());
        // SAFETY: the caller's promise.
        unsafe {
            trial.check(&slots[..1], true, || communicator.issuer(&trial.case)?(slots[0], trial.bench.stream(0)))
        }?;
        let (wrong, seconds) = (trial.bench.differences()?, start.elapsed().as_secs_f64());
        communicator.check().and_then(|()| trial.meeting.barrier())?;
        communicator.destroy().map(|()| (vec![seconds], wrong))
    }

    pub fn destroy(self) -> Result<()> {
        self.communicators.into_iter().try_for_each(Communicator::destroy)
    }
}
