//! Timing the CPU's top-k against the standard library's selection.

use std::fmt;
use std::hint::black_box;
use std::time::Instant;

use crate::cpu::KernelSet;
use crate::topk::Selector;

/// Rows to rotate through, so that the branch predictor cannot learn one.
const ROWS: usize = 16;
const ROUNDS: usize = 25;

/// The times of one row of f32 on one thread.
#[derive(Clone, Copy, Debug)]
pub struct CpuRow {
    /// Indices selected.
    pub k: usize,
    /// Scores in the row.
    pub length: usize,
    /// Microseconds for top-k.
    pub us: f64,
    /// Microseconds for `select_nth_unstable_by` on the scores alone, which finds no indices.
    pub select_nth_us: f64,
}

impl fmt::Display for CpuRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { k, length, us, select_nth_us } = self;
        let ratio = select_nth_us / us;
        write!(f, "CPU, k {k} of {length}: {us:.1} µs; select_nth_unstable: {select_nth_us:.1} µs; ratio {ratio:.1}")
    }
}

/// Times both on the same random rows, each already in cache, by turns. Each row counts with its fastest round,
/// since a busy machine interrupts the longer of the two more often.
pub(super) fn time(kernels: KernelSet, k: usize, length: usize) -> CpuRow {
    let mut state = 1u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    let scores: Vec<f32> = (0..ROWS * length).map(|_| uniform() + uniform() + uniform()).collect();
    let mut copy = vec![0.0; length];
    let mut time = |row: &[f32], select: &mut dyn FnMut(&mut [f32])| {
        copy.copy_from_slice(row);
        let start = Instant::now();
        select(black_box(&mut copy));
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut selector = Selector::new(kernels);
    let mut top_k = |row: &mut [f32]| _ = black_box(selector.select(row, k, false).sum::<usize>());
    let mut select_nth = |row: &mut [f32]| _ = black_box(row.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)));
    let mut fastest = [[f64::INFINITY; 2]; ROWS];
    for _ in 0..ROUNDS {
        for (row, [ours, theirs]) in scores.chunks(length).zip(&mut fastest) {
            *ours = ours.min(time(row, &mut top_k));
            *theirs = theirs.min(time(row, &mut select_nth));
        }
    }
    let [us, select_nth_us] = [0, 1].map(|side| fastest.iter().map(|row| row[side]).sum::<f64>() / ROWS as f64);
    CpuRow { k, length, us, select_nth_us }
}
