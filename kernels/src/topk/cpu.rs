//! Top-k of a batch of rows on the CPU's threads.

use super::{Lengths, Score, Selector, Shape, ShapeError};
use crate::cpu::ThreadPool;

/// The fewest scores that are worth handing to another thread.
const MIN_TASK_SCORES: usize = 1 << 16;

/// The arguments of [`top_k`].
#[derive(Debug)]
pub struct CpuCall<'a, T> {
    /// The sizes.
    pub shape: Shape,
    /// The rows.
    pub scores: &'a [T],
    /// How many columns each row uses.
    pub lengths: Lengths<&'a [i32]>,
    /// Each row's own k.
    pub row_k: Option<&'a [i32]>,
    /// Receives `rows × k` indices.
    pub indices: &'a mut [i32],
    /// Receives the scores at those indices.
    pub values: Option<&'a mut [T]>,
}

impl<'a, T> CpuCall<'a, T> {
    /// A call on full rows that writes indices only.
    pub fn new(shape: Shape, scores: &'a [T], indices: &'a mut [i32]) -> Self {
        Self { shape, scores, lengths: Lengths::Full, row_k: None, indices, values: None }
    }

    fn check(&self) -> Result<(), ShapeError> {
        self.shape.check(&self.lengths, i32::MAX as usize)?;
        let Shape { rows, columns, stride, k, .. } = self.shape;
        [
            Some(("scores", self.scores.len(), rows.checked_sub(1).map_or(0, |last| last * stride + columns))),
            self.lengths.as_indexer().map(|(lengths, next_n)| ("lengths", lengths.len(), rows.div_ceil(next_n))),
            self.row_k.map(|row_k| ("row_k", row_k.len(), rows)),
            Some(("indices", self.indices.len(), rows * k)),
            self.values.as_ref().map(|values| ("values", values.len(), rows * k)),
        ]
        .into_iter()
        .flatten()
        .find(|&(_, len, needed)| len < needed)
        .map_or(Ok(()), |(name, len, needed)| Err(ShapeError::TooShort { name, len, needed }))
    }
}

/// Selects from every row. Threads take whole rows, or parts of each row when there are fewer rows than threads.
pub fn top_k<T: Score>(pool: &ThreadPool, call: CpuCall<'_, T>) -> Result<(), ShapeError> {
    call.check()?;
    let CpuCall { shape, scores, lengths, row_k, indices, values } = call;
    if shape.k == 0 {
        return Ok(());
    }
    let mut values = values.map(|values| values.chunks_mut(shape.k));
    let row = |(row, indices): (usize, _)| {
        let length = lengths.as_indexer().map_or(shape.columns as i64, |(seq_lens, next_n)| {
            i64::from(seq_lens[row / next_n]) - next_n as i64 + (row % next_n) as i64 + 1
        });
        Row {
            scores: &scores[row * shape.stride..][..length.clamp(0, shape.columns as i64) as usize],
            k: row_k.map_or(shape.k, |row_k| row_k[row].clamp(0, shape.k as i32) as usize),
            indices,
            values: values.as_mut().and_then(Iterator::next),
        }
    };
    let mut rows: Vec<_> = (0..shape.rows).zip(indices.chunks_mut(shape.k)).map(row).collect();

    if rows.len() < pool.threads() && shape.columns / MIN_TASK_SCORES > rows.len() {
        rows.iter_mut().for_each(|row| row.select_in_parts(pool, shape.sorted));
    } else {
        pool.for_each_chunk(&mut rows, MIN_TASK_SCORES.div_ceil(shape.columns.max(1)), |_, rows| {
            let mut selector = Selector::default();
            rows.iter_mut().for_each(|row| row.write(selector.select(row.scores, row.k, shape.sorted)));
        });
    }
    Ok(())
}

struct Row<'a, T> {
    scores: &'a [T],
    k: usize,
    indices: &'a mut [i32],
    values: Option<&'a mut [T]>,
}

impl<T: Score> Row<'_, T> {
    fn select_in_parts(&mut self, pool: &ThreadPool, sorted: bool) {
        let (k, part_len) = (self.k, self.scores.len().div_ceil(pool.threads()).max(MIN_TASK_SCORES));
        let mut parts: Vec<_> = self.scores.chunks(part_len).map(|part| (part, Selector::default())).collect();
        pool.for_each_chunk(&mut parts, 1, |_, parts| {
            parts.iter_mut().for_each(|(part, selector)| selector.fill(part, k));
        });
        let mut whole = Selector::default();
        parts.iter().enumerate().for_each(|(part, (_, selector))| whole.merge(selector, part * part_len, k));
        self.write(whole.indices(sorted));
    }

    fn write(&mut self, selected: impl Iterator<Item = usize>) {
        self.indices.fill(-1);
        self.indices.iter_mut().zip(selected).for_each(|(slot, index)| *slot = index as i32);
        if let Some(values) = &mut self.values {
            for (value, &index) in values.iter_mut().zip(&*self.indices) {
                *value = usize::try_from(index).map_or(T::PADDING, |index| self.scores[index]);
            }
        }
    }
}
