//! The operations of a decoder's forward pass, as launches on one stream.

use rankwise_kernels::cuda::{Buffer, DevicePtr, Stream};
use rankwise_kernels::decoder::{
    AdapterTiles, AttentionLayer, AttentionStep, BeginStep, FoldedNorm, GatherRows, Input, Move, Output, PAGE_TOKENS,
    PagedAttention, Products, RmsNorm, RowKernels, Specialization, TreeAttention, TreeStep,
};

use super::adapters::{AdapterSizes, Adapters};
use super::batch::{Arrays, Batch, Layout, Needed, Shape};
use super::collectives::Terms;
use super::{CudaLinear, DeviceCollectives};
use crate::backend::{Acceptance, Activation, Attention, BackendError, Geometry, Limits, Norm, Result};
use crate::{Adapter, DType};

/// The rows that the pass is computing. Once the last layer's keys are stored, only those that sample matter.
#[derive(Clone, Copy)]
struct Live {
    tokens: usize,
    residual: DevicePtr<f32>,
    /// What the next `project_out` reads.
    branch: DevicePtr<u16>,
    /// The epsilon of the last norm, if its scale is left to the next product.
    folded_epsilon: Option<f32>,
    /// The rows by adapter, if any has one.
    adapted: Option<AdapterTiles>,
}

impl Live {
    const NONE: Self =
        Self { tokens: 0, residual: DevicePtr::NULL, branch: DevicePtr::NULL, folded_epsilon: None, adapted: None };
}

/// The kernels of a forward pass, the arrays that they work on, and the step that they are launched for.
///
/// Every launch here is sound for one reason: `new` sizes each array for the geometry and the limits, `shape` comes
/// from a step within those limits, and device memory is freed only once the device is idle.
pub(super) struct Pass {
    pub geometry: Geometry,
    pub layout: Layout,
    pub shape: Shape,
    /// The step's arrays.
    pub words: Buffer<u32>,
    pub logits: Buffer<f32>,
    pub residual: Buffer<f32>,
    /// Each layer's pages.
    cache: Vec<Buffer<u16>>,
    page_tables: Buffer<u32>,
    frequencies: Buffer<f32>,
    rotations: Buffer<[f32; 2]>,
    normed: Buffer<u16>,
    /// What `project_in` makes: queries, keys and values, or the gate and up.
    projected: Buffer<u16>,
    /// The results of attention, or of the activation.
    branch: Buffer<u16>,
    /// The residual of the rows that sample.
    sampled_residual: Buffer<f32>,
    live: Live,
    rows: RowKernels,
    products: Products,
    attention: PagedAttention,
    /// Loaded for the first drafts.
    trees: Option<TreeAttention>,
    adapters: Option<Adapters>,
    spec: Specialization,
    /// Whether this is the last stage, which computes logits.
    samples: bool,
}

impl Pass {
    pub fn new(stream: &Stream, geometry: Geometry, limits: Limits, samples: bool) -> Result<Self> {
        if !geometry.mlp.is_multiple_of(8) {
            return Err(BackendError::Unsupported("the GPU kernels need an MLP size that is a multiple of 8".into()));
        }
        let spec = Specialization::new(geometry.dtype, geometry.hidden, geometry.head_dim)?;
        let attention = PagedAttention::new(stream, spec, &geometry.query_groups, limits.max_seqs)?;
        let layout = Layout {
            limits,
            table_len: limits.max_len.div_ceil(PAGE_TOKENS),
            hidden: geometry.hidden,
            attention: attention.work(),
            trees: attention.tree_work(),
        };
        let (tokens, picks) = (limits.max_step_tokens, if samples { limits.max_picks } else { 0 });
        Ok(Self {
            shape: Shape::default(),
            words: Buffer::zeroed(stream, layout.capacity())?,
            logits: Buffer::zeroed(stream, picks * Self::logits_stride(&geometry))?,
            cache: Vec::new(),
            page_tables: Buffer::zeroed(stream, limits.max_seqs * layout.table_len)?,
            frequencies: Buffer::from_slice(stream, &geometry.rope.frequencies)?,
            rotations: Buffer::zeroed(stream, tokens * geometry.head_dim / 2)?,
            projected: Buffer::zeroed(stream, tokens * geometry.qkv_width().max(2 * geometry.mlp))?,
            branch: Buffer::zeroed(stream, tokens * geometry.mlp.max(geometry.query_heads() * geometry.head_dim))?,
            residual: Buffer::zeroed(stream, tokens * geometry.hidden)?,
            sampled_residual: Buffer::zeroed(stream, picks * geometry.hidden)?,
            normed: Buffer::zeroed(stream, tokens * geometry.hidden)?,
            live: Live::NONE,
            rows: RowKernels::new(stream.device(), spec)?,
            products: Products::new(stream, spec)?,
            attention,
            trees: None,
            adapters: None,
            spec,
            samples,
            layout,
            geometry,
        })
    }

