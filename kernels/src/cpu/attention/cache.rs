//! The paged KV cache.
//!
//! A page holds every layer and head of 16 tokens in one run of memory, so only the pages in use are ever backed. One
//! head's part, a *cell*, is its keys and then its values, both as blocks that the tile kernel multiplies in place:
//! keys with the tokens as columns, values with the tokens as the depth.

use std::io;

use crate::DType;
use crate::cpu::block;
use crate::cpu::memory::{Arena, Region};
use crate::cpu::simd::LANES;

/// The tokens in a page.
pub const PAGE_TOKENS: usize = LANES;

pub(super) struct Cache {
    pub(super) words: Region,
    pub(super) layout: Layout,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) dtype: DType,
    /// The words of a cell's keys, and of its values.
    pub(super) half_cell: usize,
    pub(super) page_words: usize,
    kv_heads: usize,
}

impl Cache {
    pub(super) fn new(dtype: DType, pages: usize, layers: usize, kv_heads: usize, head_dim: usize) -> io::Result<Self> {
        let half_cell = head_dim.div_ceil(LANES) * block::words(dtype);
        // With a stride that is a large power of two, one head's pages would all compete for the same cache sets.
        let cells = layers * kv_heads;
        let page_words = (cells + usize::from(cells.is_multiple_of(32))) * 2 * half_cell;
        let words = Arena::default().take(pages * page_words)?;
        Ok(Self { words, layout: Layout { dtype, half_cell, page_words, kv_heads } })
    }
}

impl Layout {
    /// Where a cell starts in its page.
    #[inline(always)]
    pub(super) fn cell(&self, layer: usize, kv_head: usize) -> usize {
        (layer * self.kv_heads + kv_head) * 2 * self.half_cell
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
