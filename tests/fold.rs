//! The host's folds against the scalar reference, with every instruction set that this processor has.

#[path = "common/reference.rs"]
mod reference;

use farside::collective::reduce::{Fold, InstructionSet, average_factor, fold, fold_with, widen_factor};
use farside::device::element::{DataType, Op};

fn sets() -> impl Iterator<Item = InstructionSet> {
    let sets = [InstructionSet::Baseline, InstructionSet::Avx2, InstructionSet::Avx512];
    sets.into_iter().filter(|&set| set <= InstructionSet::best())
}

/// Folds misaligned copies of `inputs` both in place and into a buffer with guard bytes.
fn check(datatype: DataType, op: Op, inputs: &[Vec<u8>], scalars: &[u64]) {
    let expected = reference::reduce(datatype, op, inputs, &[], scalars);
    let divisor = if op == Op::Avg { inputs.len() as u32 } else { 1 };
    let what = Fold { datatype, op, scale: matches!(op, Op::Avg | Op::PreMulSum), divisor };
    let factors: Vec<_> = match op {
        Op::Avg => vec![average_factor(datatype, inputs.len()); inputs.len()],
        _ => scalars.iter().map(|&bits| widen_factor(datatype, bits)).collect(),
    };
    for set in sets() {
        let mut copies: Vec<_> = inputs.iter().map(|input| [&[0], &input[..]].concat()).collect();
        let mut guarded = vec![0x5a; expected.len() + 6];
        let places: Vec<_> = copies.iter_mut().map(|copy| copy[1..].as_mut_ptr()).collect();
        let sources: Vec<_> = places.iter().map(|place| place.cast_const()).collect();
        // SAFETY: every buffer has `expected.len()` bytes from its pointer on.
        unsafe { fold_with(set, what, &sources, &factors, &[places[0], guarded[3..].as_mut_ptr()], expected.len()) };
        reference::assert_same(datatype, &copies[0][1..], &expected, (set, what, inputs.len()));
        assert_eq!(guarded, [&[0x5a; 3], &copies[0][1..], &[0x5a; 3]].concat(), "{set:?} {what:?}");
    }
}

#[test]
fn every_type_and_operation_matches_the_reference() {
    for &datatype in DataType::ALL {
        for &op in Op::ALL {
            for (ranks, count) in [(1, 135), (2, 0), (2, 1), (3, 301), (8, 256)] {
                for generate in [reference::input, reference::harsh_input] {
                    let inputs: Vec<_> = (0..ranks).map(|rank| generate(datatype, count, rank)).collect();
                    let scalars = reference::elements(datatype, &reference::input(datatype, inputs.len(), 99));
                    check(datatype, op, &inputs, &scalars);
                }
            }
        }
    }
}

#[test]
fn every_narrow_float_widens_and_rounds_exactly() {
    for datatype in [DataType::E4m3, DataType::E5m2] {
        let pairs = [0, 8].map(|shift| reference::buffer(datatype, (0..1 << 16).map(|pair| pair >> shift)));
        check(datatype, Op::Sum, &pairs, &[]);
        check(datatype, Op::Prod, &pairs, &[]);
    }
    for datatype in [DataType::F16, DataType::Bf16] {
        for scalar in [0.5, 1.5] {
            check(
                datatype,
                Op::PreMulSum,
                &[reference::buffer(datatype, 0..1 << 16)],
                &[reference::number(datatype, scalar)],
            );
        }
    }
}

#[test]
fn an_average_over_more_ranks_than_the_type_counts_is_right() {
    for datatype in [DataType::I8, DataType::U8] {
        for ranks in [128, 255, 257] {
            let inputs: Vec<_> =
                (0..ranks).map(|rank| (0..=255).map(|value| if rank == 0 { value } else { 0 }).collect()).collect();
            check(datatype, Op::Avg, &inputs, &[]);
        }
    }
}

