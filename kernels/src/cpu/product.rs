//! Activations times a packed matrix, with the bias, the activation or the residual applied as each tile finishes.
//!
//! A task is one panel times a band of tiles. The panel stays in cache while the tiles pass, and the next one is
//! prefetched meanwhile, so the weights stream from memory without a pause at any batch size.

use std::ops::Range;

use super::disjoint::Disjoint;
use super::matrix::Matrix;
use super::memory::Floats;
use super::operand::{Operand, Writer};
use super::simd::{LANES, Lanes, Simd, prefetch, with_simd};
use super::tile::{self, Ahead, MAX_ROWS, Strips};
use super::{Cpu, block};

/// The most rows in a band: few enough to stay in L2, and enough to hide the reading of the weights.
const BAND_ROWS: usize = 128;
/// How far a lone tile prefetches ahead of its loads, in words.
const LEAD: usize = 1024;

enum Output<'a> {
    Store(Disjoint<'a, f32>),
    Add(Disjoint<'a, f32>),
    Gated(Writer<'a>),
}

#[repr(align(64))]
struct Sums([Lanes; 2 * MAX_ROWS]);

impl Cpu {
    /// out = input × matrixᵀ + bias, row-major.
    pub fn multiply(&self, input: &Operand, matrix: &Matrix, out: &mut Floats) {
        out.resize(input.rows() * matrix.outputs());
        self.product(input, matrix, &Output::Store(Disjoint::new(out)));
    }

    /// out += input × matrixᵀ + bias, row-major.
    pub fn multiply_add(&self, input: &Operand, matrix: &Matrix, out: &mut [f32]) {
        assert_eq!(out.len(), input.rows() * matrix.outputs());
        self.product(input, matrix, &Output::Add(Disjoint::new(out)));
    }

    /// out = silu(gate) × up, which are the two halves of input × matrixᵀ + bias.
    pub fn multiply_gated(&self, input: &Operand, matrix: &Matrix, out: &mut Operand) {
        self.product(input, matrix, &Output::Gated(out.rewrite(self.arithmetic, input.rows(), matrix.outputs())));
    }

    fn product(&self, input: &Operand, matrix: &Matrix, output: &Output<'_>) {
        assert!(input.depth() == matrix.shape.depth && matrix.is_gated() == matches!(output, Output::Gated(_)));
        let set = self.arithmetic.set;
        let (panels, panel_words) = (matrix.shape.panels(), matrix.shape.panel_words(matrix.dtype));
        let block = block::words(matrix.dtype);
        let bands = input.rows().div_ceil(BAND_ROWS);
        self.pool.run(bands * panels, |task| {
            let (band, panel) = (task / panels, task % panels);
            let tiles = input.tiles() * band / bands..input.tiles() * (band + 1) / bands;
            let words = &matrix.words[panel * panel_words..][..panel_words];
            let pace = LANES.div_ceil(tiles.len());
            let lead = if tiles.len() == 1 { LEAD } else { panel_words };
            let mut sums = Sums([[0.0; LANES]; 2 * MAX_ROWS]);
            for (pass, tile) in tiles.clone().enumerate() {
                let ahead = Ahead { starts: &[lead + pass * panel_words / tiles.len()], pace };
                let strips =
                    Strips { words, dtype: matrix.dtype, starts: [0, block], stride: 2 * block, order: None, ahead };
                let tile = input.tile(tile);
                output.prefetch(matrix, panel, tile.rows.clone());
                tile::multiply(set, &tile, &strips, &mut sums.0, 2);
                let sums = &sums.0.as_chunks().0[..tile.rows.len()];
                // SAFETY: no other task has this panel and this tile.
                with_simd!(set, |s| unsafe { output.finish(s, matrix, panel, tile.rows.start, sums) });
            }
        });
    }
}

impl Output<'_> {
    /// Starts loading what [`finish`](Self::finish) will write, which is a line or two of each row.
    #[inline(always)]
    fn prefetch(&self, matrix: &Matrix, panel: usize, rows: Range<usize>) {
        if let Self::Store(out) | Self::Add(out) = self {
            for at in rows.map(|row| row * matrix.outputs() + panel * 2 * LANES) {
                prefetch(out.address(at));
                prefetch(out.address(at + LANES));
            }
        }
    }

    /// Writes the sums of one panel for the tile that starts at `first_row`.
    ///
    /// # Safety
    /// No other thread writes that panel's columns of those rows.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, matrix: &Matrix, panel: usize, first_row: usize, sums: &[[Lanes; 2]]) {
        let bias = matrix.bias.get(panel).unwrap_or(&[[0.0; LANES]; 2]);
        let bias = [s.load(&bias[0]), s.load(&bias[1])];
        match self {
            Self::Store(out) | Self::Add(out) => {
                let (width, column, adds) = (matrix.outputs(), panel * 2 * LANES, matches!(self, Self::Add(_)));
                for strip in 0..(width - column).div_ceil(LANES).min(2) {
                    let column = column + strip * LANES;
                    for (row, sums) in (first_row..).zip(sums) {
                        // SAFETY: these are some of the panel's columns in one of the rows.
                        let out = unsafe { out.slice(row * width + column, LANES.min(width - column)) };
                        let sum = s.add(s.load(&sums[strip]), bias[strip]);
                        s.store_up_to(if adds { s.add(s.load_up_to(out), sum) } else { sum }, out);
                    }
                }
            }
            Self::Gated(out) => {
                for (row, [gate, up]) in out.tile_rows(first_row).zip(sums) {
                    let (gate, up) = (s.add(s.load(gate), bias[0]), s.add(s.load(up), bias[1]));
                    let silu = s.div(gate, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), gate))));
                    // SAFETY: a gated panel's columns are the segment of the same number.
                    unsafe { out.store(s, row, panel, s.mul(silu, up)) };
                }
            }
        }
    }
}
