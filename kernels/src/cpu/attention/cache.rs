//! The paged KV cache.
//!
//! One head's part of a page in one layer, a *cell*, is its keys and then its values, both as blocks that the tile
//! kernel multiplies in place: keys with the tokens as columns, values with the tokens as the depth.
//!
//! The order in memory is shelf, layer, head, page, where a *shelf* is 16 consecutive pages. A head's cells of
//! consecutive pages are thus one stream, and only the shelves in use are ever backed.

use std::io;

use crate::DType;
use crate::cpu::block;
use crate::cpu::memory::{Arena, Region};
use crate::cpu::simd::LANES;

/// The tokens in a page.
pub const PAGE_TOKENS: usize = LANES;

const SHELF_PAGES: usize = 16;

pub(super) struct Cache {
    pub(super) words: Region,
    pub(super) layout: Layout,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) dtype: DType,
    /// The words of a cell's keys, and of its values.
    pub(super) half_cell: usize,
    layers: usize,
    kv_heads: usize,
}

impl Cache {
    pub(super) fn new(dtype: DType, pages: usize, layers: usize, kv_heads: usize, head_dim: usize) -> io::Result<Self> {
        let half_cell = head_dim.div_ceil(LANES) * block::words(dtype);
        let layout = Layout { dtype, half_cell, layers, kv_heads };
        let cells = pages.next_multiple_of(SHELF_PAGES) * layers * kv_heads;
        assert!(u32::try_from(cells).is_ok(), "the KV cache has too many pages");
        Ok(Self { words: Arena::default().take(cells * layout.cell_words())?, layout })
    }
}

impl Layout {
    #[inline(always)]
    pub(super) fn cell_words(&self) -> usize {
        2 * self.half_cell
    }

    /// The number of a page's first cell.
    pub(super) fn first_cell(&self, page: u32) -> u32 {
        let (shelf, place) = (page as usize / SHELF_PAGES, page as usize % SHELF_PAGES);
        u32::try_from(shelf * self.layers * self.kv_heads * SHELF_PAGES + place).unwrap_or(u32::MAX)
    }

    /// The word at which a cell starts, given the first cell of its page.
    #[inline(always)]
    pub(super) fn cell(&self, first_cell: u32, layer: usize, kv_head: usize) -> usize {
        (first_cell as usize + (layer * self.kv_heads + kv_head) * SHELF_PAGES) * self.cell_words()
    }

    /// Writes a token's key and value to its place in `cell`. `bytes` is scratch.
    pub(super) fn put(&self, cell: &mut [f32], place: usize, key: &[f32], value: &[f32], bytes: &mut Vec<u8>) {
        let (keys, values) = cell.split_at_mut(self.half_cell);
        if place == 0 {
            // Attention gives the unwritten places a weight of zero, which would not hide an old NaN.
            values.fill(0.0);
        }
        bytes.resize(key.len() * self.dtype.size(), 0);
        self.dtype.encode(key, bytes);
        block::put_column(self.dtype, keys, block::words(self.dtype), place, bytes);
        self.dtype.encode(value, bytes);
        block::put_depth(self.dtype, values, place, bytes);
    }
}
