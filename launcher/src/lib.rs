//! Starts, supervises and logs the ranks of a job.
//!
//! ```text
//! launcher ── standard streams ── node agent ── pipes and PMI-1 ── ranks
//! ```
//!
//! The launcher ([`Job::run`]) owns what belongs to the whole job: the console, the logs, the PMI-1 key-value space
//! and the verdict. An agent ([`run_agent`]) owns the processes of one node, and ends them all when a rank fails or
//! its stream closes. A rank may tell its agent why it fails ([`Reporter`]); any other program works unchanged.

mod agent;
mod error;
mod failure;
mod job;
mod logs;
mod node;
mod output;
mod pmi;
mod process;
mod reporter;
mod supervisor;
mod wire;

pub use agent::{AGENT_SUBCOMMAND, run_agent};
pub use error::Error;
pub use failure::{Cause, Failure, Outcome};
pub use job::{Console, Job, MAX_LOCAL_RANKS, Placement};
pub use reporter::Reporter;
