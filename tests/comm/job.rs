//! Runs a test's body on every rank of a job.
//!
//! A rank process is this test binary again, told to run the same test. There the first [`Job::start`] joins the
//! group, runs the body, prints its result and exits. So a test has one body, however many jobs it starts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankwise::comm::{CommError, HostComm, HostGroupId, JoinOptions, Transport, join};
use serde::{Deserialize, Serialize};

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(120);
const SETTINGS: &str = "COMM_TEST_JOB";
const MARK: &str = "rank-result ";

pub const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";
pub const HYDRA: &str = "mpiexec.mpich";
const UNSHARE: &str = "unshare --map-root-user --net --pid --mount-proc --kill-child";

pub fn command_of(words: &str) -> Command {
    let mut words = words.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub type Outcome = Result<(), CommError>;
pub type Body = fn(HostComm) -> Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Start {
    /// One process per rank, with torchrun's variables, dealt in turn to this many nodes.
    Nodes(usize),
    /// The same with the variables of an `srun` step.
    Srun,
    Mpirun,
    Hydra,
    Ours,
    /// The first half of the ranks in one network namespace and the rest in another: see `two_nodes.sh`.
    Namespaces,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    pub transport: Transport,
    pub start: Start,
    pub n_ranks: usize,
    pub timeout: Duration,
}

impl Job {
    pub fn new(transport: Transport, n_ranks: usize) -> Self {
        let start = if transport == Transport::Mpi { Start::linked_mpi() } else { Start::Nodes(1) };
        Self { transport, start, n_ranks, timeout: HANG }
    }

    pub fn on_nodes(n_ranks: usize, nodes: usize) -> Self {
        Self { start: Start::Nodes(nodes), ..Self::new(Transport::Auto, n_ranks) }
    }

    pub fn in_namespaces(n_ranks: usize) -> Self {
        assert!(
            std::env::var_os(SETTINGS).is_some() || command_of(UNSHARE).arg("true").status().is_ok_and(|s| s.success()),
            "this test needs namespaces, but `{UNSHARE} true` fails here; allow unprivileged user namespaces, \
             run a container with --privileged, or leave it out with `-- --skip namespaces`"
        );
        Self { start: Start::Namespaces, ..Self::new(Transport::Auto, n_ranks) }
    }

    /// A job on each transport that makes processes and needs no starter, and one across two nodes.
    pub fn of_processes(n_ranks: usize) -> Vec<Self> {
        vec![Self::new(Transport::Shm, n_ranks), Self::new(Transport::Tcp, n_ranks), Self::on_nodes(n_ranks, 2)]
    }

    /// Those, and one of threads.
    pub fn of_each_kind(n_ranks: usize) -> Vec<Self> {
        [Self::of_processes(n_ranks), vec![Self::new(Transport::Thread, n_ranks)]].concat()
    }

    /// Those, and one on MPI if this build has it.
    pub fn of_all_transports(n_ranks: usize) -> Vec<Self> {
        let mpi = cfg!(feature = "mpi").then(|| Self::new(Transport::Mpi, n_ranks));
        Self::of_each_kind(n_ranks).into_iter().chain(mpi).collect()
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Every rank's result.
    pub fn run(self, body: Body) -> Vec<Outcome> {
        self.start(body).results(0..self.n_ranks)
    }

    pub fn passes(self, body: Body) {
        let mut running = self.start(body);
        assert_eq!(running.results(0..self.n_ranks), vec![Ok(()); self.n_ranks], "{self:?}");
        assert!(running.succeeds(), "{self:?}");
    }

    pub fn start(self, body: Body) -> Running {
        be_a_rank_if_started(body);
        let (sender, results) = channel();
        let mut running = Running { job: self, results, children: Vec::new(), folder: tempfile::tempdir().unwrap() };
        if self.transport == Transport::Thread {
            self.start_threads(body, &sender);
            return running;
        }
        for mut command in self.commands() {
            command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
            command.env(SETTINGS, serde_json::to_string(&self).unwrap()).env("TMPDIR", running.folder.path());
            command.env("XDG_STATE_HOME", running.folder.path()).stdin(Stdio::null()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test"));
            let (lines, sender) = (BufReader::new(child.stdout.take().unwrap()).lines(), sender.clone());
            std::thread::spawn(move || {
                for line in lines.map_while(Result::ok) {
                    if let Some((_, result)) = line.split_once(MARK) {
                        let _ = sender.send(serde_json::from_str(result).unwrap());
                    }
                }
            });
            running.children.push(child);
        }
        running
    }

    fn start_threads(self, body: Body, sender: &Sender<(usize, Outcome)>) {
        let mut first = HostGroupId::new("thread").unwrap();
        first.initialize().unwrap();
        for rank in 0..self.n_ranks {
            let mut id = HostGroupId::new("thread").unwrap().with_timeout(self.timeout);
            id.import(&first.export().unwrap()).unwrap();
            let sender = sender.clone();
            std::thread::spawn(move || {
                sender.send((rank, id.create_communicator(self.n_ranks, rank, 0).and_then(body)))
            });
        }
    }

    fn commands(self) -> Vec<Command> {
        let (this, n) = (std::env::current_exe().unwrap(), self.n_ranks);
        let with = |variables: &[(&str, usize)]| {
            let mut command = Command::new(&this);
            command.envs(variables.iter().map(|(name, value)| (name, value.to_string())));
            command
        };
        let under = |starter: &str| {
            let mut command = command_of(starter);
            command.args(["-n", &n.to_string()]).arg(&this);
            vec![command]
        };
        let torchrun = |rank, nodes: usize| {
            let place = [("RANK", rank), ("GROUP_RANK", rank % nodes), ("LOCAL_WORLD_SIZE", n.div_ceil(nodes))];
            with(&[&place[..], &[("WORLD_SIZE", n), ("TORCHELASTIC_RUN_ID", 0)]].concat())
        };
        let srun = |rank| with(&[("SLURM_PROCID", rank), ("SLURM_STEP_NUM_TASKS", n), ("SLURM_STEP_ID", 0)]);
        match self.start {
            Start::Nodes(nodes) => (0..n).map(|rank| torchrun(rank, nodes)).collect(),
            Start::Srun => (0..n).map(srun).collect(),
            Start::Mpirun => under(&format!("{MPIRUN} --mca orte_allowed_exit_without_sync 1")),
            Start::Hydra => under(&format!("{HYDRA} -disable-auto-cleanup")),
            Start::Ours => {
                let mut command = Command::new(env!("CARGO_BIN_EXE_rankwise"));
                command.args(["launch", "-n", &n.to_string(), "--"]).arg(&this);
                vec![command]
            }
            Start::Namespaces => {
                let mut command = command_of(UNSHARE);
                command.args(["sh", "-ec", include_str!("two_nodes.sh"), "sh", &n.to_string()]).arg(&this);
                vec![command]
            }
        }
    }
}

impl Start {
    /// The starter that belongs to the MPI library in this binary.
    pub fn linked_mpi() -> Self {
        #[cfg(feature = "mpi")]
        if !mpi::environment::library_version().unwrap().contains("Open MPI") {
            return Self::Hydra;
        }
        Self::Mpirun
    }
}

/// Forms another world of the same processes, from an exported id.
pub fn regroup(
    old: HostComm,
    transport: Transport,
    timeout: Duration,
    node_rank: usize,
) -> Result<HostComm, CommError> {
    let mut id = HostGroupId::for_transport(transport)?.with_timeout(timeout);
    if std::env::var_os("IN_NAMESPACE").is_none() {
        id = id.on_one_node();
    }
    let mut exported = if old.rank() == 0 { id.initialize().and_then(|()| id.export())? } else { String::new() };
    old.broadcast(&mut exported, 0)?;
    id.import(&exported)?;
    id.create_communicator(old.n_ranks(), old.rank(), node_rank)
}

fn be_a_rank_if_started(body: Body) {
    let Ok(settings) = std::env::var(SETTINGS) else { return };
    let Job { transport, timeout, .. } = serde_json::from_str(&settings).unwrap();
    let rank = rankwise::comm::Starter::detect().unwrap().unwrap().rank;
    let node_rank = std::env::var("GROUP_RANK").map_or(0, |node| node.parse().unwrap());
    let comm = join(&JoinOptions { transport, timeout: HANG, ..JoinOptions::default() }).map(|j| j.unwrap().comm);
    // A short timeout applies only once all processes are up, however slowly they start.
    let comm = if timeout < HANG { comm.and_then(|comm| regroup(comm, transport, timeout, node_rank)) } else { comm };
    let outcome = comm.and_then(body);
    println!("\n{MARK}{}", serde_json::to_string(&(rank, outcome)).unwrap());
    std::process::exit(0);
}

/// A job's processes, which end with it.
pub struct Running {
    job: Job,
    results: Receiver<(usize, Outcome)>,
    children: Vec<Child>,
    folder: tempfile::TempDir,
}

impl Running {
    /// Waits for the results of these ranks.
    pub fn results(&mut self, ranks: impl IntoIterator<Item = usize>) -> Vec<Outcome> {
        let mut all = vec![None; self.job.n_ranks];
        let mut result_of = |rank: usize| {
            while all[rank].is_none() {
                let next = self.results.recv_timeout(HANG);
                let (from, outcome) = next.unwrap_or_else(|_| panic!("no result from rank {rank} of {:?}", self.job));
                all[from] = Some(outcome);
            }
            all[rank].clone().unwrap()
        };
        ranks.into_iter().map(&mut result_of).collect()
    }

    /// Waits for the processes, and returns the status of the first that failed.
    pub fn failure(&mut self) -> Option<ExitStatus> {
        self.children.iter_mut().map(|child| exit_of(child, HANG).expect("a hung job")).find(|status| !status.success())
    }

    /// Waits for the processes, and says whether all exited with 0 and left no group file.
    fn succeeds(&mut self) -> bool {
        let succeeded = self.failure().is_none();
        let is_group_file = |entry: std::fs::DirEntry| entry.path().extension().is_some_and(|end| end == "group");
        succeeded && !self.folder.path().read_dir().unwrap().flatten().any(is_group_file)
    }
}

fn exit_of(child: &mut Child, limit: Duration) -> Option<ExitStatus> {
    let started = Instant::now();
    while child.try_wait().unwrap().is_none() && started.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(2));
    }
    child.try_wait().unwrap()
}

impl Drop for Running {
    fn drop(&mut self) {
        let (is_starter, grace) =
            (matches!(self.job.start, Start::Mpirun | Start::Hydra | Start::Ours), Duration::from_secs(5));
        for child in &mut self.children {
            // A starter has to be asked, so that it ends its ranks. Open MPI's can hang if asked while it exits.
            if is_starter && exit_of(child, grace).is_none() {
                let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
                exit_of(child, grace);
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
