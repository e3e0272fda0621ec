//! A rank's GPU, and how it reaches the other ranks' GPUs.

use std::collections::HashSet;

use rankwise_kernels::cuda::{Device, Stream};

use super::nccl::Nccl;
use super::{DeviceCollectives, HostStaged};
use crate::backend::Result;
use crate::comm::HostComm;

/// Left free on the card for graphs and for the libraries' own allocations.
const RESERVE_BYTES: usize = 1 << 30;

/// Picks the collectives for a tensor group that sums up to `most_values`: NCCL, unless ranks share a GPU.
/// *Collective.*
pub(super) fn connect(
    comm: &HostComm,
    stream: &Stream,
    most_values: usize,
) -> Result<Box<dyn DeviceCollectives + Send>> {
    // NCCL tells devices apart by host, so processes that each set their own NCCL_HOSTID may share one.
    let devices = comm.all_gather(&(stream.device().uuid()?, std::env::var("NCCL_HOSTID").ok()))?;
    if devices.len() > 1 && devices.iter().collect::<HashSet<_>>().len() == devices.len() {
        tracing::info!("joining {} ranks with NCCL", devices.len());
        return Ok(Box::new(Nccl::join(comm, stream, most_values)?));
    }
    Ok(Box::new(HostStaged(comm.clone())))
}

/// The part of a GPU's memory that the ranks on it may use.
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
