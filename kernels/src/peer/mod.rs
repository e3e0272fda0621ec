//! All-reduce and all-gather among the GPUs of one machine, through each other's memory.
//!
//! Each rank makes an [`Exchange`], learns the addresses of the others' inboxes, and then makes the same calls in the
//! same order. A graph can capture them. `packets.cuh` has the protocol, and why it is sound.

mod signals;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use signals::Signals;

use crate::DType;
use crate::cuda::{Buffer, CudaError, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};
use crate::decoder::RmsNorm;

/// The largest group.
pub const MOST_RANKS: usize = 8;
/// What a rank may send to all its peers in one launch: 8 MiB.
const MOST_PACKETS: usize = 1 << 20;
/// A row whose packets to all peers are no more than this takes one block, and others a block for each part.
const ONE_BLOCK_VALUES: usize = 4096;
const PART_THREADS: usize = 256;
/// A warp sums the parts.
const MOST_PARTS: usize = 32;
/// How long after the deadline a kernel waits for the order to give up, before it traps.
const GRACE: Duration = Duration::from_secs(20);

/// What the kernels are specialized for.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The size of the group.
    pub ranks: usize,
    /// The values in a row.
    pub hidden: usize,
    /// The type of normed rows.
    pub dtype: DType,
}

impl Shape {
    /// The kernels' source, if they can handle the shape.
    pub fn source(self) -> Result<Source> {
        let Self { ranks, hidden, dtype } = self;
        let is_row = hidden > 0 && hidden.is_multiple_of(4) && hidden <= 4 * PART_THREADS * MOST_PARTS;
        if !(2..=MOST_RANKS).contains(&ranks) || !is_row || dtype == DType::F32 {
            return Err(CudaError::Unsupported(format!(
                "its kernels do not handle {ranks} ranks with rows of {hidden} in {dtype}"
            )));
        }
        let source = Source::new("peer", &[include_str!("packets.cuh"), include_str!("exchange.cu")]);
        let source = source.define("T", dtype).define("HIDDEN", hidden).define("THREADS", self.threads());
        Ok(source.define("RANKS", ranks).define("MOST_RANKS", MOST_RANKS))
    }

    fn threads(self) -> usize {
        let whole = (self.hidden / 4).next_multiple_of(32);
        if self.hidden * (self.ranks - 1) <= ONE_BLOCK_VALUES { whole } else { whole.min(PART_THREADS) }
    }

    fn parts(self) -> usize {
        (self.hidden / 4).div_ceil(self.threads())
    }

