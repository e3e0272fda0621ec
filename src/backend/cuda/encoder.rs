//! The operations of an encoder's forward pass, as launches on one stream.

use rankwise_kernels::cuda::{Buffer, DevicePtr, Stream};
use rankwise_kernels::decoder::{
    Input, LayerNorm, Output, PatchKernels, Products, ReadPatches, Specialization, TileAttention,
};

use super::CudaLinear;
use crate::backend::{Activation, BackendError, Geometry, Limits, Norm, Result};

/// An encoder's kernels, and the arrays that they work on.
///
/// Every launch here is sound for one reason: each array is sized for the geometry and the limits or grown before it
/// is used, `begin` keeps the tiles within those limits, and device memory is freed only once the device is idle.
pub(super) struct Encoder {
    pub limits: Limits,
    hidden: usize,
    tiles: usize,
    pixels: Buffer<u8>,
    levels: Buffer<f32>,
    /// The pixels as the input of a product.
    patches: Buffer<u16>,
    residual: Buffer<f32>,
    normed: Buffer<u16>,
    /// Queries, keys and values.
    projected: Buffer<u16>,
    /// The results of attention, or of the activation.
    branch: Buffer<u16>,
    features: Buffer<f32>,
    /// The rows of features, their width, and the values from one to the next.
    feature_shape: [usize; 3],
    kernels: PatchKernels,
    products: Products,
    attention: TileAttention,
}

impl Encoder {
    pub fn new(stream: &Stream, geometry: &Geometry, limits: Limits) -> Result<Self> {
        let device = stream.device();
        let spec = Specialization::for_encoder(geometry.dtype, geometry.hidden, geometry.head_dim)?;
        let (rows, mlp) = (limits.max_seqs * limits.max_len, geometry.mlp.next_multiple_of(8));
        Ok(Self {
            limits,
            hidden: geometry.hidden,
            tiles: 0,
            pixels: Buffer::uninitialized(device, 0)?,
            levels: Buffer::uninitialized(device, 3 * 256)?,
            patches: Buffer::uninitialized(device, 0)?,
            residual: Buffer::uninitialized(device, rows * geometry.hidden)?,
            normed: Buffer::uninitialized(device, rows * geometry.hidden)?,
            projected: Buffer::uninitialized(device, rows * geometry.qkv_width())?,
            branch: Buffer::uninitialized(device, rows * mlp.max(geometry.query_heads() * geometry.head_dim))?,
            features: Buffer::uninitialized(device, 0)?,
            feature_shape: [0; 3],
            kernels: PatchKernels::new(device, spec)?,
            products: Products::new(stream, spec)?,
            attention: TileAttention::new(stream, spec, &geometry.query_groups, [limits.max_seqs, limits.max_len])?,
        })
    }

    fn rows(&self) -> usize {
        self.tiles * self.limits.max_len
    }

    /// Queues the copy of a pass's input.
    pub fn begin(&mut self, stream: &Stream, tiles: usize, pixels: &[u8], levels: &[[f32; 256]; 3]) -> Result<()> {
        assert!(tiles <= self.limits.max_seqs, "too many tiles");
        self.tiles = tiles;
        reserve(stream, &mut self.pixels, pixels.len() / tiles * self.limits.max_seqs)?;
        self.pixels.write(stream, 0, pixels)?;
        Ok(self.levels.write(stream, 0, levels.as_flattened())?)
    }

    /// Appends the rows that the pass has projected last to `all`. It waits for the stream.
    pub fn read_features(&self, stream: &Stream, all: &mut Vec<f32>) -> Result<()> {
        let [rows, width, stride] = self.feature_shape;
        let padded = self.features.read(stream, 0, rows * stride)?;
        padded.chunks(stride).for_each(|row| all.extend_from_slice(&row[..width]));
        Ok(())
    }

