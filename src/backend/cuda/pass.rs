//! The operations of a forward pass, as launches on one stream.

use rankwise_kernels::cuda::{Buffer, DevicePtr, Stream};
use rankwise_kernels::decoder::{
    AttentionLayer, AttentionStep, BeginStep, FoldedNorm, GatherRows, Input, Matrix, Output, PAGE_TOKENS,
    PagedAttention, Products, RmsNorm, RowKernels, Specialization,
};

use super::DeviceCollectives;
use super::batch::{Arrays, Layout, Shape};
use crate::DType;
use crate::backend::{Activation, Attention, BackendError, Geometry, Limits, Norm, Result};

/// A matrix on the GPU.
pub struct CudaLinear {
    pub(super) matrix: Matrix,
    pub(super) activation: Activation,
}

/// The rows that the pass is computing. Once the last layer's keys are stored, only those that sample matter.
#[derive(Clone, Copy)]
struct Live {
    tokens: usize,
    residual: DevicePtr<f32>,
    /// What the next `project_out` reads.
    branch: DevicePtr<u16>,
    /// The epsilon of the last norm, if its scale is left to the next product.
    folded_epsilon: Option<f32>,
}

impl Live {
    const NONE: Self = Self { tokens: 0, residual: DevicePtr::NULL, branch: DevicePtr::NULL, folded_epsilon: None };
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
    /// Each layer's pages.
    pub cache: Vec<Buffer<u16>>,
    page_tables: Buffer<u32>,
    frequencies: Buffer<f32>,
    rotations: Buffer<[f32; 2]>,
    residual: Buffer<f32>,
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
}

impl Pass {
    pub fn new(stream: &Stream, geometry: Geometry, limits: Limits) -> Result<Self> {
        if !geometry.mlp.is_multiple_of(8) {
            return Err(BackendError::Unsupported("the GPU kernels need an MLP size that is a multiple of 8".into()));
        }
        let spec = Specialization::new(geometry.dtype, geometry.hidden, geometry.head_dim)?;
        let attention = PagedAttention::new(stream, spec, &geometry.query_groups, limits.max_seqs)?;
        let layout = Layout { limits, table_len: limits.max_len.div_ceil(PAGE_TOKENS), attention: attention.work() };
        let tokens = limits.max_step_tokens;
        Ok(Self {
            shape: Shape::default(),
            words: Buffer::zeroed(stream, layout.capacity())?,
            logits: Buffer::zeroed(stream, limits.max_seqs * Self::logits_stride(&geometry))?,
            cache: Vec::new(),
            page_tables: Buffer::zeroed(stream, limits.max_seqs * layout.table_len)?,
            frequencies: Buffer::from_slice(stream, &geometry.rope.frequencies)?,
            rotations: Buffer::zeroed(stream, tokens * geometry.head_dim / 2)?,
            projected: Buffer::zeroed(stream, tokens * geometry.qkv_width().max(2 * geometry.mlp))?,
            branch: Buffer::zeroed(stream, tokens * geometry.mlp.max(geometry.query_heads() * geometry.head_dim))?,
            residual: Buffer::zeroed(stream, tokens * geometry.hidden)?,
            sampled_residual: Buffer::zeroed(stream, limits.max_seqs * geometry.hidden)?,
            normed: Buffer::zeroed(stream, tokens * geometry.hidden)?,
            live: Live::NONE,
            rows: RowKernels::new(stream.device(), spec)?,
            products: Products::new(stream.device(), spec)?,
            attention,
            layout,
            geometry,
        })
    }

    /// The values between rows of logits: the rows of the padded head.
    pub fn logits_stride(geometry: &Geometry) -> usize {
        geometry.vocab.len().next_multiple_of(8)
    }

    pub fn arrays(&self) -> Arrays {
        self.shape.arrays(self.words.ptr())
    }

    pub fn embed(&mut self, stream: &Stream, table: &CudaLinear, last_tokens: DevicePtr<u32>) -> Result<()> {
        self.live = Live { tokens: self.shape.tokens, residual: self.residual.ptr(), ..Live::NONE };
        let (arrays, geometry) = (self.arrays(), &self.geometry);
        let parameters = BeginStep {
            rows: arrays.rows,
            last_tokens,
            table: table.matrix.weights.ptr(),
            residual: self.residual.ptr(),
            frequencies: self.frequencies.ptr(),
            rotations: self.rotations.ptr(),
            grants: arrays.grants,
            page_tables: self.page_tables.ptr(),
            rope_scale: geometry.rope.scale,
            pairs: self.frequencies.len() as u32,
            vocab_start: geometry.vocab.start as u32,
            vocab_len: geometry.vocab.len() as u32,
        };
        // SAFETY: see the type.
        Ok(unsafe { self.rows.begin_step(stream, self.shape.tokens, parameters) }?)
    }

