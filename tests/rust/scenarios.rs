//! What one rank does to check the API, in a world of any size and at any place. Each leaves the world usable.

use std::fmt::Debug;

use farside::{Error, Integer, Number, Op, Rank, Result, Signal, Team, World};

/// The heap that the scenarios expect.
pub const HEAP: usize = 4 << 20;

/// Asserts that a call fails with an error of this kind, whose message has this text.
macro_rules! refused {
    ($call:expr, $kind:ident, $text:expr) => {
        match $call {
            Err(Error::$kind(message)) if message.contains($text) => {}
            other => panic!("expected {} with {:?}, got {other:?}", stringify!($kind), $text),
        }
    };
}
pub(crate) use refused;

fn pattern(rank: Rank, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| i.wrapping_mul(2_654_435_761) ^ rank.0).collect()
}

pub fn puts_and_gets(world: &World) -> Result<()> {
    let (me, next, before) = (world.rank(), world.neighbour(1), world.neighbour(-1));
    for len in [0, 1, 2, 7, 100_000] {
        let (data, copy) = (world.alloc::<u32>(len + 2)?, world.alloc::<u32>(len)?);
        data.on(next).put(1, &pattern(me, len))?;
        world.barrier()?;
        assert!(data.local().to_vec()? == [vec![0], pattern(before, len), vec![0]].concat());
        assert!(data.on(next).slice(1..=len)?.to_vec()? == pattern(me, len));
        copy.local().copy_from(data.on(next).slice(1..=len)?)?;
        assert!(copy.local().to_vec()? == pattern(me, len));
        world.barrier()?;
        copy.on(before).copy_from(data.local().slice(1..=len)?)?;
        world.barrier()?;
        assert!(copy.local().to_vec()? == pattern(me, len));
        data.local().slice(..len)?.copy_from(data.local().slice(1..=len)?)?;
        assert!(data.local().slice(..len)?.to_vec()? == pattern(before, len));
    }
    let (triples, context) = (world.alloc::<[u8; 3]>(2)?, world.context());
    triples.on(next).via(&context).store(1, [1, 2, me.0 as u8])?;
    context.quiet()?;
    assert_eq!([triples.on(next).load(0)?, triples.on(next).load(1)?], [[0; 3], [1, 2, me.0 as u8]]);
    assert_eq!(world.alloc::<()>(3)?.on(next).to_vec()?, [(); 3]);
    world.barrier()
}

pub fn non_blocking(world: &World) -> Result<()> {
    const LEN: usize = 50_000;
    let (me, next, before) = (world.rank(), world.neighbour(1), world.neighbour(-1));
    let (data, flag) = (world.alloc::<u32>(3 * LEN)?, world.alloc::<u64>(1)?);
    std::mem::forget(data.on(next).start_put(0, pattern(me, LEN))?);
    world.barrier()?;
    assert!(data.local().slice(..LEN)?.to_vec()? == pattern(before, LEN));

    drop(data.on(next).start_put(LEN, pattern(me, LEN))?);
    world.fence()?;
    let put = data.on(next).start_put_signal(2 * LEN, pattern(me, LEN), Signal::set(&flag, 0, 7))?;
    assert_eq!(flag.wait_until(0, |value| value != 0)?, 7);
    assert!(data.local().to_vec()? == pattern(before, LEN).repeat(3));

    let mut buffer = put.wait()?;
    buffer.fill(0);
    let context = world.context();
    let mut get = data.on(next).via(&context).start_get(0, buffer)?;
    context.quiet()?;
    assert!(get.is_done() && get.wait()? == pattern(me, LEN));

    let gets = (0..5000).map(|at| data.on(next).start_get(at, vec![0; 1 + at % 3])).collect::<Result<Vec<_>>>()?;
    let expected = pattern(me, LEN);
    for (at, get) in gets.into_iter().enumerate().rev() {
        assert_eq!(get.wait()?, expected[at..][..1 + at % 3]);
    }
    let mut get = data.on(next).start_get(0, vec![0; LEN])?;
    while !get.is_done() {
        std::thread::yield_now();
    }
    assert!(get.wait()? == expected);
    // Its context completes a get that outlives it, and a put of this size is the thread's.
    let get = data.on(next).via(&context).start_get(LEN, vec![0; LEN])?;
    drop(context);
    assert!(get.wait()? == expected);
    world.barrier()?;
    drop(data.on(next).start_put(0, pattern(next, 3 * LEN))?);
    world.barrier()?;
    assert!(data.local().to_vec()? == pattern(me, 3 * LEN));
    world.barrier()
}

