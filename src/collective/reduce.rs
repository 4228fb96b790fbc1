//! The host's folds: any number of sources reduced into any number of destinations.
//!
//! `device/farside/reduce.hpp` follows the same rules, so both give the same bits. Sources fold from
//! the left. Floats narrower than `f32` accumulate in `f32` and round once. Integers wrap.

mod mode;
mod number;

use crate::device::element::{DataType, Op};
use number::{Accumulator, Bf16, Divisor, E4m3, E5m2, Element, F16, convert};

/// What a fold computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fold {
    /// The type of the sources' and destinations' elements.
    pub datatype: DataType,
    /// The operation. `Avg` and `PreMulSum` fold as `Sum`.
    pub op: Op,
    /// Whether a sum multiplies each source by its factor first. `Avg` of integers never does.
    pub scale: bool,
    /// If above 1, divides an integer result, truncating towards zero. Floats ignore it.
    pub divisor: u32,
}

/// Evaluates `$body` with `$element` as the Rust type of `$datatype`.
macro_rules! with_element {
    ($datatype:expr, $element:ident => $body:expr) => {
        with_element!(@ $datatype, $element, $body, I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64,
            F16 F16, F32 f32, F64 f64, Bf16 Bf16, E4m3 E4m3, E5m2 E5m2)
    };
    (@ $datatype:expr, $element:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $datatype {
            $(DataType::$name => {
                type $element = $type;
                $body
            })*
        }
    };
}

/// The factor that makes a sum over `ranks` an average: 1/`ranks` for floats, and 1 for integers.
pub fn average_factor(datatype: DataType, ranks: usize) -> u64 {
    with_element!(datatype, E => <E as Element>::Wide::reciprocal(ranks).to_factor())
}

/// The factor with the value of the element whose bits are the low ones of `bits`.
pub fn widen_factor(datatype: DataType, bits: u64) -> u64 {
    with_element!(datatype, E => E::truncate(bits).widen().to_factor())
}

/// Reduces `bytes` of every source, in order, and stores the result in every destination.
///
/// `factors` has the bits of one accumulator for each source, and is read only with `fold.scale`.
/// One source that is neither scaled nor divided is copied bit for bit.
///
/// # Safety
///
/// Every pointer must be valid for `bytes`, at any alignment. A destination may equal a source, but
/// must not overlap one otherwise.
///
/// # Panics
///
/// If there is no source, or a scaled source has no factor.
pub unsafe fn fold(fold: Fold, sources: &[*const u8], factors: &[u64], dests: &[*mut u8], bytes: usize) {
    // A few elements are done before the wide registers are ready.
    let set = if bytes <= 16 { InstructionSet::Baseline } else { InstructionSet::best() };
    // SAFETY: the caller's promise.
    unsafe { fold_with(set, fold, sources, factors, dests, bytes) }
}

/// The instructions that a fold may use, from the fewest to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstructionSet {
    /// What the library was compiled for.
    Baseline,
    /// AVX2 and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl InstructionSet {
    /// The most that this processor has.
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            if has!("avx2") && has!("f16c") {
                let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                return if wide { Self::Avx512 } else { Self::Avx2 };
            }
        }
        Self::Baseline
    }
}

/// [`fold`] with the instructions of `set`.
///
/// # Safety
///
/// As for [`fold`], and `set` must be at most [`InstructionSet::best`].
#[inline]
pub unsafe fn fold_with(
    set: InstructionSet,
    mut fold: Fold,
    sources: &[*const u8],
    factors: &[u64],
    dests: &[*mut u8],
    bytes: usize,
) {
    let integer = with_element!(fold.datatype, E => <E as Element>::Wide::INTEGER);
    fold.scale &= matches!(fold.op, Op::Sum | Op::PreMulSum) || (fold.op == Op::Avg && !integer);
    if let [source] = *sources
        && !fold.scale
        && !(integer && fold.divisor > 1)
    {
        for &dest in dests.iter().filter(|dest| dest.cast_const() != source) {
            // SAFETY: both are valid for `bytes`, and they differ, so they do not overlap.
            unsafe { dest.copy_from_nonoverlapping(source, bytes) };
        }
        return;
    }
    assert!(!sources.is_empty() && (!fold.scale || factors.len() >= sources.len()), "a source or factor is missing");
    let body: unsafe fn(&Task) = with_element!(fold.datatype, E => match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => x86::avx512::<E>,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => x86::avx2::<E>,
        _ => run::<E, false>,
    });
    let _mode = mode::ExactArithmetic::enter();
    // SAFETY: the caller's promise covers the pointers and the instruction set.
    unsafe { body(&Task { fold, sources, factors, dests, bytes }) }
}

