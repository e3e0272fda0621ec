//! Inputs, and what a stable sort makes of them.

use half::{bf16, f16};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rankwise_kernels::topk::{Lengths, MAX_GPU_K, Score, Shape};

/// What outputs hold before a call. Each has one slot more than the call may write.
const POISON: i32 = -7;

pub trait Float: Score {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
    /// The type's own bit pattern: a denormal for small `bits`.
    fn with_bits(bits: u32) -> Self {
        bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<Self>()])
    }
}

macro_rules! float {
    ($float:ty, $narrow:expr) => {
        impl Float for $float {
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
            fn widen(self) -> f32 {
                self.into()
            }
        }
    };
}

float!(f32, std::convert::identity);
float!(f16, f16::from_f32);
float!(bf16, bf16::from_f32);

#[derive(Clone, Copy, Debug)]
pub enum Fill {
    Bell,
    Clustered,
    Equal,
    FewValues,
    Ascending,
    Descending,
    AnyBits,
    Specials,
    Denormals,
    MostlyNan,
    Masked,
    /// High scores only where the GPU's samples look, so that its guesses are too strict.
    Misleading,
    /// A bell with this middle and half width.
    Scaled(f32, f32),
}

impl Fill {
    pub const ALL: [Self; 12] = [
        Self::Bell,
        Self::Clustered,
        Self::Equal,
        Self::FewValues,
        Self::Ascending,
        Self::Descending,
        Self::AnyBits,
        Self::Specials,
        Self::Denormals,
        Self::MostlyNan,
        Self::Masked,
        Self::Misleading,
    ];

    fn score<T: Float>(self, random: &mut StdRng, index: usize, columns: usize) -> T {
        let (uniform, place) = (random.random::<f32>(), index as f32 / columns as f32);
        let specials = [f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 0.0, -0.0, f32::NAN, -f32::NAN, -1.0];
        let sampled = || (index * 511).div_ceil(columns.max(2) - 1) * (columns.max(2) - 1) / 511 == index;
        T::narrow(match self {
            Self::Bell => 3.0 * (uniform - random.random::<f32>()),
            Self::Scaled(middle, width) => middle + width * (uniform - random.random::<f32>()),
            Self::Clustered => 1.0 + 0.2 * uniform,
            Self::Equal => -2.5,
            Self::FewValues => (uniform * uniform * -40.0).floor(),
            Self::Ascending => place - 0.9,
            Self::Descending => 0.1 - place,
            Self::AnyBits => return T::with_bits(random.random()),
            Self::Specials if uniform < 0.99 => specials[random.random_range(1..specials.len())],
            Self::Specials => specials[0],
            Self::Denormals => T::with_bits(random.random_range(0..60)).widen().copysign(0.02 - uniform),
            Self::MostlyNan if uniform > 0.001 => f32::NAN,
            Self::Masked if uniform > 0.001 => f32::NEG_INFINITY,
            Self::MostlyNan | Self::Masked => -uniform,
            Self::Misleading if index < 256 || sampled() => 10.0 + uniform,
            Self::Misleading => uniform,
        })
    }
}

pub struct Case<T> {
    pub shape: Shape,
    pub fills: Vec<Fill>,
    /// Scores before the first row, which misalign it.
    pub offset: usize,
    pub scores: Vec<T>,
    /// `seq_lens` and `next_n`.
    pub lengths: Option<(Vec<i32>, usize)>,
    pub row_k: Option<Vec<i32>>,
}

impl<T: Float> Case<T> {
    /// Rows take `fills` in turn. Whatever lies outside a row is +∞, and would win if it were read.
    pub fn new(random: &mut StdRng, shape: Shape, offset: usize, fills: &[Fill]) -> Self {
        let mut scores = vec![T::narrow(f32::INFINITY); offset + (shape.rows - 1) * shape.stride + shape.columns];
        for (row, fill) in (0..shape.rows).zip(fills.iter().cycle()) {
            for (index, score) in scores[offset + row * shape.stride..][..shape.columns].iter_mut().enumerate() {
                *score = fill.score(random, index, shape.columns);
            }
        }
        Self { shape, fills: fills.to_vec(), offset, scores, lengths: None, row_k: None }
    }

