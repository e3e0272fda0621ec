//! A weight matrix, packed for the tile kernel.
//!
//! A *panel* is two strips with their blocks interleaved, so a product reads the whole matrix as one stream. In a gated
//! matrix a panel pairs 16 gate rows with their 16 up rows, so the activation needs nothing from another panel.

use std::io;

use super::memory::Region;
use super::simd::{LANES, Lanes};
use super::{Cpu, block};
use crate::DType;

/// A row-major matrix to pack.
pub struct MatrixSource<'a> {
    /// The type and the bytes of each row, which need no alignment. A row gives one output of a product.
    pub rows: &'a [(DType, &'a [u8])],
    /// One value for each row.
    pub bias: Option<&'a [f32]>,
    /// Whether the first half of the rows is the gate of the second half.
    pub gated: bool,
}

/// A packed matrix with its bias.
pub struct Matrix {
    pub(super) words: Region,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    /// For each panel, or empty.
    pub(super) bias: Vec<[Lanes; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) outputs: usize,
    pub(super) depth: usize,
    pub(super) gated: bool,
}

impl Shape {
    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(if self.gated { LANES } else { 2 * LANES })
    }

    pub(super) fn panel_words(&self, dtype: DType) -> usize {
        self.depth.div_ceil(LANES) * 2 * block::words(dtype)
    }

    /// The strip, the lane and the source row of each column of a panel that is not padding.
    fn sources(self, panel: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..2).flat_map(move |strip| {
            let (half, first) = if self.gated { (strip, panel * LANES) } else { (0, (2 * panel + strip) * LANES) };
            (first..self.outputs.min(first + LANES)).map(move |row| (strip, row - first, half * self.outputs + row))
        })
    }
}

impl Matrix {
    /// The width of a product's result: the rows, or half of them if it is gated.
    pub fn outputs(&self) -> usize {
        self.shape.outputs
    }

    /// Whether it is for [`Cpu::multiply_gated`].
    pub fn is_gated(&self) -> bool {
        self.shape.gated
    }

    /// Reads back a row of a matrix that is not gated, which makes it an embedding table.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(!self.shape.gated && row < self.shape.outputs && out.len() == self.shape.depth);
        let block = block::words(self.dtype);
        let start = row / (2 * LANES) * self.shape.panel_words(self.dtype) + row / LANES % 2 * block;
        block::get_column(self.dtype, &self.words[start..], 2 * block, row % LANES, out);
    }
}

impl Cpu {
    /// Packs a matrix, rounding it to this CPU's type. With f32, 16-bit weights stay so, since widening them is exact.
    pub fn pack(&mut self, source: &MatrixSource<'_>) -> io::Result<Matrix> {
        let &MatrixSource { rows, bias, gated } = source;
        let (stored, columns) = (rows[0].0, rows[0].1.len() / rows[0].0.size());
        assert!(columns > 0 && (!gated || rows.len().is_multiple_of(2)));
        let shape = Shape { outputs: if gated { rows.len() / 2 } else { rows.len() }, depth: columns, gated };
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
        Ok(Matrix { words, dtype, shape, bias })
    }
}
