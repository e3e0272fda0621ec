//! Launches the kernels that work on whole rows of the residual stream.

use super::{Specialization, TILES, TokenRow};
use crate::cuda::{Device, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};

const THREADS: usize = 256;

pub(super) fn source(spec: Specialization) -> Source {
    spec.source("rows", &[TILES, include_str!("rows.cu")]).define("HIDDEN", spec.hidden)
}

/// The parameters of a step's first kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct BeginStep {
    /// The step's tokens.
    pub rows: DevicePtr<TokenRow>,
    /// The token that each slot sampled last.
    pub last_tokens: DevicePtr<u32>,
    /// This rank's rows of the embedding table.
    pub table: DevicePtr<u16>,
    /// Gets each token's embedding, or zeros if another rank holds it.
    pub residual: DevicePtr<f32>,
    /// The rope's radians per position, `pairs` of them.
    pub frequencies: DevicePtr<f32>,
    /// Gets `pairs` cosines and sines for each token.
    pub rotations: DevicePtr<[f32; 2]>,
    /// A count, then that many pairs of an index into `page_tables` and the page to put there.
    pub grants: DevicePtr<u32>,
    /// All the slots' page tables.
    pub page_tables: DevicePtr<u32>,
    /// Multiplies the cosines and sines.
    pub rope_scale: f32,
    /// Half the head size.
    pub pairs: u32,
    /// The token of the table's first row.
    pub vocab_start: u32,
    /// The tokens in the table.
    pub vocab_len: u32,
}

/// The parameters of an RMS norm.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RmsNorm {
    /// The input rows.
    pub residual: DevicePtr<f32>,
    /// The norm's weight.
    pub weight: DevicePtr<f32>,
    /// The output rows.
    pub normed: DevicePtr<u16>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// The parameters of a copy of chosen rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GatherRows {
    /// The input rows.
    pub from: DevicePtr<u8>,
    /// The input row of each output row.
    pub sources: DevicePtr<u32>,
    /// The output rows, apart from the input.
    pub to: DevicePtr<u8>,
    /// The size of a row: a multiple of 16.
    pub row_bytes: u64,
}

/// The embedding, norm and gathering kernels.
pub struct RowKernels {
    begin_step: Kernel,
    rms_norm: Kernel,
    gather_rows: Kernel,
}

impl RowKernels {
    /// Compiles and loads them.
    pub fn new(device: &Device, spec: Specialization) -> Result<Self> {
        let module = Module::load(device, &source(spec))?;
        Ok(Self {
            begin_step: module.kernel("begin_step")?,
            rms_norm: module.kernel("rms_norm")?.favour_shared()?,
            gather_rows: module.kernel("gather_rows")?.favour_shared()?,
        })
    }

    /// Embeds `tokens` tokens, computes their rotations and updates the page tables.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernel has run.
    pub unsafe fn begin_step(&self, stream: &Stream, tokens: usize, parameters: BeginStep) -> Result<()> {
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.begin_step.launch(stream, Launch::new([tokens, 1, 1], THREADS), parameters) }
    }

    /// Copies `rows` rows.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernel has run.
    pub unsafe fn gather_rows(&self, stream: &Stream, rows: usize, parameters: GatherRows) -> Result<()> {
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.gather_rows.launch(stream, Launch::new([rows, 1, 1], THREADS).dependent(true), parameters) }
    }

    /// Writes `rows` normed rows.
    ///
    /// # Safety
    /// The arrays must have the documented sizes until the kernel has run.
    pub unsafe fn rms_norm(&self, stream: &Stream, rows: usize, dependent: bool, parameters: RmsNorm) -> Result<()> {
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { self.rms_norm.launch(stream, Launch::new([rows, 1, 1], THREADS).dependent(dependent), parameters) }
    }
}
