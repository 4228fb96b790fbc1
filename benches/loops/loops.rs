//! Times the host's inner loops in one process: `cargo bench -p farside-loops [FILTER]`.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use farside::collective::Kind;
use farside::collective::cost::{Fabric, Planner, Tuning};
use farside::collective::layout::Layout;
use farside::collective::plan::{self, Algorithm, Shape};
use farside::collective::reduce::{Fold, average_factor, fold};
use farside::device::element::{DataType, Op};
use farside::transport::{Atomic, Head, Location, Rmw, Width};
use farside::{Rank, World, bootstrap};

/// Each buffer of a fold. All fit in a core's second cache, so the arithmetic shows.
const FOLDED: usize = 32 << 10;

/// Seeded bytes, which make normal numbers in every floating-point type.
fn numbers(bytes: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| random.u8(0x30..0x44)).collect()
}

fn folds(criterion: &mut Criterion) {
    let inputs = Vec::from_iter((0..8).map(|seed| numbers(FOLDED, seed)));
    let (sources, mut output) = (Vec::from_iter(inputs.iter().map(|input| input.as_ptr())), vec![0; FOLDED]);
    let mut group = criterion.benchmark_group("fold");
    for &datatype in DataType::ALL {
        for (op, count) in [(Op::Sum, 2), (Op::Prod, 2), (Op::Max, 2), (Op::Avg, 3), (Op::Sum, 8)] {
            let what = Fold { datatype, op, scale: op == Op::Avg, divisor: if op == Op::Avg { 3 } else { 1 } };
            let factors = vec![average_factor(datatype, count); count];
            group.throughput(Throughput::Bytes((count * FOLDED) as u64));
            group.bench_function(format!("{datatype:?}/{op:?} of {count}"), |bencher| {
                // SAFETY: every buffer has `FOLDED` bytes, and the output is none of the sources.
                bencher.iter(|| unsafe {
                    fold(black_box(what), &sources[..count], &factors, &[output.as_mut_ptr()], FOLDED)
                })
            });
        }
    }
}

/// A put to this process's own heap, beside the C library's copy of the same bytes.
fn copies(criterion: &mut Criterion) {
    const MOST: usize = 64 << 20;
    let world = World::init().unwrap();
    let (heap, source, mut plain) = (world.alloc::<u8>(MOST + 1).unwrap(), numbers(MOST, 0), vec![0; MOST + 1]);
    let mut group = criterion.benchmark_group("copy");
    for (bytes, offset) in [(8, 0), (1 << 10, 0), (64 << 10, 0), (64 << 10, 1), (4 << 20, 0), (MOST, 0)] {
        let data = &source[..bytes];
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(format!("{bytes} B at {offset}/put"), |bencher| {
            bencher.iter(|| heap.local().put(offset, black_box(data)).unwrap())
        });
        group.bench_function(format!("{bytes} B at {offset}/memcpy"), |bencher| {
            bencher.iter(|| black_box(&mut plain[offset..][..bytes]).copy_from_slice(black_box(data)))
        });
    }
}

fn messages(criterion: &mut Criterion) {
    let at = Location { segment: 3, offset: 123_456_784 };
    let atomic = Atomic { op: Rmw::Add, width: Width::W64, value: 1 << 40, expected: 0 };
    let heads = [
        ("put", Head::Put { at, signal: None }),
        ("put with signal", Head::Put { at, signal: Some((at, atomic)) }),
        ("get", Head::Get { at, bytes: 4096, ticket: 100_000 }),
        ("atomic", Head::Atomic { at, atomic, ticket: Some(100_000) }),
    ];
    let (mut group, mut room) = (criterion.benchmark_group("message"), [0; 128]);
    for (name, head) in heads {
        let bytes = bootstrap::encode(&head);
        group.bench_function(format!("{name}/encode"), |bencher| {
            bencher.iter(|| postcard::to_slice(black_box(&head), black_box(&mut room)).unwrap().len())
        });
        group.bench_function(format!("{name}/decode"), |bencher| {
            bencher.iter(|| bootstrap::decode::<Head>(black_box(&bytes)).unwrap().0)
        });
    }
}

/// The choice of an all-reduce's plan, and one rank's steps, on nodes of 8.
fn planning(criterion: &mut Criterion) {
    let (mut group, mut steps) = (criterion.benchmark_group("plan"), Vec::new());
    for ranks in [2, 8, 64, 4096] {
        let (planner, kind) = (Planner::new(Fabric::Nvlink, ranks, 16, Tuning::default()), Kind::AllReduce);
        let layout = Layout::new((0..ranks).map(|rank| rank / 8));
        let shape = Shape { kind, algorithm: Algorithm::TwoHop, packets: false, op: Op::Sum, root: Rank(0) };
        group.bench_function(format!("{ranks} ranks/choose"), |bencher| {
            bencher.iter(|| planner.choose(black_box(kind), black_box(1 << 20), false))
        });
        group.bench_function(format!("{ranks} ranks/build"), |bencher| {
            bencher.iter(|| plan::build(black_box(shape), &layout, Rank(1), black_box(&mut steps)))
        });
    }
}

criterion_group! {
    name = loops;
    config = Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(400)).sample_size(20).nresamples(2000);
    targets = folds, copies, messages, planning
}
criterion_main!(loops);
