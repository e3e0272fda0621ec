//! Low-rank deltas: each row of a product may add input × downᵀ × upᵀ of its own adapter.
//!
//! The first factor is a small job before the product. The second is done inside the product's tasks, while the sums
//! are at hand. Both run on the *stretches* of a tile whose rows share an adapter, so nothing is gathered or wasted.

use std::ops::Range;

use super::Cpu;
use super::matrix::Matrix;
use super::operand::{Operand, Tile};
use super::simd::{LANES, Simd, with_simd};
use super::tile::{Ahead, Sums};

/// One adapter's change to a matrix.
pub(super) struct Factors {
    down: Matrix,
    up: Matrix,
}

impl Matrix {
    /// Makes products add input × `down`ᵀ × `up`ᵀ to the rows of `adapter`, before the activation.
    ///
    /// # Panics
    /// Unless `up` has this matrix's rows and activation, and the depths fit.
    pub fn adapt(&mut self, adapter: usize, down: Matrix, up: Matrix) {
        assert!(down.shape.depth == self.shape.depth && down.outputs() == up.shape.depth);
        assert!(up.outputs() == self.outputs() && up.activation() == self.activation());
        self.deltas.resize_with(self.deltas.len().max(adapter + 1), || None);
        self.deltas[adapter] = Some(Factors { down, up });
    }
}

/// The adapter of each row of a product, and the working memory for their deltas.
#[derive(Default)]
pub struct Adapters {
    /// One for each row, or empty if no row has an adapter.
    pub rows: Vec<Option<usize>>,
    /// Each row times its own adapter's `down`.
    low: Operand,
    /// In the order of their rows.
    stretches: Vec<Stretch>,
}

struct Stretch {
    tile: usize,
    /// Counted from the tile's first.
    rows: Range<usize>,
    adapter: usize,
}

impl Stretch {
    fn factors<'a>(&self, matrix: &'a Matrix) -> &'a Factors {
        matrix.deltas[self.adapter].as_ref().expect("a stretch's adapter changes the matrix")
    }

    /// These rows of `operand`, as deep as `matrix`.
    fn of<'a>(&self, operand: &'a Operand, matrix: &Matrix) -> Tile<'a> {
        operand.tile(self.tile).part(self.rows.clone(), matrix.shape.depth.div_ceil(LANES))
    }
}

impl Adapters {
    /// Multiplies by the first factors. Returns whether any row has a delta for `matrix`.
    pub(super) fn prepare(&mut self, cpu: &Cpu, input: &Operand, matrix: &Matrix) -> bool {
        if self.rows.is_empty() || matrix.deltas.is_empty() {
            return false;
        }
        assert_eq!(self.rows.len(), input.rows());
        self.stretches.clear();
        for tile in 0..input.tiles() {
            let mut end = 0;
            for same in self.rows[input.tile(tile).rows].chunk_by(|a, b| a == b) {
                let rows = end..end + same.len();
                end = rows.end;
                let adapter = same[0].filter(|&adapter| matches!(matrix.deltas.get(adapter), Some(Some(_))));
                self.stretches.extend(adapter.map(|adapter| Stretch { tile, rows, adapter }));
            }
        }
        let Some(panels) = self.stretches.iter().map(|it| it.factors(matrix).down.shape.panels()).max() else {
            return false;
        };
        let (set, stretches) = (cpu.arithmetic.set, &self.stretches);
        let low = self.low.rewrite(cpu.arithmetic, input.rows(), panels * 2 * LANES);
        cpu.pool.run(stretches.len() * panels, |task| {
            let (stretch, panel) = (&stretches[task / panels], task % panels);
            let down = &stretch.factors(matrix).down;
            if panel >= down.shape.panels() {
                return;
            }
            let (tile, sums) = (stretch.of(input, down), &mut Sums::default());
            down.multiply_panel(set, &tile, panel, Ahead::STREAM, sums);
            with_simd!(set, |s| {
                for (row, sums) in tile.rows.clone().zip(&sums.0) {
                    for (strip, sums) in sums.iter().enumerate() {
                        // SAFETY: no other task has this row and this panel.
                        unsafe { low.store(s, low.row(row), 2 * panel + strip, s.load(sums)) };
                    }
                }
            });
        });
        true
    }

    /// Adds the deltas of one tile and one panel to their `sums`.
    pub(super) fn add(
        &self,
        cpu: &Cpu,
        matrix: &Matrix,
        tile: usize,
        panel: usize,
        sums: &mut Sums,
        deltas: &mut Sums,
    ) {
        let set = cpu.arithmetic.set;
        let first = self.stretches.partition_point(|stretch| stretch.tile < tile);
        for stretch in self.stretches[first..].iter().take_while(|stretch| stretch.tile == tile) {
            let up = &stretch.factors(matrix).up;
            let next_panel = Ahead { starts: &[up.shape.panel_words(up.dtype)], pace: LANES };
            up.multiply_panel(set, &stretch.of(&self.low, up), panel, next_panel, deltas);
            with_simd!(set, |s| {
                let sums = sums.0[stretch.rows.clone()].as_flattened_mut();
                for (sum, delta) in sums.iter_mut().zip(deltas.0.as_flattened()) {
                    *sum = s.lanes(s.add(s.load(sum), s.load(delta)));
                }
            });
        }
    }
}
