//! Divides a step's attention among blocks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::PAGE_TOKENS;
use crate::decoder::{NONE, TokenRow};

/// Merging parts costs about as much as reading this many pages in one block.
const UNSPLIT_PAGES: usize = 4;
/// The fewest pages in a part, and the most parts of one sequence.
const LEAST_PAGES: usize = 2;
const MOST_PARTS: usize = 48;

/// One block's share of the pages of a sequence that is fed one token.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DecodePart {
    row: u32,
    slot: u32,
    position: u32,
    part: u16,
    parts: u16,
}

/// Consecutive tokens of a sequence that is fed several.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct QueryTile {
    pub(super) first_row: u32,
    pub(super) rows: u32,
    pub(super) slot: u32,
    pub(super) first_position: u32,
    pub(super) is_last: u16,
    pub(super) padding: u16,
}

/// Lays out the work lists that the attention kernels read.
#[derive(Clone, Copy, Debug)]
pub struct AttentionWork {
    tile_tokens: usize,
    /// The number of parts that fills the device.
    pub(super) filling_parts: usize,
}

impl AttentionWork {
    pub(super) fn new(tile_tokens: usize, filling_parts: usize) -> Self {
        Self { tile_tokens, filling_parts }
    }

    /// The length of the list of parts for this many sequences, whatever their lengths.
    pub fn part_count(self, sequences: usize) -> usize {
        if sequences == 0 { 0 } else { (sequences + self.filling_parts).min(sequences * MOST_PARTS) }
    }

    /// The parts of the step's first rows, each the only one of its sequence, with its place as its position. A
    /// sequence gets parts in proportion to its length, so that a few long ones, alone or among short ones, still
    /// fill the device. The list is padded to `count`, at least their [`part_count`](Self::part_count).
    pub fn parts(self, rows: &[TokenRow], count: usize) -> Vec<DecodePart> {
        let pages = |row: &TokenRow| row.position as usize / PAGE_TOKENS + 1;
        let all_pages: usize = rows.iter().map(pages).sum();
        let mut list = Vec::with_capacity(count);
        for (index, row) in (0..).zip(rows) {
            let parts = self.share(pages(row), all_pages) as u16;
            list.extend((0..parts).map(|part| DecodePart {
                row: index,
                slot: row.slot,
                position: row.position,
                part,
                parts,
            }));
        }
        list.resize(count, DecodePart { slot: NONE, ..Zeroable::zeroed() });
        list
    }

    /// The parts that `pages` get among `all_pages`.
    pub(super) fn share(self, pages: usize, all_pages: usize) -> usize {
        let most = if pages <= UNSPLIT_PAGES { 1 } else { pages.div_ceil(LEAST_PAGES).min(MOST_PARTS) };
        (pages * self.filling_parts / all_pages).clamp(1, most)
    }

    /// The most tiles that this many sequences, with this many tokens in all, can have.
    pub fn most_tiles(self, sequences: usize, tokens: usize) -> usize {
        sequences + tokens / self.tile_tokens
    }

    /// The tiles of `feeds`, each a first row, a slot and positions. Those with the most keys come first, so that
    /// short ones fill the end of the launch.
    pub fn tiles(self, feeds: impl IntoIterator<Item = (usize, u32, Range<u32>)>) -> Vec<QueryTile> {
        let mut list = Vec::new();
        for (first_row, slot, Range { start, end }) in feeds {
            list.extend((start..end).step_by(self.tile_tokens).map(|first_position| {
                let rows = (end - first_position).min(self.tile_tokens as u32);
                let is_last = first_position + rows == end;
                let padding = if is_last { end.next_multiple_of(PAGE_TOKENS as u32) - end } else { 0 } as u16;
                let first_row = first_row as u32 + first_position - start;
                QueryTile { first_row, rows, slot, first_position, is_last: is_last.into(), padding }
            }));
        }
        list.sort_by_key(|tile| std::cmp::Reverse(tile.first_position));
        list
    }
}
