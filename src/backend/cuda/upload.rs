//! Streams weights to the device: several threads fill one pinned buffer while the other is being copied.

use rankwise_kernels::cuda::{Buffer, Event, Pinned, Stream};
use rankwise_kernels::decoder::{Deltas, GATE_GROUP, LowRank, Matrix};

use crate::DType;
use crate::backend::{Activation, Delta, LinearWeights, Result, WeightView};

/// The 16-bit values in one pinned buffer.
const STAGE_VALUES: usize = 16 << 20;
/// A thread is worth starting for this many values.
const VALUES_PER_THREAD: usize = 256 << 10;
/// More threads than this no longer fill a buffer faster than the bus empties it.
const MOST_THREADS: usize = 12;

/// A matrix on the GPU.
pub struct CudaLinear {
    pub(super) matrix: Matrix,
    pub(super) activation: Activation,
    pub(super) deltas: Option<Deltas>,
    /// Its sizes without padding.
    pub(super) rows: usize,
    pub(super) columns: usize,
}

pub(super) struct Uploader {
    stages: [(Pinned<u16>, Event); 2],
    dtype: DType,
    threads: usize,
}

impl Uploader {
    pub fn new(stream: &Stream, dtype: DType) -> Result<Self> {
        let stage =
            || -> Result<_> { Ok((Pinned::zeroed(stream.device(), STAGE_VALUES)?, Event::new(stream.device())?)) };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        Ok(Self { stages: [stage()?, stage()?], dtype, threads })
    }

    /// Queues the copy of a matrix, with rows and columns of zeros up to multiples of 8.
    pub fn upload(&mut self, stream: &Stream, linear: &LinearWeights<'_>) -> Result<CudaLinear> {
        let ([rows, columns], dtype) = ([linear.rows(), linear.columns()].map(|it| it.next_multiple_of(8)), self.dtype);
        let weights = Buffer::uninitialized(stream.device(), rows * columns)?;
        for first in (0..rows).step_by(STAGE_VALUES / columns) {
            self.stages.reverse();
            let (stage, copied) = &mut self.stages[0];
            copied.synchronize()?;
            let count = (rows - first).min(STAGE_VALUES / columns);
            let stage = &mut stage[..count * columns];
            let share = count.div_ceil(stage.len().div_ceil(VALUES_PER_THREAD).min(self.threads));
            std::thread::scope(|scope| {
                for (first, out) in (first..).step_by(share).zip(stage.chunks_mut(share * columns)) {
                    scope.spawn(move || fill(linear, first, dtype, out));
                }
            });
            weights.write(stream, first * columns, stage)?;
            copied.record(stream)?;
        }
        let bias = linear.bias.as_ref().map(|bias| -> Result<_> {
            let wide: Vec<f32> = (0..rows).map(|row| *bias.get(source_row(linear, row)).unwrap_or(&0.0)).collect();
            let mut narrow = vec![0u16; rows];
            dtype.encode(&wide, bytemuck::cast_slice_mut(&mut narrow));
            Ok((Buffer::from_slice(stream, &wide)?, Buffer::from_slice(stream, &narrow)?))
        });
        let deltas = (!linear.deltas.is_empty()).then(|| {
            let part_rows: Vec<_> = linear.parts.iter().map(WeightView::rows).collect();
            Deltas::new(stream, dtype, &part_rows, columns, &linear.deltas.iter().map(low_rank).collect::<Vec<_>>())
        });
        Ok(CudaLinear {
            matrix: Matrix { weights, columns, bias: bias.transpose()? },
            activation: linear.activation,
            deltas: deltas.transpose()?,
            rows: linear.rows(),
            columns: linear.columns(),
        })
    }
}

fn low_rank(delta: &Delta<'_>) -> LowRank {
    let up = delta.up.to_f32().into_iter().map(|value| value * delta.scale).collect();
    LowRank { adapter: delta.adapter.index(), part: delta.part, rank: delta.down.rows(), down: delta.down.to_f32(), up }
}

/// Writes the device's rows from `first` on to `out`.
fn fill(linear: &LinearWeights<'_>, first: usize, dtype: DType, out: &mut [u16]) {
    for (row, out) in (first..).zip(out.chunks_mut(linear.columns().next_multiple_of(8))) {
        let (out, padding) = out.split_at_mut(linear.columns());
        padding.fill(0);
        match find_row(&linear.parts, source_row(linear, row)) {
            Some((part, row)) => part.copy_row(row, dtype, bytemuck::cast_slice_mut(out)),
            None => out.fill(0),
        }
    }
}

/// The stacked row that a row on the device holds.
fn source_row(linear: &LinearWeights<'_>, row: usize) -> usize {
    match linear.activation {
        Activation::Identity | Activation::GeluTanh => row,
        Activation::GatedSilu => {
            let group = row / GATE_GROUP;
            group % 2 * (linear.rows() / 2) + group / 2 * GATE_GROUP + row % GATE_GROUP
        }
    }
}

fn find_row<'a>(parts: &[WeightView<'a>], row: usize) -> Option<(WeightView<'a>, usize)> {
    let (first, rest) = parts.split_first()?;
    if row < first.rows() { Some((*first, row)) } else { find_row(rest, row - first.rows()) }
}
