//! The norm and the rotation of a query or key head.

use crate::cpu::norm::Moments;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::{Norm, ThreadPool};

/// The rows in a task.
const TASK_ROWS: usize = 16;

/// The rotation of each row of a step, which all layers share.
pub(super) struct Rotations {
    frequencies: Vec<f32>,
    scale: f32,
    /// For each row, its cosines and then its sines.
    table: Vec<f32>,
}

impl Rotations {
    pub(super) fn new(frequencies: Vec<f32>, scale: f32) -> Self {
        Self { frequencies, scale, table: Vec::new() }
    }

    pub(super) fn compute(&mut self, pool: &ThreadPool, positions: &[u32]) {
        let pairs = self.frequencies.len();
        self.table.resize(positions.len() * 2 * pairs, 0.0);
        pool.for_each_chunk(&mut self.table, TASK_ROWS * 2 * pairs, |task, rows| {
            for (row, &position) in rows.chunks_mut(2 * pairs).zip(&positions[task * TASK_ROWS..]) {
                for (pair, frequency) in self.frequencies.iter().enumerate() {
                    let (sin, cos) = (position as f32 * frequency).sin_cos();
                    (row[pair], row[pairs + pair]) = (cos * self.scale, sin * self.scale);
                }
            }
        });
    }

    /// Norms `head` and rotates it as row `row` of the step, into `out`.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, s: S, row: usize, norm: Option<Norm<'_>>, head: &[f32], out: &mut [f32]) {
        let pairs = self.frequencies.len();
        let (cos, sin) = self.table[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        let (out_low, out_high) = out.split_at_mut(pairs);
        let moments = if let Some(norm) = norm { norm.moments(s, head) } else { Moments::default() };
        for at in (0..pairs).step_by(LANES) {
            let (low, high) = (at..pairs, pairs + at..2 * pairs);
            let (low, high) = match norm {
                Some(norm) => (norm.apply(s, head, low, moments), norm.apply(s, head, high, moments)),
                None => (s.load_up_to(&head[low]), s.load_up_to(&head[high])),
            };
            let (cos, sin) = (s.load_up_to(&cos[at..]), s.load_up_to(&sin[at..]));
            s.store_up_to(s.sub(s.mul(low, cos), s.mul(high, sin)), &mut out_low[at..]);
            s.store_up_to(s.add(s.mul(high, cos), s.mul(low, sin)), &mut out_high[at..]);
        }
    }
}
