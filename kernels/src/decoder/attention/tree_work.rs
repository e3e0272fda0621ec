//! Divides the attention of a step's trees among blocks.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{AttentionWork, PAGE_TOKENS, QueryTile};
use crate::cuda::DevicePtr;
use crate::decoder::NONE;

/// The most rows in a [`Tree`].
pub const TREE_ROWS: usize = u64::BITS as usize;

/// The last rows that a sequence is fed: guesses at its next tokens, and the tokens that they follow.
#[derive(Clone, Debug)]
pub struct Tree {
    /// The first of the step's rows.
    pub first_row: usize,
    /// The sequence.
    pub slot: u32,
    /// The place of the first row. The others follow it.
    pub root: u32,
    /// The places below this were stored by earlier steps.
    pub settled: u32,
    /// For each row, a bit for itself and for each earlier row of the tree that it sees.
    pub sights: Vec<u64>,
}

/// `Branch` of `tree.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Branch {
    first_row: u32,
    rows: u32,
    slot: u32,
    settled: u32,
    root: u32,
    end: u32,
    first_part: u32,
    parts: u32,
}

/// Where the lists of [`TreeWork::encode`] are on the device.
pub(super) struct TreeLists {
    pub stores: DevicePtr<QueryTile>,
    pub branches: DevicePtr<Branch>,
    pub branch_of: DevicePtr<u32>,
    pub sights: DevicePtr<u32>,
}

/// Lays out the lists that the tree kernels read. Their lengths depend only on the room for trees and on the step's
/// tokens, so steps that agree in those can share a graph.
#[derive(Clone, Copy, Debug)]
pub struct TreeWork {
    pub(super) work: AttentionWork,
    branch_rows: usize,
}

/// The most queries in one block, within the registers.
pub(super) fn branch_queries(head_dim: usize) -> usize {
    if head_dim <= 128 { 32 } else { 16 }
}

/// A grid has at most 65,535 blocks along y, so more parts than that go on along z.
pub(super) fn part_layers(parts: usize) -> usize {
    parts.div_ceil(u16::MAX.into()).max(1)
}

impl TreeWork {
    pub(super) fn new(work: AttentionWork, head_dim: usize, group_sizes: impl Iterator<Item = usize>) -> Self {
        Self { work, branch_rows: branch_queries(head_dim) / group_sizes.max().unwrap_or(1) }
    }

    /// The lengths of the lists of branches and of parts. The parts fill their [layers](part_layers) evenly.
    pub(super) fn counts(self, room: usize, tokens: usize) -> [usize; 2] {
        let branches = room + tokens.min(room * TREE_ROWS) / self.branch_rows;
        let parts = self.work.part_count(branches);
        [branches, parts.next_multiple_of(part_layers(parts))]
    }

    /// The length of what [`encode`](Self::encode) returns.
    pub fn words(self, room: usize, tokens: usize) -> usize {
        let [branches, parts] = self.counts(room, tokens);
        let sights = if room == 0 { 0 } else { 2 * tokens };
        (room * size_of::<QueryTile>() + branches * size_of::<Branch>()) / size_of::<u32>() + parts + sights
    }

    pub(super) fn lists(self, start: DevicePtr<u32>, room: usize, tokens: usize) -> TreeLists {
        let [branch_count, part_count] = self.counts(room, tokens);
        let stores: DevicePtr<QueryTile> = start.cast();
        let branches: DevicePtr<Branch> = stores.at(room).cast();
        let branch_of: DevicePtr<u32> = branches.at(branch_count).cast();
        TreeLists { stores, branches, branch_of, sights: branch_of.at(part_count) }
    }

    /// The lists for `trees`, with room for `room` of them, in a step of `tokens` rows.
    pub fn encode(self, trees: &[Tree], room: usize, tokens: usize) -> Vec<u32> {
        if room == 0 {
            return Vec::new();
        }
        let (mut stores, mut branches, mut sights) = (Vec::new(), Vec::new(), vec![0u64; tokens]);
        for tree in trees {
            let Tree { slot, root, settled, .. } = *tree;
            let (first_row, len) = (tree.first_row as u32, tree.sights.len() as u32);
            sights[tree.first_row..][..tree.sights.len()].copy_from_slice(&tree.sights);
            stores.push(QueryTile { first_row, rows: len, slot, first_position: root, ..Zeroable::zeroed() });
            branches.extend((0..len).step_by(self.branch_rows).map(|skipped| {
                let rows = (len - skipped).min(self.branch_rows as u32);
                let end = root + skipped + rows;
                Branch { first_row: first_row + skipped, rows, slot, settled, root, end, first_part: 0, parts: 0 }
            }));
        }

        // The longest come first, so the branches of several parts do, and only those need room for partial results.
        branches.sort_by_key(|branch| std::cmp::Reverse(branch.end));
        let pages = |branch: &Branch| (branch.end as usize).div_ceil(PAGE_TOKENS);
        let all_pages = branches.iter().map(pages).sum();
        let mut branch_of = Vec::new();
        for (index, branch) in (0..).zip(&mut branches) {
            let parts = self.work.share(pages(branch), all_pages);
            (branch.first_part, branch.parts) = (branch_of.len() as u32, parts as u32);
            branch_of.extend(std::iter::repeat_n(index, parts));
        }

        let [branch_count, part_count] = self.counts(room, tokens);
        assert!(stores.len() <= room && branches.len() <= branch_count && branch_of.len() <= part_count);
        stores.resize(room, Zeroable::zeroed());
        branches.resize(branch_count, Zeroable::zeroed());
        branch_of.resize(part_count, NONE);
        [cast_slice(&stores), cast_slice(&branches), &branch_of, cast_slice(&sights)].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_the_largest_steps_fill_a_grid_that_can_be_launched() {
        // With these heads, each row is a branch.
        let work = TreeWork::new(AttentionWork::new(64, 263), 256, [16].into_iter());
        for (room, tokens) in [(1, 4), (1024, 64_248), (1024, 64_249), (1024, 64_250), (4096, 65_536)] {
            let [branches, parts] = work.counts(room, tokens);
            let [y, z] = [parts / part_layers(parts), part_layers(parts)];
            assert!(branches <= parts && y * z == parts && y <= 65_535, "{parts} parts as {y} by {z}");
        }
    }
}
