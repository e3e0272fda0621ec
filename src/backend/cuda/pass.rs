//! The operations of a forward pass, as launches on one stream.

use rankwise_kernels::cuda::{Buffer, DevicePtr, Stream};
use rankwise_kernels::decoder::{
    AttentionLayer, AttentionStep, BeginStep, FEW_TOKENS, FoldedNorm, Input, Matrix, Output, PAGE_TOKENS,
    PagedAttention, Products, RmsNorm, RowKernels, Specialization,
};

use super::DeviceCollectives;
use super::batch::{Arrays, Layout, Shape};
use crate::DType;
use crate::backend::{Activation, Attention, Geometry, Limits, Norm, Result};

/// A matrix on the GPU.
pub struct CudaLinear {
    pub(super) matrix: Matrix,
    pub(super) activation: Activation,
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
    /// What `project_out` reads.
    branch: Buffer<u16>,
    /// The norm that `normed` was made with, and whether its scale is left to the next product.
    norm: (RmsNorm, bool),
    rows: RowKernels,
    products: Products,
    attention: PagedAttention,
}

impl Pass {
    pub fn new(stream: &Stream, geometry: Geometry, limits: Limits) -> Result<Self> {
        let spec = Specialization::new(geometry.dtype, geometry.hidden, geometry.head_dim)?;
        let attention = PagedAttention::new(stream, spec, &geometry.query_groups)?;
        let layout =
            Layout { limits, table_len: limits.max_len.div_ceil(PAGE_TOKENS), tile_tokens: attention.tile_tokens() };
        let tokens = limits.max_step_tokens;
        let (residual, normed) =
            (Buffer::zeroed(stream, tokens * geometry.hidden)?, Buffer::zeroed(stream, tokens * geometry.hidden)?);
        let (sources, weight) = (DevicePtr::NULL, DevicePtr::NULL);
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
            norm: (RmsNorm { residual: residual.ptr(), sources, weight, normed: normed.ptr(), epsilon: 0.0 }, false),
            residual,
            normed,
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
            Activation::GatedSilu => Output::Gated { values: self.branch.ptr(), scratch: self.projected.ptr() },
        };
        self.project_normed(stream, linear, self.shape.tokens, output)
    }

    pub fn attend(&self, stream: &Stream, attention: &Attention<Buffer<f32>>) -> Result<()> {
        let arrays = self.arrays();
        let step = AttentionStep {
            rows: arrays.rows,
            tokens: self.shape.tokens,
            decodes: self.shape.decodes,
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
        let layer = AttentionLayer { cache: self.cache[attention.layer].ptr(), head_norms, window: attention.window };
        // SAFETY: see the type; a step's grants cover its tokens.
        Ok(unsafe { self.attention.run(stream, step, layer) }?)
    }

    /// Only rank 0 keeps the old residual, so that summing the ranks' residuals in place gives the new one.
    pub fn project_out(
        &mut self,
        stream: &Stream,
        collectives: &dyn DeviceCollectives,
        linear: &CudaLinear,
        norm: &Norm<Buffer<f32>>,
    ) -> Result<()> {
        let (tokens, alone) = (self.shape.tokens, collectives.n_ranks() == 1);
        // Values that still lack their scale could overflow f16.
        let folds = alone && tokens <= FEW_TOKENS && self.geometry.dtype == DType::Bf16;
        let fold = folds.then_some(FoldedNorm { weight: norm.weight.ptr(), normed: self.normed.ptr() });
        let input = Input { rows: self.branch.ptr(), tokens, folded_epsilon: None };
        let output = Output::Sums { sums: self.residual.ptr(), add: collectives.rank() == 0, fold };
        // SAFETY: see the type.
        unsafe { self.products.run(stream, &linear.matrix, input, output) }?;
        if folds {
            self.set_norm(norm, true);
            return Ok(());
        }
        self.reduce_and_norm(stream, collectives, norm, alone)
    }

    /// Sums the residual over the ranks, and norms it in a kernel that is `dependent` on the one before.
    pub fn reduce_and_norm(
        &mut self,
        stream: &Stream,
        collectives: &dyn DeviceCollectives,
        norm: &Norm<Buffer<f32>>,
        dependent: bool,
    ) -> Result<()> {
        if collectives.n_ranks() > 1 {
            // SAFETY: see the type.
            unsafe { collectives.sum(stream, self.residual.ptr(), self.shape.tokens * self.geometry.hidden) }?;
        }
        self.set_norm(norm, false);
        // SAFETY: see the type.
        Ok(unsafe { self.rows.rms_norm(stream, self.shape.tokens, dependent, self.norm.0) }?)
    }

    pub fn project_logits(&mut self, stream: &Stream, head: &CudaLinear) -> Result<()> {
        if self.shape.samples == 0 {
            return Ok(());
        }
        if !self.shape.is_decode() {
            // Norming the sampled rows again also gathers them.
            self.norm.1 = false;
            let gather = RmsNorm { sources: self.arrays().sources, ..self.norm.0 };
            // SAFETY: see the type.
            unsafe { self.rows.rms_norm(stream, self.shape.samples, true, gather) }?;
        }
        let output = Output::Sums { sums: self.logits.ptr(), add: false, fold: None };
        self.project_normed(stream, head, self.shape.samples, output)
    }

    fn set_norm(&mut self, norm: &Norm<Buffer<f32>>, folded: bool) {
        self.norm = (RmsNorm { weight: norm.weight.ptr(), epsilon: norm.epsilon, ..self.norm.0 }, folded);
    }

    fn project_normed(&mut self, stream: &Stream, linear: &CudaLinear, tokens: usize, output: Output) -> Result<()> {
        let (norm, folded) = self.norm;
        let input = Input { rows: self.normed.ptr(), tokens, folded_epsilon: folded.then_some(norm.epsilon) };
        // SAFETY: see the type.
        Ok(unsafe { self.products.run(stream, &linear.matrix, input, output) }?)
    }
}
