//! Order, noise and probability mass.
//!
//! Only integer operations and correctly rounded ones are used, in the same sequence as in `math.cuh`, so that every
//! CPU and GPU computes the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use bytemuck::{Pod, Zeroable};

/// The fractional bits of a [`weight`]. Sums fit a `u64` for up to 2²³ tokens.
const WEIGHT_BITS: u32 = 40;
/// A Chebyshev fit of (ln(1 + f) − f) / f² for 1 + f between √½ and √2, highest power first.
const LN_SERIES: [f32; 8] =
    [0.087852165, -0.1415917, 0.14835167, -0.16588552, 0.1997203, -0.25001144, 0.3333367, -0.49999997];
/// A Chebyshev fit of 2^f for f between −½ and ½, highest power first.
const EXP2_SERIES: [f32; 7] = [0.00015453163, 0.0013390863, 0.009618083, 0.05550357, 0.2402265, LN_2, 1.0];

/// A value and its token as one integer: the greater key has the greater value, or else the lower token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Key(pub u64);

impl Key {
    /// An unused place in a list, behind every token.
    pub const NONE: Self = Self(0);
    /// Marks a row that cannot be sampled. It is ahead of every token, so it survives any merge.
    pub const FAILED: Self = Self(u64::MAX);

    /// The key of a value that is not NaN.
    #[inline(always)]
    pub fn new(value: f32, token: u32) -> Self {
        Self(u64::from(order(value)) << 32 | u64::from(!token))
    }

    /// The key ahead of all the tokens whose value has this order, and behind those of greater value.
    pub fn first_of(order: u32) -> Self {
        Self(u64::from(order) << 32 | u64::from(u32::MAX))
    }

    /// The key behind all the tokens above −∞, and ahead of the others.
    pub fn last() -> Self {
        Self::new(f32::NEG_INFINITY, 0)
    }

    /// The value.
    #[inline(always)]
    pub fn value(self) -> f32 {
        let order = (self.0 >> 32) as u32;
        f32::from_bits(if order >> 31 == 1 { order ^ 1 << 31 } else { !order })
    }

    /// The token.
    #[inline(always)]
    pub fn token(self) -> u32 {
        !(self.0 as u32)
    }
}

