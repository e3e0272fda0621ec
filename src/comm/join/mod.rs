//! Joining the job that this process was started in, whatever started it.

mod file;
mod pmi;
mod starter;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use file::GroupFile;
pub use starter::{Starter, StarterKind};

use super::error::{CommError, Result};
use super::wait::NAP;
use super::{DEFAULT_TIMEOUT, HostComm, HostGroupId, Transport, mpi};

/// How to [`join`].
#[derive(Clone, Debug)]
pub struct JoinOptions {
    /// What carries the data.
    pub transport: Transport,
    /// How long a rank may keep others waiting.
    pub timeout: Duration,
    /// The only network interface to listen on, such as `eth0`.
    pub interface: Option<String>,
    /// Where rank 0 leaves the group's id under Open MPI, torchrun or Slurm, if the nodes don't share a home.
    pub group_file: Option<PathBuf>,
}

impl Default for JoinOptions {
    fn default() -> Self {
        Self { transport: Transport::Auto, timeout: DEFAULT_TIMEOUT, interface: None, group_file: None }
    }
}

impl JoinOptions {
    /// An empty id with these options, for a further group, whose ranks may all be known to be `on_one_node`.
    pub fn group_id(&self, on_one_node: bool) -> Result<HostGroupId> {
        let mut id = HostGroupId::for_transport(self.transport)?.with_timeout(self.timeout);
        if let Some(name) = &self.interface {
            id = id.with_interface(name);
        }
        Ok(if on_one_node { id.on_one_node() } else { id })
    }
}

/// This process's place in its job.
#[derive(Clone, Debug)]
pub struct Joined {
    /// The group of all ranks.
    pub comm: HostComm,
    /// This rank's place among those on its node.
    pub local_rank: usize,
    /// The number of ranks on its node.
    pub local_size: usize,
    /// What started the job.
    pub starter: StarterKind,
}

/// Forms the group of all ranks of the job, or returns `None` if this process was not started as a rank.
///
/// A process can join its job once. [`HostComm::split`] makes further groups.
pub fn join(options: &JoinOptions) -> Result<Option<Joined>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let Some(starter) = Starter::detect()? else { return Ok(None) };
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(CommError::Invalid("this process has already joined its job".into()));
    }
    let comm = match options.transport {
        Transport::Mpi => join_by(options, &starter, |id| mpi::share(starter.n_ranks, starter.rank, id))?,
        _ if starter.n_ranks == 1 => HostComm::try_threads(1, options.timeout)?.remove(0),
        Transport::Thread => {
            let message = format!("--comm thread needs one process, but this is one of {}", starter.n_ranks);
            return Err(CommError::Invalid(message));
        }
        _ => match starter.pmi_fd {
            Some(fd) => join_by(options, &starter, |id| pmi::share(fd, id, options.timeout))?,
            None => join_by_file(options, &starter)?,
        },
    };
    let machines = comm.machines();
    let here = |ranks: &[usize]| ranks.iter().filter(|&&machine| machine == machines[comm.rank()]).count();
    let (local_rank, local_size) = (here(&machines[..comm.rank()]), here(&machines));
    tracing::debug!("joined as rank {} of {} under {:?}", starter.rank, starter.n_ranks, starter.kind);
    Ok(Some(Joined { comm, local_rank, local_size, starter: starter.kind }))
}

/// The id, initialized and with its export on rank 0.
fn new_id(options: &JoinOptions, starter: &Starter) -> Result<(HostGroupId, Option<String>)> {
    let mut id = options.group_id(starter.is_local)?;
    let exported = (starter.rank == 0).then(|| id.initialize().and_then(|()| id.export())).transpose()?;
    Ok((id, exported))
}

/// `share` takes the id on rank 0, and returns it on all ranks.
fn join_by(
    options: &JoinOptions,
    starter: &Starter,
    share: impl FnOnce(Option<String>) -> Result<String>,
) -> Result<HostComm> {
    let (mut id, exported) = new_id(options, starter)?;
    id.import(&share(exported)?)?;
    id.create_communicator(starter.n_ranks, starter.rank, starter.node_rank)
}

fn join_by_file(options: &JoinOptions, starter: &Starter) -> Result<HostComm> {
    let &Starter { n_ranks, rank, node_rank, .. } = starter;
    let file = GroupFile::new(starter, options.group_file.as_deref())?;
    let (mut id, exported) = new_id(options, starter)?;
    if let Some(exported) = exported {
        let _published = file.write(&exported)?;
        return id.create_communicator(n_ranks, rank, node_rank);
    }
    let (started, mut unreachable) = (Instant::now(), None);
    while started.elapsed() < options.timeout {
        if let Some(exported) = file.read()? {
            id.import(&exported)?;
            match id.approach(n_ranks, rank) {
                // The file may be left from a job that was killed, and about to be replaced.
                Err(error @ CommError::System(_)) => unreachable = Some(error),
                entrant => return id.enter(entrant?, node_rank),
            }
        }
        std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_micros(500), 10 * NAP));
    }
    Err(unreachable.unwrap_or_else(|| {
        CommError::System(format!(
            "rank 0 has not written {} in {:?}; if the nodes don't share that folder, name one that they do with \
             --group-file",
            file.path.display(),
            options.timeout
        ))
    }))
}
