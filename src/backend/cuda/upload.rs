//! Streams weights to the device: several threads fill one pinned buffer while the other is being copied.

use rankwise_kernels::cuda::{Buffer, Event, Pinned, Stream};
use rankwise_kernels::decoder::{GATE_GROUP, Matrix};

use crate::DType;
use crate::backend::{Activation, LinearWeights, Result, WeightView};

/// The 16-bit values in one pinned buffer.
const STAGE_VALUES: usize = 16 << 20;
/// A thread is worth starting for this many values.
const VALUES_PER_THREAD: usize = 256 << 10;
/// More threads than this no longer fill a buffer faster than the bus empties it.
const MOST_THREADS: usize = 12;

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

    /// Queues the copy of a matrix, with rows of zeros up to a multiple of 8.
    pub fn upload(&mut self, stream: &Stream, linear: &LinearWeights<'_>) -> Result<Matrix> {
        let (rows, columns, dtype) = (linear.rows().next_multiple_of(8), linear.columns(), self.dtype);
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
        Ok(Matrix { weights, columns, bias: bias.transpose()? })
    }
}

/// Writes the device's rows from `first` on to `out`.
fn fill(linear: &LinearWeights<'_>, first: usize, dtype: DType, out: &mut [u16]) {
    for (row, out) in (first..).zip(out.chunks_mut(linear.columns())) {
        match find_row(&linear.parts, source_row(linear, row)) {
            Some((part, row)) => part.copy_row(row, dtype, bytemuck::cast_slice_mut(out)),
            None => out.fill(0),
        }
    }
}

/// The stacked row that a row on the device holds.
fn source_row(linear: &LinearWeights<'_>, row: usize) -> usize {
    match linear.activation {
        Activation::GeluTanh => todo!(),
        Activation::Identity => row,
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
