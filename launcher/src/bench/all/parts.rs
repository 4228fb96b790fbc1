//! Which parts can run on this machine, and the jobs of each.

use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;
use farside::gpu::{self, Info, Vendor};
use farside::transport::Offers;
use farside::world::Place;
use farside::{Error, Result, settings};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::cases::{START_UP, cases};
use super::programs::{Build, Peers, open_mpi_settings, open_mpi_tool, write_sources};
use super::results::{Face, Memory, Part, Results, Transport};
use super::runner::Runner;
use super::turns::{Contender, Heat, Role};
use super::{Arguments, chooses, sweeps};
use crate::bench::name;
use crate::run::cores;
use crate::tree;

/// The most ranks on GPUs, unless others are asked for.
pub const MOST_ON_GPUS: usize = 8;
/// The largest buffer that a kernel's one block is given.
const LARGEST_IN_KERNELS: usize = 1 << 20;

/// A program by its role, and its path or why there is none.
struct Program {
    name: &'static str,
    role: Role,
    path: Result<PathBuf, String>,
}

struct Run<'a> {
    arguments: &'a Arguments,
    runner: Runner,
    peers: Peers,
    gpus: Vec<&'static Info>,
    results: Results,
}

/// Runs the chosen parts, and saves the results after each.
pub fn run(arguments: &Arguments, folder: &Path, farside: PathBuf) -> Result<Results> {
    let runtime = if chooses(&arguments.memory, Memory::Gpu) { gpu::runtime()? } else { None };
    let gpus = Vec::from_iter(runtime.iter().flat_map(|runtime| runtime.infos()));
    let (peers, mut results) = (arguments.peers.find(gpus.first().map(|gpu| gpu.vendor))?, Results::default());
    let parts = possible(arguments, !gpus.is_empty(), &mut results)?;
    arguments.save(&results)?;
    write_sources(folder)?;
    // The compiler works while NCCL's calls are timed, which come first.
    let mut kernels = Vec::new();
    if parts.iter().any(|part| part.face == Face::Rocshmem) {
        let build = |peer| Build::kernels(folder, arguments.peers.compiler.as_deref(), gpus[0], peer);
        kernels.push(build(None)?);
        kernels.extend(
            peers
                .nvshmem
                .as_deref()
                .ok()
                .filter(|_| gpus[0].vendor == Vendor::Nvidia)
                .map(|root| build(Some(root)))
                .transpose()?,
        );
    }
    // The host's faces share their peers' and floors' jobs.
    let mut stages = Vec::from_iter(
        parts.chunk_by(|a, b| b.memory == Memory::Host && (a.memory, a.transport) == (b.memory, b.transport)),
    );
    stages.sort_by_key(|stage| (stage[0].memory, stage[0].memory == Memory::Gpu && stage[0].face != Face::Nccl));
    let runner = Runner::new(folder.into(), farside, arguments.timeout, stages.len());
    let mut run = Run { arguments, runner, peers, gpus, results };
    for stage in stages {
        let part = stage[0];
        run.runner.stage(Vec::from_iter(stage.iter().map(Part::to_string)).join("; "));
        if !run.results.rows.iter().any(|row| row.part.memory == part.memory) {
            let about = run.about(part.memory);
            run.results.about.retain(|line| *line != about);
            run.results.about.push(about);
        }
        match (part.memory, part.face) {
            (Memory::Gpu, Face::Nccl) => sweeps::run(arguments, part, &run.peers.nccl, &run.runner, &mut run.results),
            _ => run.take_turns(stage, &mut kernels)?,
        }
        arguments.save(&run.results)?;
    }
    Ok(run.results)
}

/// The chosen parts that this machine can run. The others are noted.
fn possible(arguments: &Arguments, has_gpu: bool, results: &mut Results) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for (memory, own) in [(Memory::Gpu, Face::Rocshmem), (Memory::Host, Face::Openshmem)] {
        for &transport in Transport::value_variants() {
            parts.extend([Face::Nccl, own, Face::Rust].map(|face| Part { memory, transport, face }));
        }
    }
    parts.retain(|&part| arguments.wants(part));
    if parts.is_empty() {
        return Err(Error::Usage("rocshmem is for GPUs and openshmem for the host: change --faces or --memory".into()));
    }
    let mut without = |what: &dyn std::fmt::Display, why: &str, absent: &dyn Fn(&Part) -> bool| {
        let gone = Vec::from_iter(parts.extract_if(.., |part| absent(part)));
        if !gone.is_empty() {
            results.skip(&gone, what, why);
        }
    };
    let offers = Offers::find(settings::Transport::Auto, &Place::Host)?;
    for (transport, (_, found)) in [Transport::Plugin, Transport::Verbs, Transport::Tcp].into_iter().zip(offers.list())
    {
        found.err().inspect(|why| without(&transport, why, &|part| part.transport == transport));
    }
    if !has_gpu && chooses(&arguments.memory, Memory::Gpu) {
        without(&Memory::Gpu, gpu::why_absent(), &|part| part.memory == Memory::Gpu);
    }
    Ok(parts)
}

