//! Launches causal attention over a paged KV cache.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Specialization, TILES, TokenRow, tune};
use crate::cuda::{Buffer, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};

/// The tokens in a page of the cache.
pub const PAGE_TOKENS: usize = 64;

const THREADS: usize = 128;
/// The most query heads in one block of the decode kernel.
const GROUP: usize = 16;
/// The most blocks that share one sequence and group.
const MOST_SPLITS: usize = 32;

/// How many pages a block buffers, within the 99 KB of the smallest supported GPU.
fn stages(head_dim: usize) -> usize {
    match head_dim {
        ..=64 => 4,
        65..=128 => 2,
        _ => 1,
    }
}

/// How many tokens a block of the prefill kernel takes, within the registers.
fn tile_tokens(head_dim: usize) -> usize {
    if head_dim <= 128 { 128 } else { 64 }
}

pub(super) fn source(spec: Specialization) -> Source {
    spec.source(
        "attention",
        &[TILES, include_str!("attention.cuh"), include_str!("decode.cu"), include_str!("prefill.cu")],
    )
    .define("HEAD_DIM", spec.head_dim)
    .define("PAGE", PAGE_TOKENS)
    .define("STAGES", stages(spec.head_dim))
    .define("TILE_TOKENS", tile_tokens(spec.head_dim))
}

/// Consecutive tokens of one sequence, at most [`PagedAttention::tile_tokens`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct QueryTile {
    /// The first token's row in the step.
    pub first_row: u32,
    /// The number of tokens.
    pub rows: u32,
    /// The sequence.
    pub slot: u32,
    /// The first token's position.
    pub first_position: u32,
}

impl QueryTile {
    /// The tiles of at most `tile_tokens` that cover `positions` of one sequence, whose rows start at `first_row`.
    pub fn cover(first_row: usize, slot: u32, positions: Range<u32>, tile_tokens: usize) -> impl Iterator<Item = Self> {
        positions.clone().step_by(tile_tokens).map(move |first_position| Self {
            first_row: first_row as u32 + first_position - positions.start,
            rows: (positions.end - first_position).min(tile_tokens as u32),
            slot,
            first_position,
        })
    }
}

/// What all the layers of a step share.
#[derive(Clone, Copy)]
pub struct AttentionStep {
    /// The step's tokens. Those that are their sequence's only one come first.
    pub rows: DevicePtr<TokenRow>,
    /// How many there are.
    pub tokens: usize,
    /// How many of them come first.
    pub decodes: usize,
    /// Tiles that cover the other rows.
    pub tiles: DevicePtr<QueryTile>,
    /// How many there are.
    pub tile_count: usize,
    /// Each slot's pages.
    pub page_tables: DevicePtr<u32>,
    /// The entries in one slot's table.
    pub table_len: usize,
    /// Each token's cosines and sines.
    pub rotations: DevicePtr<[f32; 2]>,
    /// Each token's queries, keys and values. The kernels may overwrite them.
    pub qkv: DevicePtr<u16>,
    /// Gets each token's results, a head for each query.
    pub output: DevicePtr<u16>,
}