    /// The values between rows of logits: the rows of the padded head.
    pub fn logits_stride(geometry: &Geometry) -> usize {
        geometry.vocab.len().next_multiple_of(8)
    }

    pub fn arrays(&self) -> Arrays {
        self.layout.arrays(self.shape, self.words.ptr())
    }

    /// Makes the KV cache, and what the deltas that have been loaded need.
    pub fn allocate(&mut self, stream: &Stream, pages: usize, sizes: AdapterSizes) -> Result<()> {
        let values = pages * PAGE_TOKENS * 2 * self.geometry.kv_heads() * self.geometry.head_dim;
        let layers = (0..self.geometry.layers).map(|_| Ok(Buffer::uninitialized(stream.device(), values)?));
        self.cache = layers.collect::<Result<_>>()?;
        self.adapters = Adapters::new(stream, self.spec, self.layout.limits, sizes)?;
        Ok(())
    }

    pub fn has_adapters(&self) -> bool {
        self.adapters.is_some()
    }

    /// Queues which of a step's rows have which adapter.
    pub fn write_adapters(&self, stream: &Stream, batch: &Batch, slots: &[Option<Adapter>]) -> Result<()> {
        let adapters = self.adapters.as_ref().filter(|_| batch.shape.adapted);
        adapters.map_or(Ok(()), |adapters| adapters.write(stream, batch, slots))
    }

    fn adapter_tiles(&self) -> [Option<AdapterTiles>; 2] {
        let adapters = self.adapters.as_ref().filter(|_| self.shape.adapted);
        adapters.map_or([None; 2], |adapters| adapters.tiles(self.shape).map(Some))
    }

    pub fn has_trees(&self) -> bool {
        self.trees.is_some()
    }

    /// Loads what drafts need.
    pub fn load_trees(&mut self, stream: &Stream) -> Result<()> {
        self.trees = Some(TreeAttention::new(stream, self.spec, &self.attention, &self.cache)?);
        Ok(())
    }

    /// Queues the moves of accepted drafts, by the page tables of the last step.
    pub fn move_keys(&self, stream: &Stream, accepted: &[Acceptance]) -> Result<()> {
        let Some(trees) = &self.trees else { return Ok(()) };
        let moves =
            accepted.iter().flat_map(|it| it.moves.iter().map(|&(from, to)| Move { slot: it.slot.0, from, to }));
        // SAFETY: see the type; earlier steps have fed these places.
        Ok(unsafe { trees.move_keys(stream, moves.collect(), self.page_tables.ptr(), self.layout.table_len) }?)
    }

