//! AVX-512 with the BF16 extension: a vector is one of 32 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Lanes, Simd, intrinsics};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512bf16,avx512bw,avx512dq,avx512vl")]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl Simd for Avx512 {
    type V = __m512;

    const TILE_ROWS: usize = 12;
    const WIDE_TILE_ROWS: usize = 12;
    const BF16_DOT: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enter(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(lanes: &Lanes) -> __m512 { transmute::<Lanes, __m512>(*lanes) }
        fn lanes(v: __m512) -> Lanes { transmute::<__m512, Lanes>(v) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn largest(v: __m512) -> f32 { _mm512_reduce_max_ps(v) }
        fn total(v: __m512) -> f32 { _mm512_reduce_add_ps(v) }
        fn shift_left(v: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(v), _mm512_set1_epi32(bits as i32)))
        }
        fn high_half(v: __m512) -> __m512 { _mm512_and_ps(v, _mm512_castsi512_ps(_mm512_set1_epi32(!0xffff))) }
        fn load_f16(words: &[f32; LANES / 2]) -> __m512 { _mm512_cvtph_ps(transmute::<[f32; LANES / 2], __m256i>(*words)) }
        fn to_bf16(v: __m512) -> [f32; LANES / 2] {
            transmute::<__m256bh, [f32; LANES / 2]>(_mm512_cvtneps_pbh(v))
        }
        fn dot_bf16(a: __m512, b: __m512, sum: __m512) -> __m512 {
            _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
    }
}
