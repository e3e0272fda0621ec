//! Launches the attention of draft trees, and the copies that keep an accepted path.

use bytemuck::{Pod, Zeroable};

use super::tree_work::{Branch, TREE_ROWS, branch_queries, part_layers};
use super::{
    AttentionLayer, AttentionStep, MERGE, PAGES, PREFILL, PagedAttention, Parameters, STORED_TOKENS, THREADS, Tiling,
};
use crate::cuda::{Buffer, DevicePtr, Kernel, Launch, Module, Result, Source, Stream, Target};
use crate::decoder::{Specialization, TILES};

/// The moves in one copy. The driver queues a copy of up to 64 KB from ordinary memory without waiting.
const STAGED_MOVES: usize = 4096;

pub(in crate::decoder) fn source(spec: Specialization, target: Target) -> Source {
    let source = spec.source("trees", &[TILES, PAGES, MERGE, PREFILL, include_str!("tree.cu")]);
    Tiling::new(spec.head_dim, target)
        .specialize(source, spec.head_dim, spec.head_dim, false)
        .define("BRANCH_QUERIES", branch_queries(spec.head_dim))
}

/// A step's trees, as [`TreeWork::encode`](super::TreeWork::encode) lays them out.
#[derive(Clone, Copy)]
pub struct TreeStep {
    /// The lists.
    pub words: DevicePtr<u32>,
    /// The trees that they have room for. There is at least one.
    pub room: usize,
    /// The step's rows.
    pub tokens: usize,
}

/// A copy of one token's keys and values, in every layer.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Move {
    /// The sequence.
    pub slot: u32,
    /// The place to read.
    pub from: u32,
    /// The place to write.
    pub to: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct TreeParameters {
    attention: Parameters,
    branches: DevicePtr<Branch>,
    branch_of: DevicePtr<u32>,
    sights: DevicePtr<u32>,
    split_parts: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MoveParameters {
    caches: DevicePtr<u64>,
    page_tables: DevicePtr<u32>,
    moves: DevicePtr<Move>,
    count: u32,
    table_len: u32,
    kv_heads: u32,
}

/// The tree kernels that go with one [`PagedAttention`] and its cache.
pub struct TreeAttention {
    /// A second copy of the prefill kernel, which asks for the shared memory of its neighbours so that they overlap.
    store_keys: Kernel,
    attend: Kernel,
    merge: Kernel,
    move_keys: Kernel,
    partials: Buffer<f32>,
    caches: Buffer<u64>,
    moves: Buffer<Move>,
    kv_heads: usize,
}

impl TreeAttention {
    /// Compiles and loads the kernels. `cache` has each layer's pages.
    pub fn new(stream: &Stream, spec: Specialization, paged: &PagedAttention, cache: &[Buffer<u16>]) -> Result<Self> {
        let device = stream.device();
        let module = Module::load(device, &source(spec, device.limits().target))?;
        let queries = paged.groups.len() * paged.work.filling_parts * branch_queries(spec.head_dim);
        let caches: Vec<_> = cache.iter().map(|layer| layer.ptr().address()).collect();
        Ok(Self {
            store_keys: module.kernel("store_keys")?.favour_shared()?,
            attend: module.kernel("attend_trees")?.favour_shared()?,
            merge: module.kernel("merge_trees")?.favour_shared()?,
            move_keys: module.kernel("move_keys")?,
            partials: Buffer::uninitialized(device, queries * (spec.head_dim + 4))?,
            caches: Buffer::from_slice(stream, &caches)?,
            moves: Buffer::uninitialized(device, STAGED_MOVES)?,
            kv_heads: paged.kv_heads,
        })
    }

    /// Queues one layer's attention for the rows of `trees`. It follows [`PagedAttention::run`], which stores the
    /// rows before a tree and clears the rest of their page.
    ///
    /// # Safety
    /// As for [`PagedAttention::run`], and `paged` must be the one that this was made for.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        paged: &PagedAttention,
        step: AttentionStep,
        layer: AttentionLayer,
        trees: TreeStep,
    ) -> Result<()> {
        let lists = paged.tree_work.lists(trees.words, trees.room, trees.tokens);
        let [branches, parts] = paged.tree_work.counts(trees.room, trees.tokens);
        let (groups, head_dim, split_parts) = (paged.groups.len(), paged.head_dim, paged.work.filling_parts);
        let attention =
            Parameters { tiles: lists.stores, partials: self.partials.ptr(), ..paged.parameters(step, layer) };
        let parameters = TreeParameters {
            attention,
            branches: lists.branches,
            branch_of: lists.branch_of,
            sights: lists.sights,
            split_parts: split_parts as u32,
        };
        let queries = branch_queries(head_dim);
        let store = Launch::new([trees.room, self.kv_heads, TREE_ROWS / STORED_TOKENS], THREADS);
        let attend = Launch::new([groups, parts / part_layers(parts), part_layers(parts)], THREADS)
            .shared(paged.tiling.split_bytes(queries, head_dim));
        let merge =
            Launch::new([groups, branches.min(split_parts / 2), (queries * head_dim / 4).div_ceil(THREADS)], THREADS);
        // SAFETY: the structs mirror the kernels', and the caller vouches for the arrays.
        unsafe {
            self.store_keys.launch(stream, store.dependent(true), attention)?;
            self.attend.launch(stream, attend.dependent(true), parameters)?;
            self.merge.launch(stream, merge.dependent(true), parameters)
        }
    }

    /// Queues `moves`, those of each slot in order. A graph must not capture it.
    ///
    /// # Safety
    /// The tables, of `table_len` entries for each slot, must name pages of the cache for all the places.
    pub unsafe fn move_keys(
        &self,
        stream: &Stream,
        mut moves: Vec<Move>,
        page_tables: DevicePtr<u32>,
        table_len: usize,
    ) -> Result<()> {
        moves.sort_by_key(|it| it.slot);
        for moves in moves.chunks(STAGED_MOVES) {
            self.moves.write(stream, 0, moves)?;
            let parameters = MoveParameters {
                caches: self.caches.ptr(),
                page_tables,
                moves: self.moves.ptr(),
                count: moves.len() as u32,
                table_len: table_len as u32,
                kv_heads: self.kv_heads as u32,
            };
            let launch = Launch::new([moves.len(), self.caches.len(), 1], THREADS);
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the tables.
            unsafe { self.move_keys.launch(stream, launch, parameters) }?;
        }
        Ok(())
    }
}
