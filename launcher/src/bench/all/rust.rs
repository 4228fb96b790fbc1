//! The benchmark's program for the Rust API. It takes the command line of `harness.h`, and times in the same way.

use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use farside::{Error, Op, Rank, Result, Signal, Symmetric, World};

use super::cases::{checksum, input};

struct Case<'a> {
    call: &'a str,
    count: usize,
    offset: usize,
    extent: usize,
}

struct Program {
    world: World,
    sources: Symmetric<f32>,
    dests: Symmetric<f32>,
    /// Stands for the output's first element in atomics, which floats lack.
    word: Symmetric<u64>,
    flag: Symmetric<u64>,
    turn: u64,
    /// For the calls that take private memory.
    spare: Vec<Vec<f32>>,
}

pub fn main(words: &[String]) -> Result<u8> {
    let world = if farside::gpu::runtime()?.is_some() { World::builder().any_gpu().init() } else { World::init() }?;
    let [results, page, probing, cases @ ..] = words else { return Ok(2) };
    let Some(cases) = cases.iter().map(|word| parse(word)).collect::<Option<Vec<_>>>() else { return Ok(2) };
    let Some(room) = cases.iter().map(|case| 2 * case.offset + case.extent).max() else { return Ok(0) };
    let mut results = File::options().append(true).open(results).map_err(Error::cannot("open the results"))?;
    let page = File::options().read(true).write(true).open(page).and_then(|file| memmap2::MmapRaw::map_raw(&file));
    let page = page.map_err(Error::cannot("map the shared page"))?;
    // SAFETY: the mapping is aligned and outlives this, and is only used atomically.
    let page = unsafe { std::slice::from_raw_parts(page.as_ptr().cast::<AtomicU64>(), page.len() / 8) };

    let (me, room, mut probes) = (world.rank().index(), room.next_multiple_of(1024), 0);
    let (sources, dests, word, flag) = (world.alloc(room)?, world.alloc(room)?, world.alloc(32)?, world.alloc(16)?);
    sources.local().put(0, &Vec::from_iter((0..room).map(|i| input(me, i))))?;
    let mut program = Program { world, sources, dests, word, flag, turn: 0, spare: Vec::new() };
    let mut probe = || if probing == "1" { probe(page, me, &mut probes) } else { 0 };
    let least = if program.world.gpu().is_some() { 1.5e6 } else { 3e5 };
    for (index, case) in cases.iter().enumerate() {
        let copies = if case.call.ends_with("-nbi") { 16 } else { usize::from(case.call == "put-signal") };
        program.spare = (0..copies).map(|_| (0..case.count).map(|i| input(me, case.offset + i)).collect()).collect();
        if !program.run(case, 0)? {
            continue;
        }
        let mut report = |text: String| results.write_all(text.as_bytes()).map_err(Error::cannot("keep the results"));
        report(if me == 0 { format!("begin {index}\n") } else { String::new() })?;
        let (mut times, mut total, mut lines) = (1, 0.0, String::new());
        program.batch(case, 2)?;
        while program.batch(case, times)? < least || program.batch(case, times)? < least {
            times *= 2;
        }
        let (mut before, mut batches) = (probe(), Vec::new());
        while batches.len() < 3 || (batches.len() < 11 && total < 2e7) {
            let spent = program.batch(case, times)?;
            let after = probe();
            batches.push((spent / times as f64, std::mem::replace(&mut before, after), after));
            total += spent;
        }
        for (spent, before, after) in batches.into_iter().filter(|_| me == 0) {
            lines += &format!("time {index} {spent} {before} {after}\n");
        }
        report(lines + &format!("sum {index} {me} {}\n", program.check(case)?))?;
    }
    Ok(0)
}

fn parse(word: &str) -> Option<Case<'_>> {
    let mut fields = word.split(':');
    let call = fields.next()?;
    let mut number = || fields.next()?.parse().ok();
    Some(Case { call, count: number()?, offset: number()?, extent: number()? })
}

/// The nanoseconds in which two ranks exchange cache lines.
fn probe(page: &[AtomicU64], me: usize, turn: &mut u64) -> u128 {
    let mut exchange = |times| {
        let start = Instant::now();
        for _ in 0..times {
            *turn += 1;
            let line = |rank| &page[(*turn as usize % 2 * 2 + rank) * 32];
            line(1 - me).store(*turn, Relaxed);
            while line(me).load(Relaxed) < *turn {}
        }
        start.elapsed().as_nanos() / times
    };
    exchange(8);
    exchange(64)
}

impl Program {
    /// The nanoseconds of a batch on the slowest rank.
    fn batch(&mut self, case: &Case, times: usize) -> Result<f64> {
        self.world.barrier()?;
        let start = Instant::now();
        self.run(case, times)?;
        let mut spent = [start.elapsed().as_secs_f64() * 1e9];
        self.world.barrier()?;
        self.world.all_reduce_in_place(&mut spent, Op::Max).and(Ok(spent[0]))
    }

