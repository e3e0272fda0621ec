//! RMS norms, which also turn the residual stream into a product's operand.

use super::Cpu;
use super::operand::Operand;
use super::simd::{LANES, Simd, with_simd};

/// The rows in a task.
const TASK_ROWS: usize = 24;

/// x / √(mean(x²) + `epsilon`) × `weight`.
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    /// One value for each element.
    pub weight: &'a [f32],
    /// Added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    /// 1 / √(mean(x²) + `epsilon`).
    #[inline(always)]
    pub(super) fn scale<S: Simd>(&self, s: S, x: &[f32]) -> f32 {
        let mut squares = s.splat(0.0);
        for x in x.chunks(LANES) {
            let x = s.load_up_to(x);
            squares = s.mul_add(x, x, squares);
        }
        1.0 / (s.total(squares) / x.len() as f32 + self.epsilon).sqrt()
    }
}

impl Cpu {
    /// Norms each row of the row-major `rows` into `out`.
    pub fn norm(&self, rows: &[f32], norm: RmsNorm<'_>, out: &mut Operand) {
        let width = norm.weight.len();
        assert!(rows.len().is_multiple_of(width));
        let count = rows.len() / width;
        let out = out.rewrite(self.arithmetic, count, width);
        self.pool.run(count.div_ceil(TASK_ROWS), |task| {
            with_simd!(self.arithmetic.set, |s| {
                for row in task * TASK_ROWS..count.min((task + 1) * TASK_ROWS) {
                    let (x, start) = (&rows[row * width..][..width], out.row(row));
                    let scale = s.splat(norm.scale(s, x));
                    for (segment, (x, weight)) in x.chunks(LANES).zip(norm.weight.chunks(LANES)).enumerate() {
                        let normed = s.mul(s.mul(s.load_up_to(x), scale), s.load_up_to(weight));
                        // SAFETY: no other task has this row.
                        unsafe { out.store(s, start, segment, normed) };
                    }
                }
            })
        });
    }
}
