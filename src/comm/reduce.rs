//! The arithmetic of `all_reduce`.
//!
//! Every reduction is commutative down to the bits, NaN and signed zeros included, so a rank may fold the others'
//! values into its own in place and still agree with them.

use bytemuck::Pod;

/// How [`all_reduce`](super::HostComm::all_reduce) combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedOp {
    /// The sum. Integers wrap.
    Sum,
    /// The least. NaN wins over any number, and -0 is less than +0.
    Min,
    /// The greatest. NaN wins over any number, and +0 is greater than -0.
    Max,
}

/// A number that [`all_reduce`](super::HostComm::all_reduce) takes: `f32`, `f64` or an integer of up to 64 bits.
pub trait Reducible: sealed::Number {}

mod sealed {
    pub trait Number: super::Pod {
        /// Tells the types apart in a call's signature.
        const CODE: u32;
        fn sum(self, other: Self) -> Self;
        fn least(self, other: Self) -> Self;
        fn greatest(self, other: Self) -> Self;
    }
}

macro_rules! integers {
    ($($int:ty)*) => {$(
        impl Reducible for $int {}
        impl sealed::Number for $int {
            const CODE: u32 = <$int>::BITS + (<$int>::MIN != 0) as u32;
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}
integers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

macro_rules! floats {
    ($($float:ty)*) => {$(
        impl Reducible for $float {}
        impl sealed::Number for $float {
            const CODE: u32 = 8 * size_of::<$float>() as u32 + 2;
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                let sum = self + other;
                if sum.is_nan() { Self::NAN } else { sum }
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if self.is_nan() || other.is_nan() { Self::NAN } else { std::cmp::min_by(self, other, Self::total_cmp) }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if self.is_nan() || other.is_nan() { Self::NAN } else { std::cmp::max_by(self, other, Self::total_cmp) }
            }
        }
    )*};
}
floats!(f32 f64);

/// Folds the second run of numbers into the first. Both are as long, and aligned for the type.
pub(super) type Fold = fn(&mut [u8], &[u8]);

impl RedOp {
    pub(super) fn digest<T: Reducible>(self) -> u32 {
        T::CODE << 2 | self as u32
    }

    pub(super) fn fold<T: Reducible>(self) -> Fold {
        match self {
            Self::Sum => |into, from| fold_with(into, from, T::sum),
            Self::Min => |into, from| fold_with(into, from, T::least),
            Self::Max => |into, from| fold_with(into, from, T::greatest),
        }
    }
}

fn fold_with<T: Pod>(into: &mut [u8], from: &[u8], combine: impl Fn(T, T) -> T) {
    #[inline(always)]
    fn portable<T: Pod>(into: &mut [T], from: &[T], combine: impl Fn(T, T) -> T) {
        for (a, b) in into.iter_mut().zip(from) {
            *a = combine(*a, *b);
        }
    }

    if into.is_empty() {
        return;
    }
    let (into, from) = (bytemuck::cast_slice_mut(into), bytemuck::cast_slice(from));
    #[cfg(target_arch = "x86_64")]
    if into.len() >= 32 && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T: Pod>(into: &mut [T], from: &[T], combine: impl Fn(T, T) -> T) {
            portable(into, from, combine);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(into, from, combine) };
    }
    portable(into, from, combine);
}
