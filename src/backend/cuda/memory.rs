//! How ranks that share a GPU divide its memory.

use rankwise_kernels::cuda::Device;

use crate::backend::Result;
use crate::comm::HostComm;

/// Left free on the card for graphs and for the libraries' own allocations.
const RESERVE_BYTES: usize = 1 << 30;

/// The part of a GPU's memory that the ranks on it may use.
#[derive(Clone, Copy)]
pub(super) struct MemoryShare {
    /// The most that this rank may hold.
    allowance: usize,
    ranks: usize,
}

impl MemoryShare {
    /// Allows the ranks on `device` to take `utilization` of it between them. *Collective.*
    pub fn new(comm: &HostComm, device: &Device, utilization: f64) -> Result<Self> {
        let uuid = device.uuid()?;
        let devices = comm.all_gather(&uuid)?;
        let ranks = devices.iter().filter(|other| **other == uuid).count();
        if ranks > 1 && devices.iter().position(|other| *other == uuid) == Some(comm.rank()) {
            tracing::warn!("{ranks} ranks share one GPU, which is slower than one rank on it");
        }
        let (_, total) = device.memory()?;
        Ok(Self { allowance: (total as f64 * utilization) as usize / ranks, ranks })
    }

    /// The bytes that this rank may still take. *Collective.*
    pub fn spare(&self, comm: &HostComm, device: &Device) -> Result<u64> {
        comm.sync(true)?;
        let (free, _) = device.memory()?;
        comm.sync(true)?;
        Ok((free.saturating_sub(RESERVE_BYTES) / self.ranks).min(self.allowance.saturating_sub(device.allocated()))
            as u64)
    }
}
