//! A weight matrix, packed for the tile kernel.
//!
//! A *panel* is two strips with their blocks interleaved, so a product reads the whole matrix as one stream. In a gated
//! matrix a panel pairs 16 gate rows with their 16 up rows, so the activation needs nothing from another panel.

use std::io;

use super::low_rank::Factors;
use super::memory::Region;
use super::operand::Tile;
use super::pool::Inputs;
use super::simd::{KernelSet, LANES, Lanes};
use super::tile::{self, Ahead, Strips, Sums};
use super::{Cpu, block};
use crate::DType;

/// What follows a product and its bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// Nothing.
    Identity,
    /// silu(gate) × up, where the first half of the matrix's rows is the gate and the second half is up.
    GatedSilu,
    /// GELU, by its tanh approximation.
    GeluTanh,
}

/// A row-major matrix to pack.
pub struct MatrixSource<'a> {
    /// The type and the bytes of each row, which need no alignment. A row gives one output of a product.
    pub rows: &'a [(DType, &'a [u8])],
    /// One value for each row.
    pub bias: Option<&'a [f32]>,
    /// What follows its products.
    pub activation: Activation,
}

/// A packed matrix with its bias and its adapters' deltas.
pub struct Matrix {
    pub(super) words: Region,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    /// How many matrices were packed before it.
    pub(super) order: usize,
    /// For each panel, or empty.
    pub(super) bias: Vec<[Lanes; 2]>,
    /// By adapter.
    pub(super) deltas: Vec<Option<Factors>>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) outputs: usize,
    pub(super) depth: usize,
    activation: Activation,
}

impl Shape {
    fn is_gated(&self) -> bool {
        self.activation == Activation::GatedSilu
    }

    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(if self.is_gated() { LANES } else { 2 * LANES })
    }

    pub(super) fn panel_words(&self, dtype: DType) -> usize {
        self.depth.div_ceil(LANES) * 2 * block::words(dtype)
    }

    /// The strip, the lane and the source row of each column of a panel that is not padding.
    fn sources(self, panel: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..2).flat_map(move |strip| {
            let (half, first) = if self.is_gated() { (strip, panel * LANES) } else { (0, (2 * panel + strip) * LANES) };
            (first..self.outputs.min(first + LANES)).map(move |row| (strip, row - first, half * self.outputs + row))
        })
    }
}

impl Matrix {
    /// The width of a product's result: the rows, or half of them if it is gated.
    pub fn outputs(&self) -> usize {
        self.shape.outputs
    }

    /// The width of a product's input.
    pub fn depth(&self) -> usize {
        self.shape.depth
    }

    /// What follows its products. Unless that is nothing, it is for [`Cpu::multiply_activated`].
    pub fn activation(&self) -> Activation {
        self.shape.activation
    }

    /// Sets the first rows of `sums` to `tile` × one panel, without the bias.
    #[inline(always)]
    pub(super) fn multiply_panel(
        &self,
        set: KernelSet,
        tile: &Tile<'_>,
        panel: usize,
        ahead: Ahead<'_>,
        sums: &mut Sums,
    ) {
        let (block, panel_words) = (block::words(self.dtype), self.shape.panel_words(self.dtype));
        let words = &self.words[panel * panel_words..][..panel_words];
        let strips = Strips { words, dtype: self.dtype, starts: [0, block], stride: 2 * block, order: None, ahead };
        tile::multiply(set, tile, &strips, sums.0.as_flattened_mut(), 2);
    }

    /// Reads back a row of a matrix that is not gated, which makes it an embedding table.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(!self.shape.is_gated() && row < self.shape.outputs && out.len() == self.shape.depth);
        let block = block::words(self.dtype);
        let start = row / (2 * LANES) * self.shape.panel_words(self.dtype) + row / LANES % 2 * block;
        block::get_column(self.dtype, &self.words[start..], 2 * block, row % LANES, out);
    }
}

impl Cpu {
    /// Packs a matrix, rounding it to this CPU's type. With f32, 16-bit weights stay so, since widening them is exact.
    pub fn pack(&mut self, source: &MatrixSource<'_>) -> io::Result<Matrix> {
        let &MatrixSource { rows, bias, activation } = source;
        let gated = activation == Activation::GatedSilu;
        let (stored, columns) = (rows[0].0, rows[0].1.len() / rows[0].0.size());
        assert!(columns > 0 && (!gated || rows.len().is_multiple_of(2)));
        let shape = Shape { outputs: if gated { rows.len() / 2 } else { rows.len() }, depth: columns, activation };
        let keep = self.dtype == DType::F32 && rows.iter().all(|row| row.0 == stored);
        let dtype = if keep { stored } else { self.dtype };

        let (block, panel_words) = (block::words(dtype), shape.panel_words(dtype));
        let mut words = self.arena.take(shape.panels() * panel_words)?;
        self.arena.back(&self.pool);
        self.pool.for_each_chunk(&mut words, panel_words, |panel, words| {
            let (mut values, mut converted) = (Vec::new(), Vec::new());
            for (strip, lane, index) in shape.sources(panel) {
                let (stored, mut bytes) = rows[index];
                assert_eq!(bytes.len(), columns * stored.size());
                if stored != dtype {
                    values.resize(columns, 0.0);
                    converted.resize(columns * dtype.size(), 0);
                    stored.decode(bytes, &mut values);
                    dtype.encode(&values, &mut converted);
                    bytes = &converted;
                }
                block::put_column(dtype, &mut words[strip * block..], 2 * block, lane, bytes);
            }
        });

        let panel_bias = |bias: &[f32], panel| {
            let mut lanes = [[0.0; LANES]; 2];
            shape.sources(panel).for_each(|(strip, lane, index)| lanes[strip][lane] = bias[index]);
            lanes
        };
        let bias =
            bias.map_or_else(Vec::new, |bias| (0..shape.panels()).map(|panel| panel_bias(bias, panel)).collect());
        let order = self.packed.len();
        self.packed.push(Inputs { start: words.as_ptr().addr(), tasks: shape.panels(), task_bytes: 4 * panel_words });
        Ok(Matrix { words, dtype, shape, order, bias, deltas: Vec::new() })
    }
}
