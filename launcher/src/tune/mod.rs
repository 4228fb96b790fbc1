//! `farside tune`: has the benchmark time each plan on this node, and writes the winners to the tuning table.
//!
//! Each plan is a variant of the benchmark, with a table of its own that asks for it at every size.

mod winners;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use clap::Parser;
use farside::bootstrap::Job;
use farside::collective::cost::{Advice, Fabric};
use farside::collective::tuning::table::{Row, Table};
use farside::collective::{Kind, fabric_of};
use farside::memory::Place;
use farside::world::{Health, World};
use farside::{Error, Rank, Result, gpu, settings};
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::run::{Launch, Placement, rank_count, supervise};
use crate::{bench, say};

/// Sizes go up from this by factors of two.
const SMALLEST: usize = 256;

#[derive(clap::Args)]
pub struct Arguments {
    /// The sizes of communicator to tune for; give those that your jobs have on a node
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "2", value_parser = rank_count)]
    ranks: Vec<usize>,
    /// The largest buffer to time. Larger calls keep the built-in choice
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = largest)]
    largest: usize,
    /// How many batches of calls are timed for each plan and size
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..=1000))]
    repeats: u16,
    /// The table to write; its rows for other links and ranks are kept [default: the one that runs read]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    placement: Placement,
    /// Be one of the ranks; the first adds its findings to this file
    #[arg(long, hide = true)]
    rows: Option<PathBuf>,
}

fn largest(text: &str) -> Result<usize, String> {
    let size = settings::bytes(text.trim()).ok().filter(|size| (SMALLEST..=4 << 30).contains(size));
    size.ok_or_else(|| "give a size from 256 to 4G".into())
}

/// What a run times. It is the first line of its findings, and the benchmark's rows follow.
#[derive(Serialize, Deserialize)]
struct Survey {
    link: Fabric,
    /// How many rows there will be.
    cases: usize,
    /// The plan of each of the benchmark's columns.
    plans: Vec<Advice>,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    if let Some(rows) = &arguments.rows {
        return measure(&arguments, rows);
    }
    settings::ALL.iter().try_for_each(|entry| entry.check())?;
    if arguments.ranks.contains(&1) {
        return Err(Error::Usage("one rank has no plans to choose from: give -n 2 or more".into()));
    }
    let program = std::env::current_exe().map_err(Error::cannot("find the farside command"))?;
    let most_ranks = arguments.ranks.iter().copied().max().unwrap_or(2);
    supervise(arguments.placement.mps.wanted(most_ranks), |supervisor| {
        let path = destination(&arguments)?;
        let mut table = if path.exists() { Table::read(&path)? } else { Table::default() };
        // Before the measurements, which would be lost.
        draft(&path)?;
        for &ranks in &arguments.ranks {
            let (_file, findings) = inherited_file("")?;
            let command = || {
                let mut command = Command::new(&program);
                command.args(["tune", "--rows", &findings]).args(std::env::args_os().skip(2)).stdin(Stdio::null());
                command.env("FARSIDE_TUNING", "none").env("NCCL_TUNER_PLUGIN", "none");
                command.env("FARSIDE_PLAN", ",").env("NCCL_ALGO", ";").env("NCCL_PROTO", ";");
                command
            };
            let launch = Launch { command: &command, ranks: Some(ranks), bind: !arguments.placement.no_bind };
            let status = with_progress(ranks, &findings, || launch.run(supervisor))?;
            let Some((survey, cases)) = read(&findings).filter(|_| status == 0) else { return Ok(status.max(1)) };
            if let Some(wrong) = cases.iter().find(|case| case.is_wrong()) {
                return Err(Error::System(format!("{} gave a wrong result: please report it", wrong.case)));
            }
            let cases: Vec<_> = cases.iter().filter_map(winners::Timed::of).collect();
            let (rows, summary) = winners::choose(&survey, ranks, &cases);
            table.0.retain(|row| (row.link, row.ranks) != (Some(survey.link), Some(ranks)));
            table.0.extend(rows);
            let mut file = draft(&path)?;
            write!(
                file,
                "# Written by `farside tune`. Each plan holds from its size of the larger buffer on.\n{table}"
            )
            .and_then(|()| Ok(file.persist(&path)?))
            .map_err(Error::cannot(format!("write {}", path.display())))?;
            say(format_args!("{summary}"))?;
        }
        let hint = if arguments.output.is_some() { "Set FARSIDE_TUNING to it" } else { "Later runs will use it" };
        say(format_args!("Wrote {}. {hint}.", path.display())).and(Ok(0))
    })
}

fn destination(arguments: &Arguments) -> Result<PathBuf> {
    let default = || Table::path(gpu::runtime()?.and_then(|runtime| runtime.infos().next()));
    let path = arguments.output.clone().map_or_else(default, |path| Ok(Some(path)))?;
    let path = path.ok_or_else(|| Error::Usage("there is no place for the table: pass --output".into()))?;
    if path.exists() && !path.is_file() {
        return Err(Error::Usage(format!("{} is not a regular file: name one with --output", path.display())));
    }
    // A link stays a link.
    Ok(path.canonicalize().unwrap_or(path))
}

