//! Launches causal attention over a paged KV cache.

mod encoder;
mod tree;
mod tree_work;
mod work;

use bytemuck::{Pod, Zeroable};

pub use self::encoder::TileAttention;
pub(super) use self::encoder::source as encoder_source;
pub(super) use self::tree::source as tree_source;
pub use self::tree::{Move, TreeAttention, TreeStep};
pub use self::tree_work::{TREE_ROWS, Tree, TreeWork};
pub use self::work::{AttentionWork, DecodePart, QueryTile};
use super::{Specialization, TILES, WARPGROUP, has_warpgroups};
use crate::cuda::{Buffer, DevicePtr, Kernel, Launch, Module, Result, Source, Stream, Target};

/// The tokens in a page of the cache.
pub const PAGE_TOKENS: usize = 64;

const THREADS: usize = 128;
/// The most query heads in one block of the decode kernel.
const GROUP: usize = 16;
/// The positions that a block of `store_keys` takes.
const STORED_TOKENS: usize = THREADS / 4;

/// The sizes that a head size and a GPU lead to.
#[derive(Clone, Copy)]
struct Tiling {
    /// The pages that a block of four warps buffers, within the 99 KB of the smallest supported GPU.
    stages: usize,
    /// The bytes of one head's keys and values in a page.
    page_bytes: usize,
    /// The tokens that a prefill block takes, within the registers.
    tile_tokens: usize,
    /// The pairs of pages that Hopper's prefill kernel buffers, where it is used.
    ring_stages: Option<usize>,
}

impl Tiling {
    fn new(head_dim: usize, target: Target) -> Self {
        let (stages, tile_tokens) = match head_dim {
            ..=64 => (4, 128),
            65..=128 => (2, 128),
            _ => (1, 64),
        };
        let ring_stages = (has_warpgroups(target) && matches!(head_dim, 64 | 128)).then_some(3);
        Self { stages, page_bytes: 2 * PAGE_TOKENS * head_dim * size_of::<u16>(), tile_tokens, ring_stages }
    }

    /// Defines the sizes that a source needs, for heads that hold `width` values outside the cache.
    fn specialize(self, source: Source, head_dim: usize, width: usize, is_encoder: bool) -> Source {
        source
            .define("HEAD_DIM", head_dim)
            .define("HEAD_WIDTH", width)
            .define("ENCODER", u8::from(is_encoder))
            .define("PAGE", PAGE_TOKENS)
            .define("STAGES", self.stages)
            .define("TILE_TOKENS", self.tile_tokens)
            .define("RING_STAGES", self.ring_stages.unwrap_or(0))
    }

    fn store_launch(self, tiles: usize, kv_heads: usize) -> Launch {
        Launch::new([tiles, kv_heads, (self.tile_tokens + PAGE_TOKENS) / STORED_TOKENS], THREADS)
    }

    fn prefill_launch(self, tiles: usize, query_heads: usize) -> Launch {
        let grid = [tiles * query_heads, 1, 1];
        match self.ring_stages {
            Some(stages) => Launch::new(grid, 3 * THREADS).shared(2 * stages * self.page_bytes),
            None => Launch::new(grid, THREADS).shared(self.stages * self.page_bytes),
        }
    }

    /// The shared memory of a block whose warps divide the keys. Their partial results reuse the buffers.
    fn split_bytes(self, queries: usize, head_dim: usize) -> usize {
        (self.stages * self.page_bytes).max(THREADS / 32 * queries * (head_dim + 4) * size_of::<f32>())
    }
}

const PAGES: &str = concat!(include_str!("cache.cuh"), include_str!("softmax.cuh"), include_str!("pages.cuh"));
const MERGE: &str = include_str!("merge.cuh");
const PREFILL: &str = include_str!("prefill.cuh");
const PREFILL_PORTABLE: &str = include_str!("prefill.cu");
const PREFILL_HOPPER: &str = include_str!("prefill_hopper.cu");

pub(super) fn source(spec: Specialization, target: Target) -> Source {
    const DECODE: &str = include_str!("decode.cu");
    let tiling = Tiling::new(spec.head_dim, target);
    let source = match tiling.ring_stages {
        None => spec.source("attention", &[TILES, PAGES, MERGE, DECODE, PREFILL, PREFILL_PORTABLE]),
        Some(_) => spec.source("attention", &[TILES, PAGES, MERGE, DECODE, PREFILL, WARPGROUP, PREFILL_HOPPER]),
    };
    tiling.specialize(source, spec.head_dim, spec.head_dim, false)
}

