//! The edges of buffers, of 32 bits and of counters, and what many communicators cost.

use std::os::fd::AsRawFd;

use farside::Rank;
use farside::api::regroup;
use farside::collective::{Call, Kind, Options};
use farside::device::element::{DataType, Op};
use farside::world::{Health, Region};
use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::held::{Held, allocated, alone, await_fall};
use crate::team::{self, Case, Member, Setup, on_card};
use crate::{reference, rig};

/// One node, nodes of one rank, and tiers.
const LAYOUTS: [&[usize]; 3] = [&[0, 0, 0], &[0, 1], &[0, 1, 0, 1]];

/// These tests change the pages of GPU memory, which only the rig allows.
#[track_caller]
fn on_the_rig(body: impl FnOnce()) {
    rig::run(&[("RIG_MULTIPROCESSORS", "3")], body);
}

/// Puts `data` at the start or at the end of the arena's `nth` room, which has forbidden pages on both sides.
fn fence_in(member: &Member, nth: usize, data: &[u8], at_end: bool, access: i32) -> usize {
    const ROOM: usize = 256 << 10;
    let start = member.arena.address() + (2 * nth + 1) * ROOM;
    // SAFETY: the pages are the arena's, to which there are no references.
    let protect = |at: usize, access| assert_eq!(unsafe { libc::mprotect(at as _, ROOM, access) }, 0);
    [(start - ROOM, PROT_NONE), (start, PROT_READ | PROT_WRITE), (start + ROOM, PROT_NONE)]
        .into_iter()
        .for_each(|(at, to)| protect(at, to));
    let address = if at_end { start + ROOM - data.len() } else { start };
    // SAFETY: as above.
    unsafe { data.as_ptr().copy_to(address as _, data.len()) };
    protect(start, access);
    address
}

fn read(address: usize, bytes: usize) -> Vec<u8> {
    // SAFETY: callers pass buffers whose calls are over.
    unsafe { std::slice::from_raw_parts(address as *const u8, bytes) }.to_vec()
}

#[test]
fn no_byte_beside_a_buffer_is_read_or_written_and_no_input_is_written() {
    let work = |member: &Member| {
        let (me, size) = (member.rank, member.nodes.len());
        let pair = member.communicator(&Options::default());
        for (index, plan) in ["", "two-hop,packets", "two-hop,slots,chunk=768"].into_iter().enumerate() {
            let comm = member.communicator(&Options { plan: Some(plan.into()), ..Options::default() });
            for seed in 0..16 {
                let case = Case::random(seed + 16 * index as u64, size);
                let (kind, count, at_end) = (Kind::ALL[seed as usize / 2], (case.count % 700) | 1, seed % 2 == 0);
                let op = if case.op == Op::PreMulSum { Op::Sum } else { case.op };
                let case = Case { kind, count, op, bias: false, ..case };
                let (data, wanted) = (case.input(me, size), case.expected(me, member.nodes, &[]));
                let input = fence_in(member, 0, &data, at_end, PROT_READ);
                let output = fence_in(member, 1, &vec![0; wanted.len()], at_end, PROT_READ | PROT_WRITE);
                let call = Call::new(kind, input, output, count, case.datatype);
                member.submit(&comm, &[Call { reduction: op.into(), root: Rank(case.root as u32), ..call }]).unwrap();
                reference::assert_same(case.datatype, &read(output, wanted.len()), &wanted, case);
            }
        }
        for (index, bytes) in [1, 3, 7, 9, 17, 4099, 200_003].into_iter().flat_map(|bytes| [bytes; 2]).enumerate() {
            let (data, at_end) = (|rank| reference::input(DataType::U8, bytes, rank as u64), index % 2 == 0);
            let input = fence_in(member, 0, &data(me), at_end, PROT_READ);
            let output = fence_in(member, 1, &vec![0; bytes], at_end, PROT_READ | PROT_WRITE);
            let ends = [(Kind::Send, (me + 1) % size), (Kind::Recv, (me + size - 1) % size)];
            let call =
                |(kind, peer)| Call { root: Rank(peer as u32), ..Call::new(kind, input, output, bytes, DataType::U8) };
            member.submit(&pair, &ends.map(call)).unwrap();
            assert!(read(output, bytes) == data(ends[1].1));
        }
    };
    LAYOUTS.iter().for_each(|nodes| Setup::host(nodes).run(work));
    on_the_rig(|| LAYOUTS.iter().for_each(|nodes| Setup::gpus(nodes).run(work)));
}

