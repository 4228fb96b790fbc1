//! One rank of the benchmark: sets up once, then runs every case.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use farside::bootstrap::Job;
use farside::memory::Place;
use farside::world::{Health, Team, World};
use farside::{Error, Rank, Result, gpu};

use super::case::Needs;
use super::data::patterns;
use super::floor::Floor;
use super::gpu::GpuBench;
use super::host::HostBench;
use super::measure::{Bench, Trial};
use super::meeting::{Meeting, Watchdog};
use super::nccl::Library;
use super::options::{Arguments, Run};
use super::report::{Cell, FLOOR, PEER, Row};
use super::{choice, contenders};
use crate::say;

/// Runs the cases. Rank 0 prints each row and adds it to the file `rows`.
pub fn run(arguments: &Arguments, ours: &Path, rows: &Path) -> Result<()> {
    contenders::prepare_environment(arguments);
    let job = Job::from_launcher()?;
    let watchdog = Watchdog::start(job.rank, arguments.timeout);
    // The peer comes first: given by soname alone, it would otherwise be taken for ours.
    let peer = arguments.against.as_deref().map(Library::open).transpose()?;
    let ours = Library::open(ours)?;
    let runtime = gpu::runtime()?;
    let run = Run { ranks: job.size, ..arguments.runs()[arguments.run] };
    let cases = choice::cases(arguments, run, runtime.is_some())?;
    let Some(cases) = cases.get(arguments.skip..).filter(|cases| !cases.is_empty()) else { return Ok(()) };
    let needs = Needs::of(cases);

    let team = World::join(&job.id, job.rank, job.size, Place::Host, Health::new())?.team();
    let meeting = Meeting::new(&team)?;
    let (mut bench, floor, about): (Box<dyn Bench>, _, _) = match runtime {
        Some(runtime) => {
            let ordinal = job.local_rank % runtime.count();
            runtime.select(ordinal)?;
            let (gpu, sharing) = (runtime.open(ordinal)?, job.size.div_ceil(runtime.count()));
            let blocks = contenders::share_gpu(sharing * run.communicators, gpu.info().multiprocessors);
            let has_floor = (arguments.floor || arguments.is_untuned()) && run.nodes == 1;
            let floor = has_floor.then(|| Floor::new(&team, &gpu, blocks * run.communicators)).transpose()?;
            let about = format!("{}, {sharing} to a GPU, at most {blocks} blocks each", gpu.info().name);
            (Box::new(GpuBench::new(&gpu, &needs, job.size)?), floor, about)
        }
        None => (Box::new(HostBench::new(&needs)?), None, format!("host memory ({})", gpu::why_absent())),
    };
    let rows = (job.rank == Rank(0)).then(|| File::options().append(true).open(rows));
    let mut rows = Rows { file: rows.transpose().map_err(Error::cannot("open the results"))?, kept: None };
    if job.rank == Rank(0) {
        say(format_args!("{} ranks on {about}", job.size))?;
    }
    if run.nodes > 1 {
        contenders::pass_for_node(job.rank.index() * run.nodes / job.size);
    }
    let contenders = contenders::join(arguments, &team, run.communicators, &ours, peer.as_ref())?;

    let (mut known, mut heading) = (HashMap::new(), String::new());
    for &case in cases {
        let ranks = case.as_seen_by(job.rank).ranks;
        let key = (case.type_name(), case.op_name(), ranks);
        bench.set_patterns(known.entry(key).or_insert_with(|| patterns(case.datatype, case.op, ranks)))?;
        let trial =
            Trial { bench: &*bench, meeting: &meeting, case, rank: job.rank, repeats: arguments.repeats.into() };
        let mut row = Row::new(&case, Vec::new());
        let mut turn = |name: &str, attempt: &dyn Fn() -> Result<(Vec<f64>, u64)>| {
            let what = format!("{case}, with {name}");
            watchdog.step(what.clone());
            rows.put(&Row { failure: Some(format!("{name} ended the run")), ..row.clone() })?;
            meeting.barrier()?;
            let outcome = match attempt() {
                // A refusal leaves the GPU working.
                Err(refusal) if name == PEER && bench.differences().is_ok() => Err(refusal.to_string()),
                outcome => Ok(outcome.map_err(Error::cannot(format!("run {what}")))?),
            };
            gather(&team, &mut row, name, outcome)
        };
        for contender in &contenders {
            // SAFETY: the bench was made for the needs of all cases.
            turn(&contender.name, &|| unsafe { contender.try_out(&trial, &team, &needs) })?;
        }
        if let Some(floor) = floor.as_ref().filter(|_| !case.collective.joins()) {
            turn(FLOOR, &|| Ok((floor.time(&trial)?, 0)))?;
        }
        rows.keep(&row)?;
        if job.rank == Rank(0) {
            let (series, own) = match arguments.draws() {
                Some(_) => ("Drawn cases".into(), format!("  {}", row.options)),
                None => (case.series(), String::new()),
            };
            let wanted = format!("\n{series}: microseconds a call\n{}", row.heading());
            if wanted != heading {
                heading = wanted;
                say(format_args!("{heading}"))?;
            }
            say(format_args!("{}{own}", row.line()))?;
        }
    }
    watchdog.step("closing".into());
    contenders.into_iter().try_for_each(|contender| contender.destroy())?;
    team.all_gather(()).map(drop)
}

/// Adds all ranks' results of a contender to the row, or its refusal.
fn gather(team: &Team, row: &mut Row, name: &str, outcome: Result<(Vec<f64>, u64), String>) -> Result<()> {
    match team.all_gather(outcome)?.into_iter().collect() {
        Ok(ranks) => row.add(Cell::new(name, ranks)),
        Err::<_, String>(refusal) => row.refusal = Some(refusal),
    }
    Ok(())
}

/// Rank 0's file of rows. While a case runs, the last row is what will be true if it ends the process.
struct Rows {
    file: Option<File>,
    /// Where that row starts.
    kept: Option<u64>,
}

impl Rows {
    /// Writes a row that the next one replaces.
    fn put(&mut self, row: &Row) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let mut write = || {
            file.set_len(*self.kept.get_or_insert(file.metadata()?.len()))?;
            file.write_all((serde_json::to_string(row)? + "\n").as_bytes())
        };
        write().map_err(Error::cannot("keep a row"))
    }

    /// Writes a row for good.
    fn keep(&mut self, row: &Row) -> Result<()> {
        self.put(row).map(|()| self.kept = None)
    }
}
