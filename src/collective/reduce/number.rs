//! The arithmetic of each element type, without branches, so that loops over it vectorise.

/// A type in which a fold accumulates.
pub trait Accumulator: Copy + Default + PartialOrd {
    const INTEGER: bool;
    fn from_factor(bits: u64) -> Self;
    fn to_factor(self) -> u64;
    fn reciprocal(ranks: usize) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, divisor: Divisor) -> Self;

    #[inline(always)]
    fn unordered(self) -> bool {
        self.ne(&self)
    }
}

/// Divides unsigned integers by a multiplication and shifts, exactly, as Granlund and Montgomery do.
#[derive(Clone, Copy)]
pub struct Divisor {
    multiplier: u64,
    shift: u32,
}

impl Divisor {
    /// For dividends of `bits`, if `divisor` is above 1.
    #[inline(always)]
    pub fn new(divisor: u32, bits: usize) -> Option<Self> {
        let divisor = u128::from(divisor).min(1 << bits);
        let shift = divisor.saturating_sub(1).checked_ilog2()?;
        Some(Self { multiplier: ((((2 << shift) - divisor) << bits) / divisor) as u64 + 1, shift })
    }
}

/// A type that buffers hold.
pub trait Element: Copy + Default {
    type Wide: Accumulator;
    fn truncate(bits: u64) -> Self;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    /// With `F16C`, the processor must have it, and `N` must be a multiple of 8.
    #[inline(always)]
    unsafe fn widen_tile<const N: usize, const F16C: bool>(tile: [Self; N]) -> [Self::Wide; N] {
        convert(tile, Self::widen)
    }

    /// With `F16C`, the processor must have it, and `N` must be a multiple of 8.
    #[inline(always)]
    unsafe fn narrow_tile<const N: usize, const F16C: bool>(tile: [Self::Wide; N]) -> [Self; N] {
        convert(tile, Self::narrow)
    }
}

/// `array::map`, but always inlined.
#[inline(always)]
pub fn convert<A: Copy, B: Copy + Default, const N: usize>(from: [A; N], each: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::default(); N];
    for lane in 0..N {
        to[lane] = each(from[lane]);
    }
    to
}

/// Implements both traits for a type that accumulates in itself.
macro_rules! native {
    ($type:ty, integer: $integer:literal, $($function:item)*) => {
        impl Accumulator for $type {
            const INTEGER: bool = $integer;
            $(#[inline(always)] $function)*
        }
        impl Element for $type {
            type Wide = Self;
            fn truncate(bits: u64) -> Self { Self::from_factor(bits) }
            #[inline(always)] fn widen(self) -> Self { self }
            #[inline(always)] fn narrow(wide: Self) -> Self { wide }
        }
    };
}

macro_rules! integers {
    ($($type:ty: $bits:ty, $high:ident;)*) => {$(native! { $type, integer: true,
        fn from_factor(bits: u64) -> Self { bits as Self }
        fn to_factor(self) -> u64 { self as $bits as u64 }
        fn reciprocal(_: usize) -> Self { 1 }
        fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
        fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
        fn over(self, Divisor { multiplier, shift }: Divisor) -> Self {
            let size = self.abs_diff(0);
            let high = $high(size, multiplier as $bits);
            let quotient = ((high + ((size - high) >> 1)) >> shift) as Self;
            if self > 0 { quotient } else { quotient.wrapping_neg() }
        }
    })*};
}

/// The upper half of a product.
#[inline(always)]
fn high_8(a: u8, b: u8) -> u8 {
    ((u16::from(a) * u16::from(b)) >> 8) as u8
}

#[inline(always)]
fn high_32(a: u32, b: u32) -> u32 {
    ((u64::from(a) * u64::from(b)) >> 32) as u32
}

/// By halves, since vectors have no wider product.
#[inline(always)]
fn high_64(a: u64, b: u64) -> u64 {
    let ([a0, a1], [b0, b1]) = ([a & 0xffff_ffff, a >> 32], [b & 0xffff_ffff, b >> 32]);
    let middle = a1 * b0 + ((a0 * b0) >> 32);
    a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xffff_ffff)) >> 32)
}

