//! Launches an encoder's attention: the prefill kernels, with no rope, and each row seeing all of its tile.

use super::{
    AttentionWork, PAGE_TOKENS, PAGES, PREFILL, PREFILL_HOPPER, PREFILL_PORTABLE, Parameters, QueryTile, Tiling,
    score_scale,
};
use crate::cuda::{Buffer, DevicePtr, Kernel, Module, Result, Source, Stream, Target};
use crate::decoder::{Specialization, TILES, WARPGROUP};

/// The size of a head in the cache, which tensor cores take 16 columns at a time.
fn padded(head_dim: usize) -> usize {
    head_dim.next_multiple_of(16)
}

pub(in crate::decoder) fn source(spec: Specialization, target: Target) -> Source {
    let tiling = Tiling::new(padded(spec.head_dim), target);
    let source = match tiling.ring_stages {
        None => spec.source("tile-attention", &[TILES, PAGES, PREFILL, PREFILL_PORTABLE]),
        Some(_) => spec.source("tile-attention", &[TILES, PAGES, PREFILL, WARPGROUP, PREFILL_HOPPER]),
    };
    tiling.specialize(source, padded(spec.head_dim), spec.head_dim, true)
}

/// The attention kernels of an encoder, with one layer's keys and values.
pub struct TileAttention {
    store_keys: Kernel,
    attend: Kernel,
    /// The rows of all tiles in order, as each of the two kernels takes them.
    stores: Buffer<QueryTile>,
    queries: Buffer<QueryTile>,
    page_tables: Buffer<u32>,
    cache: Buffer<u16>,
    kv_head_of: Buffer<u32>,
    tiling: Tiling,
    tile_rows: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl TileAttention {
    /// Compiles and loads the kernels, for up to `tiles` tiles of `tile_rows` rows. `query_groups` has, for each KV
    /// head, the number of query heads that read it.
    pub fn new(
        stream: &Stream,
        spec: Specialization,
        query_groups: &[usize],
        [tiles, tile_rows]: [usize; 2],
    ) -> Result<Self> {
        let device = stream.device();
        let module = Module::load(device, &source(spec, device.limits().target))?;
        let tiling = Tiling::new(padded(spec.head_dim), device.limits().target);
        let work = AttentionWork::new(tiling.tile_tokens, 0);
        let stores: Vec<_> =
            (0..tiles).flat_map(|tile| work.tiles([(tile * tile_rows, tile as u32, 0..tile_rows as u32)])).collect();
        let queries: Vec<_> =
            stores.iter().map(|&rows| QueryTile { first_position: tile_rows as u32, ..rows }).collect();
        let pages: Vec<u32> = (0..).take(tiles * tile_rows.div_ceil(PAGE_TOKENS)).collect();
        let kv_head_of: Vec<u32> = (0..).zip(query_groups).flat_map(|(head, &queries)| vec![head; queries]).collect();
        let values = pages.len() * query_groups.len() * tiling.page_bytes / size_of::<u16>();
        Ok(Self {
            store_keys: module.kernel("store_keys")?,
            attend: module.kernel("prefill")?.favour_shared()?,
            stores: Buffer::from_slice(stream, &stores)?,
            queries: Buffer::from_slice(stream, &queries)?,
            page_tables: Buffer::from_slice(stream, &pages)?,
            cache: Buffer::uninitialized(device, values)?,
            kv_head_of: Buffer::from_slice(stream, &kv_head_of)?,
            tiling,
            tile_rows,
            kv_heads: query_groups.len(),
            head_dim: spec.head_dim,
        })
    }

    /// Queues the attention of `tiles` tiles.
    ///
    /// # Safety
    /// `qkv` must hold each row's queries, keys and values, and `output` a head for each query, until it has run.
    pub unsafe fn run(&self, stream: &Stream, tiles: usize, qkv: DevicePtr<u16>, output: DevicePtr<u16>) -> Result<()> {
        let count = tiles * self.tile_rows.div_ceil(self.tiling.tile_tokens);
        assert!(count <= self.stores.len(), "too many tiles");
        let parameters = |rows: &Buffer<QueryTile>| Parameters {
            parts: DevicePtr::NULL,
            tiles: rows.ptr(),
            page_tables: self.page_tables.ptr(),
            rotations: DevicePtr::NULL,
            qkv,
            output,
            cache: self.cache.ptr(),
            head_norms: [DevicePtr::NULL; 2],
            groups: DevicePtr::NULL,
            kv_head_of: self.kv_head_of.ptr(),
            partials: DevicePtr::NULL,
            arrivals: DevicePtr::NULL,
            norm_epsilon: 0.0,
            score_scale: score_scale(self.head_dim),
            window: i32::MAX as u32,
            table_len: self.tile_rows.div_ceil(PAGE_TOKENS) as u32,
            query_heads: self.kv_head_of.len() as u32,
            kv_heads: self.kv_heads as u32,
            only_last_tiles: 0,
        };
        for (kernel, launch, rows) in [
            (&self.store_keys, self.tiling.store_launch(count, self.kv_heads), &self.stores),
            (&self.attend, self.tiling.prefill_launch(count, self.kv_head_of.len()), &self.queries),
        ] {
            // SAFETY: the struct mirrors the kernels', and the caller vouches for the arrays.
            unsafe { kernel.launch(stream, launch.dependent(true), parameters(rows)) }?;
        }
        Ok(())
    }
}
