//! Exchanges between the GPUs of a tensor group, and between the stages of a pipeline.

use rankwise_kernels::cuda::{DevicePtr, Stream};
use rankwise_kernels::decoder::{RmsNorm, RowKernels};

use crate::backend::Result;
use crate::comm::{HostComm, RedOp};

/// Rows of the residual stream to sum over the ranks and then to norm.
#[derive(Clone, Copy)]
pub struct Terms {
    /// How many there are.
    pub rows: usize,
    /// The values in each.
    pub hidden: usize,
    /// Where they are, and their norm.
    pub norm: RmsNorm,
    /// Whether a kernel may start before the one that makes them has ended.
    pub dependent: bool,
}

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

    /// Replaces `values`, which are whole rows, with their sums over the ranks.
    ///
    /// # Safety
    /// `values` must hold `len` elements until the stream has passed the call.
    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()>;

    /// Replaces the rows with their sums over the ranks, and norms those.
    ///
    /// # Safety
    /// The arrays must have their documented sizes until the stream has passed the call.
    unsafe fn sum_and_norm(&self, stream: &Stream, kernels: &RowKernels, terms: Terms) -> Result<()> {
        let (Terms { rows, hidden, norm, dependent }, is_alone) = (terms, self.n_ranks() == 1);
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            if !is_alone && rows > 0 {
                self.sum(stream, norm.residual, rows * hidden)?;
            }
            // A sum may end in something other than a kernel.
            Ok(kernels.rms_norm(stream, rows, dependent && is_alone, norm)?)
        }
    }

    /// Whether a step that uses these collectives can be captured in a graph.
    fn can_capture(&self) -> bool;

    /// Lets go of the other ranks' memory. No call may follow.
    fn disconnect(&mut self) {}
}

/// The hand-off from each stage of a pipeline to the next, ordered on a stream.
pub trait StageLink {
    /// Passes `values` to the next stage, which receives as many.
    ///
    /// # Safety
    /// `values` must hold `len` elements until the stream has passed the call.
    unsafe fn send(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()>;

    /// Overwrites `values` with what the stage before has sent.
    ///
    /// # Safety
    /// `values` must hold `len` elements until the stream has passed the call.
    unsafe fn receive(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()>;

    /// Whether a step that uses this link can be captured in a graph.
    fn can_capture(&self) -> bool;
}

/// Exchanges that pass through the host. They wait for the stream, so a graph cannot hold them.
///
/// They serve ranks that share a GPU: its processes take turns, so a kernel that waits for a peer wastes its turn.
pub struct HostStaged(pub HostComm);

impl DeviceCollectives for HostStaged {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn n_ranks(&self) -> usize {
        self.0.n_ranks()
    }

    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the size.
        let mine = unsafe { all.at(self.rank() * bytes).read(stream, bytes) }?;
        let mut gathered = vec![0; bytes * self.n_ranks()];
        self.0.all_gather_slice(&mine, &mut gathered)?;
        // SAFETY: as above.
        Ok(unsafe { all.write(stream, &gathered) }?)
    }

    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the size.
        let mut sums = unsafe { values.read(stream, len) }?;
        self.0.all_reduce(&mut sums, RedOp::Sum)?;
        // SAFETY: as above.
        Ok(unsafe { values.write(stream, &sums) }?)
    }

    fn can_capture(&self) -> bool {
        self.n_ranks() == 1
    }
}

impl StageLink for HostStaged {
    unsafe fn send(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the size.
        let values = unsafe { values.read(stream, len) }?;
        Ok(self.0.send_slice(&values, self.0.rank() + 1)?)
    }

    unsafe fn receive(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let mut received = vec![0.0; len];
        self.0.recv_slice(&mut received, self.0.rank() - 1)?;
        // SAFETY: the caller vouches for the size.
        Ok(unsafe { values.write(stream, &received) }?)
    }

    fn can_capture(&self) -> bool {
        self.0.n_ranks() == 1
    }
}
