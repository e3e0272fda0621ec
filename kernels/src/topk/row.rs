//! Top-k of one row on the CPU.
//!
//! A row is read once. Vector compares discard every block of scores that has nothing above the k-th best seen so
//! far; the few others join a short list, which is cut back to k whenever it fills.

use std::sync::LazyLock;

use super::Score;
use crate::cpu::KernelSet;
use crate::cpu::simd::with_simd;

/// Scores that one branch covers.
const BLOCK: usize = 64;
/// The least number of scores that the list takes in between two cuts.
const MIN_INTAKE: usize = 64;

/// Selects from single rows on the calling thread, and keeps its memory from one to the next.
#[derive(Debug)]
pub struct Selector {
    kernels: KernelSet,
    /// A score's negated key above its index, so that the best entry is the least.
    entries: Vec<i64>,
}

impl Default for Selector {
    fn default() -> Self {
        static KERNELS: LazyLock<KernelSet> = LazyLock::new(|| {
            // Every set selects the same indices, so a wrong name need not fail a call.
            KernelSet::from_env().unwrap_or_else(|error| {
                tracing::warn!("{error}");
                KernelSet::available()[0]
            })
        });
        Self::new(*KERNELS)
    }
}

impl Selector {
    /// A selector that uses this instruction set. The default is [`KernelSet::from_env`].
    pub fn new(kernels: KernelSet) -> Self {
        Self { kernels, entries: Vec::new() }
    }

    /// The indices of the best `k` scores of `row`, or of all of them if it has fewer.
    ///
    /// # Panics
    /// If `row` is longer than [`MAX_COLUMNS`](super::MAX_COLUMNS).
    pub fn select<T: Score>(&mut self, row: &[T], k: usize, sorted: bool) -> impl ExactSizeIterator<Item = usize> {
        self.fill(row, k);
        self.indices(sorted)
    }

    /// Replaces the selection with the best `k` of `row`.
    pub(super) fn fill<T: Score>(&mut self, row: &[T], k: usize) {
        assert!(row.len() <= super::MAX_COLUMNS, "a top-k row of {} scores", row.len());
        self.entries.clear();
        if k > 0 {
            with_simd!(self.kernels, |_simd| scan(row, k.min(row.len()), &mut self.entries));
        }
    }

    /// Keeps the best `k` of this selection and `other`, whose part of the row begins at `start`.
    pub(super) fn merge(&mut self, other: &Self, start: usize, k: usize) {
        self.entries.extend(other.entries.iter().map(|entry| entry + start as i64));
        if self.entries.len() > k {
            cut(&mut self.entries, k);
        }
    }

    pub(super) fn indices(&mut self, sorted: bool) -> impl ExactSizeIterator<Item = usize> {
        if sorted {
            self.entries.sort_unstable();
        }
        self.entries.iter().map(|&entry| index_of(entry))
    }
}

/// The indices of the best `k` scores of one row, best first.
///
/// ```
/// // NaN ranks below everything, and ties go to the lowest index.
/// assert_eq!(rankwise_kernels::topk::top_k_row(&[0.5, f32::NAN, 2.0, 0.5, -1.0], 3), [2, 0, 3]);
/// ```
pub fn top_k_row<T: Score>(row: &[T], k: usize) -> Vec<usize> {
    Selector::default().select(row, k, true).collect()
}

#[inline(always)]
fn entry<T: Score>(score: T, index: usize) -> i64 {
    i64::from(!score.key().into()) << 32 | index as i64
}

fn index_of(entry: i64) -> usize {
    entry as u32 as usize
}

/// Leaves the best `k` of `row` in `entries`. Inlined, to be vectorized for each instruction set.
#[inline(always)]
fn scan<T: Score>(row: &[T], k: usize, entries: &mut Vec<i64>) {
    let capacity = k + k.max(MIN_INTAKE);
    let head = capacity.min(row.len());
    let (blocks, _) = row[head..].as_chunks::<BLOCK>();
    entries.extend(row[..head].iter().enumerate().map(|(index, &score)| entry(score, index)));
    if head > k {
        // A later score that only equals the k-th best loses to it on its index.
        let mut bar = row[cut(entries, k)].key();
        for (block, start) in blocks.iter().zip((head..).step_by(BLOCK)) {
            if !block.iter().fold(false, |any, score| any | (score.key() > bar)) {
                continue;
            }
            let mut above = mask(block.map(|score| u8::from(score.key() > bar)));
            while above != 0 {
                let offset = above.trailing_zeros() as usize;
                entries.push(entry(block[offset], start + offset));
                above &= above - 1;
            }
            if entries.len() >= capacity {
                bar = row[cut(entries, k)].key();
            }
        }
        entries.extend((head + blocks.len() * BLOCK..row.len()).map(|index| entry(row[index], index)));
        cut(entries, k);
    }
}

/// Packs bytes that are 0 or 1 into bits.
#[inline(always)]
fn mask(flags: [u8; BLOCK]) -> u64 {
    let gather = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, bytes| bits << 8 | gather(bytes))
}

/// Keeps the best `k` entries, and returns the index of the worst of them.
fn cut(entries: &mut Vec<i64>, k: usize) -> usize {
    let worst = *entries.select_nth_unstable(k - 1).1;
    entries.truncate(k);
    index_of(worst)
}