    /// The packets in a slot.
    fn capacity(self) -> usize {
        MOST_PACKETS / (self.ranks - 1) / self.hidden * self.hidden
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Link {
    inboxes: [DevicePtr<u64>; MOST_RANKS],
    epochs: DevicePtr<u32>,
    halted: DevicePtr<u32>,
    signals: DevicePtr<u32>,
    patience_ns: u64,
    grace_ns: u64,
    rank: u32,
    capacity: u32,
    copies: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Sum {
    link: Link,
    values: DevicePtr<f32>,
    weight: DevicePtr<f32>,
    normed: DevicePtr<u16>,
    epsilon: f32,
    rows: u32,
    overlaps: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Gather {
    link: Link,
    all: DevicePtr<u32>,
    stride: u64,
    words: u32,
}

/// One rank's end of a group. It serves one stream.
pub struct Exchange {
    shape: Shape,
    sum: Kernel,
    gather: Kernel,
    link: Link,
    /// The largest grid: a multiple of a row's parts.
    blocks: usize,
    /// Whether other ranks' kernels have to run on this GPU while these wait.
    is_crowded: bool,
    inbox: Arc<Buffer<u64>>,
    signals: Arc<Signals>,
    _epochs: Buffer<u32>,
    _halted: Buffer<u32>,
}

impl Exchange {
    /// Loads the kernels and clears the inbox of `rank`, which is one of `crowd` ranks in this process on its GPU.
    /// A wait that outlasts `patience` is reported in the [`signals`](Self::signals).
    pub fn new(stream: &Stream, shape: Shape, rank: usize, crowd: usize, patience: Duration) -> Result<Self> {
        let device = stream.device();
        let module = Module::load(device, &shape.source()?)?;
        let (sum, gather) = (module.kernel("sum_and_norm")?.favour_shared()?, module.kernel("gather")?);

        // Waiting blocks of a crowd leave most multiprocessors to the kernels that they wait for.
        let wanted = device.limits().multiprocessors / if crowd > 1 { 4 * crowd } else { 1 };
        let blocks = (wanted / shape.parts()).max(1) * shape.parts();
        let launch = Launch::new([blocks, 1, 1], shape.threads());
        if blocks * crowd > sum.resident(launch)?.min(gather.resident(launch)?) {
            return Err(CudaError::Unsupported(format!("the GPU cannot run the exchanges of {crowd} ranks at once")));
        }

        let inbox = Arc::new(Buffer::zeroed(stream, 2 * shape.ranks * shape.capacity())?);
        let (epochs, halted) = (Buffer::zeroed(stream, blocks)?, Buffer::zeroed(stream, 1)?);
        let signals = Arc::new(Signals::new(device)?);
        stream.synchronize()?;
        let link = Link {
            inboxes: [DevicePtr::NULL; MOST_RANKS],
            epochs: epochs.ptr(),
            halted: halted.ptr(),
            signals: signals.ptr(),
            patience_ns: patience.as_nanos().min(i64::MAX as u128) as u64,
            grace_ns: GRACE.as_nanos() as u64,
            rank: rank as u32,
            capacity: shape.capacity() as u32,
            copies: blocks as u32,
        };
        Ok(Self {
            shape,
            sum,
            gather,
            link,
            blocks,
            is_crowded: crowd > 1,
            inbox,
            signals,
            _epochs: epochs,
            _halted: halted,
        })
    }

    /// The memory that the peers store into.
    pub fn inbox(&self) -> &Arc<Buffer<u64>> {
        &self.inbox
    }

    /// What passes between the waiting kernels and the host.
    pub fn signals(&self) -> &Arc<Signals> {
        &self.signals
    }

    /// The most blocks that this rank can launch.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// Takes every rank's inbox, as this GPU addresses it, and the least of their [`blocks`](Self::blocks).
    ///
    /// # Safety
    /// The inboxes must be those of the other ranks of one shape, and stay mapped while this rank's kernels run.
    pub unsafe fn connect(&mut self, inboxes: &[DevicePtr<u64>], blocks: usize) {
        assert!(blocks <= self.blocks && blocks > 0 && blocks.is_multiple_of(self.shape.parts()));
        self.link.inboxes[..self.shape.ranks].copy_from_slice(inboxes);
        self.blocks = blocks;
    }

    /// The most f32 values or words of one rank that pass in one launch. A longer message takes several.
    pub fn capacity(&self) -> usize {
        self.shape.capacity()
    }

    /// Queues replacing `rows` rows of `norm.residual` with their sums over the ranks, in rank order, and their norm
    /// unless its weight is null. The kernel may be `dependent` on the one before.
    ///
    /// # Safety
    /// The exchange must be connected, and the arrays have the documented sizes until the kernel has run.
    pub unsafe fn sum_and_norm(&self, stream: &Stream, rows: usize, dependent: bool, norm: RmsNorm) -> Result<()> {
        let (hidden, most) = (self.shape.hidden, self.capacity() / self.shape.hidden);
        for first in (0..rows).step_by(most) {
            let rows = most.min(rows - first);
            let sum = Sum {
                link: self.link,
                values: norm.residual.at(first * hidden),
                weight: norm.weight,
                normed: norm.normed.at(first * hidden),
                epsilon: norm.epsilon,
                rows: rows as u32,
                // The blocks of a kernel that starts early would fill the GPU while they wait for this one.
                overlaps: (!self.is_crowded).into(),
            };
            let launch = self.launch(rows * self.shape.parts()).dependent(dependent && !self.is_crowded);
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
            unsafe { self.sum.launch(stream, launch, sum) }?;
        }
        Ok(())
    }

    /// Queues gathering `words` from each rank into `all`, in rank order. This rank's are already in their place.
    ///
    /// # Safety
    /// The exchange must be connected, and `all` hold `words` for each rank until the kernel has run.
    pub unsafe fn gather(&self, stream: &Stream, all: DevicePtr<u32>, words: usize) -> Result<()> {
        for first in (0..words).step_by(self.capacity()) {
            let count = self.capacity().min(words - first);
            let gather = Gather { link: self.link, all: all.at(first), stride: words as u64, words: count as u32 };
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the array.
            unsafe { self.gather.launch(stream, self.launch(count.div_ceil(self.shape.threads())), gather) }?;
        }
        Ok(())
    }

    fn launch(&self, blocks: usize) -> Launch {
        Launch::new([blocks.min(self.blocks), 1, 1], self.shape.threads())
    }
}
