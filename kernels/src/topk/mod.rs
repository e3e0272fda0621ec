//! Exact row-wise top-k, on the CPU and the GPU, with one contract.
//!
//! - Scores rank by value. NaN ranks below everything, the two zeros are equal, and ties go to the lowest index, so
//!   the selected set is the same on every run, path and device.
//! - A row's output has [`Shape::k`] slots. The selected indices come first, best first if [`Shape::sorted`] and in no
//!   particular order otherwise. Slots left over, because the row is short or its own k is smaller, hold the index −1
//!   and the value −∞.
//! - A row's own length is clamped to `0..=columns`, and its own k to `0..=k`.

pub mod bench;
mod cpu;
mod gpu;
mod row;
mod score;
mod shape;

pub use cpu::{CpuCall, top_k};
pub use gpu::{GpuCall, GpuTopK, MAX_GPU_K, Path, kernel_source};
pub use row::{Selector, top_k_row};
pub use score::Score;
pub use shape::{Lengths, MAX_COLUMNS, Shape, ShapeError};
