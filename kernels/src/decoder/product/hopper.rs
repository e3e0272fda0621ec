//! Launches the products that use Hopper's warpgroup instructions.

use super::{Input, Matrix, Parameters};
use crate::cuda::{DevicePtr, Kernel, Launch, Module, Result, Stream, TensorMap};

const THREADS: usize = 288;
pub(super) const BOX_ROWS: usize = 128;
const ROW_BYTES: usize = TensorMap::BOX_COLUMNS * 2;
/// Lets a block align its boxes to the swizzle.
const ALIGNMENT: usize = 1024;
const MOST_STAGES: usize = 8;
const MOST_SPLITS: usize = 8;
/// Two blocks of this size fit on a multiprocessor.
const RING_BYTES: usize = 110 << 10;
/// The most chunks of columns in a block for which latency matters more than bandwidth.
const SHORT_STREAM: usize = 8;
/// Four stages of three boxes, and two more for results.
const GATED_BYTES: usize = 14 * BOX_ROWS * ROW_BYTES + ALIGNMENT;

#[derive(Clone, Copy)]
#[repr(C)]
struct SplitParameters {
    weights: TensorMap,
    input: TensorMap,
    product: Parameters,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct GatedParameters {
    weights: TensorMap,
    input: TensorMap,
    output: TensorMap,
    token_tiles: u32,
    row_tiles: u32,
    chunks: u32,
}

pub(super) struct HopperProducts {
    /// For tiles of 32, 64 and 128 tokens.
    split: [Kernel; 3],
    gated: Kernel,
    /// How many pairs of its blocks the device holds.
    gated_pairs: usize,
    multiprocessors: usize,
}

impl HopperProducts {
    pub fn new(module: &Module, multiprocessors: usize) -> Result<Self> {
        let kernel = |name| module.kernel(name)?.favour_shared();
        let gated = kernel("gated")?;
        let gated_pairs = gated.resident(gated_launch(multiprocessors))?;
        Ok(Self {
            split: [kernel("split_32")?, kernel("split_64")?, kernel("split_128")?],
            gated,
            gated_pairs,
            multiprocessors,
        })
    }

    /// # Safety
    /// The arrays must have the documented sizes until the product has run.
    pub unsafe fn split(&self, stream: &Stream, product: Parameters) -> Result<()> {
        let [tokens, rows, columns] = [product.tokens, product.rows, product.columns].map(|size| size as usize);
        let (row_tiles, chunks) = (rows.div_ceil(BOX_ROWS), columns.div_ceil(TensorMap::BOX_COLUMNS));
        let tile = tokens.next_power_of_two().max(32);
        // One block on each multiprocessor leaves room for the next kernel to start. But a long stream in a single
        // block does not keep memory busy, so that is halved.
        let splits = match self.multiprocessors / row_tiles {
            1 if chunks > SHORT_STREAM => 2,
            splits => splits.clamp(1, MOST_SPLITS.min(chunks)),
        };
        let stage_bytes = (BOX_ROWS + tile) * ROW_BYTES;
        let stages = (RING_BYTES / stage_bytes).min(chunks.div_ceil(splits)).min(MOST_STAGES);
        let sums_bytes = tile * (BOX_ROWS + 4) * size_of::<f32>();
        let parameters = SplitParameters {
            weights: TensorMap::new(product.weights, [rows, columns], BOX_ROWS)?,
            input: TensorMap::new(product.input, [tokens, columns], tile)?,
            product: Parameters { stages: stages as u32, ..product },
        };
        let launch = Launch::new([splits, row_tiles, 1], THREADS)
            .shared(sums_bytes.max(stages * stage_bytes) + ALIGNMENT)
            .cluster(splits)
            .dependent(true);
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.split[(tile / 32).ilog2() as usize].launch(stream, launch, parameters) }
    }

    /// Whether the gated kernel can take this product, and has enough tiles to keep most of the device busy.
    pub fn suits_gated(&self, matrix: &Matrix, tokens: usize) -> bool {
        matrix.bias.is_none() && gated_tiles(matrix, tokens).iter().product::<usize>() > self.gated_pairs * 2 / 3
    }

    /// # Safety
    /// The arrays must have the documented sizes until the product has run.
    pub unsafe fn gated(&self, stream: &Stream, matrix: &Matrix, input: Input, output: DevicePtr<u16>) -> Result<()> {
        let [token_tiles, row_tiles] = gated_tiles(matrix, input.tokens);
        let parameters = GatedParameters {
            weights: TensorMap::new(matrix.weights.ptr(), [matrix.rows(), matrix.columns], BOX_ROWS)?,
            input: TensorMap::new(input.rows, [input.tokens, matrix.columns], BOX_ROWS)?,
            output: TensorMap::new(output, [input.tokens, matrix.rows() / 2], BOX_ROWS / 2)?,
            token_tiles: token_tiles as u32,
            row_tiles: row_tiles as u32,
            chunks: matrix.columns.div_ceil(TensorMap::BOX_COLUMNS) as u32,
        };
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.gated.launch(stream, gated_launch(self.gated_pairs.min(token_tiles * row_tiles)), parameters) }
    }
}

fn gated_tiles(matrix: &Matrix, tokens: usize) -> [usize; 2] {
    [tokens, matrix.rows()].map(|size| size.div_ceil(2 * BOX_ROWS))
}

fn gated_launch(pairs: usize) -> Launch {
    Launch::new([2 * pairs, 1, 1], THREADS).shared(GATED_BYTES).cluster(2).dependent(true)
}
