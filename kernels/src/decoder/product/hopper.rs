//! Launches the products that use Hopper's warpgroup instructions.

use super::division::{Capacity, Division, MOST_SPLITS};
use super::{Input, Matrix, Parameters};
use crate::cuda::{DevicePtr, Kernel, Launch, Module, Result, Stream, TensorMap};

const BOX_ROWS: usize = 128;
const ROW_BYTES: usize = TensorMap::BOX_COLUMNS * 2;
/// Lets a block align its boxes to the swizzle.
const ALIGNMENT: usize = 1024;

const SPLIT_THREADS: usize = 320;
const MOST_STAGES: usize = 12;
/// Blocks that start early go wherever there is room, often two to one multiprocessor and none to another. So the
/// product that ends a branch takes over half of the shared memory, and the products around it take the rest.
const WIDE_BYTES: usize = 121 << 10;
const NARROW_BYTES: usize = 101 << 10;
/// A block's sums of 8 tokens.
const TILE_BYTES: usize = 8 * BOX_ROWS * size_of::<f32>();

const GATED_THREADS: usize = 288;
/// The matrix rows in a tile of each gated kernel.
const GATED_ROWS: [usize; 2] = [256, 224];
/// Four stages of three boxes, and two more for results.
const GATED_BYTES: usize = 14 * BOX_ROWS * ROW_BYTES + ALIGNMENT;

#[derive(Clone, Copy)]
#[repr(C)]
struct SplitParameters {
    weights: TensorMap,
    input: TensorMap,
    product: Parameters,
    cluster_rows: u32,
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
    /// For up to 32, 64 and 128 tokens.
    split: [Kernel; 3],
    /// How many clusters of their wide blocks the device holds, and of their narrow ones.
    wide: Capacity,
    narrow: Capacity,
    gated: [Kernel; 2],
    /// How many pairs of their blocks the device holds.
    gated_pairs: usize,
}

impl HopperProducts {
    pub fn new(module: &Module, multiprocessors: usize) -> Result<Self> {
        let kernel = |name| module.kernel(name)?.favour_shared();
        let split = [kernel("split_32")?, kernel("split_64")?, kernel("split_128")?];
        let capacity =
            |bytes| (1..=MOST_SPLITS).map(|splits| split[2].resident(split_launch(splits, 1, bytes))).collect();
        let (wide, narrow): (Result<_>, Result<_>) = (capacity(WIDE_BYTES), capacity(NARROW_BYTES));
        let gated = [kernel("gated_256")?, kernel("gated_224")?];
        let gated_pairs = gated[0].resident(gated_launch(multiprocessors))?;
        Ok(Self { split, wide: Capacity(wide?), narrow: Capacity(narrow?), gated, gated_pairs })
    }

    /// # Safety
    /// The arrays must have the documented sizes until the product has run.
    pub unsafe fn split(&self, stream: &Stream, product: Parameters) -> Result<()> {
        let [tokens, rows, columns] = [product.tokens, product.rows, product.columns].map(|size| size as usize);
        let chunks = columns.div_ceil(TensorMap::BOX_COLUMNS);
        let wide = product.kind.is_sums().then(|| self.wide.divide(rows, chunks)).flatten();
        let division = wide.or_else(|| self.narrow.divide(rows, chunks)).unwrap_or(Division::LARGEST);

        let (most_tokens, tiles) = (tokens.next_power_of_two().max(32), tokens.div_ceil(8));
        let stage_bytes = (division.rows + 8 * tiles) * ROW_BYTES;
        // The last stage is read as if it had all the kernel's rows and tokens.
        let overhang = BOX_ROWS.max(division.rows + most_tokens) * ROW_BYTES - stage_bytes;
        let room = if wide.is_some() { WIDE_BYTES } else { NARROW_BYTES };
        let stages = ((room - overhang) / stage_bytes).min(chunks.div_ceil(division.splits)).min(MOST_STAGES);
        let ring_bytes = if wide.is_some() { WIDE_BYTES } else { stages * stage_bytes + overhang };
        let inbox_bytes = tiles.next_multiple_of(division.parts()) * TILE_BYTES;

        let parameters = SplitParameters {
            weights: TensorMap::new(product.weights, [rows, columns], division.rows)?,
            input: TensorMap::new(product.input, [tokens, columns], 8 * tiles)?,
            product: Parameters { stages: stages as u32, ..product },
            cluster_rows: division.rows as u32,
        };
        let launch = split_launch(division.splits, rows.div_ceil(division.rows), ring_bytes.max(inbox_bytes));
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.split[(most_tokens / 32).ilog2() as usize].launch(stream, launch, parameters) }
    }

    /// The gated kernel whose last round of tiles ends first, and how many tiles it has along the tokens and the rows.
    fn gated_tiles(&self, matrix: &Matrix, tokens: usize) -> (usize, [usize; 2]) {
        let tiles = |kernel: usize| [tokens.div_ceil(2 * BOX_ROWS), matrix.rows().div_ceil(GATED_ROWS[kernel])];
        let time = |kernel| tiles(kernel).iter().product::<usize>().div_ceil(self.gated_pairs) * GATED_ROWS[kernel];
        let kernel = usize::from(time(1) < time(0));
        (kernel, tiles(kernel))
    }

    /// Whether a gated kernel can take this product, and has enough tiles to keep most of the device busy.
    pub fn suits_gated(&self, matrix: &Matrix, tokens: usize) -> bool {
        matrix.bias.is_none() && self.gated_tiles(matrix, tokens).1.iter().product::<usize>() > self.gated_pairs * 2 / 3
    }

    /// # Safety
    /// The arrays must have the documented sizes until the product has run.
    pub unsafe fn gated(&self, stream: &Stream, matrix: &Matrix, input: Input, output: DevicePtr<u16>) -> Result<()> {
        let (kernel, [token_tiles, row_tiles]) = self.gated_tiles(matrix, input.tokens);
        let parameters = GatedParameters {
            weights: TensorMap::new(matrix.weights.ptr(), [matrix.rows(), matrix.columns], GATED_ROWS[kernel] / 2)?,
            input: TensorMap::new(input.rows, [input.tokens, matrix.columns], BOX_ROWS)?,
            output: TensorMap::new(output, [input.tokens, matrix.rows() / 2], BOX_ROWS / 2)?,
            token_tiles: token_tiles as u32,
            row_tiles: row_tiles as u32,
            chunks: matrix.columns.div_ceil(TensorMap::BOX_COLUMNS) as u32,
        };
        let launch = gated_launch(self.gated_pairs.min(token_tiles * row_tiles));
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.gated[kernel].launch(stream, launch, parameters) }
    }
}

fn split_launch(splits: usize, clusters: usize, bytes: usize) -> Launch {
    Launch::new([splits, clusters, 1], SPLIT_THREADS).shared(bytes + ALIGNMENT).cluster(splits).dependent(true)
}

fn gated_launch(pairs: usize) -> Launch {
    Launch::new([2 * pairs, 1, 1], GATED_THREADS).shared(GATED_BYTES).cluster(2).dependent(true)
}
