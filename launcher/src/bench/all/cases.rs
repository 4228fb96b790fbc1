//! The calls and sizes that the benchmark's programs run, and what each must leave in its output.

/// What a call leaves in `dest`, which held zeros. Pairs are ranks 0 and 1, and a root is rank 0.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Nothing,
    Put,
    Get,
    Trade,
    Sum,
    SumAtRoot,
    SumsScattered,
    Scan,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    Shift,
}

/// A call by its name in the programs, and the bytes at which it is timed.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    effect: Effect,
    sizes: &'static [usize],
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The floats after an output that must stay zero.
const GUARD: usize = 16;
/// A whole job that makes no call.
pub const START_UP: &str = "start-up";

pub const CALLS: [Call; 30] = {
    use Effect::*;
    const fn call(name: &'static str, effect: Effect, sizes: &'static [usize]) -> Call {
        Call { name, effect, sizes }
    }
    const NONE: &[usize] = &[0];
    const WORD: &[usize] = &[4];
    const SMALL: &[usize] = &[8, KIB, 64 * KIB];
    const USUAL: &[usize] = &[8, KIB, 64 * KIB, MIB];
    const MANY: &[usize] = &[8, 64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB];
    [
        call("ping-pong", Nothing, WORD),
        call("put-signal", Trade, SMALL),
        call("p", Put, WORD),
        call("g", Get, WORD),
        call("add", Put, WORD),
        call("fetch-add", Put, WORD),
        call("swap", Put, WORD),
        call("compare-swap", Put, WORD),
        call("put", Put, USUAL),
        call("get", Get, USUAL),
        call("put-nbi", Put, SMALL),
        call("get-nbi", Get, SMALL),
        call("strided-put", Put, &[64, 4 * KIB]),
        call("strided-get", Get, &[64, 4 * KIB]),
        call("lock", Nothing, NONE),
        call("barrier", Nothing, NONE),
        call("sync", Nothing, NONE),
        call("allocation", Nothing, &[4 * KIB]),
        call("all-reduce", Sum, MANY),
        call("reduce", SumAtRoot, USUAL),
        call("reduce-scatter", SumsScattered, USUAL),
        call("scan", Scan, USUAL),
        call("broadcast", Broadcast, USUAL),
        call("all-gather", AllGather, USUAL),
        call("collect", AllGather, USUAL),
        call("gather", Gather, USUAL),
        call("scatter", Scatter, USUAL),
        call("all-to-all", AllToAll, USUAL),
        call("strided-all-to-all", AllToAll, &[64, 4 * KIB]),
        call("send-recv", Shift, USUAL),
    ]
};

impl Call {
    /// Whether only ranks 0 and 1 take part.
    pub fn is_paired(&self) -> bool {
        matches!(self.effect, Effect::Put | Effect::Get | Effect::Trade) || self.name == "ping-pong"
    }
}

/// One call at one size.
#[derive(Clone, Copy)]
pub struct Case {
    pub call: Call,
    pub ranks: usize,
    /// Of the larger buffer, as it was asked for.
    size: usize,
    /// The floats by which the source is off its page. The output is off by twice as many.
    pub offset: usize,
}

/// Each call at its usual sizes, and then, if it has several, at two random sizes and odd offsets.
pub fn cases(ranks: usize, seed: u64, largest: usize) -> Vec<Case> {
    let (mut random, mut cases) = (fastrand::Rng::with_seed(seed), Vec::new());
    for call in CALLS {
        cases.extend(call.sizes.iter().map(|&size| Case { call, ranks, size, offset: 0 }));
        if let [_, .., most] = *call.sizes {
            let most = (4 * most).min(16 * MIB).min(largest) as f64;
            for half in [0.0, 0.5] {
                let size = (4.0 * (most / 4.0).powf(half + random.f64() / 2.0)) as usize;
                cases.push(Case { call, ranks, size, offset: 1 + 2 * random.usize(..8) });
            }
        }
    }
    cases.retain(|case| case.size <= largest);
    cases
}

impl Case {
    /// How many times the call's count fits in the larger buffer.
    fn blocks(&self) -> usize {
        use Effect::*;
        if matches!(self.call.effect, SumsScattered | AllGather | Gather | Scatter | AllToAll) { self.ranks } else { 1 }
    }

    fn count(&self) -> usize {
        (self.size / 4 / self.blocks()).max(self.size.min(1))
    }

    fn stride(&self) -> usize {
        if self.call.name.starts_with("strided") { 2 } else { 1 }
    }

    fn extent(&self) -> usize {
        self.bytes() / 4 * self.stride() + GUARD
    }

    /// Of the larger buffer.
    pub fn bytes(&self) -> usize {
        4 * self.count() * self.blocks()
    }

    /// The case on a program's command line.
    pub fn word(&self) -> String {
        format!("{}:{}:{}:{}", self.call.name, self.count(), self.offset, self.extent())
    }

    /// The checksum of `rank`'s output. `None` for a broadcast's root, which libraries treat differently.
    pub fn expected(&self, rank: usize) -> Option<u64> {
        use Effect::*;
        let (count, ranks, stride) = (self.count(), self.ranks, self.stride());
        let given = |rank: usize, i: usize| input(rank, self.offset + i * stride);
        let sum = |ranks: usize, i: usize| (0..ranks).map(|rank| given(rank, i)).sum();
        let element = |i: usize| match (self.call.effect, rank) {
            (Put, 1) | (Get, 0) | (Trade, 0 | 1) if i < count => given(1 - rank, i),
            (Sum, _) | (SumAtRoot, 0) => sum(ranks, i),
            (SumsScattered, _) if i < count => sum(ranks, rank * count + i),
            (Scan, _) => sum(rank + 1, i),
            (Broadcast, _) => given(0, i),
            (AllGather, _) | (Gather, 0) => given(i / count, i % count),
            (Scatter, _) if i < count => given(0, rank * count + i),
            (AllToAll, _) => given(i / count, rank * count + i % count),
            (Shift, _) => given((rank + ranks - 1) % ranks, i),
            _ => 0.0,
        };
        let elements = (0..self.bytes() / 4).map(|i| (i * stride, element(i)));
        ((self.call.effect, rank) != (Broadcast, 0)).then(|| checksum(elements))
    }
}

/// Element `i` of a rank's source, as in `harness.h`. Sums of these are exact.
pub fn input(rank: usize, i: usize) -> f32 {
    (1 + (rank * 37 + i) % 1021) as f32
}

/// Of elements and their positions, as in `harness.h`. Zeros add nothing.
pub fn checksum(elements: impl Iterator<Item = (usize, f32)>) -> u64 {
    let term = |(i, value): (usize, f32)| u64::from(value.to_bits()).wrapping_mul((i as u64).pow(2) + 1);
    elements.map(term).fold(0, u64::wrapping_add)
}
