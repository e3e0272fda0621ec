//! The options that `launch` shares with every command that starts ranks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use rankwise_launcher::{Console, Demand, Hosts, Job, Layout, MAX_LOCAL_RANKS, MAX_RANKS};

use super::exit::Usage;
use super::hosts::HostOptions;

// How many processes to start, and in what surroundings.
#[derive(Args, Clone, Debug)]
pub struct JobOptions {
    /// The number of ranks (also -np) [default: one for each slot]
    #[arg(short = 'n', value_name = "N", help_heading = RANKS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANKS as u64))]
    pub n_ranks: Option<usize>,

    /// The ranks on each host: a number, or one for each of its GPUs
    #[arg(long, value_name = "N|gpu", value_parser = per_node, help_heading = RANKS)]
    per_node: Option<PerNode>,

    /// Allow more ranks than the hosts have slots
    #[arg(long, help_heading = RANKS)]
    oversubscribe: bool,

    #[command(flatten)]
    pub hosts: HostOptions,

    /// The folder for the rank-N.log files [default: a new one under ~/.local/state/rankwise/jobs]
    #[arg(long, value_name = "DIR", help_heading = RANKS)]
    pub log_dir: Option<PathBuf>,

    /// Start the whole job again after a crash, at most this many times
    #[arg(long, value_name = "N", default_value_t, help_heading = RANKS)]
    pub max_restarts: usize,

    /// End the job after this long, with every rank's stacks in its log
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = RANKS)]
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum PerNode {
    Count(usize),
    Gpu,
}

/// The heading of the rank options in `--help`.
pub const RANKS: &str = "Ranks";

impl JobOptions {
    /// Whether the options say where ranks go.
    pub fn chooses_nodes(&self) -> bool {
        self.hosts.names_hosts() || self.per_node.is_some()
    }

    /// The same options, for `n_ranks` ranks unless they say how many themselves.
    pub fn implying(self, n_ranks: Option<usize>) -> Result<Self, Usage> {
        match self.n_ranks.or(n_ranks.filter(|_| self.per_node.is_none())) {
            Some(n_ranks) if n_ranks > MAX_RANKS => Err(Usage(format!("a job has at most {MAX_RANKS} ranks"))),
            n_ranks => Ok(Self { n_ranks, ..self }),
        }
    }

    /// Which ranks run where. Only `--per-node gpu` needs to contact the hosts.
    pub fn lay_out(&self, may_contact: bool) -> anyhow::Result<Layout> {
        let hosts = self.hosts.hosts()?;
        let per_node = match self.per_node {
            Some(PerNode::Count(count)) => Some(vec![count; hosts.list().len()]),
            Some(PerNode::Gpu) => Some(self.hosts.count_gpus(&hosts, may_contact)?),
            None => None,
        };
        let demand = Demand { n_ranks: self.n_ranks, per_node, oversubscribe: self.oversubscribe };
        Ok(hosts.lay_out(&demand).map_err(Usage::from)?)
    }

    /// The layout of a job that is one process, here.
    pub fn one_process() -> anyhow::Result<Layout> {
        Ok(Hosts::local().lay_out(&Demand::default())?)
    }

    /// The job that runs `program`, or else this executable, with these options.
    pub fn job(
        &self,
        program: Option<OsString>,
        args: Vec<OsString>,
        layout: Layout,
        console: Console,
    ) -> Result<Job, Usage> {
        let (site, log_dir) = (self.hosts.site()?, self.log_dir.clone());
        Ok(Job {
            program,
            args,
            layout,
            site,
            log_dir,
            console,
            max_restarts: self.max_restarts,
            timeout: self.timeout,
            drain: None,
        })
    }
}

fn per_node(text: &str) -> Result<PerNode, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_LOCAL_RANKS).contains(count)).map(PerNode::Count);
    count
        .or((text == "gpu").then_some(PerNode::Gpu))
        .ok_or(format!("expected gpu, or a number from 1 to {MAX_LOCAL_RANKS}"))
}

/// Parses the value of an option that is a time.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0.001 to 1e9")
}
