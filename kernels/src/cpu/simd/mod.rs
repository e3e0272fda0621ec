//! A vector of 16 floats on each instruction set, so that every kernel is written once.
//!
//! A kernel is an `#[inline(always)]` function over [`Simd`], entered through [`with_simd`]. Inlining is what gives it
//! the instruction set, so vector operations never go inside a closure.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod set;

pub(crate) use set::{Isa, with_simd};
pub use set::{KernelSet, UnknownKernelSet};

/// The floats in a vector.
pub(crate) const LANES: usize = 16;

/// A vector in memory.
pub(crate) type Lanes = [f32; LANES];

/// Proof that the CPU has an instruction set, and its operations.
pub(crate) trait Simd: Copy {
    /// A vector in registers.
    type V: Copy;

    /// The most rows of sums that the registers hold, one vector wide.
    const TILE_ROWS: usize;
    /// The same, two vectors wide.
    const WIDE_TILE_ROWS: usize;
    /// Whether [`dot_bf16`](Self::dot_bf16) is one instruction.
    const BF16_DOT: bool = false;

    /// Calls `kernel` from a function that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    fn load(self, lanes: &Lanes) -> Self::V;
    fn lanes(self, v: Self::V) -> Lanes;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// a × b + c.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The largest lane.
    fn largest(self, v: Self::V) -> f32;
    /// The sum of the lanes.
    fn total(self, v: Self::V) -> f32;
    /// Shifts each lane's bits.
    fn shift_left(self, v: Self::V, bits: u32) -> Self::V;
    /// Clears the low 16 bits of each lane.
    fn high_half(self, v: Self::V) -> Self::V;
    /// Widens the 16 f16 values that `words` holds.
    fn load_f16(self, words: &[f32; LANES / 2]) -> Self::V;

    /// Rounds to 16 bf16 values, two to a word.
    #[inline(always)]
    fn to_bf16(self, v: Self::V) -> [f32; LANES / 2] {
        bytemuck::cast(self.lanes(v).map(half::bf16::from_f32))
    }

    /// Adds to each lane of `sum` the dot product of the pairs of bf16 values in that lane of `a` and of `b`.
    #[inline(always)]
    fn dot_bf16(self, a: Self::V, b: Self::V, sum: Self::V) -> Self::V {
        let sum = self.mul_add(self.high_half(a), self.high_half(b), sum);
        self.mul_add(self.shift_left(a, 16), self.shift_left(b, 16), sum)
    }

    /// Loads the first 16 of `values`, with zeros for any that are missing.
    #[inline(always)]
    fn load_up_to(self, values: &[f32]) -> Self::V {
        if let Some(lanes) = values.first_chunk() {
            return self.load(lanes);
        }
        let mut lanes = [0.0; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// Stores as many lanes as fit in `out`.
    #[inline(always)]
    fn store_up_to(self, v: Self::V, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(lanes) => *lanes = self.lanes(v),
            None => out.copy_from_slice(&self.lanes(v)[..out.len()]),
        }
    }

    /// eˣ, to a few units in the last place. It is exactly 1 at 0, exactly 0 from −88 down, and flat from 88 up.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        // Adding this rounds to an integer n, and leaves the biased exponent of 2ⁿ in the low bits.
        const ROUND: f32 = (3 << 22) as f32 + 127.0;
        // ln 2 in two parts, the first so short that its product with n is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let rounded = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUND));
        let n = self.sub(rounded, self.splat(ROUND));
        let rest = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(1.0 / factorial));
        }
        self.mul(series, self.shift_left(rounded, 23))
    }
}

/// Starts loading the cache line at `address`, which may be any address.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts loading all of `words`.
#[inline(always)]
pub(crate) fn prefetch_all(words: &[f32]) {
    words.chunks(LANES).for_each(|line| prefetch(line.as_ptr()));
}

/// Implements methods of [`Simd`] with intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions. Each transmute is between plain numbers.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_library() {
        for set in KernelSet::available() {
            let exp = |x: f32| with_simd!(set, |s| s.lanes(s.exp(s.splat(x)))[LANES - 1]);
            for x in (-8700..8800).map(|step| step as f32 / 100.0) {
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{set}: exp({x})");
            }
            assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan() && exp(f32::INFINITY).is_finite());
        }
    }
}