struct Task<'a> {
    fold: Fold,
    sources: &'a [*const u8],
    factors: &'a [u64],
    dests: &'a [*mut u8],
    bytes: usize,
}

/// The one body, inlined into a function for each instruction set. `F16C` says that the set has it.
#[inline(always)]
unsafe fn run<E: Element, const F16C: bool>(task: &Task) {
    let count = task.bytes / size_of::<E>();
    let divisor = if E::Wide::INTEGER { Divisor::new(task.fold.divisor, 8 * size_of::<E>()) } else { None };
    // SAFETY: each call covers whole tiles below `count`.
    unsafe {
        let done = if const { size_of::<E::Wide>() == 1 } {
            tiles::<E, 128, F16C>(task, divisor, 0, count)
        } else {
            tiles::<E, 32, F16C>(task, divisor, 0, count)
        };
        let done = tiles::<E, 8, F16C>(task, divisor, done, count);
        tiles::<E, 1, false>(task, divisor, done, count);
    }
}

/// Folds tiles of `N` elements, which stay in registers, from `at` while they fit. Returns where it stopped.
#[inline(always)]
unsafe fn tiles<E: Element, const N: usize, const F16C: bool>(
    task: &Task,
    divisor: Option<Divisor>,
    mut at: usize,
    count: usize,
) -> usize {
    let Task { fold, sources, factors, dests, .. } = *task;
    while count - at >= N {
        // Macros, because a closure would not be compiled with its caller's instruction set.
        macro_rules! load {
            ($source:expr) => {
                // SAFETY: the tile lies within the source, and the caller vouches for `F16C`.
                unsafe { E::widen_tile::<N, F16C>($source.cast::<E>().add(at).cast::<[E; N]>().read_unaligned()) }
            };
        }
        let mut tile = load!(sources[0]);
        macro_rules! combine {
            (|$a:ident, $b:ident, $index:pat_param| $result:expr) => {
                for ($index, source) in sources.iter().enumerate().skip(1) {
                    let next = load!(source);
                    for lane in 0..N {
                        let ($a, $b) = (tile[lane], next[lane]);
                        tile[lane] = $result;
                    }
                }
            };
        }
        match fold.op {
            Op::Prod => combine!(|a, b, _| a.times(b)),
            Op::Max => combine!(|a, b, _| if (b > a) | a.unordered() { b } else { a }),
            Op::Min => combine!(|a, b, _| if (b < a) | a.unordered() { b } else { a }),
            _ if fold.scale => {
                let first = E::Wide::from_factor(factors[0]);
                for value in &mut tile {
                    *value = value.times(first);
                }
                combine!(|a, b, index| a.plus(b.times(E::Wide::from_factor(factors[index]))));
            }
            _ => combine!(|a, b, _| a.plus(b)),
        }
        if let Some(divisor) = divisor {
            tile = convert(
                tile,
                #[inline(always)]
                |value| value.over(divisor),
            );
        }
        // SAFETY: the tile lies within each destination, and the caller vouches for `F16C`.
        unsafe {
            let result = E::narrow_tile::<N, F16C>(tile);
            for dest in dests {
                dest.cast::<E>().add(at).cast::<[E; N]>().write_unaligned(result);
            }
        }
        at += N;
    }
    at
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Element, Task, run};

    #[target_feature(enable = "avx2,f16c")]
    pub unsafe fn avx2<E: Element>(task: &Task) {
        // SAFETY: the caller's promise, and F16C is enabled.
        unsafe { run::<E, true>(task) }
    }

    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    pub unsafe fn avx512<E: Element>(task: &Task) {
        // SAFETY: the caller's promise, and F16C is enabled.
        unsafe { run::<E, true>(task) }
    }
}