    /// Queues a step's first kernel. Without a table, the residual starts as zeros.
    pub fn begin(&mut self, stream: &Stream, table: Option<&CudaLinear>, last_tokens: DevicePtr<u32>) -> Result<()> {
        let [adapted, _] = self.adapter_tiles();
        self.live = Live { tokens: self.shape.tokens, residual: self.residual.ptr(), adapted, ..Live::NONE };
        let (arrays, geometry) = (self.arrays(), &self.geometry);
        let parameters = BeginStep {
            rows: arrays.rows,
            last_tokens,
            table: table.map_or(DevicePtr::NULL, |table| table.matrix.weights.ptr()),
            residual: self.residual.ptr(),
            frequencies: self.frequencies.ptr(),
            rotations: self.rotations.ptr(),
            grants: arrays.grants,
            page_tables: self.page_tables.ptr(),
            rope_scale: geometry.rope.scale,
            pairs: self.frequencies.len() as u32,
            vocab_start: geometry.vocab.start as u32,
            vocab_len: table.map_or(0, |_| geometry.vocab.len() as u32),
        };
        // SAFETY: see the type.
        Ok(unsafe { self.rows.begin_step(stream, self.shape.tokens, parameters) }?)
    }

    pub fn project_in(&mut self, stream: &Stream, linear: &CudaLinear) -> Result<()> {
        let output = match linear.activation {
            Activation::Identity => Output::Values(self.projected.ptr()),
            Activation::GeluTanh => {
                return Err(BackendError::Unsupported("a decoder on the GPU cannot use GELU".into()));
            }
            Activation::GatedSilu => Output::Gated { values: self.branch.ptr(), scratch: self.projected.ptr() },
        };
        self.live.branch = self.branch.ptr();
        self.project_normed(stream, linear, output)
    }

    pub fn attend(&mut self, stream: &Stream, attention: &Attention<Buffer<f32>>) -> Result<()> {
        let arrays = self.arrays();
        let step = AttentionStep {
            parts: arrays.parts,
            part_count: self.shape.parts,
            tiles: arrays.tiles,
            tile_count: self.shape.tiles,
            page_tables: self.page_tables.ptr(),
            table_len: self.layout.table_len,
            rotations: self.rotations.ptr(),
            qkv: self.projected.ptr(),
            output: self.branch.ptr(),
        };
        let head_norms =
            attention.head_norms.as_ref().map(|[query, key]| ([query.weight.ptr(), key.weight.ptr()], query.epsilon));
        let is_last = self.samples && attention.layer + 1 == self.geometry.layers;
        let drops_rows = is_last && !self.shape.is_decode() && self.shape.needed != Needed::All;
        let layer = AttentionLayer {
            cache: self.cache[attention.layer].ptr(),
            head_norms,
            window: attention.window,
            only_last_tokens: drops_rows && self.shape.needed == Needed::Ends,
        };
        // SAFETY: see the type; a step's grants cover its tokens.
        unsafe { self.attention.run(stream, step, layer) }?;
        if let Some(trees) = self.trees.as_ref().filter(|_| self.shape.trees > 0) {
            let lists = TreeStep { words: arrays.trees, room: self.shape.trees, tokens: self.shape.tokens };
            // SAFETY: as above.
            unsafe { trees.run(stream, &self.attention, step, layer, lists) }?;
        }
        if drops_rows { self.keep_sampled_rows(stream) } else { Ok(()) }
    }

    fn keep_sampled_rows(&mut self, stream: &Stream) -> Result<()> {
        let (all, [_, adapted]) = (self.live, self.adapter_tiles());
        let (residual, branch) = (self.sampled_residual.ptr(), self.projected.ptr());
        self.live = Live { tokens: self.shape.samples, residual, branch, adapted, ..all };
        self.gather(stream, all.residual, residual, self.geometry.hidden)?;
        self.gather(stream, all.branch, branch, self.geometry.query_heads() * self.geometry.head_dim)
    }

    /// Copies the rows that sample.
    fn gather<T>(&self, stream: &Stream, from: DevicePtr<T>, to: DevicePtr<T>, width: usize) -> Result<()> {
        let row_bytes = (width * size_of::<T>()) as u64;
        let parameters = GatherRows { from: from.cast(), sources: self.arrays().sources, to: to.cast(), row_bytes };
        // SAFETY: see the type.
        Ok(unsafe { self.rows.gather_rows(stream, self.shape.samples, parameters) }?)
    }

