//! Exchanges between the GPUs of a tensor group.

use rankwise_kernels::cuda::{DevicePtr, Stream};

use crate::backend::Result;

/// Collectives on device memory, ordered on a stream. Every rank makes the same calls in the same order.
pub trait DeviceCollectives {
    /// This rank's place in the group.
    fn rank(&self) -> usize;

    /// The size of the group.
    fn n_ranks(&self) -> usize;

    /// Gathers `bytes` from each rank into `all`, in rank order. This rank's part is already in its place.
    ///
    /// # Safety
    /// `all` must hold `bytes × n_ranks` bytes until the stream has passed the call.
    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()>;

    /// Replaces `values` with their sums over the ranks.
    ///
    /// # Safety
    /// `values` must hold `len` elements until the stream has passed the call.
    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()>;
}