    pub fn embed_patches(
        &mut self,
        stream: &Stream,
        linear: &CudaLinear,
        positions: &Buffer<f32>,
        norm: &Norm<Buffer<f32>>,
    ) -> Result<()> {
        let (Limits { max_seqs, max_len, .. }, bytes, columns) = (self.limits, linear.columns, linear.matrix.columns);
        assert!(self.rows() * bytes <= self.pixels.len() && max_len * self.hidden <= positions.len());
        reserve(stream, &mut self.patches, max_seqs * max_len * columns)?;
        let parameters = ReadPatches {
            pixels: self.pixels.ptr(),
            levels: self.levels.ptr(),
            positions: positions.ptr(),
            values: self.patches.ptr(),
            residual: self.residual.ptr(),
            rows: self.rows() as u32,
            tile_rows: max_len as u32,
            bytes: bytes as u32,
            columns: columns as u32,
        };
        // SAFETY: see the type.
        unsafe { self.kernels.read_patches(stream, parameters) }?;
        self.add_and_norm(stream, self.patches.ptr(), linear, norm)
    }

    pub fn project_in(&mut self, stream: &Stream, linear: &CudaLinear) -> Result<()> {
        let (matrix, input) = (&linear.matrix, self.input(self.normed.ptr()));
        // SAFETY: see the type.
        let queued = unsafe {
            match linear.activation {
                Activation::Identity => self.products.run(stream, matrix, input, Output::Values(self.projected.ptr())),
                Activation::GeluTanh => self.products.run_gelu(stream, matrix, input, self.branch.ptr()),
                Activation::GatedSilu => {
                    return Err(BackendError::Unsupported("an encoder on the GPU cannot have a gated MLP".into()));
                }
            }
        };
        Ok(queued?)
    }

    pub fn attend(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: see the type.
        Ok(unsafe { self.attention.run(stream, self.tiles, self.projected.ptr(), self.branch.ptr()) }?)
    }

    pub fn project_out(&mut self, stream: &Stream, linear: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.add_and_norm(stream, self.branch.ptr(), linear, norm)
    }

    pub fn project_features(&mut self, stream: &Stream, linear: &CudaLinear) -> Result<()> {
        let (joined, stride) = (linear.columns / self.hidden, linear.matrix.rows());
        reserve(stream, &mut self.features, self.limits.max_seqs * self.limits.max_len / joined * stride)?;
        let input = Input { tokens: self.rows() / joined, ..self.input(self.normed.ptr()) };
        self.feature_shape = [input.tokens, linear.rows, stride];
        let output = Output::Sums { sums: self.features.ptr(), add: false, fold: None };
        // SAFETY: see the type.
        Ok(unsafe { self.products.run(stream, &linear.matrix, input, output) }?)
    }

    fn input(&self, rows: DevicePtr<u16>) -> Input {
        Input { rows, tokens: self.rows(), folded_epsilon: None }
    }

    fn add_and_norm(
        &mut self,
        stream: &Stream,
        rows: DevicePtr<u16>,
        linear: &CudaLinear,
        norm: &Norm<Buffer<f32>>,
    ) -> Result<()> {
        let (input, residual) = (self.input(rows), self.residual.ptr());
        let parameters = LayerNorm {
            residual,
            weight: norm.weight.ptr(),
            bias: norm.bias.as_ref().map_or(DevicePtr::NULL, Buffer::ptr),
            normed: self.normed.ptr(),
            epsilon: norm.epsilon,
            rows: input.tokens as u32,
        };
        // SAFETY: see the type.
        unsafe {
            self.products.run(stream, &linear.matrix, input, Output::Sums { sums: residual, add: true, fold: None })?;
            Ok(self.kernels.layer_norm(stream, parameters)?)
        }
    }
}

/// Makes an array whose size only the weights tell.
fn reserve<T: bytemuck::Pod>(stream: &Stream, buffer: &mut Buffer<T>, len: usize) -> Result<()> {
    if buffer.len() < len {
        *buffer = Buffer::uninitialized(stream.device(), len)?;
    }
    Ok(())
}
