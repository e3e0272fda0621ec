//! The paged KV cache.
//!
//! One head's part of a page in one layer, a *cell*, is its keys and then its values, both as blocks that the tile
//! kernel multiplies in place: keys with the tokens as columns, values with the tokens as the depth.
//!
//! The order in memory is shelf, layer, head, page, where a *shelf* is 16 consecutive pages. A head's cells of
//! consecutive pages are thus one stream, and only the shelves in use are ever backed.
//!
//! Attention gives the places that a query does not see a weight of zero, which would not hide a NaN. So every stored
//! value is finite: a token whose value is not gets a key of NaN instead, which reaches only the queries that see it.

use std::io;

use super::Heads;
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
    pub(super) layers: usize,
    kv_heads: usize,
    head_dim: usize,
    /// The cells of all pages. Those of the spare pages follow.
    cells: usize,
    spare_pages: usize,
}

/// Where a token lies in the cache.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The first cell of its page.
    pub(super) page: u32,
    pub(super) index: usize,
}

impl Cache {
    pub(super) fn new(dtype: DType, heads: &Heads, pages: usize, spare_pages: usize) -> io::Result<Self> {
        let (layers, kv_heads, head_dim) = (heads.layers, heads.query_groups.len(), 2 * heads.frequencies.len());
        let half_cell = head_dim.div_ceil(LANES) * block::words(dtype);
        let cells = pages.next_multiple_of(SHELF_PAGES) * layers * kv_heads;
        let layout = Layout { dtype, half_cell, layers, kv_heads, head_dim, cells, spare_pages };
        let cells = cells + (spare_pages.div_ceil(SHELF_PAGES) + layers) * kv_heads * SHELF_PAGES;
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

    /// The number of a spare page's first cell. It holds one layer at a time, so its layers overlap other spare pages'.
    pub(super) fn spare_cell(&self, page: usize) -> u32 {
        assert!(page < self.spare_pages, "a step has too many branches");
        (self.cells + page / SHELF_PAGES * self.kv_heads * SHELF_PAGES + page % SHELF_PAGES) as u32
    }

    /// The word at which the spare pages start.
    pub(super) fn spare_words_start(&self) -> usize {
        self.cells * self.cell_words()
    }

    /// Sets `token` to the stored form of a key and then a value.
    pub(super) fn encode(&self, key: &mut [f32], value: &[f32], token: &mut Vec<u8>) {
        token.resize(2 * self.head_dim * self.dtype.size(), 0);
        let (key_bytes, value_bytes) = token.split_at_mut(self.head_dim * self.dtype.size());
        // The least that rounds to infinity.
        let overflow = match self.dtype {
            DType::Bf16 => f32::from_bits(0x7f7f_8000),
            DType::F16 => 65520.0,
            DType::F32 => f32::INFINITY,
        };
        if value.iter().fold(true, |all, value| all & (value.abs() < overflow)) {
            self.dtype.encode(value, value_bytes);
        } else {
            value_bytes.fill(0);
            key.fill(f32::NAN);
        }
        self.dtype.encode(key, key_bytes);
    }

    /// Writes an [encoded](Self::encode) token to its place in `cell`.
    pub(super) fn write(&self, cell: &mut [f32], place: usize, token: &[u8]) {
        let ((keys, values), (key, value)) = (cell.split_at_mut(self.half_cell), token.split_at(token.len() / 2));
        block::put_column(self.dtype, keys, block::words(self.dtype), place, key);
        block::put_depth(self.dtype, values, place, value);
    }

    /// Reads what [`write`](Self::write) wrote.
    pub(super) fn read(&self, cell: &[f32], place: usize, token: &mut Vec<u8>) {
        token.resize(2 * self.head_dim * self.dtype.size(), 0);
        let (key, value) = token.split_at_mut(self.head_dim * self.dtype.size());
        block::gather(self.dtype, cell, |i| [i / LANES, place, i % LANES], key);
        block::gather(self.dtype, &cell[self.half_cell..], |i| [i / LANES, i % LANES, place], value);
    }
}
