//! Random weights of any size from one small pool.

use std::f32::consts::TAU;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::config::ModelConfig;
use crate::DType;
use crate::backend::WeightView;

/// The deviation that these architectures are initialized with.
const DEVIATION: f32 = 0.02;

/// How many places a tensor can start at.
const STARTS: usize = 1 << 16;

/// Seeded normal values, the same on every rank. Each row of a matrix starts one value after the row above, so a
/// matrix takes `rows + columns` values, and the pool of an 8B model is under a megabyte.
pub(super) struct RandomPool {
    bytes: Vec<u8>,
    dtype: DType,
}

impl RandomPool {
    pub fn new(config: &ModelConfig, dtype: DType) -> Self {
        // One side of every matrix of the decoder is `hidden`.
        let other_side = config.vocab.max(config.mlp).max(config.query_heads * config.head_dim);
        let other_side = other_side.max(config.vision.as_ref().map_or(0, |vision| vision.tensor_span()));
        let mut generator = StdRng::seed_from_u64(0);
        let box_muller = |_| {
            let [radius, angle]: [f32; 2] = generator.random();
            DEVIATION * (-2.0 * (1.0 - radius).ln()).sqrt() * (TAU * angle).cos()
        };
        let values: Vec<f32> = (0..STARTS + config.hidden + other_side).map(box_muller).collect();
        let mut bytes = vec![0; values.len() * dtype.size()];
        dtype.encode(&values, &mut bytes);
        Self { bytes, dtype }
    }

    pub fn view(&self, name: &str, shape: [usize; 2]) -> WeightView<'_> {
        let start = BuildHasherDefault::<DefaultHasher>::default().hash_one(name) as usize % STARTS;
        WeightView::new(&self.bytes[start * self.dtype.size()..], self.dtype, shape, 1)
    }
}
