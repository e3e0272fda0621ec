//! Device collectives over peer memory, for the ranks of one machine.

mod inboxes;
mod trial;

use rankwise_kernels::cuda::{CudaError, DevicePtr, Stream};
use rankwise_kernels::decoder::{RmsNorm, RowKernels};
use rankwise_kernels::peer::{Exchange, Shape};

use self::inboxes::{Address, Inbox};
use self::trial::Trial;
use super::group::Place;
use super::nccl::Nccl;
use super::watcher::Watcher;
use super::{DeviceCollectives, Messages, Terms};
use crate::backend::{BackendError, Result};
use crate::comm::HostComm;

/// The part of the group's timeout that a kernel waits. It knows whom it waits for, so it is to speak before the host.
const PATIENCE: f64 = 0.9;

/// A result, or why peer memory cannot be used.
type Verdict<T> = std::result::Result<T, String>;

/// One rank's collectives over peer memory.
pub(super) struct Peers {
    // Fields drop in order. Unmapping and freeing wait for the kernels that the first two can end.
    watcher: Option<Watcher>,
    nccl: Option<Nccl>,
    inboxes: Vec<Inbox>,
    exchange: Exchange,
    hidden: usize,
    /// Whether any rank shares its GPU with another thread of its process.
    is_crowded: bool,
    comm: HostComm,
}

impl Peers {
    /// Maps the inboxes of `comm`'s ranks, which are at `places` among those of the `job`, and tests the path. All
    /// ranks reach the same verdict. *Collective.*
    pub fn join(
        comm: &HostComm,
        stream: &Stream,
        Messages { hidden, dtype, .. }: Messages,
        places: &[Place],
        job: &[Place],
    ) -> Result<Verdict<Self>> {
        let machines = comm.machines();
        if machines.iter().any(|machine| *machine != machines[0]) {
            return Ok(Err("the tensor group spans several nodes".into()));
        }
        let (mine, device) = (&places[comm.rank()], stream.device());
        let crowd = |place: &Place| job.iter().filter(|it| (it.process, it.gpu) == (place.process, place.gpu)).count();
        let (shape, patience) = (Shape { ranks: places.len(), hidden, dtype }, comm.timeout().mul_f64(PATIENCE));
        let prepare = || -> Result<_> {
            inboxes::check_links(device, places)?;
            let exchange = Exchange::new(stream, shape, comm.rank(), crowd(mine), patience)?;
            let address = Address::of(exchange.inbox(), places.iter().any(|it| it.process != mine.process))?;
            Ok((exchange, address, Trial::new(stream, comm.rank(), shape)?))
        };
        let (mut exchange, address, trial) = match agree(comm, prepare())? {
            Ok(prepared) => prepared,
            Err(why) => return Ok(Err(why)),
        };

        let (addresses, blocks): (Vec<_>, Vec<_>) = comm.all_gather(&(address, exchange.blocks()))?.into_iter().unzip();
        let open = |(address, place): (Address, &Place)| address.open(device, place.process == mine.process);
        let inboxes: Vec<_> = match agree(comm, addresses.into_iter().zip(places).map(open).collect())? {
            Ok(inboxes) => inboxes,
            Err(why) => return Ok(Err(why)),
        };
        let blocks = blocks.into_iter().fold(usize::MAX, usize::min);
        // SAFETY: the ranks have one shape, and `Self` holds the mappings until its kernels have ended.
        unsafe { exchange.connect(&Vec::from_iter(inboxes.iter().map(Inbox::ptr)), blocks) };

        let is_crowded = places.iter().any(|place| crowd(place) > 1);
        let mut peers = Self { watcher: None, nccl: None, inboxes, exchange, hidden, is_crowded, comm: comm.clone() };
        let verdict = agree(comm, trial.run(&peers, stream))?;
        Ok(verdict.map(|()| {
            let (watched, ended) = (peers.exchange.signals().clone(), peers.exchange.signals().clone());
            let ranks = Vec::from_iter(places.iter().map(|place| place.rank));
            let fault = move || {
                let late = ranks.get(watched.late_rank()?)?;
                Some(format!(
                    "rank {late} has sent nothing from its GPU for {patience:?}; if it is only slow, raise --comm-timeout"
                ))
            };
            peers.watcher = Some(Watcher::start(comm, fault, move || ended.give_up()));
            peers
        }))
    }