    pub fn project_in(&mut self, stream: &Stream, linear: &CudaLinear) -> Result<()> {
        let output = match linear.activation {
            Activation::Identity => Output::Values(self.projected.ptr()),
            Activation::GeluTanh => todo!(),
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
        let only_last_tokens = !self.shape.is_decode() && attention.layer + 1 == self.geometry.layers;
        let layer = AttentionLayer {
            cache: self.cache[attention.layer].ptr(),
            head_norms,
            window: attention.window,
            only_last_tokens,
        };
        // SAFETY: see the type; a step's grants cover its tokens.
        unsafe { self.attention.run(stream, step, layer) }?;
        if only_last_tokens { self.keep_sampled_rows(stream) } else { Ok(()) }
    }

    fn keep_sampled_rows(&mut self, stream: &Stream) -> Result<()> {
        let (all, sources) = (self.live, self.arrays().sources);
        self.live = Live {
            tokens: self.shape.samples,
            residual: self.sampled_residual.ptr(),
            branch: self.projected.ptr(),
            ..all
        };
        for (from, to, row_bytes) in [
            (all.residual.cast(), self.live.residual.cast(), self.geometry.hidden * size_of::<f32>()),
            (
                all.branch.cast(),
                self.live.branch.cast(),
                self.geometry.query_heads() * self.geometry.head_dim * size_of::<u16>(),
            ),
        ] {
            // SAFETY: see the type.
            unsafe {
                self.rows.gather_rows(
                    stream,
                    self.live.tokens,
                    GatherRows { from, sources, to, row_bytes: row_bytes as u64 },
                )
            }?;
        }
        Ok(())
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
        // Values that still lack their scale could overflow f16.
        let folds = alone && tokens <= self.products.fused_tokens() && self.geometry.dtype == DType::Bf16;
        let fold = folds.then_some(FoldedNorm { weight: norm.weight.ptr(), normed: self.normed.ptr() });
        let input = Input { rows: branch, tokens, folded_epsilon: None };
        let output = Output::Sums { sums: residual, add: collectives.rank() == 0, fold };
        // SAFETY: see the type.
        unsafe { self.products.run(stream, &linear.matrix, input, output) }?;
        self.live.folded_epsilon = folds.then_some(norm.epsilon);
        if folds { Ok(()) } else { self.reduce_and_norm(stream, collectives, norm, alone) }
    }

    /// Sums the residual over the ranks, and norms it in a kernel that may be `dependent` on the one before.
    pub fn reduce_and_norm(
        &self,
        stream: &Stream,
        collectives: &dyn DeviceCollectives,
        norm: &Norm<Buffer<f32>>,
        dependent: bool,
    ) -> Result<()> {
        let Live { tokens, residual, .. } = self.live;
        if collectives.n_ranks() > 1 && tokens > 0 {
            // SAFETY: see the type.
            unsafe { collectives.sum(stream, residual, tokens * self.geometry.hidden) }?;
        }
        let parameters =
            RmsNorm { residual, weight: norm.weight.ptr(), normed: self.normed.ptr(), epsilon: norm.epsilon };
        // SAFETY: see the type.
        Ok(unsafe { self.rows.rms_norm(stream, tokens, dependent, parameters) }?)
    }

    pub fn project_logits(&mut self, stream: &Stream, head: &CudaLinear) -> Result<()> {
        assert_eq!(self.live.tokens, self.shape.samples, "the last layer has not attended");
        self.project_normed(stream, head, Output::Sums { sums: self.logits.ptr(), add: false, fold: None })
    }

    fn project_normed(&mut self, stream: &Stream, linear: &CudaLinear, output: Output) -> Result<()> {
        let input =
            Input { rows: self.normed.ptr(), tokens: self.live.tokens, folded_epsilon: self.live.folded_epsilon };
        // SAFETY: see the type.
        Ok(unsafe { self.products.run(stream, &linear.matrix, input, output) }?)
    }
}