/// What is particular to one layer.
#[derive(Clone, Copy)]
pub struct AttentionLayer {
    /// The layer's pages, each holding the keys and values of every KV head.
    pub cache: DevicePtr<u16>,
    /// The weights of the query and key norms, and their epsilon.
    pub head_norms: Option<([DevicePtr<f32>; 2], f32)>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HeadGroup {
    kv_head: u32,
    first_query: u32,
    queries: u32,
    stores: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    rows: DevicePtr<TokenRow>,
    tiles: DevicePtr<QueryTile>,
    page_tables: DevicePtr<u32>,
    rotations: DevicePtr<[f32; 2]>,
    qkv: DevicePtr<u16>,
    output: DevicePtr<u16>,
    cache: DevicePtr<u16>,
    head_norms: [DevicePtr<f32>; 2],
    groups: DevicePtr<HeadGroup>,
    kv_head_of: DevicePtr<u32>,
    partials: DevicePtr<f32>,
    arrivals: DevicePtr<u32>,
    norm_epsilon: f32,
    score_scale: f32,
    window: u32,
    table_len: u32,
    query_heads: u32,
    kv_heads: u32,
    decodes: u32,
    unsplit_pages: u32,
    least_pages: u32,
}

/// The attention kernels for one layout of heads, used on one stream at a time.
pub struct PagedAttention {
    decode: Kernel,
    store_keys: Kernel,
    prefill: Kernel,
    groups: Buffer<HeadGroup>,
    kv_head_of: Buffer<u32>,
    partials: Buffer<f32>,
    /// A counter for each of the blocks that fill the device. Sequences are split only until there are that many.
    arrivals: Buffer<u32>,
    kv_heads: usize,
    head_dim: usize,
}

impl PagedAttention {
    /// Compiles and loads the kernels. `query_groups` has, for each KV head, the number of query heads that read it.
    pub fn new(stream: &Stream, spec: Specialization, query_groups: &[usize]) -> Result<Self> {
        let (mut groups, mut kv_head_of) = (Vec::new(), Vec::new());
        for (kv_head, &queries) in (0..).zip(query_groups) {
            groups.extend((0..queries).step_by(GROUP).map(|skipped| HeadGroup {
                kv_head,
                first_query: (kv_head_of.len() + skipped) as u32,
                queries: GROUP.min(queries - skipped) as u32,
                stores: u32::from(skipped == 0),
            }));
            kv_head_of.extend(std::iter::repeat_n(kv_head, queries));
        }
        let device = stream.device();
        let module = Module::load(device, &source(spec))?;
        let blocks = device.limits().multiprocessors * tune("RW_FILL", 2);
        Ok(Self {
            decode: module.kernel("decode")?.favour_shared()?,
            store_keys: module.kernel("store_keys")?,
            prefill: module.kernel("prefill")?.favour_shared()?,
            groups: Buffer::from_slice(stream, &groups)?,
            kv_head_of: Buffer::from_slice(stream, &kv_head_of)?,
            partials: Buffer::uninitialized(device, blocks * GROUP * (spec.head_dim + 4))?,
            arrivals: Buffer::zeroed(stream, blocks)?,
            kv_heads: query_groups.len(),
            head_dim: spec.head_dim,
        })
    }

    /// The most tokens in a [`QueryTile`].
    pub fn tile_tokens(&self) -> usize {
        tile_tokens(self.head_dim)
    }

    /// Queues one layer's attention: norms and rotates queries and keys, stores keys and values, and attends.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernels have run, and the page tables must name pages
    /// of the cache for every position up to each token's.
    pub unsafe fn run(&self, stream: &Stream, step: AttentionStep, layer: AttentionLayer) -> Result<()> {
        let query_heads = self.kv_head_of.len();
        let (head_norms, norm_epsilon) = layer.head_norms.unwrap_or(([DevicePtr::NULL; 2], 0.0));
        let parameters = Parameters {
            rows: step.rows,
            tiles: step.tiles,
            page_tables: step.page_tables,
            rotations: step.rotations,
            qkv: step.qkv,
            output: step.output,
            cache: layer.cache,
            head_norms,
            groups: self.groups.ptr(),
            kv_head_of: self.kv_head_of.ptr(),
            partials: self.partials.ptr(),
            arrivals: self.arrivals.ptr(),
            norm_epsilon,
            score_scale: std::f32::consts::LOG2_E / (self.head_dim as f32).sqrt(),
            window: layer.window.unwrap_or(usize::MAX).min(i32::MAX as usize) as u32,
            table_len: step.table_len as u32,
            query_heads: query_heads as u32,
            kv_heads: self.kv_heads as u32,
            decodes: step.decodes as u32,
            unsplit_pages: tune("RW_UNSPLIT", 4) as u32,
            least_pages: tune("RW_LEAST", 2) as u32,
        };
        let buffers = stages(self.head_dim) * 2 * PAGE_TOKENS * (self.head_dim + 8) * 2;
        let splits =
            (self.arrivals.len() / (self.groups.len() * step.decodes).max(1)).clamp(1, tune("RW_SPLITS", MOST_SPLITS));
        let heads = query_heads + 2 * self.kv_heads;
        for (kernel, grid, shared) in [
            (&self.decode, [self.groups.len(), step.decodes, splits], buffers),
            (&self.store_keys, [step.tokens - step.decodes, heads.div_ceil(THREADS / 8), 1], 0),
            (&self.prefill, [step.tile_count * query_heads, 1, 1], buffers),
        ] {
            // SAFETY: the struct mirrors the kernels', and the caller vouches for the arrays.
            unsafe { kernel.launch(stream, Launch::new(grid, THREADS).shared(shared).dependent(true), parameters) }?;
        }
        Ok(())
    }
}
