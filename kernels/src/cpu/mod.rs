//! The CPU's thread pool and SIMD kernels.
//!
//! Every product, in a projection or in attention, is the same inner loop (`tile`) over activations in one layout
//! (`operand`) and weights, keys or values in another (`block`). No result depends on the other rows of a batch or on
//! the number of threads.

mod attention;
mod block;
mod disjoint;
mod low_rank;
mod matrix;
mod memory;
mod norm;
mod operand;
mod pool;
mod product;
pub(crate) mod simd;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::Arc;

pub use attention::{Capacity, Chunk, Heads, Layer, PAGE_TOKENS, PagedAttention, Rows, Sight};
pub use low_rank::Adapters;
pub use matrix::{Activation, Matrix, MatrixSource};
pub use memory::Floats;
pub use norm::Norm;
pub use operand::Operand;
pub use pool::ThreadPool;
pub use simd::{KernelSet, UnknownKernelSet};

use crate::DType;

/// The CPU as a device: threads, a kernel set, and the type that weights and the KV cache are stored in.
///
/// Matrices, operands and caches work only with the `Cpu` that made them, or one of the same set and type.
pub struct Cpu {
    pool: Arc<ThreadPool>,
    arithmetic: Arithmetic,
    dtype: DType,
    arena: memory::Arena,
    /// The panels of each matrix. A model packs its matrices in the order in which it uses them.
    packed: Vec<pool::Inputs>,
}

/// How products are computed.
#[derive(Clone, Copy)]
struct Arithmetic {
    set: KernelSet,
    tile_rows: usize,
    /// The most rows that read a panel in one pass.
    wide_tile_rows: usize,
    /// Whether activations are rounded to bf16. Without an instruction that multiplies bf16, rounding gains nothing.
    narrow: bool,
}

impl Cpu {
    /// Starts `threads` threads, the caller included.
    pub fn new(set: KernelSet, dtype: DType, threads: usize) -> Self {
        Self::on(Arc::new(ThreadPool::new(threads)), set, dtype)
    }

    /// The same threads and kernel set for another model, so that no second pool competes for the cores.
    pub fn sibling(&self, dtype: DType) -> Self {
        Self::on(Arc::clone(&self.pool), self.arithmetic.set, dtype)
    }

    fn on(pool: Arc<ThreadPool>, set: KernelSet, dtype: DType) -> Self {
        let (tile_rows, wide_tile_rows, bf16_dot) = set.traits();
        let arithmetic = Arithmetic { set, tile_rows, wide_tile_rows, narrow: bf16_dot && dtype == DType::Bf16 };
        Self { pool, arithmetic, dtype, arena: memory::Arena::default(), packed: Vec::new() }
    }

    /// The kernel set.
    pub fn kernels(&self) -> KernelSet {
        self.arithmetic.set
    }

    /// The threads.
    pub fn pool(&self) -> &ThreadPool {
        &self.pool
    }
}