impl Run<'_> {
    fn about(&self, memory: Memory) -> String {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).map(|pair| pair.1);
        let hardware = match (memory, &self.gpus[..]) {
            (Memory::Gpu, [gpu]) => format!("one {}, shared by all ranks, so no link is measured", gpu.name),
            (Memory::Gpu, gpus) => format!("{} of {}", gpus.len(), gpus[0].name),
            _ => format!("{} cores of {}", cores::allowed().len(), cpu.unwrap_or(std::env::consts::ARCH)),
        };
        let peers: String = self.peers.versions(memory).iter().map(|peer| format!("; {peer}")).collect();
        format!("{memory}: {hardware}{peers}")
    }

    /// Builds the programs of a stage: farside's, the peers' and the floor.
    fn programs(&self, stage: &[Part], kernels: &mut [Build]) -> Result<Vec<Program>> {
        use Transport::*;
        const ALL: &[Transport] = &[Mapped, Tcp, Verbs, Plugin];
        self.runner.show("compiling".into());
        let (folder, oshcc) = (&self.runner.folder, tree::root()?.join("bin/oshcc"));
        let build = |name: &str, compiler: &Path, source: &str, flags: &[&str]| {
            let source = folder.join(source).display().to_string();
            let flags = [&["-O2", &source], flags].concat();
            Some(folder.join(name))
                .filter(|path| path.exists())
                .map_or_else(|| Build::start(folder, name, compiler, &flags).finish(), Ok)
        };
        let theirs = |compiler, source| {
            let compiler = open_mpi_tool(self.peers.open_mpi.as_ref().map_err(String::clone)?, compiler);
            build(&format!("open-mpi-{source}"), &compiler, &format!("{source}.c"), &["-DMPI"])
        };
        let floor = |name: &str| {
            build(name, "cc".as_ref(), &format!("{name}.c"), &["-O3", "-march=native"])
                .or_else(|_| build(name, "cc".as_ref(), &format!("{name}.c"), &["-O3"]))
        };
        let (mut programs, has) = (Vec::new(), |face| stage.iter().any(|part| part.face == face));
        let mut add = |name, role, transports: &'static [Transport], path: &mut dyn FnMut() -> _| {
            if transports.contains(&stage[0].transport) {
                programs.push(Program { name, role, path: path() });
            }
        };
        if has(Face::Rust) {
            add("farside's Rust", Role::Ours(Face::Rust), ALL, &mut || Ok(self.runner.farside.clone()));
        }
        if has(Face::Rocshmem) {
            add("farside's rocSHMEM", Role::Ours(Face::Rocshmem), ALL, &mut || kernels[0].finish());
            add("the GPU's floor", Role::Floor, &[Mapped], &mut || kernels[0].finish());
            let absent = self.peers.nvshmem.clone().and(Err("it needs an NVIDIA GPU".into()));
            add("NVSHMEM", Role::Peer(Face::Rocshmem), &[Mapped], &mut || {
                kernels.get_mut(1).map_or(absent.clone(), Build::finish)
            });
        }
        if stage[0].memory == Memory::Host {
            if has(Face::Openshmem) {
                add("farside's OpenSHMEM", Role::Ours(Face::Openshmem), ALL, &mut || {
                    build("shmem", &oshcc, "shmem.c", &[])
                });
            }
            if has(Face::Openshmem) || has(Face::Rust) {
                add("OSHMEM", Role::Peer(Face::Openshmem), &[Mapped, Tcp, Verbs], &mut || theirs("oshcc", "shmem"));
            }
            if has(Face::Nccl) {
                add("farside's NCCL", Role::Ours(Face::Nccl), ALL, &mut || {
                    build("nccl", &oshcc, "nccl.c", &["-lnccl"])
                });
            }
            add("MPI", Role::Peer(Face::Nccl), &[Mapped, Tcp, Verbs], &mut || theirs("mpicc", "nccl"));
            add("the host's floor", Role::Floor, &[Mapped], &mut || floor("floor"));
        }
        add("the socket's floor", Role::Floor, &[Tcp], &mut || floor("floor_tcp"));
        Ok(programs)
    }

    fn take_turns(&mut self, stage: &[Part], kernels: &mut [Build]) -> Result<()> {
        let (arguments, Part { memory, transport, face }) = (self.arguments, stage[0]);
        let programs = self.programs(stage, kernels)?;
        for program in &programs {
            match (&program.path, program.role) {
                (Err(why), Role::Ours(face)) => {
                    let part = Part { face, ..stage[0] };
                    self.results.skip(&[part], part, why);
                }
                (Err(why), _) => self.results.lack(program.name, why),
                _ => {}
            }
        }
        let (cores, on_host) = (cores::allowed(), memory == Memory::Host);
        // Each is a number of ranks, and of cores.
        let shapes = match (memory, transport, face) {
            _ if !arguments.ranks.is_empty() => {
                Vec::from_iter(arguments.ranks.iter().map(|&ranks| (ranks, cores.len())))
            }
            (Memory::Gpu, Transport::Mapped, Face::Rocshmem) => vec![(2, cores.len()), (MOST_ON_GPUS, cores.len())],
            (Memory::Host, Transport::Mapped, _) if cores.len() >= 7 => {
                vec![(2, cores.len()), (7, cores.len()), (4, 2)]
            }
            (Memory::Host, Transport::Mapped, _) => vec![(2, cores.len()), (4, cores.len().min(2))],
            _ => vec![(2, cores.len())],
        };
        let own = sched_getaffinity(Pid::from_raw(0)).map_err(Error::cannot("find this process's cores"))?;
        for (ranks, share) in shapes {
            let largest = if on_host { arguments.largest } else { arguments.largest.min(LARGEST_IN_KERNELS) };
            let mut cases = cases(ranks, arguments.seed, largest);
            cases.retain(|case| chooses(&arguments.calls, case.call.name));
            cases.retain(|case| on_host || ranks == 2 || !case.call.is_paired() || !arguments.calls.is_empty());
            let (crowded, turns) = (on_host && ranks > share, arguments.turns.unwrap_or(if on_host { 5 } else { 1 }));
            let start_up = on_host && transport == Transport::Mapped && chooses(&arguments.calls, START_UP);
            let heat = Heat { memory, transport, ranks, crowded, cases, start_up, turns };
            let launcher =
                Launcher { heat: &heat, farside: &self.runner.farside, peers: &self.peers, gpus: self.gpus.len() };
            let runs = |program: &&Program| program.role != Role::Floor || (ranks == 2 && share > 1);
            let contender = |program: &Program| {
                let (name, role, path) = (program.name, program.role, program.path.clone().ok()?);
                Some(Contender { name, role, command: Box::new(move || launcher.command(role, &path)) })
            };
            let contenders = Vec::from_iter(programs.iter().filter(runs).filter_map(contender));
            if contenders.iter().any(|contender| matches!(contender.role, Role::Ours(_))) {
                // The jobs inherit these cores.
                let mut set = if share < cores.len() { CpuSet::new() } else { own };
                cores.iter().take(share).for_each(|core| _ = set.set(core[0]));
                sched_setaffinity(Pid::from_raw(0), &set).map_err(Error::cannot("choose the jobs' cores"))?;
                heat.run(&contenders, &self.runner, &mut self.results);
            }
        }
        sched_setaffinity(Pid::from_raw(0), &own).map_err(Error::cannot("take back this process's cores"))
    }
}