macro_rules! floats {
    ($($type:ty: $bits:ty;)*) => {$(native! { $type, integer: false,
        fn from_factor(bits: u64) -> Self { Self::from_bits(bits as $bits) }
        fn to_factor(self) -> u64 { self.to_bits() as u64 }
        fn reciprocal(ranks: usize) -> Self { 1.0 / ranks as Self }
        fn plus(self, other: Self) -> Self { self + other }
        fn times(self, other: Self) -> Self { self * other }
        fn over(self, _: Divisor) -> Self { self }
    })*};
}

integers! { i8: u8, high_8; u8: u8, high_8; i32: u32, high_32; u32: u32, high_32; i64: u64, high_64; u64: u64, high_64; }
floats! { f32: u32; f64: u64; }

/// A float format with fewer exponent bits than `f32`. Codes leave out the sign.
struct Format {
    exponent: u32,
    mantissa: u32,
    /// The lowest code that is not finite.
    special: u32,
    /// The code for whatever is too large: infinity, or the largest finite value.
    overflow: u32,
}

impl Format {
    /// The sign's place, the mantissa bits that `f32` has more, and the difference of the biases in `f32`'s place.
    #[inline(always)]
    const fn layout(&self) -> (u32, u32, u32) {
        (self.exponent + self.mantissa, 23 - self.mantissa, (128 - (1 << (self.exponent - 1))) << 23)
    }

    /// A value over that of the `F16` with the same exponent and mantissa.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    const fn over_half(&self) -> f32 {
        (1 << (16 - (1 << (self.exponent - 1)))) as f32
    }

    #[inline(always)]
    fn widen(&self, bits: u32) -> f32 {
        let (sign, extra, rebias) = self.layout();
        let code = bits & ((1 << sign) - 1);
        let smallest = f32::from_bits(rebias + (1 << 23) - (self.mantissa << 23));
        let subnormal = (code as i32 as f32 * smallest).to_bits();
        let finite = if code >> self.mantissa == 0 { subnormal } else { (code << extra) + rebias };
        let magnitude = if code >= self.special { code << extra | 0x7f80_0000 } else { finite };
        f32::from_bits(bits >> sign << 31 | magnitude)
    }

    #[inline(always)]
    fn narrow(&self, value: f32) -> u32 {
        let (sign, extra, rebias) = self.layout();
        let magnitude = value.abs().to_bits();
        // The last place of `anchor` is the format's smallest value, so the addition does the rounding.
        let anchor = rebias + ((extra + 1) << 23);
        let subnormal = (value.abs() + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let normal = round_off(magnitude.wrapping_sub(rebias), extra).min(self.overflow);
        let number = if magnitude < rebias + (1 << 23) { subnormal } else { normal };
        value.to_bits() >> 31 << sign | if value.is_nan() { (1 << sign) - 1 } else { number }
    }
}

/// Drops the low `places` bits, rounding to nearest and ties to even.
#[inline(always)]
fn round_off(bits: u32, places: u32) -> u32 {
    bits.wrapping_add((1 << (places - 1)) - 1 + (bits >> places & 1)) >> places
}

