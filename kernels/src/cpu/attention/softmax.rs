//! A softmax-weighted sum that is built from parts.
//!
//! A *partial* is one query's attention over some positions, as vectors: the weighted values, then the weights' sum
//! (lane by lane), then the largest score, to which the weights are relative. Merging a partial over no positions
//! changes no bit, so it makes no difference which masked pages a query's tile happens to visit.

use std::ops::Range;

use crate::cpu::operand::Writer;
use crate::cpu::simd::{LANES, Lanes, Simd};

/// The vectors of a partial after its values.
pub(super) const TAIL: usize = 2;

/// Makes `partial` the attention over no positions.
#[inline(always)]
pub(super) fn clear(partial: &mut [Lanes]) {
    partial.fill([0.0; LANES]);
    partial[partial.len() - 1] = [f32::MIN; LANES];
}

/// Turns the `visible` ones of `scores` into the weights of the row that starts at `row`, and the others into zeros.
/// Returns the partial's tail.
///
/// # Safety
/// No other thread writes that row.
#[inline(always)]
pub(super) unsafe fn weigh<S: Simd>(
    s: S,
    scores: &mut [Lanes],
    visible: Range<usize>,
    weights: &Writer<'_>,
    row: usize,
) -> [Lanes; TAIL] {
    let flat = scores.as_flattened_mut();
    let end = visible.end.min(flat.len());
    flat[..visible.start.min(end)].fill(f32::NEG_INFINITY);
    flat[end..].fill(f32::NEG_INFINITY);

    let mut largest = s.splat(f32::MIN);
    for scores in &*scores {
        largest = s.max(s.load(scores), largest);
    }
    let largest = s.splat(s.largest(largest));
    let mut sum = s.splat(0.0);
    for (segment, scores) in scores.iter().enumerate() {
        let weight = s.exp(s.sub(s.load(scores), largest));
        sum = s.add(sum, weight);
        // SAFETY: the caller has the row to itself.
        unsafe { weights.store(s, row, segment, weight) };
    }
    [s.lanes(sum), s.lanes(largest)]
}

/// Extends `partial` by `later`.
#[inline(always)]
pub(super) fn merge<S: Simd>(s: S, partial: &mut [Lanes], later: &[Lanes]) {
    let last = partial.len() - 1;
    let (old, new) = (s.load(&partial[last]), s.load(&later[last]));
    let largest = s.max(old, new);
    let (old, new) = (s.exp(s.sub(old, largest)), s.exp(s.sub(new, largest)));
    for (sum, later) in partial[..last].iter_mut().zip(later) {
        *sum = s.lanes(s.mul_add(s.load(later), new, s.mul(s.load(sum), old)));
    }
    partial[last] = s.lanes(largest);
}

/// The weighted values of a partial, and the factor that normalizes them.
#[inline(always)]
pub(super) fn result<S: Simd>(s: S, partial: &[Lanes]) -> (&[f32], f32) {
    let (values, tail) = partial.split_at(partial.len() - TAIL);
    (values.as_flattened(), 1.0 / s.total(s.load(&tail[0])))
}