    /// The checksum of one call's output.
    fn check(&mut self, case: &Case) -> Result<u64> {
        self.dests.local().put(2 * case.offset, &vec![0.0; case.extent])?;
        self.word.local().store(0, 0)?;
        self.batch(case, 1)?;
        let mut output = self.dests.local().slice(2 * case.offset..2 * case.offset + case.extent)?.to_vec()?;
        output[0] += f32::from_bits(self.word.local().load(0)? as u32);
        if case.call == "get-nbi" && self.world.rank() == Rank(0) {
            output[..case.count].copy_from_slice(&self.spare[15]);
        }
        Ok(checksum(output.into_iter().enumerate()))
    }

    /// Makes the call `times` times, and completes it. False if the API has no such call.
    fn run(&mut self, &Case { call, count, offset, .. }: &Case, times: usize) -> Result<bool> {
        let Self { world, sources, dests, word, flag, turn, spare } = self;
        let (me, ranks) = (world.rank(), world.size());
        let (other, first, paired) = (Rank(u32::from(me.0 == 0)), me.0 == 0, me.0 < 2);
        let source = |rank, blocks: usize| sources.on(rank).slice(offset..offset + blocks * count);
        let dest = |rank, blocks: usize| dests.on(rank).slice(2 * offset..2 * offset + blocks * count);
        let root = |i| Rank((i % ranks) as u32);
        let (word, bits) = (word.on(other), input(0, offset).to_bits().into());
        let (from, to, far_from, far_to) = (source(me, 1)?, dest(me, 1)?, source(other, 1)?, dest(other, 1)?);
        let (all_from, all_to) = (source(me, ranks).unwrap_or(from), dest(me, ranks).unwrap_or(to));
        // One loop for each call, so that the choice is not timed.
        macro_rules! repeat {
            ($takes_part:expr, |$i:pat_param| $call:expr) => {
                for $i in 0..if $takes_part { times } else { 0 } {
                    _ = black_box($call?);
                }
            };
        }
        let mut round_trip = |send: &dyn Fn(u64) -> Result<()>| {
            *turn += 1;
            let wait = |waits| if waits { flag.wait_until(0, |seen| seen == *turn).map(drop) } else { Ok(()) };
            wait(!first).and_then(|()| send(*turn)).and_then(|()| wait(first))
        };
        match call {
            "ping-pong" => repeat!(paired, |_| round_trip(&|turn| flag.on(other).store(0, turn))),
            "put-signal" => {
                repeat!(paired, |_| round_trip(&|turn| far_to.put_signal(0, &spare[0], Signal::set(flag, 0, turn))))
            }
            "p" => repeat!(first, |_| word.store(0, bits)),
            "g" if first && times > 0 => {
                repeat!(true, |_| far_from.load(0));
                to.store(0, far_from.load(0)?)?;
            }
            "g" => {}
            "add" => repeat!(first, |_| word.atomic_add(0, bits)),
            "fetch-add" => repeat!(first, |_| word.fetch_add(0, bits)),
            "swap" => repeat!(first, |_| word.swap(0, bits)),
            "compare-swap" => repeat!(first, |_| word.compare_swap(0, 0, bits)),
            "put" => repeat!(first, |_| far_to.copy_from(from).and_then(|()| world.quiet())),
            "get" => repeat!(first, |_| to.copy_from(far_from)),
            "put-nbi" | "get-nbi" => {
                for done in (0..times).step_by(16).filter(|_| first) {
                    let start =
                        |data| if call == "put-nbi" { far_to.start_put(0, data) } else { far_from.start_get(0, data) };
                    let pending: Vec<_> = spare.drain(..(times - done).min(16)).map(start).collect();
                    pending.into_iter().try_for_each(|call| call?.wait().map(|data| spare.push(data)))?;
                    world.quiet()?;
                }
            }
            "barrier" => repeat!(true, |_| world.barrier()),
            "allocation" => repeat!(true, |_| world.alloc::<f32>(count)),
            "all-reduce" => repeat!(true, |_| world.all_reduce(from, to, Op::Sum)),
            "reduce" => repeat!(true, |i| world.reduce(from, to, Op::Sum, root(i))),
            "reduce-scatter" => repeat!(true, |_| world.reduce_scatter(all_from, to, Op::Sum)),
            "scan" => repeat!(true, |_| world.scan(from, to, Op::Sum)),
            "broadcast" => repeat!(true, |i| world.broadcast(if root(i) == me { from } else { to }, root(i))),
            "all-gather" => repeat!(true, |_| world.all_gather(from, all_to)),
            "gather" => repeat!(true, |i| world.gather(from, all_to, root(i))),
            "scatter" => repeat!(true, |i| world.scatter(all_from, to, root(i))),
            "all-to-all" => repeat!(true, |_| world.all_to_all(all_from, all_to)),
            _ => return Ok(false),
        }
        world.quiet().map(|()| true)
    }
}