pub fn atomics(world: &World) -> Result<()> {
    fn each<T: Integer + From<u8> + PartialEq + Debug>(world: &World, all_ones: T) -> Result<()> {
        let (words, number) = (world.alloc::<T>(3)?, T::from);
        let far = words.on(world.neighbour(1));
        far.atomic_store(1, all_ones)?;
        assert_eq!(far.fetch_add(1, number(13))?, all_ones);
        assert_eq!([far.fetch_and(1, number(6))?, far.fetch_or(1, number(5))?], [12, 4].map(number));
        assert_eq!([far.fetch_xor(1, number(3))?, far.swap(1, number(9))?], [5, 6].map(number));
        assert_eq!(far.compare_swap(1, number(8), number(1))?, number(9));
        assert_eq!(far.compare_swap(1, number(9), number(7))?, number(9));
        far.atomic_and(1, number(13)).and(far.atomic_or(1, number(12))).and(far.atomic_xor(1, number(6)))?;
        far.atomic_add(1, number(10))?;
        world.barrier()?;
        assert_eq!(
            (words.local().atomic_load(1)?, words.local().to_vec()?),
            (number(21), [0, 21, 0].map(number).into())
        );
        Ok(())
    }
    each(world, -1i32).and_then(|()| each(world, u64::MAX))?;

    // Two threads of each rank draw tickets from one counter.
    let counter = world.alloc::<usize>(1)?;
    let draw = || {
        let context = world.context();
        (0..20).map(|_| counter.on(Rank(0)).via(&context).fetch_add(0, 1)).collect::<Result<Vec<_>>>()
    };
    let own = std::thread::scope(|scope| [scope.spawn(draw), scope.spawn(draw)].map(|it| it.join().unwrap().unwrap()));
    let mut all = vec![0; 40 * world.size()];
    world.all_gather(&own.concat(), &mut all)?;
    all.sort_unstable();
    assert!(all.into_iter().eq(0..40 * world.size()));
    Ok(())
}

pub fn signals(world: &World) -> Result<()> {
    let (me, size) = (world.rank(), world.size());
    let (inbox, flags) = (world.alloc::<u32>(1000 * size)?, world.alloc::<u64>(size + 1)?);
    for rank in world.ranks() {
        inbox.on(rank).put_signal(1000 * me.index(), &pattern(me, 1000), Signal::set(&flags, me.index(), 5))?;
        inbox.on(rank).put_signal(0, &[], Signal::add(&flags, size, 2))?;
    }
    let mut missing: Vec<_> = (0..size).collect();
    while !missing.is_empty() {
        let (sender, value) = flags.wait_until_any(missing.clone(), |value| value != 0)?;
        assert_eq!(value, 5);
        assert!(inbox.local().slice(1000 * sender..)?.slice(..1000)?.to_vec()? == pattern(Rank(sender as u32), 1000));
        missing.retain(|&other| other != sender);
    }
    flags.wait_until(size, |sum| sum == 2 * size as u64)?;
    world.barrier()
}

