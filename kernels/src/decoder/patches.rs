//! Launches an encoder's kernels that work on whole rows.

use super::{Specialization, TILES};
use crate::cuda::{Device, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};

const THREADS: usize = 128;

pub(super) fn source(spec: Specialization) -> Source {
    spec.source("patches", &[TILES, include_str!("patches.cu")]).define("HIDDEN", spec.hidden)
}

/// The parameters of an encoder's first kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ReadPatches {
    /// `bytes` for each row. Byte `i` is of channel `i % 3`.
    pub pixels: DevicePtr<u8>,
    /// For each channel, the value that each byte stands for.
    pub levels: DevicePtr<f32>,
    /// A row of the residual stream for each row of a tile.
    pub positions: DevicePtr<f32>,
    /// Gets `columns` for each row: the pixels' values, then zeros.
    pub values: DevicePtr<u16>,
    /// Gets each row's position.
    pub residual: DevicePtr<f32>,
    /// The rows of all tiles.
    pub rows: u32,
    /// The rows of one.
    pub tile_rows: u32,
    /// The size of a patch.
    pub bytes: u32,
    /// That, padded to a multiple of 8.
    pub columns: u32,
}

/// The parameters of a layer norm.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LayerNorm {
    /// The input rows.
    pub residual: DevicePtr<f32>,
    /// The norm's weight.
    pub weight: DevicePtr<f32>,
    /// Its bias. If null, this is an RMS norm.
    pub bias: DevicePtr<f32>,
    /// The output rows.
    pub normed: DevicePtr<u16>,
    /// Added to the variance.
    pub epsilon: f32,
    /// How many rows there are.
    pub rows: u32,
}

/// The pixel and layer-norm kernels.
pub struct PatchKernels {
    read_patches: Kernel,
    layer_norm: Kernel,
}

impl PatchKernels {
    /// Compiles and loads them.
    pub fn new(device: &Device, spec: Specialization) -> Result<Self> {
        let module = Module::load(device, &source(spec))?;
        Ok(Self { read_patches: module.kernel("read_patches")?, layer_norm: module.kernel("layer_norm")? })
    }

    /// Turns pixels into a product's input, and starts the residual stream from the positions.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernel has run.
    pub unsafe fn read_patches(&self, stream: &Stream, parameters: ReadPatches) -> Result<()> {
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.read_patches.launch(stream, by_warp(parameters.rows), parameters) }
    }

    /// Writes normed rows.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernel has run.
    pub unsafe fn layer_norm(&self, stream: &Stream, parameters: LayerNorm) -> Result<()> {
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.layer_norm.launch(stream, by_warp(parameters.rows).dependent(true), parameters) }
    }
}

fn by_warp(rows: u32) -> Launch {
    Launch::new([(rows as usize).div_ceil(THREADS / 32), 1, 1], THREADS)
}
