//! Threads as the ranks of a team on the host or on GPUs, and calls that they check against the reference.

use std::cell::Cell;
use std::sync::Barrier;

use farside::bootstrap::UniqueId;
use farside::collective::msccl::Program;
use farside::collective::{Call, Communicator, Factor, Kind, Options, Reduction, submit};
use farside::device::element::{DataType, Op};
use farside::gpu::{self, OwnedStream, Stream};
use farside::settings::Transport;
use farside::world::{Health, JoinOptions, Place, Region, World};
use farside::{Rank, Result};

use crate::{ranks, reference, rig};

const GUARD: [u8; 16] = [0x5a; 16];

pub fn on_card() -> bool {
    std::env::var_os("TEST_ON_CARD").is_some()
}

#[track_caller]
pub fn on_gpus(variables: &[(&str, &str)], body: impl FnOnce()) {
    if on_card() { body() } else { rig::run(&[variables, &[("RIG_MULTIPROCESSORS", "3")]].concat(), body) }
}

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub nodes: &'a [usize],
    /// A bit for each rank that has a GPU.
    pub on_gpu: u64,
    pub transport: Option<Transport>,
}

impl<'a> Setup<'a> {
    pub fn host(nodes: &'a [usize]) -> Self {
        Self { nodes, on_gpu: 0, transport: None }
    }

    pub fn gpus(nodes: &'a [usize]) -> Self {
        Self { on_gpu: u64::MAX, ..Self::host(nodes) }
    }

    pub fn size(self) -> usize {
        self.nodes.len()
    }

    pub fn run(self, work: impl Fn(&Member) + Sync) {
        // A child that was started for a test's GPU part has no need to repeat its host part.
        if self.on_gpu == 0 && std::env::var("RIG_CASE").is_ok_and(|case| !case.ends_with("alone")) {
            return;
        }
        let (id, barrier) = (UniqueId::local().unwrap(), Barrier::new(self.size()));
        ranks::threads(self.size(), |rank| work(&self.join(&id, rank, &barrier).unwrap()));
    }

    pub fn join(self, id: &UniqueId, rank: usize, barrier: &'a Barrier) -> Result<Member<'a>> {
        let open = |runtime: &'static gpu::Runtime| Place::Gpu(runtime.open(rank % runtime.count()).unwrap());
        let place =
            if self.on_gpu >> (rank % 64) & 1 == 1 { open(gpu::runtime().unwrap().unwrap()) } else { Place::Host };
        let (arena, stream) = (Region::new(&place, 96 << 20).unwrap(), place.gpu().map(|gpu| gpu.stream().unwrap()));
        let options = JoinOptions { transport: self.transport, ..JoinOptions::on_host(self.nodes[rank]) };
        let world = World::join_with(id, Rank(rank as u32), self.size(), place, Health::new(), &options)?;
        Ok(Member { rank, world, nodes: self.nodes, arena, used: Cell::new(0), stream, barrier })
    }
}

pub struct Member<'a> {
    pub rank: usize,
    pub world: World,
    pub arena: Region,
    pub nodes: &'a [usize],
    used: Cell<usize>,
    stream: Option<OwnedStream>,
    barrier: &'a Barrier,
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.health().fail(farside::Error::Usage("a rank panicked".into()));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub count: usize,
    pub datatype: DataType,
    pub op: Op,
    pub root: usize,
    /// Bytes by which rank 1's input and output are misaligned; other ranks' by multiples of them.
    pub skew: [usize; 2],
    /// Further bytes, on every rank.
    pub shift: usize,
    pub in_place: bool,
    pub bias: bool,
    pub harsh: bool,
    pub seed: u64,
    pub program: Option<&'static Program>,
}

impl Case {
    pub fn new(kind: Kind, count: usize) -> Self {
        let (datatype, op) = (DataType::F32, Op::Sum);
        Self {
            kind,
            count,
            datatype,
            op,
            root: 0,
            skew: [0; 2],
            shift: 0,
            in_place: false,
            bias: false,
            harsh: false,
            seed: 0,
            program: None,
        }
    }

    pub fn random(seed: u64, size: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let kind = if random.usize(..3) == 0 { Kind::AllReduce } else { Kind::ALL[random.usize(..9)] };
        let (datatype, scale) = (
            *random.choice(DataType::ALL).unwrap(),
            random.u32(1..if on_card() && seed.is_multiple_of(5) { 18 } else { 14 }),
        );
        Self {
            datatype,
            op: *random.choice(Op::ALL).unwrap(),
            root: random.usize(..size),
            skew: [(); 2].map(|()| random.choice([0, 0, 0, 1, 8, datatype.bytes()]).unwrap()),
            in_place: random.bool(),
            bias: kind == Kind::AllReduce && random.usize(..4) == 0,
            seed,
            ..Self::new(kind, random.usize(1..1 << scale))
        }
    }

    pub fn input(&self, rank: usize, size: usize) -> Vec<u8> {
        let make = if self.harsh { reference::harsh_input } else { reference::input };
        make(self.datatype, self.count * self.kind.blocks(size, rank == self.root)[0], self.seed * 64 + rank as u64)
    }

    fn factor(&self, rank: usize) -> u64 {
        reference::number(self.datatype, [3.0, 1.5, 2.0][rank % 3])
    }

