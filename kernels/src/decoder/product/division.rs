//! How the blocks of `split.cu` divide a matrix.

/// The largest cluster that every GPU with clusters has.
pub(super) const MOST_SPLITS: usize = 8;
/// The sums of more would not fit in a ring's place.
const MOST_PARTS: usize = 12;
const STRIP_ROWS: usize = 16;
const WARPGROUP_ROWS: usize = 64;
/// Costs in the time of one row of one chunk, fitted on a Hopper GPU: a chunk's input, and the exchange of one part.
const CHUNK_COST: usize = 32;
const PART_COST: usize = 64;

/// A cluster takes `rows` of the matrix, and its `splits` blocks divide the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Division {
    pub rows: usize,
    pub splits: usize,
}

impl Division {
    /// That of a matrix whose blocks cannot all run at once.
    pub const LARGEST: Self = Self { rows: 2 * WARPGROUP_ROWS, splits: 1 };

    /// The warps that have sums for the same rows.
    pub fn parts(self) -> usize {
        if self.rows <= WARPGROUP_ROWS { 2 * self.splits } else { self.splits }
    }
}

/// How many clusters of 1, 2 and so on blocks a device holds. A cluster lies within one group of multiprocessors, and
/// the groups differ from card to card.
pub(super) struct Capacity(pub Vec<usize>);

impl Capacity {
    /// The division whose blocks have the least to do, among those whose clusters all run at once.
    pub fn divide(&self, rows: usize, chunks: usize) -> Option<Division> {
        let heights = (WARPGROUP_ROWS..=Division::LARGEST.rows).rev().step_by(STRIP_ROWS);
        let all = heights.flat_map(|rows| (1..=self.0.len().min(chunks)).map(move |splits| Division { rows, splits }));
        all.filter(|it| it.parts() <= MOST_PARTS && rows.div_ceil(it.rows) <= self.0[it.splits - 1])
            .min_by_key(|it| chunks.div_ceil(it.splits) * (it.rows + CHUNK_COST) + PART_COST * it.parts())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_division_fills_most_of_the_card_in_one_round_and_leaves_no_block_without_columns() {
        let capacity = Capacity(vec![132, 66, 39, 30, 22, 17, 15, 15]);
        for rows in (1024..=8192).step_by(128) {
            let Division { rows: each, splits } = capacity.divide(rows, 224).unwrap();
            let clusters = rows.div_ceil(each);
            assert!(clusters <= capacity.0[splits - 1] && clusters * splits >= 96, "{rows}: {each} by {splits}");
            assert_eq!(capacity.divide(rows, 1).unwrap().splits, 1);
        }
        assert_eq!(capacity.divide(132 * 128 + 8, 64), None);
    }
}
