//! AVX2 with FMA and F16C: a vector is two of 16 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Lanes, Simd, intrinsics};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

type Pair = [__m256; 2];

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Evaluates an expression for each half of the named vectors.
macro_rules! halves {
    ($($v:ident),* => $body:expr) => {
        [{ $(let $v = $v[0];)* $body }, { $(let $v = $v[1];)* $body }]
    };
}

/// Combines a vector's lanes into one.
macro_rules! reduce {
    ($v:ident, $combine:ident) => {{
        let [a, b, c, d] = transmute::<Pair, [__m128; 4]>($v);
        let four = $combine($combine(a, b), $combine(c, d));
        let two = $combine(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($combine(two, _mm_movehdup_ps(two)))
    }};
}

impl Simd for Avx2 {
    type V = Pair;

    const TILE_ROWS: usize = 6;
    const WIDE_TILE_ROWS: usize = 2;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enter(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Pair { [_mm256_set1_ps(value); 2] }
        fn load(lanes: &Lanes) -> Pair { transmute::<Lanes, Pair>(*lanes) }
        fn lanes(v: Pair) -> Lanes { transmute::<Pair, Lanes>(v) }
        fn add(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_div_ps(a, b)) }
        fn max(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_max_ps(a, b)) }
        fn min(a: Pair, b: Pair) -> Pair { halves!(a, b => _mm256_min_ps(a, b)) }
        fn mul_add(a: Pair, b: Pair, c: Pair) -> Pair { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn largest(v: Pair) -> f32 { reduce!(v, _mm_max_ps) }
        fn total(v: Pair) -> f32 { reduce!(v, _mm_add_ps) }
        fn shift_left(v: Pair, bits: u32) -> Pair {
            halves!(v => _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(v), _mm256_set1_epi32(bits as i32))))
        }
        fn high_half(v: Pair) -> Pair {
            halves!(v => _mm256_and_ps(v, _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff))))
        }
        fn load_f16(words: &[f32; LANES / 2]) -> Pair {
            let halves = transmute::<[f32; LANES / 2], [__m128i; 2]>(*words);
            halves!(halves => _mm256_cvtph_ps(halves))
        }
    }
}
