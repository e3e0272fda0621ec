//! The GPU kernels of a transformer decoder or encoder, for 16-bit weights and an f32 residual stream.
//!
//! Kernels are launched as dependents of the one before. What they read before they wait for it (token rows, page
//! tables, rotations, older keys) must be complete by then: a step is [`RowKernels::begin_step`], then a
//! [`RowKernels::rms_norm`] that is not dependent, then anything.
//!
//! Trees, adapters and encoders have sources of their own, which a plain decoder never compiles.

mod attention;
mod patches;
mod product;
mod rows;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

pub use attention::{
    AttentionLayer, AttentionStep, AttentionWork, DecodePart, Move, PAGE_TOKENS, PagedAttention, QueryTile, TREE_ROWS,
    TileAttention, Tree, TreeAttention, TreeStep, TreeWork,
};
pub use patches::{LayerNorm, PatchKernels, ReadPatches};
pub use product::{
    AdapterKernels, AdapterTile, AdapterTiles, Deltas, FoldedNorm, GATE_GROUP, Input, LowRank, Matrix, Output, Products,
};
pub use rows::{BeginStep, GatherRows, RmsNorm, RowKernels};

use crate::DType;
use crate::cuda::{CudaError, Result, Source, Target};

/// Marks a field of a [`TokenRow`] as absent.
pub const NONE: u32 = u32::MAX;

/// One token of a step.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TokenRow {
    /// The token, or [`NONE`] for the one that the slot sampled last.
    pub token: u32,
    /// The sequence, or [`NONE`] for a padding row.
    pub slot: u32,
    /// The position that rope turns it by.
    pub position: u32,
}

/// What the kernels are specialized for.
#[derive(Clone, Copy, Debug)]
pub struct Specialization {
    dtype: DType,
    hidden: usize,
    head_dim: usize,
}

impl Specialization {
    /// Fails if the kernels cannot handle these.
    pub fn new(dtype: DType, hidden: usize, head_dim: usize) -> Result<Self> {
        Self::checked(dtype, hidden, head_dim, 16)
    }

    /// The same for an encoder, whose heads have no rope and so can be padded.
    pub fn for_encoder(dtype: DType, hidden: usize, head_dim: usize) -> Result<Self> {
        Self::checked(dtype, hidden, head_dim, 8)
    }

    fn checked(dtype: DType, hidden: usize, head_dim: usize, step: usize) -> Result<Self> {
        let refuse = |reason| Err(CudaError::Unsupported(reason));
        if dtype == DType::F32 {
            refuse("the GPU kernels compute in bf16 or f16; f32 runs on the CPU".into())
        } else if !hidden.is_multiple_of(8) {
            refuse(format!("the GPU kernels need a hidden size that is a multiple of 8, not {hidden}"))
        } else if !head_dim.is_multiple_of(step) || head_dim > 256 {
            refuse(format!("the GPU kernels need a head size that is a multiple of {step} up to 256, not {head_dim}"))
        } else {
            Ok(Self { dtype, hidden, head_dim })
        }
    }

    /// Every source of a decoder.
    pub fn sources(self, target: Target) -> [Source; 5] {
        let (trees, adapters) = (attention::tree_source(self, target), product::adapter_source(self));
        [rows::source(self), product::source(self, target), attention::source(self, target), trees, adapters]
    }

    /// The sources that only an encoder has.
    pub fn encoder_sources(self, target: Target) -> [Source; 2] {
        [patches::source(self), attention::encoder_source(self, target)]
    }

    fn source(self, name: &'static str, files: &'static [&'static str]) -> Source {
        Source::new(name, files).define("T", self.dtype).define("T_NAME", format!("\"{}\"", self.dtype))
    }
}

const TILES: &str = include_str!("tiles.cuh");
const WARPGROUP: &str = include_str!("warpgroup.cuh");

/// Whether kernels can use warpgroup products, which only Hopper has.
fn has_warpgroups(target: Target) -> bool {
    target == Target::Native(90)
}
