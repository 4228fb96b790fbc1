//! Long random programs, whose results stay right and whose memory stays flat.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use farside::settings;

use crate::held::{Held, allocated, alone, await_fall, resident};
use crate::program::{CALLS, Program};
use crate::team::{self, Setup};

const MIB: usize = 1 << 20;

/// Ends the process when a rank panics, since the others would wait for it, on a GPU too.
struct Fatal;

impl Drop for Fatal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // SAFETY: it ends the process, without the exit handlers, in which a driver waits for kernels.
            unsafe { libc::_exit(101) }
        }
    }
}

/// Runs until `progress`, given the calls and seconds so far, reaches 1. Compares what is held then with what was
/// held a quarter of the way.
fn run(setup: Setup, progress: impl Fn(f64, f64) -> f64 + Sync) {
    let calls_before = CALLS.load(Relaxed);
    setup.run(|member| {
        let (mut program, mut steps, _fatal) = (Program::new(member, 1, true), 1.., Fatal);
        // The first step may have kernels to compile.
        program.step(0).unwrap();
        let start = Instant::now();
        let on_gpu = || member.world.place().gpu().map(|gpu| gpu.free_memory().unwrap()).map_or(0, |(free, all)| all - free);
        let mut samples = Vec::new();
        while samples.len() < 4 {
            steps.by_ref().take(100).try_for_each(|step| program.step(step)).unwrap();
            let (calls, seconds) = (CALLS.load(Relaxed) - calls_before, start.elapsed().as_secs_f64());
            if member.world.team().all_gather(progress(calls as f64, seconds)).unwrap()[0] * 4.0 < samples.len() as f64 + 1.0 {
                continue;
            }
            program.gather().unwrap();
            member.meet();
            let (held, bytes) = (Held::now(), [allocated(), resident(), on_gpu()]);
            samples.push((held, bytes));
            if member.rank == 0 {
                let [allocated, resident, on_gpu] = bytes.map(|bytes| bytes >> 10);
                println!("{calls} calls in {seconds:.1} s: KiB {allocated} allocated, {resident} resident, {on_gpu} on the GPU; {held:?}");
            }
            member.meet();
        }
        let (held, before) = samples[0];
        // Links and buffers are made on first use, and fixed pools are touched bit by bit.
        await_fall("bytes allocated", allocated, before[0] + 2 * MIB * setup.size());
        await_fall("bytes resident", resident, before[1] + 32 * MIB * setup.size());
        await_fall("bytes on the GPU", on_gpu, before[2] + 16 * MIB * setup.size());
        // The pool of pinned memory grows to the most teams that there have been at once.
        let more = if team::on_card() { 16 * setup.size() } else { 16 };
        Held { descriptors: held.descriptors + more, shared: held.shared + more, threads: usize::MAX }.await_return();
        member.meet();
    });
}

#[test]
fn a_short_soak_stays_right_and_flat() {
    alone(|| run(Setup::host(&[0, 1, 0]), |calls, _| calls / 10_000.0));
}

#[test]
#[ignore = "is slow on the rig"]
fn a_short_soak_stays_right_and_flat_on_gpus() {
    team::on_gpus(&[], || run(Setup::gpus(&[0, 0]), |calls, _| calls / 2000.0));
}

/// `TEST_SOAK` is a number of calls, or a time with its unit. `TEST_NODES` has a digit for each rank.
#[test]
#[ignore = "runs for as long as TEST_SOAK says"]
fn the_soak() {
    let length = std::env::var("TEST_SOAK").unwrap_or("30000".into());
    let nodes: Vec<_> = std::env::var("TEST_NODES").unwrap_or("001".into()).bytes().map(usize::from).collect();
    let progress = |calls, seconds| match length.parse::<f64>() {
        Ok(all) => calls / all,
        Err(_) => seconds / settings::duration(&length).unwrap().as_secs_f64(),
    };
    match (team::on_card(), std::env::var_os("TEST_SOAK")) {
        (true, _) => run(Setup::gpus(&nodes), progress),
        (false, Some(_)) => run(Setup::host(&nodes), progress),
        (false, None) => alone(|| run(Setup::host(&nodes), progress)),
    }
}