macro_rules! narrow_float {
    ($name:ident($bits:ty), $widen:expr, $narrow:expr $(, $function:item)*) => {
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name($bits);

        impl Element for $name {
            type Wide = f32;
            fn truncate(bits: u64) -> Self { Self(bits as $bits) }
            #[inline(always)] fn widen(self) -> f32 { $widen(u32::from(self.0)) }
            #[inline(always)] fn narrow(wide: f32) -> Self { Self($narrow(wide) as $bits) }
            $(#[cfg(target_arch = "x86_64")] #[inline(always)] $function)*
        }
    };
}

const HALF: Format = Format { exponent: 5, mantissa: 10, special: 0x7c00, overflow: 0x7c00 };
const OCP_E4M3: Format = Format { exponent: 4, mantissa: 3, special: 0x7f, overflow: 0x7e };
const OCP_E5M2: Format = Format { exponent: 5, mantissa: 2, special: 0x7c, overflow: 0x7b };

/// With F16C, an 8-bit float goes by way of the `F16` that has its bits, so that their subnormals line up.
macro_rules! byte_float {
    ($name:ident, $format:ident) => {
        narrow_float! { $name(u8), |bits| $format.widen(bits), |wide| $format.narrow(wide),
            unsafe fn widen_tile<const N: usize, const F16C: bool>(tile: [Self; N]) -> [f32; N] {
                if !F16C {
                    return convert(tile, Self::widen);
                }
                let halves = convert(tile, #[inline(always)] |Self(bits)| {
                    if $format.exponent == 5 {
                        return F16(u16::from(bits) << 8);
                    }
                    // Only the NaN, whose code is all ones, carries into the exponent's further bit.
                    let half = (i16::from(bits as i8) << 7) as u16 & 0xbf80;
                    F16(half | half.wrapping_add(0x80) & 0x4000)
                });
                // SAFETY: the caller's promise.
                convert(unsafe { F16::widen_tile::<N, true>(halves) }, #[inline(always)] |value| value * $format.over_half())
            },
            unsafe fn narrow_tile<const N: usize, const F16C: bool>(wide: [f32; N]) -> [Self; N] {
                if !F16C {
                    return convert(wide, Self::narrow);
                }
                // Rounding to odd at five places keeps all that the last rounding needs, and a half holds it exactly.
                const LOW: u32 = (1 << 18) - 1;
                let odd = convert(wide, #[inline(always)] |value| {
                    f32::from_bits((value.to_bits() | ((value.to_bits() & LOW) + LOW)) & !LOW) / $format.over_half()
                });
                // SAFETY: the caller's promise.
                convert(unsafe { F16::narrow_tile::<N, true>(odd) }, #[inline(always)] |F16(bits)| {
                    let (size, places) = (bits & 0x7fff, 10 - $format.mantissa);
                    let code = ((size + (1 << (places - 1)) - 1 + (size >> places & 1)) >> places).min($format.overflow as u16);
                    Self((bits >> 8 & 0x80 | if size > 0x7c00 { 0x7f } else { code }) as u8)
                })
            }
        }
    };
}

byte_float!(E4m3, OCP_E4M3);
byte_float!(E5m2, OCP_E5M2);
narrow_float! { Bf16(u16),
    |bits| f32::from_bits(bits << 16),
    |wide: f32| if wide.is_nan() { 0x7fff } else { round_off(wide.to_bits(), 16) }
}
narrow_float! { F16(u16), |bits| HALF.widen(bits), |wide| HALF.narrow(wide),
    unsafe fn widen_tile<const N: usize, const F16C: bool>(tile: [Self; N]) -> [f32; N] {
        use std::arch::x86_64::*;
        if !F16C {
            return convert(tile, Self::widen);
        }
        let mut wide = [0.0; N];
        for at in (0..N).step_by(8) {
            // SAFETY: the caller vouches for F16C, and that eight lanes are left.
            unsafe { _mm256_storeu_ps(wide.as_mut_ptr().add(at), _mm256_cvtph_ps(_mm_loadu_si128(tile.as_ptr().add(at).cast()))) };
        }
        wide
    },
    unsafe fn narrow_tile<const N: usize, const F16C: bool>(wide: [f32; N]) -> [Self; N] {
        use std::arch::x86_64::*;
        if !F16C {
            return convert(wide, Self::narrow);
        }
        let mut tile = [Self(0); N];
        for at in (0..N).step_by(8) {
            // SAFETY: the caller vouches for F16C, and that eight lanes are left.
            unsafe {
                let eight = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(wide.as_ptr().add(at)));
                _mm_storeu_si128(tile.as_mut_ptr().add(at).cast(), eight);
            }
        }
        tile
    }
}
