//! RMS and layer norms, which also turn the residual stream into a product's operand.

use std::ops::Range;

use super::Cpu;
use super::operand::{Operand, TASK_ROWS};
use super::simd::{LANES, Simd, with_simd};

/// An RMS norm, x / √(mean(x²) + `epsilon`) × `weight`, or a layer norm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// One value for each element.
    pub weight: &'a [f32],
    /// If set, the mean is subtracted from x first, and this is added last.
    pub bias: Option<&'a [f32]>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// What a norm subtracts from one row, and then multiplies it by.
#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    mean: f32,
    scale: f32,
}

impl Norm<'_> {
    #[inline(always)]
    pub(super) fn moments<S: Simd>(&self, s: S, x: &[f32]) -> Moments {
        let (whole, rest) = x.as_chunks::<LANES>();
        let mut mean = 0.0;
        if self.bias.is_some() {
            let mut sum = s.load_up_to(rest);
            for x in whole {
                sum = s.add(sum, s.load(x));
            }
            mean = s.total(sum) / x.len() as f32;
        }
        let mut last = [mean; LANES];
        rest.iter().zip(&mut last).for_each(|(x, lane)| *lane = *x);
        let mut squares = s.splat(0.0);
        for x in whole.iter().chain([&last]) {
            let x = s.sub(s.load(x), s.splat(mean));
            squares = s.mul_add(x, x, squares);
        }
        Moments { mean, scale: 1.0 / (s.total(squares) / x.len() as f32 + self.epsilon).sqrt() }
    }

    /// The first 16 of the normed `columns` of `x`, with zeros for any that are missing.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, s: S, x: &[f32], columns: Range<usize>, moments: Moments) -> S::V {
        let centred = s.sub(s.load_up_to(&x[columns.clone()]), s.splat(moments.mean));
        let normed = s.mul(s.mul(centred, s.splat(moments.scale)), s.load_up_to(&self.weight[columns.clone()]));
        match self.bias {
            Some(bias) => s.add(normed, s.load_up_to(&bias[columns])),
            None => normed,
        }
    }
}

impl Cpu {
    /// Norms each row of the row-major `rows` into `out`.
    pub fn norm(&self, rows: &[f32], norm: Norm<'_>, out: &mut Operand) {
        let width = norm.weight.len();
        assert!(rows.len().is_multiple_of(width));
        let count = rows.len() / width;
        let out = out.rewrite(self.arithmetic, count, width);
        self.pool.run(count.div_ceil(TASK_ROWS), |task| {
            with_simd!(self.arithmetic.set, |s| {
                for row in task * TASK_ROWS..count.min((task + 1) * TASK_ROWS) {
                    let (x, start) = (&rows[row * width..][..width], out.row(row));
                    let moments = norm.moments(s, x);
                    for segment in 0..width.div_ceil(LANES) {
                        let normed = norm.apply(s, x, segment * LANES..width, moments);
                        // SAFETY: no other task has this row.
                        unsafe { out.store(s, start, segment, normed) };
                    }
                }
            })
        });
    }
}
