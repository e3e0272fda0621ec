//! The test of the path at start-up. Some machines report peer access, and then lose what is stored through it.

use std::time::{Duration, Instant};

use rankwise_kernels::cuda::{Buffer, Event, Stream};
use rankwise_kernels::peer::Shape;

use super::Peers;
use crate::backend::cuda::DeviceCollectives;
use crate::backend::{BackendError, Result};

/// Less than a kernel waits before it traps.
const PATIENCE: Duration = Duration::from_secs(10);
/// With the gather, enough to use each half of an inbox twice.
const SUMS: usize = 3;

/// One rank's arrays for the test. They are made first, as allocating may wait for a peer's kernel.
pub(super) struct Trial {
    shape: Shape,
    /// A row for each sum.
    terms: Buffer<f32>,
    /// A row for each rank.
    gathered: Buffer<f32>,
    done: Event,
}

/// Whole numbers whose sums are exact.
fn term(rank: usize, at: usize) -> f32 {
    ((rank + 1) * (at + 1)) as f32
}

impl Trial {
    pub fn new(stream: &Stream, rank: usize, shape: Shape) -> Result<Self> {
        let terms = Vec::from_iter((0..SUMS * shape.hidden).map(|at| term(rank, at)));
        let gathered = Buffer::zeroed(stream, shape.ranks * shape.hidden)?;
        gathered.write(stream, rank * shape.hidden, &terms[..shape.hidden])?;
        Ok(Self { shape, terms: Buffer::from_slice(stream, &terms)?, gathered, done: Event::new(stream.device())? })
    }

    /// It leaves no kernel waiting. *Collective.*
    pub fn run(&self, peers: &Peers, stream: &Stream) -> Result<()> {
        let ended = self.exchange(peers, stream).inspect_err(|_| peers.exchange.signals().give_up());
        stream.synchronize()?;
        ended?;
        let Shape { ranks, hidden, .. } = self.shape;
        let sums = (0..SUMS * hidden).map(|at| (0..ranks).map(|rank| term(rank, at)).sum::<f32>());
        let gathered = (0..ranks * hidden).map(|at| term(at / hidden, at % hidden));
        if sums.eq(self.terms.to_vec(stream)?) && gathered.eq(self.gathered.to_vec(stream)?) {
            return Ok(());
        }
        Err(BackendError::Unsupported("a test exchange gave wrong values".into()))
    }

    fn exchange(&self, peers: &Peers, stream: &Stream) -> Result<()> {
        let hidden = self.shape.hidden;
        // SAFETY: the arrays have these rows, and freeing them waits for the device.
        unsafe {
            (0..SUMS).try_for_each(|row| peers.sum(stream, self.terms.ptr().at(row * hidden), hidden))?;
            peers.all_gather(stream, self.gathered.ptr().cast(), hidden * size_of::<f32>())?;
        }
        self.done.record(stream)?;
        let started = Instant::now();
        while !self.done.is_reached()? {
            peers.comm.check()?;
            if started.elapsed() > PATIENCE {
                return Err(BackendError::Unsupported(format!("a test exchange did not end within {PATIENCE:?}")));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }
}
