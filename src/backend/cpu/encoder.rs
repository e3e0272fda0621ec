//! The encoder's role. A few tiles run at a time, as sequences in a cache of one layer that every layer writes anew.

use rankwise_kernels::cpu::{Capacity, Chunk, Heads, PAGE_TOKENS};

use super::{CpuBackend, NO_CACHE};
use crate::backend::{Forward, Patches, Result};

/// The rows that one pass takes, unless a tile has more: enough to hide the reading of the weights.
const PASS_ROWS: usize = 1024;

impl CpuBackend {
    pub(super) fn encode_tiles(&mut self, patches: &Patches<'_>, forward: &Forward<'_, Self>) -> Result<Vec<f32>> {
        let tile_rows = self.limits.max_len;
        let (at_once, tile_pages) = ((PASS_ROWS / tile_rows).max(1), tile_rows.div_ceil(PAGE_TOKENS));
        if self.attention.is_none() {
            let (query_groups, frequencies) =
                (self.geometry.query_groups.clone(), vec![0.0; self.geometry.head_dim / 2]);
            let heads = Heads { layers: 1, query_groups, frequencies, rope_scale: 1.0 };
            self.make_cache(heads, Capacity { pages: at_once * tile_pages, ..Capacity::default() })?;
        }
        let mut features = Vec::new();
        let Some(width) = patches.pixels.len().checked_div(patches.tiles * tile_rows) else { return Ok(features) };
        let pages: Vec<u32> = (0..(at_once * tile_pages) as u32).collect();
        for pixels in patches.pixels.chunks(at_once * tile_rows * width) {
            let rows = pixels.len() / width;
            self.cpu.stage([rows, width], &mut self.branch, |row, out| {
                for (index, (out, &byte)) in out.iter_mut().zip(&pixels[row * width..]).enumerate() {
                    *out = patches.levels[index % 3][usize::from(byte)];
                }
            });
            let tile = |pages| Chunk { start: 0, tokens: tile_rows, pages, kept: tile_rows, parents: &[] };
            let mut tiles = pages.chunks(tile_pages).take(rows / tile_rows).map(tile);
            self.attention.as_mut().expect(NO_CACHE).begin(&self.cpu, &mut tiles, &vec![0; rows]);
            forward(self)?;
            features.extend_from_slice(&self.projected);
        }
        Ok(features)
    }
}