/// What all the layers of a step share.
#[derive(Clone, Copy)]
pub struct AttentionStep {
    /// The work on sequences that are fed one token, as [`AttentionWork`] lays it out.
    pub parts: DevicePtr<DecodePart>,
    /// How many there are.
    pub part_count: usize,
    /// The work on the other sequences.
    pub tiles: DevicePtr<QueryTile>,
    /// How many there are.
    pub tile_count: usize,
    /// Each slot's pages.
    pub page_tables: DevicePtr<u32>,
    /// The entries in one slot's table.
    pub table_len: usize,
    /// Each token's cosines and sines.
    pub rotations: DevicePtr<[f32; 2]>,
    /// Each token's queries, keys and values.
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
    /// Whether only the last token of each sequence needs its result. All keys and values are stored regardless.
    pub only_last_tokens: bool,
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
    parts: DevicePtr<DecodePart>,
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
    only_last_tiles: u32,
}

/// What scores are multiplied by, to be powers of two.
fn score_scale(head_dim: usize) -> f32 {
    std::f32::consts::LOG2_E / (head_dim as f32).sqrt()
}

/// The attention kernels for one layout of heads, used on one stream at a time.
pub struct PagedAttention {
    decode: Kernel,
    store_keys: Kernel,
    prefill: Kernel,
    groups: Buffer<HeadGroup>,
    kv_head_of: Buffer<u32>,
    partials: Buffer<f32>,
    arrivals: Buffer<u32>,
    work: AttentionWork,
    tree_work: TreeWork,
    tiling: Tiling,
    kv_heads: usize,
    head_dim: usize,
}

impl PagedAttention {
    /// Compiles and loads the kernels. `query_groups` has, for each KV head, the number of query heads that read it.
    pub fn new(stream: &Stream, spec: Specialization, query_groups: &[usize], max_seqs: usize) -> Result<Self> {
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
        let limits = device.limits();
        let module = Module::load(device, &source(spec, limits.target))?;
        let tiling = Tiling::new(spec.head_dim, limits.target);
        let work = AttentionWork::new(tiling.tile_tokens, 2 * limits.multiprocessors / groups.len());
        let blocks = groups.len() * work.part_count(max_seqs);
        Ok(Self {
            decode: module.kernel("decode")?.favour_shared()?,
            store_keys: module.kernel("store_keys")?,
            prefill: module.kernel("prefill")?.favour_shared()?,
            groups: Buffer::from_slice(stream, &groups)?,
            kv_head_of: Buffer::from_slice(stream, &kv_head_of)?,
            partials: Buffer::uninitialized(device, blocks * GROUP * (spec.head_dim + 4))?,
            arrivals: Buffer::zeroed(stream, blocks)?,
            work,
            tree_work: TreeWork::new(work, spec.head_dim, groups.iter().map(|group| group.queries as usize)),
            tiling,
            kv_heads: query_groups.len(),
            head_dim: spec.head_dim,
        })
    }

    /// How a step's tokens are to be divided among blocks.
    pub fn work(&self) -> AttentionWork {
        self.work
    }

    /// How a step's trees are to be divided among blocks.
    pub fn tree_work(&self) -> TreeWork {
        self.tree_work
    }

    /// Queues one layer's attention: norms and rotates queries and keys, stores keys and values, and attends.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernels have run, and the page tables must name pages
    /// of the cache for every position up to each token's.
    pub unsafe fn run(&self, stream: &Stream, step: AttentionStep, layer: AttentionLayer) -> Result<()> {
        let parameters = self.parameters(step, layer);
        let decode = Launch::new([self.groups.len(), step.part_count, 1], THREADS);
        for (kernel, launch) in [
            (&self.decode, decode.shared(self.tiling.split_bytes(GROUP, self.head_dim))),
            (&self.store_keys, self.tiling.store_launch(step.tile_count, self.kv_heads)),
            (&self.prefill, self.tiling.prefill_launch(step.tile_count, self.kv_head_of.len())),
        ] {
            // SAFETY: the struct mirrors the kernels', and the caller vouches for the arrays.
            unsafe { kernel.launch(stream, launch.dependent(true), parameters) }?;
        }
        Ok(())
    }

    fn parameters(&self, step: AttentionStep, layer: AttentionLayer) -> Parameters {
        let (head_norms, norm_epsilon) = layer.head_norms.unwrap_or(([DevicePtr::NULL; 2], 0.0));
        Parameters {
            parts: step.parts,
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
            score_scale: score_scale(self.head_dim),
            window: layer.window.unwrap_or(usize::MAX).min(i32::MAX as usize) as u32,
            table_len: step.table_len as u32,
            query_heads: self.kv_head_of.len() as u32,
            kv_heads: self.kv_heads as u32,
            only_last_tiles: layer.only_last_tokens.into(),
        }
    }
}