/// Blocks of which only the first and last `EDGE` bytes count. Except on a card, nearly all the rest is the same few pages.
struct Vast {
    region: Region,
    block: usize,
}

impl Vast {
    const EDGE: usize = 4096;

    fn new(member: &Member, blocks: usize, block: usize) -> Self {
        const PIECE: usize = 2 << 20;
        let vast = Self { region: Region::new(member.world.place(), (blocks * block).max(1)).unwrap(), block };
        if on_card() && vast.region.gpu().is_some() {
            return vast;
        }
        let file = std::fs::File::from(memfd_create(c"same", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(PIECE as u64).unwrap();
        for at in (0..blocks * block).step_by(PIECE).filter(|at| (PIECE..block - 2 * PIECE).contains(&(at % block))) {
            let (at, flags) = (vast.region.address() + at, libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE);
            // SAFETY: the addresses are the region's, to which there are no references.
            let mapped = unsafe { libc::mmap(at as _, PIECE, PROT_READ | PROT_WRITE, flags, file.as_raw_fd(), 0) };
            assert_eq!(mapped as usize, at);
        }
        vast
    }

    fn edge(&self, at: usize) -> Vec<u8> {
        let (address, mut data) = (self.region.address() + at, vec![0; Self::EDGE]);
        self.region
            .gpu()
            .map_or_else(|| read(address, Self::EDGE), |gpu| gpu.read(address, &mut data).map(|()| data).unwrap())
    }

    fn edges(&self) -> impl Iterator<Item = usize> {
        let block = self.block;
        (0..self.region.len() / block).flat_map(move |nth| [nth * block, (nth + 1) * block - Self::EDGE])
    }
}

fn calls_beyond_32_bits(setup: Setup, kinds: &[Kind]) {
    setup.run(|member| {
        let (comm, me, size) = (member.communicator(&Options::default()), member.rank, setup.size());
        for &kind in kinds {
            // A message goes from rank 0 to rank 1.
            let kind = if kind == Kind::Send && me == 1 { Kind::Recv } else { kind };
            // The same call on the edges alone.
            let small = Case { datatype: DataType::U64, ..Case::new(kind, 2 * Vast::EDGE / 8) };
            let most = kind.blocks(size, true).into_iter().max().unwrap();
            let block = ((4 << 30) / most + (1 << 20)) / 8 * 8 + 8;
            let [input, output] = kind.blocks(size, me == 0).map(|blocks| Vast::new(member, blocks, block));
            for (at, edge) in input.edges().zip(small.input(me, size).chunks(Vast::EDGE)) {
                input.region.write(at, edge).unwrap();
            }
            // Where the type does not matter, the count passes 32 bits too.
            let datatype = if kind.reduces() { DataType::U64 } else { DataType::U8 };
            let call =
                Call::new(kind, input.region.address(), output.region.address(), block / datatype.bytes(), datatype);
            let (call, wanted) = match (kind, me) {
                (Kind::Send, 0) => (Some(Call { root: Rank(1), ..call }), Vec::new()),
                (Kind::Recv, 1) => (Some(call), Case { kind: Kind::Send, ..small }.input(0, size)),
                (Kind::Send, _) => (None, Vec::new()),
                _ => (Some(call), small.expected(me, member.nodes, &[])),
            };
            member.meet();
            member.submit(&comm, call.as_slice()).unwrap();
            member.meet();
            let found: Vec<_> = output.edges().flat_map(|at| output.edge(at)).collect();
            reference::assert_same(DataType::U64, &found, &wanted, (kind, member.nodes));
        }
    });
}

#[test]
#[ignore = "moves tens of gigabytes"]
fn counts_and_offsets_beyond_32_bits_arrive() {
    use Kind::*;
    calls_beyond_32_bits(Setup::host(&[0, 0]), &[Broadcast, AllToAll, ReduceScatter]);
    calls_beyond_32_bits(Setup::host(&[0, 0, 1]), &[Gather]);
    calls_beyond_32_bits(Setup::host(&[0, 1, 0]), &[Send]);
}

#[test]
#[ignore = "moves gigabytes"]
fn counts_and_offsets_beyond_32_bits_arrive_on_gpus() {
    use Kind::*;
    team::on_gpus(&[], || {
        calls_beyond_32_bits(Setup::gpus(&[0, 0]), &[Scatter]);
        if on_card() {
            calls_beyond_32_bits(
                Setup::gpus(&[0, 0]),
                &[Broadcast, AllReduce, ReduceScatter, AllGather, AllToAll, Send],
            );
            calls_beyond_32_bits(Setup::gpus(&[0, 0, 1]), &[Scatter]);
        }
    });
}

#[test]
#[ignore = "is slow on the rig"]
fn results_stay_right_where_each_field_of_the_calls_number_wraps() {
    let work = |member: &Member| {
        for bits in [7, 30, 31, 32, 40] {
            let comm = member.communicator(&Options { first_sequence: (1 << bits) - 3, ..Options::default() });
            let case = |seed| Case { seed, ..Case::new(Kind::AllReduce, [3, 3, 5000][seed as usize % 3]) };
            (0..6).for_each(|seed| member.verify(&comm, &[case(seed)]));
        }
    };
    LAYOUTS.iter().for_each(|nodes| Setup::host(nodes).run(work));
    on_the_rig(|| LAYOUTS.iter().for_each(|nodes| Setup::gpus(nodes).run(work)));
}

#[test]
fn a_bf16_sum_rounds_once_at_any_size_and_offset() {
    let work = |member: &Member| {
        let comm = member.communicator(&Options::default());
        let all =
            |value, count| reference::buffer(DataType::Bf16, [reference::number(DataType::Bf16, value)]).repeat(count);
        for (count, skew) in [(1, 0), (512, 2), (20_001, 6), (300_000, 0)] {
            member.reset();
            // 256 + 1 is 256 in bf16, so a sum that rounds at each hop stays there.
            let data = member.store(&all(if member.rank == count % 8 { 256.0 } else { 1.0 }, count), skew);
            member.submit(&comm, &[Call::new(Kind::AllReduce, data, data, count, DataType::Bf16)]).unwrap();
            assert!(member.load(data, 2 * count) == all(264.0, count), "{count} elements");
        }
    };
    Setup::host(&[0; 8]).run(work);
    on_the_rig(|| Setup::gpus(&[0; 8]).run(work));
}

#[test]
fn a_communicator_takes_little_gpu_memory_and_one_of_one_rank_next_to_none() {
    on_the_rig(|| {
        for (nodes, most) in [(&[0][..], 2 << 20), (&[0, 0], 64 << 20), (&[0, 0, 1], 64 << 20)] {
            Setup::gpus(nodes).run(|member| {
                let free = || member.world.place().gpu().unwrap().free_memory().unwrap().0;
                let before = free();
                let comms: Vec<_> = (0..16).map(|_| member.communicator(&Options::default())).collect();
                assert!(before - free() <= comms.len() * most, "{nodes:?}: {} bytes", before - free());
            });
        }
    });
}

/// After as many rounds again, the process holds what it held after the first.
fn come_and_go(setup: Setup, rounds: usize) {
    setup.run(|member| {
        let (all, mut first) = (member.world.team(), None);
        for _ in 0..2 {
            for round in 0..rounds {
                let (color, key) = (Some(0), (member.rank * round % 3) as i32);
                let team = match round % 4 {
                    0 => regroup::split(&all, color, key, Health::new()).unwrap().unwrap().team(),
                    _ => all.split(Some(0), key.into()).unwrap().unwrap(),
                };
                let comm = farside::collective::Communicator::new(team, &Options::default()).unwrap();
                member.submit(&comm, &[Call::new(Kind::Barrier, 0, 0, 0, DataType::U8)]).unwrap();
            }
            member.meet();
            let (held, bytes) = *first.get_or_insert_with(|| (Held::now(), allocated()));
            // Links are made on first use, and a pool of pinned memory grows to its largest use.
            Held { descriptors: held.descriptors + 16, shared: held.shared + 16, ..held }.await_return();
            await_fall("bytes", allocated, bytes + (384 << 10));
            member.meet();
        }
    });
}

#[test]
fn teams_and_communicators_come_and_go_at_no_cost() {
    alone(|| come_and_go(Setup::host(&[0, 0, 1]), 40));
}

#[test]
#[ignore = "makes thousands of communicators"]
fn thousands_of_teams_and_communicators_come_and_go_at_no_cost() {
    alone(|| come_and_go(Setup::host(&[0, 0, 1]), 1500));
    on_the_rig(|| come_and_go(Setup::gpus(&[0, 0]), 200));
}
