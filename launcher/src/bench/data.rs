//! Inputs whose reduction is exact in any order, so that any library's result can be compared bit for bit.
//!
//! Buffers repeat a short random pattern, so that they are filled and checked at the memory's speed.

use farside::Rank;
use farside::device::element::{DataType, Op};

/// A pattern's length in bytes: a prime number of 16-byte words, so that a misplaced chunk shows.
pub const PERIOD: usize = 1021 * 16;

/// What outputs hold before a call. In no type is it a result.
const POISON: u8 = 0xee;

/// One of the patterns.
#[derive(Clone, Copy)]
pub enum Source {
    Poison,
    /// The reduction of all ranks' inputs.
    Reduced,
    Input(Rank),
}

impl Source {
    /// Where it starts in what [`patterns`] returns.
    pub fn offset(self) -> usize {
        PERIOD
            * match self {
                Self::Poison => 0,
                Self::Reduced => 1,
                Self::Input(rank) => 2 + rank.index(),
            }
    }
}

/// A part of a buffer that repeats `source`, beginning `start` bytes into it.
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: usize,
    pub bytes: usize,
    pub source: Source,
    pub start: usize,
}

/// The size of all patterns together.
pub fn patterns_bytes(ranks: usize) -> usize {
    (2 + ranks) * PERIOD
}

/// Every pattern, the same on every rank. Without an `op`, inputs are random bytes.
pub fn patterns(datatype: DataType, op: Option<Op>, ranks: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut patterns = vec![POISON; patterns_bytes(ranks)];
    let Some(op) = op else {
        random.fill(&mut patterns[Source::Input(Rank(0)).offset()..]);
        return patterns;
    };
    for at in (0..PERIOD).step_by(datatype.bytes()) {
        let (inputs, result) = element(&mut random, datatype, op, ranks);
        let inputs = Rank::all(ranks).map(Source::Input).zip(inputs.into_iter().map(f64::from));
        for (source, value) in inputs.chain([(Source::Reduced, result)]) {
            let bytes = &encode(value, datatype).to_le_bytes()[..datatype.bytes()];
            patterns[source.offset() + at..][..bytes.len()].copy_from_slice(bytes);
        }
    }
    patterns
}

/// What PreMulSum multiplies the input of `rank` by.
fn factor(rank: usize) -> f64 {
    [2.0, 1.0][rank % 2]
}

/// The factor of `rank`, as an element at the start of the bytes.
pub fn scalar(rank: Rank, datatype: DataType) -> [u8; 8] {
    encode(factor(rank.index()), datatype).to_le_bytes()
}

/// Draws each rank's value of one element, so that every partial result is exact, and reduces them.
fn element(random: &mut fastrand::Rng, datatype: DataType, op: Op, ranks: usize) -> (Vec<u32>, f64) {
    // Every whole number up to this one is exact in the type.
    let limit: u32 = match float_format(datatype) {
        Some((_, fraction)) => 1 << (fraction + 1).min(20),
        None if datatype.bytes() == 1 => 127,
        None => 1 << 20,
    };
    let limit = if op == Op::PreMulSum { limit / 2 } else { limit };
    let is_float = float_format(datatype).is_some();
    let mut values = vec![u32::from(op == Op::Prod); ranks];
    match op {
        Op::Max | Op::Min => values.fill_with(|| random.u32(1..=limit)),
        Op::Prod => (0..random.u32(1..=limit.ilog2())).for_each(|_| values[random.usize(..ranks)] *= 2),
        // 1/ranks is rounded, and only a power of two scales it exactly.
        Op::Avg if is_float && !ranks.is_power_of_two() => values[random.usize(..ranks)] = 1 << random.u32(0..=3),
        _ if 2 * ranks <= limit as usize => values.fill_with(|| random.u32(1..=limit / ranks as u32)),
        _ => (0..random.u32(1..=limit)).for_each(|_| values[random.usize(..ranks)] += 1),
    }
    let each = values.iter().copied().map(f64::from);
    let result = match op {
        Op::Max => each.fold(0.0, f64::max),
        Op::Min => each.fold(f64::MAX, f64::min),
        Op::Prod => each.product(),
        Op::Avg => each.sum::<f64>() / ranks as f64,
        Op::PreMulSum => each.enumerate().map(|(rank, value)| factor(rank) * value).sum(),
        Op::Sum => each.sum(),
    };
    (values, result)
}

/// The bits of a float's exponent and of its fraction.
fn float_format(datatype: DataType) -> Option<(u32, u32)> {
    match datatype {
        DataType::E4m3 => Some((4, 3)),
        DataType::E5m2 => Some((5, 2)),
        DataType::F16 => Some((5, 10)),
        DataType::Bf16 => Some((8, 7)),
        DataType::F32 => Some((8, 23)),
        DataType::F64 => Some((11, 52)),
        _ => None,
    }
}

/// The bits of zero or of a positive normal number. Floats round to nearest and integers down.
fn encode(value: f64, datatype: DataType) -> u64 {
    let Some((exponent, fraction)) = float_format(datatype) else { return value as u64 };
    let dropped = 52 - fraction;
    let rounded = (value.to_bits() + (1 << dropped >> 1)) >> dropped;
    rounded.saturating_sub((1024 - (1 << (exponent - 1))) << fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_the_bits_that_their_formats_define() {
        use DataType::*;
        assert_eq!([F16, Bf16, E4m3, E5m2, U8].map(|datatype| encode(3.0, datatype)), [0x4200, 0x4040, 0x44, 0x42, 3]);
        for value in [0.0, 1.0 / 3.0, 77.0] {
            assert_eq!(encode(value, F32), u64::from((value as f32).to_bits()));
            assert_eq!(encode(value, F64), value.to_bits());
        }
    }
}