    pub fn expected(&self, me: usize, nodes: &[usize], bias: &[u8]) -> Vec<u8> {
        let (size, bytes) = (nodes.len(), self.count * self.datatype.bytes());
        if self.kind.blocks(size, me == self.root)[1] == 0 {
            return Vec::new();
        }
        let mine = |input: Vec<u8>| if input.len() > bytes { input[me * bytes..][..bytes].to_vec() } else { input };
        let inputs: Vec<_> = (0..size).map(|rank| mine(self.input(rank, size))).collect();
        if !self.kind.reduces() {
            return inputs.concat();
        }
        let factors: Vec<_> = (0..size).map(|rank| self.factor(rank)).collect();
        let result = reference::reduce(self.datatype, self.op, &inputs, nodes, &factors);
        if self.bias { reference::reduce(self.datatype, Op::Sum, &[result, bias.to_vec()], &[], &[]) } else { result }
    }
}

impl Member<'_> {
    pub fn communicator(&self, options: &Options) -> Communicator {
        Communicator::new(self.world.team(), options).unwrap()
    }

    pub fn meet(&self) {
        self.barrier.wait();
    }

    pub fn reset(&self) {
        self.used.set(0);
    }

    /// Puts `data` in the arena between guards, `skew` bytes past a line.
    pub fn store(&self, data: &[u8], skew: usize) -> usize {
        let at = self.used.get().next_multiple_of(256) + 256 + skew;
        self.used.set(at - skew + data.len() + 256);
        self.arena.write(at - GUARD.len(), &[&GUARD, data, &GUARD].concat()).unwrap();
        self.arena.address() + at
    }

    /// What was stored at `address`, whose guards must be whole.
    pub fn load(&self, address: usize, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes + 2 * GUARD.len()];
        match self.arena.gpu() {
            Some(gpu) => gpu.read(address - GUARD.len(), &mut data).unwrap(),
            // SAFETY: the range is in the arena.
            None => unsafe { data.as_mut_ptr().copy_from((address - GUARD.len()) as *const u8, data.len()) },
        }
        assert!(data.starts_with(&GUARD) && data.ends_with(&GUARD), "a byte beside the buffer changed");
        data[GUARD.len()..][..bytes].to_vec()
    }

    /// Runs a group to its end.
    pub fn submit(&self, comm: &Communicator, calls: &[Call]) -> Result<()> {
        let stream = self.stream.as_ref().map_or(Stream::NULL, OwnedStream::raw);
        calls.iter().try_for_each(|call| comm.check(call, stream))?;
        // SAFETY: the buffers are in the arena, and nothing else uses them before the flush.
        unsafe { submit(&calls.iter().map(|&call| (comm, call, stream)).collect::<Vec<_>>())? };
        comm.flush()
    }

    /// Runs the cases as one group, and checks the results.
    pub fn verify(&self, comm: &Communicator, cases: &[Case]) {
        self.reset();
        let (calls, expected): (Vec<_>, Vec<_>) =
            cases.iter().map(|case| self.prepare(case, self.rank, self.nodes)).unzip();
        self.submit(comm, &calls).unwrap_or_else(|error| panic!("{error}: {cases:?}"));
        for ((case, call), (address, wanted)) in cases.iter().zip(&calls).zip(expected) {
            reference::assert_same(
                case.datatype,
                &self.load(address, wanted.len()),
                &wanted,
                (case, self.nodes, comm.describe(call)),
            );
        }
    }

    /// The call of the rank `me` of a team on `nodes`, and where what must be afterwards.
    pub fn prepare(&self, case: &Case, me: usize, nodes: &[usize]) -> (Call, (usize, Vec<u8>)) {
        let (size, bytes) = (nodes.len(), case.count * case.datatype.bytes());
        let (data, bias) = (case.input(me, size), reference::input(case.datatype, case.count, !case.seed));
        let wanted = case.expected(me, nodes, &bias);
        let [skew, output_skew] = case.skew.map(|skew| skew * me % 128 + case.shift);
        let (input, output, whole) = if case.in_place && !data.is_empty() && !wanted.is_empty() {
            // The smaller buffer is this rank's block of the larger.
            let longest = data.len().max(wanted.len());
            let [input_at, output_at] = [&data, &wanted].map(|part| if part.len() < longest { me * bytes } else { 0 });
            let mut whole = vec![0xcd; longest];
            whole[input_at..][..data.len()].copy_from_slice(&data);
            let base = self.store(&whole, skew);
            whole[output_at..][..wanted.len()].copy_from_slice(&wanted);
            (base + input_at, base + output_at, (base, whole))
        } else {
            // A broadcast's output lies at the same place on every rank, as windows need.
            let (output, input) = (self.store(&vec![0xcd; wanted.len()], output_skew), self.store(&data, skew));
            (if data.is_empty() { 0 } else { input }, if wanted.is_empty() { 0 } else { output }, (output, wanted))
        };
        let stored = Factor::At(self.store(&case.factor(me).to_le_bytes(), 0));
        let call = Call {
            reduction: Reduction {
                op: case.op,
                factor: if me.is_multiple_of(2) { stored } else { Factor::Bits(case.factor(me)) },
            },
            root: Rank(case.root as u32),
            program: case.program,
            bias: if case.bias { self.store(&bias, skew) } else { 0 },
            ..Call::new(case.kind, input, output, case.count, case.datatype)
        };
        (call, whole)
    }
}
