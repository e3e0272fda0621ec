//! A rank's GPU, and how it reaches the other ranks' GPUs.

use std::collections::HashSet;

use rankwise_kernels::cuda::{Device, Stream};

use super::collectives::StageLink;
use super::nccl::Nccl;
use super::{DeviceCollectives, HostStaged};
use crate::backend::{Groups, Result};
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
    if comm.n_ranks() > 1 && have_own_gpus(comm, stream.device())? {
        tracing::info!("joining {} ranks with NCCL", comm.n_ranks());
        return Ok(Box::new(Nccl::join(comm, stream, most_values)?));
    }
    Ok(Box::new(HostStaged(comm.clone())))
}

/// Picks the hand-off for a pipeline that passes on up to `most_values`: NCCL, unless any ranks of the job share a
/// GPU. So either all stages use graphs or none does, as NCCL requires. *Collective over the job.*
pub(super) fn connect_stages(
    groups: &Groups,
    stream: &Stream,
    most_values: usize,
) -> Result<Box<dyn StageLink + Send>> {
    let stages = &groups.pipeline;
    if stages.n_ranks() > 1 && have_own_gpus(&groups.all, stream.device())? {
        tracing::info!("joining {} stages with NCCL", stages.n_ranks());
        return Ok(Box::new(Nccl::join_stages(stages, stream, most_values)?));
    }
    Ok(Box::new(HostStaged(stages.clone())))
}

/// NCCL tells devices apart by host, so processes that each set their own NCCL_HOSTID may share one. *Collective.*
fn have_own_gpus(comm: &HostComm, device: &Device) -> Result<bool> {
    let devices = comm.all_gather(&(device.uuid()?, std::env::var("NCCL_HOSTID").ok()))?;
    Ok(devices.iter().collect::<HashSet<_>>().len() == devices.len())
}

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