pub fn moving_collectives(world: &World) -> Result<()> {
    let (me, size, root) = (world.rank(), world.size(), Rank(world.size() as u32 - 1));
    for len in [0, 3, 20_000] {
        let block = |from, to: Rank| pattern(from, len * size)[to.index() * len..][..len].to_vec();
        let gathered: Vec<_> = world.ranks().flat_map(|rank| pattern(rank, len)).collect();
        let traded: Vec<_> = world.ranks().flat_map(|rank| block(rank, me)).collect();
        let (mut one, mut many) = (pattern(me, len), vec![0; len * size]);
        world.all_gather(&one, &mut many)?;
        assert!(many == gathered);
        world.all_to_all(&pattern(me, len * size), &mut many)?;
        assert!(many == traded);
        world.gather(&one, if me == root { &mut many[..] } else { &mut [] }, root)?;
        assert!(many == if me == root { gathered.clone() } else { traded.clone() });
        world.broadcast(&mut one, root)?;
        assert!(one == pattern(root, len));
        world.scatter(&pattern(me, if me == root { len * size } else { 0 }), &mut one, root)?;
        assert!(one == block(root, me));

        let (input, output) = (world.alloc::<u32>(len * size)?, world.alloc::<u32>(len * size)?);
        input.local().put(0, &pattern(me, len * size))?;
        world.all_to_all(&input, &output)?;
        assert!(output.local().to_vec()? == traded);
        world.all_gather(input.local().slice(..len)?, &output)?;
        assert!(output.local().to_vec()? == gathered);
        world.scatter(&input, &mut one, root)?;
        assert!(one == block(root, me));
        output.local().put(0, &vec![0; len * size])?;
        world.gather(input.local().slice(..len)?, &output, root)?;
        assert!(output.local().to_vec()? == if me == root { gathered.clone() } else { vec![0; len * size] });
        world.broadcast(&input, root)?;
        assert!(input.local().to_vec()? == pattern(root, len * size));
    }
    Ok(())
}

/// Checks every reduction and scan of `T` by `op` against `reference`, whose identity is `identity`.
fn reductions_of<T>(world: &World, len: usize, op: Op, identity: T, reference: fn(T, T) -> T) -> Result<()>
where
    T: Number + From<u8> + PartialEq + Debug,
{
    let (me, size) = (world.rank().index(), world.size());
    let element = |rank: usize, i: usize| T::from(((i * 7 + rank * 3) % 5 + 1) as u8);
    let over = |ranks: usize| -> Vec<T> {
        (0..len * size).map(|i| (0..ranks).map(|rank| element(rank, i)).fold(identity, reference)).collect()
    };
    let (input, all): (Vec<_>, _) = ((0..len * size).map(|i| element(me, i)).collect(), over(size));
    let mut output = input.clone();
    world.reduce(&input, &mut output, op, Rank(0))?;
    assert!(output == *if me == 0 { &all } else { &input }, "reduce by {op:?}");
    world.scan(&input, &mut output, op)?;
    assert!(output == over(me + 1), "scan by {op:?}");
    world.all_reduce(&input, &mut output, op)?;
    assert!(output == all, "all-reduce by {op:?}");
    let shared = world.alloc::<T>(len * size)?;
    shared.local().put(0, &input)?;
    world.reduce_scatter(&shared, &mut output[..len], op)?;
    assert!(output[..len] == all[me * len..][..len], "reduce-scatter by {op:?}");
    world.exclusive_scan(&shared, &mut output, op)?;
    assert!(output == over(me), "exclusive scan by {op:?}");
    // Each member's output lies elsewhere.
    let room = world.alloc::<T>(len * size + size)?;
    let place = room.local().slice(me..me + len * size)?;
    world.scan(&shared, place, op)?;
    assert!(place.to_vec()? == over(me + 1), "scan by {op:?} in symmetric memory");
    world.exclusive_scan(&shared, if me == 1 { farside::Output::from(&mut output) } else { place.into() }, op)?;
    assert!(if me == 1 { output } else { place.to_vec()? } == over(me), "scan by {op:?} in both kinds of memory");
    world.all_reduce_in_place(&shared, op)?;
    assert!(shared.local().to_vec()? == all, "all-reduce in place by {op:?}");
    Ok(())
}