    pub fn random(random: &mut StdRng) -> Self {
        let mut log_uniform = |most: usize| (most as f64 + 1.0).powf(random.random::<f64>().sqrt()) as usize;
        let (rows, columns, k) = (log_uniform(4), log_uniform(70_000) - 1, log_uniform(MAX_GPU_K));
        let shape = Shape::new(rows, columns, k).stride(columns + random.random_range(0..9)).sorted(random.random());
        let fills: Vec<_> = Fill::ALL.choose_multiple(random, rows).copied().collect();
        let offset = random.random_range(0..8);
        let mut case = Self::new(random, shape, offset, &fills);
        let next_n = random.random_range(0..4);
        let mut around = |most: usize| (0..rows).map(|_| random.random_range(-2..=most as i32 * 5 / 4 + 2)).collect();
        case.lengths = (next_n > 1).then(|| (around(columns), next_n - 1));
        case.row_k = (next_n % 2 == 1).then(|| around(k));
        case
    }

    pub fn lengths<A>(&self, array: A) -> Lengths<A> {
        match self.lengths {
            None => Lengths::Full,
            Some((_, 1)) => Lengths::PerRow(array),
            Some((_, next_n)) => Lengths::Indexer { seq_lens: array, next_n },
        }
    }

    pub fn row(&self, row: usize) -> &[T] {
        &self.scores[self.offset + row * self.shape.stride..][..self.shape.columns]
    }

    pub fn length(&self, row: usize) -> usize {
        let length = self.lengths.as_ref().map_or(i64::MAX, |(seq_lens, next_n)| {
            i64::from(seq_lens[row / next_n]) - *next_n as i64 + (row % next_n) as i64 + 1
        });
        length.clamp(0, self.shape.columns as i64) as usize
    }

    /// Each row's indices, best first, by a stable sort of the values.
    pub fn expected(&self) -> Vec<Vec<i32>> {
        let best = |row: usize| {
            let k = self.row_k.as_ref().map_or(usize::MAX, |row_k| row_k[row].max(0) as usize).min(self.shape.k);
            let scores = self.row(row).iter().map(|score| Some(score.widen()).filter(|score| !score.is_nan()));
            let mut order: Vec<_> = scores.zip(0..).take(self.length(row)).collect();
            order.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap());
            order.into_iter().map(|(_, index)| index).take(k).collect()
        };
        (0..self.shape.rows).map(best).collect()
    }

    pub fn outputs(&self) -> (Vec<i32>, Vec<T>) {
        let slots = self.shape.rows * self.shape.k + 1;
        (vec![POISON; slots], vec![T::narrow(POISON as f32); slots])
    }

    pub fn check(&self, how: &str, expected: &[Vec<i32>], indices: &[i32], values: Option<&[T]>) {
        let Self { shape, fills, offset, lengths, row_k, .. } = self;
        let name = format!("{how}, {}: {shape:?} {fills:?} +{offset} {lengths:?} {row_k:?}", T::DTYPE);
        assert_eq!(indices.last(), Some(&POISON), "{name}");
        for (row, (expected, indices)) in expected.iter().zip(indices.chunks(shape.k)).enumerate() {
            let (mut expected, mut got) = (expected.clone(), indices.to_vec());
            if !shape.sorted {
                got[..expected.len()].sort_unstable();
                expected.sort_unstable();
            }
            expected.resize(shape.k, -1);
            assert!(got == expected, "the indices of row {row} on {name}");
            let value =
                |&index: &i32| if index < 0 { T::narrow(f32::NEG_INFINITY) } else { self.row(row)[index as usize] };
            let expected: Vec<T> = indices.iter().map(value).collect();
            let got = values.map_or(&expected[..], |values| &values[row * shape.k..][..shape.k]);
            assert!(
                bytemuck::cast_slice::<T, u8>(got) == bytemuck::cast_slice(&expected),
                "the values of row {row} on {name}"
            );
        }
    }
}