#[test]
fn integers_are_divided_exactly() {
    fn divides<T: TryFrom<i128> + Into<i128> + Copy>(datatype: DataType, least: T, most: T) {
        let mut random = fastrand::Rng::with_seed(1);
        let (least, most, powers) = (least.into(), most.into(), (1..32).map(|power| 1u32 << power));
        for divisor in (2..260).chain(powers.flat_map(|power| [power - 1, power, power + 1])).chain([u32::MAX]) {
            let by = i128::from(divisor);
            let multiples = [least, 0, most, random.i128(least..=most)].map(|near| near / by * by);
            let edges = multiples.into_iter().chain([least, most]).flat_map(|edge| edge - 1..=edge + 1);
            let values = edges.chain(-128..256).filter_map(|value| T::try_from(value).ok()).collect::<Vec<_>>();
            for set in sets() {
                let (what, mut got) = (Fold { datatype, op: Op::Avg, scale: false, divisor }, values.clone());
                // SAFETY: both have that size.
                unsafe {
                    fold_with(
                        set,
                        what,
                        &[values.as_ptr().cast()],
                        &[],
                        &[got.as_mut_ptr().cast()],
                        size_of_val(&got[..]),
                    )
                };
                for (&value, got) in values.iter().zip(got) {
                    assert_eq!(got.into(), value.into() / by, "{set:?} {datatype:?} {} / {by}", value.into());
                }
            }
        }
    }
    divides(DataType::I8, i8::MIN, i8::MAX);
    divides(DataType::U8, 0, u8::MAX);
    divides(DataType::I32, i32::MIN, i32::MAX);
    divides(DataType::U32, 0, u32::MAX);
    divides(DataType::I64, i64::MIN, i64::MAX);
    divides(DataType::U64, 0, u64::MAX);
}

#[cfg(target_arch = "x86_64")]
#[test]
#[expect(deprecated, reason = "the test plays a program built with -ffast-math")]
fn subnormals_survive_a_thread_that_flushes_them() {
    use std::arch::x86_64::{_mm_getcsr, _mm_setcsr};
    let (smallest, mut sum) = (1u32, 0u32);
    let what = Fold { datatype: DataType::F32, op: Op::Sum, scale: false, divisor: 1 };
    // SAFETY: the pointers are to four bytes, and only `fold` computes with floats in the changed mode.
    let kept = unsafe {
        let mode = _mm_getcsr();
        _mm_setcsr(mode | 0x8040);
        fold(what, &[(&raw const smallest).cast(); 2], &[], &[(&raw mut sum).cast()], 4);
        let kept = _mm_getcsr() & 0x8040;
        _mm_setcsr(mode);
        kept
    };
    assert_eq!((sum, kept), (2, 0x8040));
}

#[cfg(target_arch = "aarch64")]
#[test]
fn subnormals_survive_a_thread_that_flushes_them() {
    const FLUSH: u64 = 1 << 24;
    let (smallest, mut sum, kept): (u32, u32, u64);
    (smallest, sum) = (1, 0);
    let what = Fold { datatype: DataType::F32, op: Op::Sum, scale: false, divisor: 1 };
    // SAFETY: the pointers are to four bytes, and only `fold` computes with floats in the changed mode.
    unsafe {
        std::arch::asm!("msr fpcr, {}", in(reg) FLUSH);
        fold(what, &[(&raw const smallest).cast(); 2], &[], &[(&raw mut sum).cast()], 4);
        std::arch::asm!("mrs {}, fpcr", "msr fpcr, xzr", out(reg) kept);
    }
    assert_eq!((sum, kept), (2, FLUSH));
}

#[test]
fn a_thread_that_rounds_upwards_gets_the_same_bits() {
    unsafe extern "C" {
        fn fesetround(mode: i32) -> i32;
        fn fegetround() -> i32;
    }
    let upwards = [("x86_64", 0x800), ("aarch64", 0x40_0000), ("powerpc64", 2)];
    let upwards = upwards.iter().find(|(arch, _)| *arch == std::env::consts::ARCH).unwrap().1;
    let (terms, mut sum) = ([1.0f32, 1e-20], 0f32);
    let what = Fold { datatype: DataType::F32, op: Op::Sum, scale: false, divisor: 1 };
    // SAFETY: the pointers are to four bytes, and only `fold` computes with floats in the changed mode.
    let kept = unsafe {
        assert_eq!(fesetround(upwards), 0);
        fold(what, &terms.each_ref().map(|term| std::ptr::from_ref(term).cast()), &[], &[(&raw mut sum).cast()], 4);
        (fegetround(), fesetround(0)).0
    };
    assert_eq!((sum, kept), (1.0, upwards));
}