pub fn reductions(world: &World) -> Result<()> {
    reductions_of::<f32>(world, 4096, Op::Sum, 0.0, |a, b| a + b)?;
    reductions_of::<f32>(world, 0, Op::Sum, 0.0, |a, b| a + b)?;
    reductions_of::<f32>(world, 3, Op::Min, f32::INFINITY, f32::min)?;
    reductions_of::<half::bf16>(world, 3, Op::Product, half::bf16::ONE, |a, b| a * b)?;
    reductions_of::<i64>(world, 3, Op::Max, i64::MIN, i64::max)?;
    reductions_of::<i16>(world, 3, Op::Product, 1, |a, b| a * b)?;
    reductions_of::<u8>(world, 3, Op::And, 0xff, |a, b| a & b)?;
    reductions_of::<u32>(world, 3, Op::Or, 0, |a, b| a | b)?;
    reductions_of::<usize>(world, 1000, Op::Xor, 0, |a, b| a ^ b)
}

pub fn teams(world: &World) -> Result<()> {
    let members = |team: &Team| -> Result<Vec<u32>> {
        let mut ranks = vec![0; team.size()];
        team.all_gather(&[world.rank().0], &mut ranks)?;
        assert!(team.ranks().map(|member| team.world_rank(member).unwrap().0).eq(ranks.iter().copied()));
        Ok(ranks)
    };
    let (me, size) = (world.rank().0, world.size() as u32);
    let alike = world.split(Some(me as usize % 2), -i64::from(me))?.unwrap();
    assert!(members(&alike)?.into_iter().eq((0..size).rev().filter(|rank| rank % 2 == me % 2)));
    let data = world.alloc::<f32>(20_000)?;
    data.local().put(0, &vec![1.0; 20_000])?;
    alike.all_reduce_in_place(&data, Op::Sum)?;
    assert!(data.local().to_vec()? == vec![alike.size() as f32; 20_000]);
    let rest = world.split((me > 0).then_some(0), 0)?;
    assert_eq!(rest.as_ref().map(members).transpose()?, (me > 0).then(|| (1..size).collect()));
    world.barrier()
}

/// Ranks drop three buffers in different orders, with allocations between.
pub fn drops(world: &World) -> Result<()> {
    let (me, next) = (world.rank().index(), world.neighbour(1));
    let mut buffers = [(); 3].map(|()| world.alloc::<u8>(HEAP * 3 / 10).ok());
    for round in 0..3 {
        for buffer in buffers.iter().flatten() {
            buffer.on(next).put(0, &[0xff; 4096])?;
        }
        buffers[(me + round) % 3] = None;
        // The first buffer to be dropped by all ranks makes room.
        let freed = (0..3).any(|buffer| (0..world.size()).all(|rank| (buffer + 3 - rank % 3) % 3 <= round));
        match world.alloc::<u8>(HEAP / 4) {
            Ok(new) => assert!(freed && new.local().slice(..4096)?.to_vec()? == [0; 4096]),
            error if !freed => refused!(error, Exhausted, "raise `Builder::heap_size`"),
            Err(error) => return Err(error),
        }
    }
    // All is free again. A write that nobody has waited for does not land in the next block.
    let late = world.context();
    for len in [HEAP, 16, HEAP] {
        let whole = world.alloc::<u8>(len)?;
        assert!(whole.local().to_vec()? == vec![0; len]);
        world.barrier()?;
        drop(whole.on(next).via(&late).start_put(0, vec![1; len])?);
    }
    Ok(())
}