/// A file that can take the place of `path` in one step, since jobs may be reading that.
fn draft(path: &Path) -> Result<tempfile::NamedTempFile> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let shared = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let file =
        std::fs::create_dir_all(folder).and_then(|()| tempfile::Builder::new().permissions(shared).tempfile_in(folder));
    file.map_err(Error::cannot(format!("write {}", path.display())))
}

/// A file without a name, and the path by which this process and its children find it.
fn inherited_file(text: &str) -> Result<(File, String)> {
    let mut file = File::from(memfd_create("tune", MFdFlags::empty()).map_err(Error::cannot("make a file"))?);
    file.write_all(text.as_bytes()).map_err(Error::cannot("make a file"))?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path))
}

fn read(findings: &str) -> Option<(Survey, Vec<bench::Row>)> {
    let text = std::fs::read_to_string(findings).ok()?;
    let mut lines = text.lines();
    let survey = serde_json::from_str(lines.next()?).ok()?;
    Some((survey, lines.map_while(|line| serde_json::from_str(line).ok()).collect()))
}

/// Shows on a terminal how far `run` has filled its findings.
fn with_progress<T>(ranks: usize, findings: &str, run: impl FnOnce() -> T) -> T {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
    let bar = ProgressBar::new(1).with_style(style.unwrap_or(ProgressStyle::default_bar()));
    let is_over = AtomicBool::new(false);
    bar.set_message(format!("starting {ranks} ranks"));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) && !bar.is_hidden() {
                if let Some((survey, cases)) = read(findings) {
                    bar.set_length(survey.cases as u64);
                    bar.set_position(cases.len() as u64);
                    cases.last().inspect(|case| bar.set_message(case.case.clone()));
                }
                bar.tick();
                std::thread::sleep(Duration::from_millis(250));
            }
            bar.finish_and_clear();
        });
        let outcome = run();
        is_over.store(true, Relaxed);
        outcome
    })
}

/// One rank's part.
fn measure(arguments: &Arguments, findings: &Path) -> Result<u8> {
    use Kind::*;
    // As the benchmark does, but before there are threads.
    bench::prepare_environment(&benchmark(["all-reduce".into()]));
    let job = Job::from_launcher()?;
    let gpu = gpu::runtime()?.map(|runtime| runtime.open(job.local_rank % runtime.count())).transpose()?;
    // A graph's time leaves out the host's share, which is the same for all plans.
    let (kinds, plans, mode): (&[Kind], &[&str], _) = match gpu {
        None => (&[AllReduce, Broadcast, Reduce], &["one-hop", "two-hop"], "plain"),
        Some(_) => (
            &[AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll],
            &["one-hop slots", "one-hop packets", "two-hop slots", "two-hop packets"],
            "graph",
        ),
    };
    let world = World::join(&job.id, job.rank, job.size, gpu.map_or(Place::Host, Place::Gpu), Health::new())?;
    let (link, sizes) = (fabric_of(&world.team())?, (arguments.largest / SMALLEST).ilog2() as usize + 1);
    drop(world);
    let plans: Vec<Advice> = ["auto"].iter().chain(plans).flat_map(|plan| plan.parse()).collect();
    let table =
        |&advice| Table(kinds.iter().map(|&kind| Row { link: None, ranks: None, kind, from: 0, advice }).collect());
    let tables = plans[1..].iter().map(|plan| inherited_file(&table(plan).to_string())).collect::<Result<Vec<_>>>()?;
    if job.rank == Rank(0) {
        let survey = serde_json::json!(Survey { link, cases: kinds.len() * sizes, plans });
        std::fs::write(findings, format!("{survey}\n")).map_err(Error::cannot("keep the findings"))?;
    }
    let null = File::create("/dev/null").map_err(Error::cannot("open /dev/null"))?;
    nix::unistd::dup2_stdout(null).map_err(Error::cannot("hide the benchmark's output"))?;
    let options = [
        format!("--sizes={SMALLEST}..{}", arguments.largest),
        format!("--repeats={}", arguments.repeats),
        format!("--rows={}", findings.display()),
        format!("--modes={mode}"),
        "--factor=2".into(),
        "--timeout=10min".into(),
    ];
    let variants = tables.iter().map(|(_, path)| format!("--variant=FARSIDE_TUNING={path}"));
    bench::main(benchmark(kinds.iter().map(|kind| kind.name().into()).chain(options).chain(variants)))
}

fn benchmark(words: impl IntoIterator<Item = String>) -> bench::Arguments {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        arguments: bench::Arguments,
    }
    Line::parse_from(words).arguments
}
