//! Starts, supervises and logs the ranks of a job.
//!
//! ```text
//! launcher ── standard streams, through ssh or srun ── node agent ── pipes and PMI-1 ── ranks
//! ```
//!
//! The launcher ([`Job::run`]) owns what belongs to the whole job: the console, the logs, the PMI-1 key-value space
//! and the verdict. An agent ([`run_agent`]) owns the processes of one node, and ends them all when a rank fails or
//! its stream closes or falls silent. A rank may tell its agent why it fails and where it is ([`Reporter`]); any other
//! program works unchanged. A rank of another launcher keeps its log itself ([`OwnLog`]).

mod agent;
mod error;
mod failure;
mod hosts;
mod job;
mod logs;
mod network;
mod node;
mod pmi;
mod process;
mod reporter;
mod status;
mod supervisor;
mod wire;

pub use agent::{AGENT_SUBCOMMAND, run_agent};
pub use error::{Error, Fault};
pub use failure::{Cause, Failure, Outcome};
pub use hosts::{Demand, Host, Hosts, HostsError, Layout, MAX_LOCAL_RANKS, MAX_RANKS, Placement};
pub use job::{Console, DEFAULT_NODE_TIMEOUT, Job, Site};
pub use logs::{JobLogs, LogReader, OwnLog, Record, jobs_folder, new_job_id};
pub use reporter::{Reporter, restart_count};
pub use status::{Progress, RankStatus, status_table};