pub fn bad_arguments(world: &World) -> Result<()> {
    let (data, size) = (world.alloc::<u64>(8)?, world.size());
    let (nobody, far) = (data.on(Rank(size as u32)), data.on(world.neighbour(1)));
    let no_rank = &format!("no rank {size}");
    refused!(nobody.store(0, 1), Argument, no_rank);
    refused!(nobody.load(0), Argument, no_rank);
    refused!(nobody.fetch_add(0, 1), Argument, &format!("rank {size}"));
    refused!(nobody.copy_from(data.local()), Argument, &format!("rank {size}"));
    refused!(nobody.start_get(0, vec![0]), Argument, no_rank);
    refused!(world.broadcast(&data, Rank(size as u32)), Argument, no_rank);
    refused!(world.world_rank(Rank(size as u32)), Argument, no_rank);

    refused!(far.put(7, &[1, 1]), Argument, "7..9 lie outside a symmetric slice of 8");
    refused!(far.get(usize::MAX, &mut [1, 1]), Argument, "outside");
    refused!(far.slice(2..4)?.swap(2, 1), Argument, "2..3 lie outside a symmetric slice of 2");
    refused!(far.slice(..=usize::MAX), Argument, "outside");
    refused!(far.slice(9..), Argument, "outside");
    refused!(far.put_signal(0, &[1], Signal::set(&data, 8, 1)), Argument, "8..9");
    refused!(far.copy_from(data.local().slice(1..)?), Argument, "7 elements");
    refused!(data.wait_until(8, |_| true), Argument, "outside");
    refused!(data.wait_until_any(0..0, |_| true), Argument, "never end");

    refused!(world.all_gather(&[1], &mut vec![0; size + 1]), Argument, &format!("but needs {size}"));
    refused!(world.all_reduce(far.slice(..4)?, &mut [0; 5], Op::Sum), Argument, "this all-reduce");
    refused!(world.scan(data.local().slice(..4)?, data.local().slice(1..5)?, Op::Sum), Argument, "overlap");
    refused!(world.all_reduce(&[1.0], &mut [0.0], Op::Xor), Argument, "takes integers");
    refused!(world.alloc::<u64>(usize::MAX / 4), Exhausted, "the symmetric heap (4 MiB)");
    if size > 1 {
        refused!(world.broadcast(far, Rank(0)), Argument, "on another rank");
    }
    world.barrier()?;
    assert_eq!(data.local().to_vec()?, [0; 8]);
    Ok(())
}

/// For more than one rank.
pub fn allocations_that_differ(world: &World) -> Result<()> {
    let odd = world.rank() == Rank(1);
    for len in [0, 11, HEAP / 8, usize::MAX] {
        refused!(world.alloc::<u32>(if odd { len } else { 10 }), Usage, &format!("and {len} on rank 1"));
    }
    let differing = if odd { world.alloc::<f32>(10).map(drop) } else { world.alloc::<u32>(10).map(drop) };
    refused!(differing, Usage, "f32 of 4 bytes");
    let whole = world.alloc::<u8>(HEAP)?;
    whole.on(world.neighbour(1)).store(HEAP - 1, 9)?;
    world.barrier()?;
    assert_eq!(whole.local().load(HEAP - 1)?, 9);
    Ok(())
}

/// For ranks on GPUs.
pub fn kernels(world: &World) -> Result<()> {
    const SOURCE: &str = r#"
        #include "rocshmem/rocshmem.hpp"
        using namespace rocshmem;
        struct Argument { int* inbox; unsigned long* counter; farside::State* state; };
        extern "C" __global__ void greet(Argument argument) {
            const int me = rocshmem_my_pe(), next = (me + 1) % rocshmem_n_pes(), lane = farside::thread_index();
            rocshmem_int_p(argument.inbox + lane, 100 * argument.state->rank + lane, next);
            rocshmem_ulong_atomic_add(argument.counter, 1, 0);
        }"#;
    let (inbox, counter, greet) = (world.alloc::<u32>(32)?, world.alloc::<u64>(1)?, world.compile(SOURCE, "greet")?);
    world.barrier()?;
    // SAFETY: the argument is the kernel's, and each of 32 threads writes one element of a buffer that outlives it.
    unsafe { greet.launch(1, 32, &[inbox.address(), counter.address(), world.state_address()?]) }?;
    (0..8).try_for_each(|_| counter.on(Rank(0)).atomic_add(0, 1))?;
    greet.wait()?;
    world.barrier()?;
    assert!(inbox.local().to_vec()?.into_iter().eq((0..32).map(|lane| 100 * world.neighbour(-1).0 + lane)));
    assert_eq!(counter.on(Rank(0)).load(0)?, 40 * world.size() as u64);
    world.barrier()
}