    /// Only rank 0 keeps the old residual, so that summing the ranks' residuals in place gives the new one.
    pub fn project_out(
        &mut self,
        stream: &Stream,
        collectives: &dyn DeviceCollectives,
        linear: &CudaLinear,
        norm: &Norm<Buffer<f32>>,
    ) -> Result<()> {
        let Live { tokens, residual, branch, .. } = self.live;
        let alone = collectives.n_ranks() == 1;
        // Values that still lack their scale could overflow f16, and could not be gathered for the logits.
        let can_fold = self.geometry.dtype == DType::Bf16 && self.shape.needed != Needed::All;
        let folds = alone && can_fold && tokens <= self.products.fused_tokens();
        let fold = folds.then_some(FoldedNorm { weight: norm.weight.ptr(), normed: self.normed.ptr() });
        let input = Input { rows: branch, tokens, folded_epsilon: None };
        let output = Output::Sums { sums: residual, add: collectives.rank() == 0, fold };
        self.project(stream, linear, input, output)?;
        self.live.folded_epsilon = folds.then_some(norm.epsilon);
        if folds { Ok(()) } else { self.reduce_and_norm(stream, collectives, norm, true) }
    }

    /// Sums the residual over the ranks, and norms it in a kernel that may be `dependent` on the one before.
    pub fn reduce_and_norm(
        &self,
        stream: &Stream,
        collectives: &dyn DeviceCollectives,
        norm: &Norm<Buffer<f32>>,
        dependent: bool,
    ) -> Result<()> {
        let terms =
            Terms { rows: self.live.tokens, hidden: self.geometry.hidden, norm: self.rms_norm(norm)?, dependent };
        // SAFETY: see the type.
        unsafe { collectives.sum_and_norm(stream, &self.rows, terms) }
    }

    pub fn norm(&self, stream: &Stream, norm: &Norm<Buffer<f32>>, dependent: bool) -> Result<()> {
        // SAFETY: see the type.
        Ok(unsafe { self.rows.rms_norm(stream, self.live.tokens, dependent, self.rms_norm(norm)?) }?)
    }

    fn rms_norm(&self, norm: &Norm<Buffer<f32>>) -> Result<RmsNorm> {
        if norm.bias.is_some() {
            return Err(BackendError::Unsupported("a decoder on the GPU cannot use layer norms".into()));
        }
        Ok(RmsNorm {
            residual: self.live.residual,
            weight: norm.weight.ptr(),
            normed: self.normed.ptr(),
            epsilon: norm.epsilon,
        })
    }

    pub fn project_logits(&mut self, stream: &Stream, head: &CudaLinear) -> Result<()> {
        let output = Output::Sums { sums: self.logits.ptr(), add: false, fold: None };
        if self.shape.needed != Needed::All {
            assert_eq!(self.live.tokens, self.shape.samples, "the last layer has not attended");
            return self.project_normed(stream, head, output);
        }
        let rows = self.sampled_residual.ptr().cast();
        self.gather(stream, self.normed.ptr(), rows, self.geometry.hidden)?;
        [_, self.live.adapted] = self.adapter_tiles();
        self.project(stream, head, Input { rows, tokens: self.shape.samples, folded_epsilon: None }, output)
    }

    fn project_normed(&mut self, stream: &Stream, linear: &CudaLinear, output: Output) -> Result<()> {
        let input =
            Input { rows: self.normed.ptr(), tokens: self.live.tokens, folded_epsilon: self.live.folded_epsilon };
        self.project(stream, linear, input, output)
    }

    fn project(&mut self, stream: &Stream, linear: &CudaLinear, input: Input, output: Output) -> Result<()> {
        let (products, matrix) = (&mut self.products, &linear.matrix);
        // SAFETY: see the type.
        let queued = unsafe {
            match (&self.adapters, &linear.deltas, self.live.adapted) {
                (Some(adapters), Some(deltas), Some(tiles)) => {
                    adapters.kernels.run(stream, products, (matrix, deltas), tiles, input, output)
                }
                _ => products.run(stream, matrix, input, output),
            }
        };
        Ok(queued?)
    }
}
