//! The left side of a product, laid out in the order that the tile kernel reads it.
//!
//! Rows are grouped into *tiles* of one height, as even as the registers allow, and the depth into *segments* of 16.
//! The order is tile, segment, row: a kernel reads one stream, and a writer stores whole vectors. Values are *narrow*
//! (bf16) where the CPU multiplies bf16 directly, and f32 elsewhere.

use std::ops::Range;

use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::disjoint::Disjoint;
use super::memory::Floats;
use super::simd::{LANES, Simd, with_simd};
use super::{Arithmetic, Cpu};

/// The rows in a task that writes whole rows.
pub(super) const TASK_ROWS: usize = 24;

/// Rows of activations, ready to be multiplied.
#[derive(Default)]
pub struct Operand {
    words: Floats,
    layout: Layout,
}

#[derive(Clone, Copy, Default)]
struct Layout {
    rows: usize,
    depth: usize,
    height: usize,
    narrow: bool,
}

/// A few rows of an operand.
pub(crate) struct Tile<'a> {
    pub(crate) words: &'a [f32],
    pub(crate) rows: Range<usize>,
    pub(crate) segments: usize,
    /// The words from one segment to the next.
    pub(crate) stride: usize,
    pub(crate) narrow: bool,
}

/// Fills an operand, from any number of threads.
pub(crate) struct Writer<'a> {
    words: Disjoint<'a, f32>,
    layout: Layout,
}

/// The words that one row takes in one segment.
pub(crate) const fn segment_words(narrow: bool) -> usize {
    if narrow { LANES / 2 } else { LANES }
}

impl Layout {
    #[inline(always)]
    fn segments(&self) -> usize {
        self.depth.div_ceil(LANES)
    }

    #[inline(always)]
    fn stride(&self) -> usize {
        self.height * segment_words(self.narrow)
    }

    #[inline(always)]
    fn row(&self, row: usize) -> usize {
        row / self.height * self.segments() * self.stride() + row % self.height * segment_words(self.narrow)
    }
}

impl Cpu {
    /// Makes `out` an operand of `rows` × `depth` values. `fill` writes each row, given its index.
    pub fn stage(&self, [rows, depth]: [usize; 2], out: &mut Operand, fill: impl Fn(usize, &mut [f32]) + Sync) {
        self.stage_with(rows, depth, out, &fill);
    }

    // Not generic, so that it is compiled with the kernels.
    fn stage_with(&self, rows: usize, depth: usize, out: &mut Operand, fill: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let out = out.rewrite(self.arithmetic, rows, depth);
        self.pool.run(rows.div_ceil(TASK_ROWS), |task| {
            let mut values = vec![0.0; depth];
            for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                fill(row, &mut values);
                // SAFETY: no other task has this row.
                with_simd!(self.arithmetic.set, |s| unsafe { out.store_scaled(s, row, 0, &values, 1.0) });
            }
        });
    }
}

impl Tile<'_> {
    /// Some of the rows, counted from the first, at their first `segments` segments.
    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, segments: usize) -> Self {
        let words = &self.words[rows.start * segment_words(self.narrow)..];
        Self { words, rows: self.rows.start + rows.start..self.rows.start + rows.end, segments, ..self }
    }
}

impl Operand {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.layout.rows
    }

    /// The number of values in a row.
    pub fn depth(&self) -> usize {
        self.layout.depth
    }

    /// Reads a row back. Staging it again gives the same bits.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows() && out.len() == self.depth());
        let (layout, start) = (self.layout, self.layout.row(row));
        for (segment, out) in out.chunks_mut(LANES).enumerate() {
            let words = &self.words[start + segment * layout.stride()..];
            if layout.narrow {
                bytemuck::cast_slice::<f32, bf16>(words)[..out.len()].convert_to_f32_slice(out);
            } else {
                out.copy_from_slice(&words[..out.len()]);
            }
        }
    }

    /// Gives the operand a new shape, whose values must all be written.
    pub(super) fn rewrite(&mut self, arithmetic: Arithmetic, rows: usize, depth: usize) -> Writer<'_> {
        let tiles = rows.div_ceil(arithmetic.tile_rows).max(1);
        let layout = Layout { rows, depth, height: rows.div_ceil(tiles).max(1), narrow: arithmetic.narrow };
        let tile_words = layout.segments() * layout.stride();
        self.layout = layout;
        self.words.resize(tiles * tile_words);
        if !depth.is_multiple_of(LANES) {
            self.words.chunks_mut(tile_words).for_each(|tile| tile[tile_words - layout.stride()..].fill(0.0));
        }
        Writer { words: Disjoint::new(&mut self.words), layout }
    }

    #[inline]
    pub(crate) fn tiles(&self) -> usize {
        self.layout.rows.div_ceil(self.layout.height)
    }

    #[inline]
    pub(crate) fn tile(&self, index: usize) -> Tile<'_> {
        let Layout { rows, height, narrow, .. } = self.layout;
        let (segments, stride) = (self.layout.segments(), self.layout.stride());
        let words = &self.words[index * segments * stride..][..segments * stride];
        Tile { words, rows: index * height..rows.min((index + 1) * height), segments, stride, narrow }
    }
}

impl Writer<'_> {
    /// Where a row starts, for [`store`](Self::store).
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> usize {
        self.layout.row(row)
    }

    /// Where each row starts, in the tile whose first row is `first`. Operands with as many rows have the same tiles.
    #[inline(always)]
    pub(crate) fn tile_rows(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        assert!(first.is_multiple_of(self.layout.height));
        let words = segment_words(self.layout.narrow);
        let start = first * self.layout.segments() * words;
        (0..self.layout.height).map(move |row| start + row * words)
    }

    /// Writes one segment of the row that starts at `row`. Lanes past the depth must be zero.
    ///
    /// # Safety
    /// No other thread writes that segment of that row.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd>(&self, s: S, row: usize, segment: usize, v: S::V) {
        let at = row + segment * self.layout.stride();
        // SAFETY: these words hold that segment of that row and nothing else.
        unsafe {
            if S::BF16_DOT && self.layout.narrow {
                self.words.slice(at, LANES / 2).copy_from_slice(&s.to_bf16(v));
            } else {
                self.words.slice(at, LANES).copy_from_slice(&s.lanes(v));
            }
        }
    }

    /// Writes `values` × `scale` to a row from `column` on. With narrow values, `column` is even.
    ///
    /// # Safety
    /// No other thread writes those columns of that row.
    #[inline(always)]
    pub(crate) unsafe fn store_scaled<S: Simd>(&self, s: S, row: usize, column: usize, values: &[f32], scale: f32) {
        let row = self.row(row);
        let mut done = 0;
        while done < values.len() {
            let (segment, lane) = ((column + done) / LANES, (column + done) % LANES);
            let count = (LANES - lane).min(values.len() - done);
            let v = s.mul(s.load_up_to(&values[done..]), s.splat(scale));
            let at = row + segment * self.layout.stride();
            // SAFETY: each arm writes only the words of the caller's columns.
            unsafe {
                if count == LANES {
                    self.store(s, row, segment, v);
                } else if S::BF16_DOT && self.layout.narrow {
                    let words = count.div_ceil(2);
                    self.words.slice(at + lane / 2, words).copy_from_slice(&s.to_bf16(v)[..words]);
                } else {
                    self.words.slice(at + lane, count).copy_from_slice(&s.lanes(v)[..count]);
                }
            }
            done += count;
        }
    }
}