/// An integer that orders as `value` does, with the two zeros equal. It is never 0 for a number.
#[inline(always)]
pub(super) fn order(value: f32) -> u32 {
    let bits = (value + 0.0).to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

/// A seed that is unrelated to those of other seeds and indices: output `index` of a SplitMix64 stream.
pub fn mix_seed(seed: u64, index: u64) -> u64 {
    let mix = |x: u64| {
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    mix(mix(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// The Gumbel noise of one position of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

impl Noise {
    /// More than any noise.
    pub(super) const CEILING: f32 = 22.25;
    /// More than the difference of any two.
    pub(super) const SPREAD: f32 = 26.0;

    /// The noise for the token to pick at `position`.
    pub fn new(seed: u64, position: u32) -> Self {
        Self(mix_seed(seed, position.into()))
    }

    /// A token's noise.
    #[inline(always)]
    pub fn gumbel(self, token: u32) -> f32 {
        gumbel(self.bits(token))
    }

    /// A little more than a token's noise, at a fraction of the cost.
    #[inline(always)]
    pub(super) fn bound(self, token: u32) -> f32 {
        gumbel_bound(self.bits(token))
    }

    #[inline(always)]
    fn bits(self, token: u32) -> u32 {
        scramble(scramble(token ^ self.0 as u32).wrapping_add((self.0 >> 32) as u32))
    }
}

/// The finalizer of MurmurHash3.
#[inline(always)]
fn scramble(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// A number above 0 and below 1.
#[inline(always)]
fn uniform(bits: u32) -> f32 {
    const STEP: f32 = 1.0 / (1u32 << 31) as f32;
    ((bits >> 1) as i32 as f32).mul_add(STEP, STEP / 2.0).min(1f32.next_down())
}

/// The noise is at most −ln(v), and the bits of v, read as a number, are at most 127 + log₂(v).
#[inline(always)]
fn gumbel_bound(bits: u32) -> f32 {
    (uniform(bits).to_bits() as i32 as f32).mul_add(-LN_2 / (1 << 23) as f32, 127.001 * LN_2)
}

/// −ln(−ln(1 − v)) for a uniform v. Unlikely tokens win when v is tiny, where this form keeps all 31 bits.
#[inline(always)]
fn gumbel(bits: u32) -> f32 {
    let v = uniform(bits);
    let (exponent, fraction) = split(1.0 - v);
    -ln(-ln_of_parts(exponent, if exponent == 0 { -v } else { fraction }))
}

/// The logarithm of a positive normal number.
#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    let (exponent, fraction) = split(x);
    ln_of_parts(exponent, fraction)
}

/// Writes `x` as 2^exponent × (1 + fraction), the second factor between √½ and √2.
#[inline(always)]
fn split(x: f32) -> (i32, f32) {
    let bits = x.to_bits() as i32;
    let exponent = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    (exponent, f32::from_bits(bits.wrapping_sub(exponent << 23) as u32) - 1.0)
}

#[inline(always)]
fn ln_of_parts(exponent: i32, fraction: f32) -> f32 {
    (exponent as f32).mul_add(LN_2, (fraction * fraction).mul_add(horner(LN_SERIES, fraction), fraction))
}

#[inline(always)]
fn horner<const N: usize>(series: [f32; N], x: f32) -> f32 {
    let mut sum = series[0];
    for &coefficient in &series[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// How far `logit` is below the row's maximum, which may be infinite.
#[inline(always)]
pub(super) fn below(logit: f32, max: f32) -> f32 {
    if logit == max { 0.0 } else { logit - max }
}

/// A token's probability over that of the best token, in fixed point, so that sums are the same in any order.
#[inline(always)]
pub(super) fn weight(logit: f32, max: f32, inverse_temperature: f32) -> u64 {
    Weight::new(logit, max, inverse_temperature).fixed()
}

/// A [`weight`] before its fraction is dropped. Loops that keep the two steps apart use wider vectors.
#[derive(Clone, Copy, Default)]
pub(super) struct Weight(f32);

impl Weight {
    #[inline(always)]
    pub fn new(logit: f32, max: f32, inverse_temperature: f32) -> Self {
        // Adding this rounds to a whole number, and leaves that number in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let power = below(logit, max) * inverse_temperature * LOG2_E;
        let power = if power > -63.0 { power.min(0.0) } else { -63.0 };
        let rounded = power + ROUNDER;
        let exponent = rounded.to_bits().wrapping_add(WEIGHT_BITS) << 23;
        Self(f32::from_bits(horner(EXP2_SERIES, power - (rounded - ROUNDER)).to_bits().wrapping_add(exponent)))
    }

    #[inline(always)]
    pub fn fixed(self) -> u64 {
        // SAFETY: `new` bounds the power whatever its arguments, so the value is from 0 to 2⁴⁰.
        unsafe { self.0.to_int_unchecked::<i64>() as u64 }
    }
}

/// The log-probability of `logit` in a row whose weights at temperature 1 sum to `mass`.
pub fn log_probability(logit: f32, max: f32, mass: u64) -> f32 {
    below(logit, max) - ln(mass as f32 / (1u64 << WEIGHT_BITS) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_follows_its_formula_into_both_tails() {
        for bits in (0..5000).chain((0..u32::MAX - (1 << 20)).step_by(99_991)) {
            let v = (f64::from(bits >> 1) + 0.5) / 2f64.powi(31);
            let exact = -(-(-v).ln_1p()).ln();
            assert!((f64::from(gumbel(bits)) - exact).abs() < 2e-5, "{bits}");
            assert!(gumbel_bound(bits) > gumbel(bits).max(0.0), "{bits}");
        }
        assert!(gumbel(0) < Noise::CEILING && gumbel(0) - gumbel(u32::MAX) < Noise::SPREAD);
    }

    #[test]
    fn weights_follow_the_exponential() {
        let one = 1u64 << WEIGHT_BITS;
        for step in 0..60_000 {
            let logit = step as f32 / -1000.0;
            let exact = f64::from(logit).exp() * one as f64;
            assert!((weight(logit, 0.0, 1.0) as f64 - exact).abs() <= 1.0 + exact * 2e-6, "{logit}");
        }
        assert_eq!(weight(f32::INFINITY, f32::INFINITY, f32::MAX), one);
        assert_eq!(weight(1.0, f32::INFINITY, 1.0), 0);
        assert_eq!(weight(f32::NEG_INFINITY, 0.0, 1e-38), 0);
    }
}
