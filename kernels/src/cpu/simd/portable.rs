//! Plain arrays, which the compiler maps to the target's baseline vectors.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

const AARCH64: bool = cfg!(target_arch = "aarch64");

/// Implements methods of [`Simd`] from what they do to one lane of each argument.
macro_rules! lanewise {
    ($(fn $name:ident($($v:ident),*) $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($v: Lanes),*) -> Lanes {
            from_fn(|lane| { $(let $v = $v[lane];)* $body })
        }
    )*};
}

impl Simd for Portable {
    type V = Lanes;

    const TILE_ROWS: usize = if AARCH64 { 5 } else { 2 };
    const WIDE_TILE_ROWS: usize = if AARCH64 { 2 } else { 1 };

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        fn add(a, b) { a + b }
        fn sub(a, b) { a - b }
        fn mul(a, b) { a * b }
        fn div(a, b) { a / b }
        fn max(a, b) { if a > b { a } else { b } }
        fn min(a, b) { if a < b { a } else { b } }
        // Where the baseline has no fused instruction, `mul_add` is a library call.
        fn mul_add(a, b, c) { if AARCH64 { a.mul_add(b, c) } else { a * b + c } }
        fn high_half(v) { f32::from_bits(v.to_bits() & !0xffff) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Lanes {
        *lanes
    }

    #[inline(always)]
    fn lanes(self, v: Lanes) -> Lanes {
        v
    }

    #[inline(always)]
    fn largest(self, v: Lanes) -> f32 {
        v.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn total(self, v: Lanes) -> f32 {
        v.into_iter().sum()
    }

    #[inline(always)]
    fn shift_left(self, v: Lanes, bits: u32) -> Lanes {
        from_fn(|lane| f32::from_bits(v[lane].to_bits() << bits))
    }

    #[inline(always)]
    fn load_f16(self, words: &[f32; LANES / 2]) -> Lanes {
        let mut lanes = [0.0; LANES];
        bytemuck::cast_slice::<f32, f16>(words).convert_to_f32_slice(&mut lanes);
        lanes
    }
}
