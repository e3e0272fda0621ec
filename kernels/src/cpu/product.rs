//! Activations times a packed matrix, with the bias, the activation or the residual applied as each tile finishes.
//!
//! A task is one panel times a band of tiles. The panel stays in cache while the tiles pass, and the next one is
//! prefetched meanwhile, so the weights stream from memory without a pause at any batch size.

use std::ops::Range;

use super::Cpu;
use super::disjoint::Disjoint;
use super::low_rank::Adapters;
use super::matrix::{Activation, Matrix};
use super::memory::Floats;
use super::operand::{Operand, Writer};
use super::simd::{LANES, Lanes, Simd, prefetch, with_simd};
use super::tile::{Ahead, Sums};

/// The most rows in a band: few enough to stay in L2, and enough to hide the reading of the weights.
const BAND_ROWS: usize = 128;

enum Output<'a> {
    Store(Disjoint<'a, f32>),
    Add(Disjoint<'a, f32>),
    Gated(Writer<'a>),
    Gelu(Writer<'a>),
}

impl Cpu {
    /// out = input × matrixᵀ + bias + each row's delta, row-major.
    pub fn multiply(&self, input: &Operand, matrix: &Matrix, adapters: &mut Adapters, out: &mut Floats) {
        assert_eq!(matrix.activation(), Activation::Identity);
        out.resize(input.rows() * matrix.outputs());
        self.product(input, matrix, adapters, &Output::Store(Disjoint::new(out)));
    }

    /// Like [`multiply`](Self::multiply), and adds to `out`.
    pub fn multiply_add(&self, input: &Operand, matrix: &Matrix, adapters: &mut Adapters, out: &mut [f32]) {
        assert_eq!((out.len(), matrix.activation()), (input.rows() * matrix.outputs(), Activation::Identity));
        self.product(input, matrix, adapters, &Output::Add(Disjoint::new(out)));
    }

    /// Like [`multiply`](Self::multiply), followed by the matrix's activation.
    pub fn multiply_activated(&self, input: &Operand, matrix: &Matrix, adapters: &mut Adapters, out: &mut Operand) {
        let out = out.rewrite(self.arithmetic, input.rows(), matrix.outputs());
        let output = match matrix.activation() {
            Activation::Identity => panic!("the matrix has no activation"),
            Activation::GatedSilu => Output::Gated(out),
            Activation::GeluTanh => Output::Gelu(out),
        };
        self.product(input, matrix, adapters, &output);
    }

    fn product(&self, input: &Operand, matrix: &Matrix, adapters: &mut Adapters, output: &Output<'_>) {
        assert_eq!(input.depth(), matrix.depth());
        let adapters = adapters.prepare(self, input, matrix).then_some(&*adapters);
        let set = self.arithmetic.set;
        let (panels, panel_words) = (matrix.shape.panels(), matrix.shape.panel_words(matrix.dtype));
        let one_pass = input.rows() <= self.arithmetic.wide_tile_rows;
        let bands = input.rows().div_ceil(BAND_ROWS);
        self.pool.expect(self.packed.get(matrix.order + 1));
        self.pool.run(bands * panels, |task| {
            let (band, panel) = (task / panels, task % panels);
            let tiles = input.tiles() * band / bands..input.tiles() * (band + 1) / bands;
            let pace = LANES.div_ceil(tiles.len());
            let (mut sums, mut deltas) = (Sums::default(), None);
            for (pass, index) in tiles.clone().enumerate() {
                let next_panel = Ahead { starts: &[panel_words + pass * panel_words / tiles.len()], pace };
                let ahead = if one_pass { Ahead::STREAM } else { next_panel };
                let tile = input.tile(index);
                output.prefetch(matrix, panel, tile.rows.clone());
                matrix.multiply_panel(set, &tile, panel, ahead, &mut sums);
                if let Some(adapters) = adapters {
                    adapters.add(self, matrix, index, panel, &mut sums, deltas.get_or_insert_default());
                }
                let sums = &sums.0[..tile.rows.len()];
                // SAFETY: no other task has this panel and this tile.
                with_simd!(set, |s| unsafe { output.finish(s, matrix, panel, tile.rows.start, sums) });
            }
        });
    }
}

/// x × sigmoid(`of`).
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::V, of: S::V) -> S::V {
    s.div(x, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), of))))
}

/// x / 2 × (1 + tanh(y)), which is x × sigmoid(2y), for y = √(2/π) × (x + 0.044715 x³).
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::V) -> S::V {
    const SLOPE: f32 = std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI;
    times_sigmoid(s, x, s.mul(x, s.mul_add(s.mul(x, x), s.splat(SLOPE * 0.044715), s.splat(SLOPE))))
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
                    // SAFETY: a gated panel's columns are the segment of the same number.
                    unsafe { out.store(s, row, panel, s.mul(times_sigmoid(s, gate, gate), up)) };
                }
            }
            Self::Gelu(out) => {
                for strip in 0..(matrix.outputs().div_ceil(LANES) - 2 * panel).min(2) {
                    for (row, sums) in out.tile_rows(first_row).zip(sums) {
                        let sum = s.add(s.load(&sums[strip]), bias[strip]);
                        // SAFETY: this segment is one of the panel's two strips.
                        unsafe { out.store(s, row, 2 * panel + strip, gelu(s, sum)) };
                    }
                }
            }
        }
    }
}
