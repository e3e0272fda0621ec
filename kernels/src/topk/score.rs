//! The order of scores, as integer keys.

use half::{bf16, f16};

use crate::DType;

/// A floating-point type that top-k selects from: `f32`, `f16` or `bf16`.
pub trait Score: bytemuck::Pod + Send + Sync {
    /// The format.
    const DTYPE: DType;
    /// The value of an unused output slot.
    const PADDING: Self;
    /// A signed integer of the same width.
    type Key: Copy + Ord + Into<i32>;

    /// An integer that orders as top-k orders scores: NaN lowest, and the zeros equal.
    fn key(self) -> Self::Key;
}

macro_rules! score {
    ($float:ty, $dtype:ident, $key:ty) => {
        impl Score for $float {
            const DTYPE: DType = DType::$dtype;
            const PADDING: Self = <$float>::NEG_INFINITY;
            type Key = $key;

            #[inline(always)]
            fn key(self) -> $key {
                let bits = self.to_bits() as $key;
                let magnitude = bits & <$key>::MAX;
                let signed = if bits < 0 { -magnitude } else { magnitude };
                if magnitude > <$float>::INFINITY.to_bits() as $key { <$key>::MIN } else { signed }
            }
        }
    };
}

score!(f32, F32, i32);
score!(f16, F16, i16);
score!(bf16, Bf16, i16);