    /// Without NCCL, a long message passes in pieces.
    pub fn leave_long_messages_to(&mut self, nccl: Nccl) {
        self.nccl = Some(nccl);
    }

    pub fn describe(&self) -> String {
        let is_ipc = self.inboxes.iter().any(|inbox| matches!(inbox, Inbox::Imported(_)));
        let peers = format!("peer memory ({})", if is_ipc { "CUDA IPC" } else { "direct pointers" });
        let Some(nccl) = &self.nccl else { return peers };
        format!("{peers} up to {} tokens, and then {}", self.exchange.capacity() / self.hidden, nccl.describe())
    }

    fn nccl_for(&self, words: usize) -> Option<&Nccl> {
        self.nccl.as_ref().filter(|_| words > self.exchange.capacity())
    }

    /// Threads on one GPU launch between two barriers. Loading a module or allocating may wait for all of the GPU's
    /// kernels, as cuBLASLt does unasked, and would wait for ever for one whose partner is yet to be launched.
    fn together(&self, launch: impl FnOnce() -> std::result::Result<(), CudaError>) -> Result<()> {
        let meet = || if self.is_crowded { self.comm.sync(false) } else { Ok(()) };
        meet()?;
        launch()?;
        Ok(meet()?)
    }
}

/// This rank's result if every rank has one, or else the first rank's reason. *Collective.*
fn agree<T>(comm: &HostComm, mine: Result<T>) -> Result<Verdict<T>> {
    let mine = mine.map_err(|error| format!("on rank {}, {error}", comm.world_rank()));
    let reasons = comm.all_gather(&mine.as_ref().err().cloned())?;
    Ok(reasons.into_iter().flatten().next().map_or(mine, Err))
}

impl DeviceCollectives for Peers {
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    fn n_ranks(&self) -> usize {
        self.comm.n_ranks()
    }

    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()> {
        if !(bytes | all.address() as usize).is_multiple_of(4) {
            return Err(BackendError::Unsupported("peer memory gathers only whole words".into()));
        }
        // SAFETY: the caller vouches for the size.
        unsafe {
            match self.nccl_for(bytes / 4) {
                Some(nccl) => nccl.all_gather(stream, all, bytes),
                None => self.together(|| self.exchange.gather(stream, all.cast(), bytes / 4)),
            }
        }
    }

    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        assert!(len.is_multiple_of(self.hidden), "a sum of part of a row");
        let no_norm = RmsNorm { residual: values, weight: DevicePtr::NULL, normed: DevicePtr::NULL, epsilon: 0.0 };
        // SAFETY: the caller vouches for the size.
        unsafe {
            match self.nccl_for(len) {
                Some(nccl) => nccl.sum(stream, values, len),
                None => self.together(|| self.exchange.sum_and_norm(stream, len / self.hidden, false, no_norm)),
            }
        }
    }

    unsafe fn sum_and_norm(&self, stream: &Stream, kernels: &RowKernels, terms: Terms) -> Result<()> {
        assert_eq!(terms.hidden, self.hidden);
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            match self.nccl_for(terms.rows * terms.hidden) {
                Some(nccl) => nccl.sum_and_norm(stream, kernels, terms),
                None => self.together(|| self.exchange.sum_and_norm(stream, terms.rows, terms.dependent, terms.norm)),
            }
        }
    }

    /// A replay would skip a crowd's barriers.
    fn can_capture(&self) -> bool {
        !self.is_crowded
    }

    fn disconnect(&mut self) {
        self.inboxes.retain(|inbox| matches!(inbox, Inbox::Local(_)));
    }
}
