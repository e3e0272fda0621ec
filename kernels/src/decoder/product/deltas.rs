//! The low-rank deltas of one matrix, as the adapter kernels read them.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::DType;
use crate::cuda::{Buffer, CudaError, Result, Stream};

/// The most parts of a matrix that has deltas.
pub(super) const MOST_PARTS: usize = 3;
/// Tensor cores take this much of a rank at a time.
pub(super) const RANK_STEP: usize = 16;

/// What one adapter adds to one part of a product: input × downᵀ × upᵀ.
pub struct LowRank {
    /// The adapter.
    pub adapter: usize,
    /// The index of the part.
    pub part: usize,
    /// The rows of `down`.
    pub rank: usize,
    /// [rank, columns].
    pub down: Vec<f32>,
    /// [the part's rows, rank].
    pub up: Vec<f32>,
}

/// `Factors` of `adapters.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Factors {
    down: u64,
    up: u64,
    rank: u64,
}

/// All adapters' deltas for one matrix, on the device. An adapter's parts are padded with zeros to one rank.
pub struct Deltas {
    pub(super) weights: Buffer<u16>,
    pub(super) factors: Buffer<Factors>,
    pub(super) parts: usize,
    pub(super) part_ends: [u32; MOST_PARTS],
    most_rank: usize,
}

impl Deltas {
    /// Uploads the deltas of a matrix whose parts have `part_rows` rows of `columns`, a multiple of 8.
    pub fn new(stream: &Stream, dtype: DType, part_rows: &[usize], columns: usize, deltas: &[LowRank]) -> Result<Self> {
        let parts = part_rows.len();
        if parts > MOST_PARTS {
            return Err(CudaError::Unsupported(format!("the GPU kernels adapt at most {MOST_PARTS} stacked matrices")));
        }
        let rows_before = |part: usize| part_rows.iter().take(part).sum::<usize>();
        let rows = rows_before(parts).next_multiple_of(8);

        let mut factors = vec![Factors::zeroed(); deltas.iter().map(|delta| delta.adapter + 1).max().unwrap_or(0)];
        for delta in deltas {
            let rank = &mut factors[delta.adapter].rank;
            *rank = (delta.rank.next_multiple_of(RANK_STEP) as u64).max(*rank);
        }
        let mut len = 0;
        for factors in &mut factors {
            (factors.down, factors.up) = (len, len + factors.rank * (parts * columns) as u64);
            len = factors.up + factors.rank * rows as u64;
        }

        let mut weights = vec![0u16; len as usize];
        let mut put = |start: usize, values: &[f32]| {
            dtype.encode(values, cast_slice_mut(&mut weights[start..][..values.len()]));
        };
        for delta in deltas {
            let [down, up, rank] = bytemuck::cast::<_, [u64; 3]>(factors[delta.adapter]).map(|it| it as usize);
            put(down + delta.part * rank * columns, &delta.down);
            for (row, values) in (rows_before(delta.part)..).zip(delta.up.chunks(delta.rank)) {
                put(up + row * rank, values);
            }
        }
        Ok(Self {
            weights: Buffer::from_slice(stream, &weights)?,
            factors: Buffer::from_slice(stream, &factors)?,
            parts,
            part_ends: std::array::from_fn(|part| rows_before(part + 1) as u32),
            most_rank: factors.iter().map(|factors| factors.rank as usize).max().unwrap_or(0),
        })
    }

    /// One more than the highest adapter that has a delta.
    pub fn adapters(&self) -> usize {
        self.factors.len()
    }

    /// The most values that a token's input is reduced to.
    pub fn width(&self) -> usize {
        self.parts * self.most_rank
    }
}