/// Starts a heat's programs.
#[derive(Clone, Copy)]
struct Launcher<'a> {
    heat: &'a Heat,
    farside: &'a Path,
    peers: &'a Peers,
    gpus: usize,
}

impl Launcher<'_> {
    fn command(&self, role: Role, program: &Path) -> Command {
        let &Heat { memory, transport, ranks, crowded, .. } = self.heat;
        match (role, memory, &self.peers.open_mpi) {
            (Role::Floor, ..) if memory == Memory::Host || transport == Transport::Tcp => Command::new(program),
            (Role::Peer(face), Memory::Host, Ok(folder)) => {
                let mut command =
                    Command::new(open_mpi_tool(folder, if face == Face::Nccl { "mpirun" } else { "oshrun" }));
                command.envs(open_mpi_settings(transport)).args(["-n", &ranks.to_string(), "--oversubscribe"]);
                if crowded {
                    command.args(["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]);
                }
                command.arg(program);
                command
            }
            _ => {
                let mut command = farside(self.farside, transport);
                command.args(["run", "--mps=never", "-n", &ranks.to_string()]).arg(program);
                command.args(["bench", "rust-rank"].iter().filter(|_| role == Role::Ours(Face::Rust)));
                command.envs((role == Role::Floor).then_some(("BARE", "1")));
                if memory == Memory::Host {
                    command.env("FARSIDE_GPU", "none");
                } else {
                    command.env("FARSIDE_HEAP_SIZE", "32M").env("NVSHMEM_REMOTE_TRANSPORT", "none");
                    // NVSHMEM lets PEs share a GPU only if their shares add up to all of it at most.
                    let share = (100 / ranks.div_ceil(self.gpus)).max(1);
                    command.env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", share.to_string());
                }
                command
            }
        }
    }
}

/// This command, with its ranks kept to `transport`.
pub fn farside(path: &Path, transport: Transport) -> Command {
    let mut command = Command::new(path);
    command.env("FARSIDE_TRANSPORT", if transport == Transport::Mapped { "auto".into() } else { name(transport) });
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command
}
