//! Launches products whose rows each get the low-rank deltas of their own adapter.
//!
//! The product itself runs as it does without adapters, and two more kernels add the deltas. The first of those runs
//! beside the product, where that is one of our own.

use bytemuck::{Pod, Zeroable};

use super::deltas::{Deltas, Factors, MOST_PARTS, RANK_STEP};
use super::{FINISH, Input, Matrix, Order, Output, OutputKind, Products};
use crate::cuda::{Buffer, Device, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};
use crate::decoder::{NONE, Specialization, TILES};

const THREADS: usize = 256;
const TILE_TOKENS: usize = 16;
/// The columns that a block of `reduce` takes at a time, and the rows of a block of `expand`.
const SPLIT_COLUMNS: usize = 1024;
const EXPANDED_ROWS: usize = 512;
/// Columns are split among blocks until there are this many for each 16 rows of the down matrices.
const FILLING_BLOCKS: usize = 512;

pub(in crate::decoder) fn source(spec: Specialization) -> Source {
    spec.source("adapters", &[TILES, FINISH, include_str!("adapters.cu")])
        .define("HIDDEN", spec.hidden)
        .define("MOST_PARTS", MOST_PARTS)
        .define("SPLIT_COLUMNS", SPLIT_COLUMNS)
        .define("EXPANDED_ROWS", EXPANDED_ROWS)
}

/// Rows that share an adapter.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AdapterTile {
    adapter: u32,
    rows: [u32; TILE_TOKENS],
}

impl AdapterTile {
    const PADDING: Self = Self { adapter: NONE, rows: [NONE; TILE_TOKENS] };

    /// The most tiles of `tokens` rows that have up to `kinds` adapters, counting none as one.
    pub fn count(tokens: usize, kinds: usize) -> usize {
        tokens.min(tokens / TILE_TOKENS + kinds)
    }

    /// [That many](Self::count) tiles, for rows with these adapters or [`NONE`].
    pub fn list(adapters: &[u32], kinds: usize) -> Vec<Self> {
        let mut rows: Vec<_> = adapters.iter().copied().zip(0u32..).collect();
        rows.sort_unstable();
        let tile = |rows: &[(u32, u32)]| Self {
            adapter: rows[0].0,
            rows: std::array::from_fn(|at| rows.get(at).map_or(NONE, |row| row.1)),
        };
        let mut list: Vec<_> =
            rows.chunk_by(|a, b| a.0 == b.0).flat_map(|rows| rows.chunks(TILE_TOKENS)).map(tile).collect();
        let count = Self::count(adapters.len(), kinds);
        assert!(list.len() <= count, "too many adapters");
        list.resize(count, Self::PADDING);
        list
    }
}

/// A [list](AdapterTile::list) of tiles on the device. The kernels read it before they wait for their input.
#[derive(Clone, Copy)]
pub struct AdapterTiles {
    /// The first.
    pub first: DevicePtr<AdapterTile>,
    /// How many there are.
    pub count: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    tiles: DevicePtr<AdapterTile>,
    factors: DevicePtr<Factors>,
    weights: DevicePtr<u16>,
    input: DevicePtr<u16>,
    input_squares: DevicePtr<f32>,
    reduced: DevicePtr<f32>,
    product: DevicePtr<u16>,
    output: DevicePtr<u8>,
    input_epsilon: f32,
    adapters: u32,
    rows: u32,
    columns: u32,
    splits: u32,
    width: u32,
    parts: u32,
    part_ends: [u32; MOST_PARTS],
    kind: OutputKind,
    order: Order,
}

/// Runs adapted products on one stream at a time.
pub struct AdapterKernels {
    reduce: Kernel,
    expand: Kernel,
    reduced: Buffer<f32>,
}

impl AdapterKernels {
    /// Compiles and loads the kernels, for up to `tiles` tiles and deltas of up to this [width](Deltas::width).
    pub fn new(device: &Device, spec: Specialization, tiles: usize, width: usize) -> Result<Self> {
        let module = Module::load(device, &source(spec))?;
        Ok(Self {
            reduce: module.kernel("reduce")?.favour_shared()?,
            expand: module.kernel("expand")?.favour_shared()?,
            reduced: Buffer::uninitialized(device, tiles.max(FILLING_BLOCKS) * TILE_TOKENS * width)?,
        })
    }

    /// As [`Products::run`], adding each row's deltas before the activation or the norm.
    ///
    /// # Safety
    /// As for [`Products::run`]. The deltas must be the matrix's, and `tiles` must list each of the input's rows.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        products: &mut Products,
        (matrix, deltas): (&Matrix, &Deltas),
        tiles: AdapterTiles,
        input: Input,
        output: Output,
    ) -> Result<()> {
        if tiles.count == 0 {
            return Ok(());
        }
        let splits = matrix.columns.div_ceil(SPLIT_COLUMNS).min((FILLING_BLOCKS / tiles.count).max(1));
        assert!(tiles.count * splits * TILE_TOKENS * deltas.width() <= self.reduced.len());
        let plain = products.parameters(matrix, input, output, Order::Alone);
        let parameters = |product, order| Parameters {
            tiles: tiles.first,
            factors: deltas.factors.ptr(),
            weights: deltas.weights.ptr(),
            input: input.rows,
            input_squares: plain.input_squares,
            reduced: self.reduced.ptr(),
            product,
            output: plain.output,
            input_epsilon: plain.input_epsilon,
            adapters: deltas.adapters() as u32,
            rows: plain.rows,
            columns: plain.columns,
            splits: splits as u32,
            width: deltas.width() as u32,
            parts: deltas.parts as u32,
            part_ends: deltas.part_ends,
            kind: plain.kind,
            order,
        };
        let reduce = Launch::new([splits, deltas.width() / RANK_STEP, tiles.count], THREADS).dependent(true);
        let expand = Launch::new([matrix.rows().div_ceil(EXPANDED_ROWS), tiles.count, 1], THREADS).dependent(true);
        // SAFETY: the struct mirrors the kernels', and the caller vouches for the arrays.
        let add_deltas = |product, order| unsafe {
            self.reduce.launch(stream, reduce, parameters(product, order))?;
            self.expand.launch(stream, expand, parameters(product, order))
        };
        let beside = if input.tokens <= products.fused_tokens() { Order::Follows } else { Order::Alone };
        // SAFETY: the caller vouches for the arrays.
        let mut multiply = |output, order| unsafe { products.run_in_order(stream, matrix, input, output, order) };
        // Sums take the deltas first, so that the product can fold the norm in. Values take them last.
        match output {
            Output::Sums { sums, fold, .. } => {
                add_deltas(DevicePtr::NULL, Order::Leads)?;
                multiply(Output::Sums { sums, add: true, fold }, Order::Follows)
            }
            Output::Values(product) | Output::Gated { scratch: product, .. } => {
                multiply(Output::Values(product), Order::Leads)?;
                add_deltas(product, beside)
            }
        }
    }
}
