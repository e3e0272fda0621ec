//! The id by which ranks find each other.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::call::Call;
use super::error::{CommError, Result};
use super::net::{Address, Entrant, Listeners, Reach, Secret};
use super::{DEFAULT_TIMEOUT, HostComm, mpi, value};
use crate::sync::lock;

/// Starts an exported id. Raise the last number with any change to what ranks exchange.
const VERSION: &str = concat!("rankwise-", env!("CARGO_PKG_VERSION"), "-4");

/// What carries a group's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Transport {
    /// Shared memory within a node, and TCP between one leader per node.
    #[default]
    Auto,
    /// The ranks are threads of one process.
    Thread,
    /// Shared memory, on one node.
    Shm,
    /// TCP between all ranks, even on one node.
    Tcp,
    /// MPI: between all ranks on one node, and otherwise between one leader per node.
    Mpi,
}

impl FromStr for Transport {
    type Err = CommError;

    fn from_str(name: &str) -> Result<Self> {
        clap::ValueEnum::from_str(name, false).map_err(|_| {
            CommError::Invalid(format!("there is no transport {name:?}; choose auto, thread, shm, tcp or mpi"))
        })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What an exported id holds.
#[derive(Serialize, Deserialize)]
enum Ticket {
    Threads(u128),
    Processes { transport: Transport, secret: Secret, first: Address },
}

/// The communicators of a group of threads that have yet to be collected. Empty until the first rank comes.
type Unclaimed = Mutex<Vec<Option<HostComm>>>;

/// The groups of threads that can be imported in this process.
static THREAD_GROUPS: Mutex<BTreeMap<u128, Arc<Unclaimed>>> = Mutex::new(BTreeMap::new());

/// Whether a rank may still come. Threads don't wait for each other to join, so the first may have dropped its id.
fn is_open(group: &Arc<Unclaimed>) -> bool {
    Arc::strong_count(group) > 1 || lock(group).iter().flatten().any(|comm| comm.check().is_ok())
}

/// The id of a group that is being formed.
///
/// Rank 0 [initializes](Self::initialize) and [exports](Self::export) it, the others [import](Self::import) it, and
/// all [create a communicator](Self::create_communicator). [`join`](super::join) does that under a starter.
///
/// ```
/// use rankwise::comm::{CommError, HostGroupId, RedOp};
///
/// let mut id = HostGroupId::new("thread")?;
/// id.initialize()?;
/// let exported = id.export()?;
/// let other = std::thread::spawn(move || {
///     let mut id = HostGroupId::new("thread")?;
///     id.import(&exported)?;
///     id.create_communicator(2, 1, 0)?.all_reduce(&mut [4], RedOp::Sum)
/// });
/// let mut sum = [3];
/// id.create_communicator(2, 0, 0)?.all_reduce(&mut sum, RedOp::Sum)?;
/// assert_eq!(sum, [7]);
/// # other.join().unwrap()?;
/// # Ok::<(), CommError>(())
/// ```
pub struct HostGroupId {
    transport: Transport,
    timeout: Duration,
    interface: Option<String>,
    /// Whether all ranks are known to be on this node, so that nothing needs to listen on a network.
    is_local: bool,
    ticket: Option<Ticket>,
    /// On rank 0, until its communicator takes them.
    listeners: Mutex<Option<Listeners>>,
    threads: Option<Arc<Unclaimed>>,
}

impl HostGroupId {
    /// An empty id for the backend `auto`, `thread`, `shm`, `tcp` or `mpi`.
    pub fn new(backend: &str) -> Result<Self> {
        Self::for_transport(backend.parse()?)
    }

    /// An empty id. It fails for MPI in a build without the `mpi` feature.
    pub fn for_transport(transport: Transport) -> Result<Self> {
        if transport == Transport::Mpi {
            mpi::require()?;
        }
        let (timeout, listeners) = (DEFAULT_TIMEOUT, Mutex::new(None));
        Ok(Self { transport, timeout, interface: None, is_local: false, ticket: None, listeners, threads: None })
    }

    /// Sets how long a rank may keep this one waiting, at least 10 ms. The default is [`DEFAULT_TIMEOUT`].
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.clamp(Duration::from_millis(10), Duration::from_secs(i32::MAX as u64));
        self
    }

    /// Listens only on this network interface, such as `eth0`, instead of on all.
    pub fn with_interface(mut self, name: impl Into<String>) -> Self {
        self.interface = Some(name.into());
        self
    }

    /// Promises that all ranks are on this node, so that no port is opened to the network.
    pub fn on_one_node(mut self) -> Self {
        self.is_local = true;
        self
    }

    /// Makes this the id of a new group, with a new secret. Rank 0 calls it.
    pub fn initialize(&mut self) -> Result<()> {
        if self.transport == Transport::Thread {
            let (key, mut groups) = (rand::random(), lock(&THREAD_GROUPS));
            groups.retain(|_, group| is_open(group));
            groups.insert(key, self.threads.insert(Arc::default()).clone());
            self.ticket = Some(Ticket::Threads(key));
            return Ok(());
        }
        let listeners = Listeners::bind(match (self.transport, &self.interface) {
            (Transport::Shm, _) => Reach::None,
            (_, Some(name)) => Reach::Interface(name),
            (Transport::Tcp, None) if self.is_local => Reach::Interface("lo"),
            (_, None) if self.is_local => Reach::None,
            (_, None) => Reach::All,
        })?;
        let first = listeners.address.clone();
        self.ticket = Some(Ticket::Processes { transport: self.transport, secret: Secret::random(), first });
        self.listeners = Mutex::new(Some(listeners));
        Ok(())
    }

    fn ticket(&self) -> Result<&Ticket> {
        self.ticket.as_ref().ok_or_else(|| CommError::Invalid("initialize or import the group's id first".into()))
    }

    /// The id as one word of under 1,024 characters. It holds the secret: keep it out of logs and command lines.
    pub fn export(&self) -> Result<String> {
        Ok(format!("{VERSION}:{}", hex::encode(value::encode(self.ticket()?)?)))
    }

    /// Makes this the id that rank 0 exported, which must be of the same backend and version.
    pub fn import(&mut self, exported: &str) -> Result<()> {
        let damaged = || CommError::Invalid("that is not an exported group id, or not all of one".into());
        let (version, body) = exported.trim().split_once(':').ok_or_else(damaged)?;
        if version != VERSION {
            let message = format!("rank 0 runs {version:.40} but this rank runs {VERSION}; use one build everywhere");
            return Err(if version.starts_with("rankwise-") { CommError::Mismatch(message) } else { damaged() });
        }
        let ticket = hex::decode(body).ok().and_then(|bytes| value::decode(&bytes).ok()).ok_or_else(damaged)?;
        let theirs = if let Ticket::Processes { transport, .. } = ticket { transport } else { Transport::Thread };
        if theirs != self.transport {
            let ours = self.transport;
            return Err(CommError::Mismatch(format!("rank 0 uses the transport {theirs} but this rank uses {ours}")));
        }
        if let Ticket::Threads(key) = &ticket {
            let elsewhere = || CommError::Invalid("that group of threads is of another process, or has ended".into());
            self.threads = Some(lock(&THREAD_GROUPS).get(key).cloned().ok_or_else(elsewhere)?);
        }
        self.ticket = Some(ticket);
        Ok(())
    }

    /// Initializes the id on rank `root` of an existing group, and imports it on all its ranks. *Collective.*
    pub fn share(&mut self, over: &HostComm, root: usize) -> Result<()> {
        let mut exported = String::new();
        if over.rank() == root {
            self.initialize()?;
            exported = self.export()?;
        }
        over.broadcast(&mut exported, root)?;
        self.import(&exported)
    }

    /// Joins as `rank` of `n_ranks`. Processes return once all have joined; threads may share one id, and don't wait.
    ///
    /// Ranks are on one node if they have the same `node_rank`, kernel and network namespace. So it is safe to pass 0
    /// everywhere.
    pub fn create_communicator(&self, n_ranks: usize, rank: usize, node_rank: usize) -> Result<HostComm> {
        if rank >= n_ranks || n_ranks > Call::MAX_RANKS {
            return Err(CommError::Invalid(format!("there can't be a rank {rank} in a group of {n_ranks}")));
        }
        match &self.threads {
            Some(unclaimed) => self.claim(&mut lock(unclaimed), n_ranks, rank),
            None => self.approach(n_ranks, rank).and_then(|entrant| self.enter(entrant, node_rank)),
        }
    }

    fn claim(&self, unclaimed: &mut Vec<Option<HostComm>>, n_ranks: usize, rank: usize) -> Result<HostComm> {
        if unclaimed.is_empty() {
            unclaimed.extend(HostComm::try_threads(n_ranks, self.timeout)?.into_iter().map(Some));
        }
        if unclaimed.len() != n_ranks {
            let others = unclaimed.len();
            return Err(CommError::Mismatch(format!("rank {rank} expects {n_ranks} ranks but others expect {others}")));
        }
        unclaimed[rank].take().ok_or_else(|| CommError::Mismatch(format!("two threads joined as rank {rank}")))
    }

    /// The first half of joining as a process. Its failure leaves the group untouched.
    pub(super) fn approach(&self, n_ranks: usize, rank: usize) -> Result<Entrant> {
        let Ticket::Processes { secret, first, .. } = self.ticket()? else { unreachable!("threads claim their place") };
        // This waits for all ranks, so it comes before any of them waits for rank 0 to answer.
        let network = (self.transport == Transport::Mpi).then(|| mpi::network(n_ranks, rank)).transpose()?;
        let listeners = match &self.interface {
            _ if rank == 0 => lock(&self.listeners).take().ok_or_else(|| {
                CommError::Invalid("rank 0 must use the id that it initialized, and only once".into())
            })?,
            _ if !first.has_tcp() => Listeners::bind(Reach::None)?,
            Some(name) => Listeners::bind(Reach::Interface(name))?,
            None => Listeners::bind(if first.is_loopback_only() { Reach::Interface("lo") } else { Reach::All })?,
        };
        let mut entrant = Entrant::new(secret.clone(), listeners, rank, n_ranks, self.timeout, network);
        if rank > 0 {
            entrant.reach(first)?;
        }
        Ok(entrant)
    }

    pub(super) fn enter(&self, entrant: Entrant, node_rank: usize) -> Result<HostComm> {
        let comm = HostComm::of_world(entrant.enter(self.transport, node_rank)?)?;
        // Until all have come this far, a rank may still need its leader's memory.
        comm.sync(false)?;
        Ok(comm)
    }
}

impl fmt::Debug for HostGroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostGroupId").field("transport", &self.transport).finish_non_exhaustive()
    }
}
