//! The options that choose a job's hosts and say how to reach them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use rankwise::comm::Starter;
use rankwise_launcher::{DEFAULT_NODE_TIMEOUT, Host, Hosts, Site};

use super::doctor;
use super::exit::Usage;
use super::job::{RANKS, seconds};

// Where a job runs.
#[derive(Args, Clone, Debug)]
pub struct HostOptions {
    /// A file of hosts, as for Open MPI, MPICH, PBS or DeepSpeed [default: the allocation's hosts, or this one]
    #[arg(long, visible_alias = "machinefile", value_name = "FILE", help_heading = RANKS)]
    hostfile: Option<PathBuf>,

    /// Hosts with their slots, such as a:4,b:4 or gpu[01-04]
    #[arg(long, alias = "host", value_name = "LIST", conflicts_with = "hostfile", help_heading = RANKS)]
    hosts: Vec<String>,

    /// Set a variable in every rank, to VALUE or else to its value here
    #[arg(short = 'x', value_name = "VAR[=VALUE]", help_heading = RANKS)]
    #[arg(value_parser = OsStringValueParser::new().try_map(variable))]
    pub variables: Vec<(OsString, Option<OsString>)>,

    /// The command that reaches other hosts, such as "ssh -i key" [default: ssh, or srun in a Slurm allocation]
    #[arg(long, value_name = "COMMAND", env = "RANKWISE_SSH", hide_env_values = true, help_heading = RANKS)]
    ssh: Option<String>,

    /// The network interface between the nodes, such as eth0 [default: whichever leads to the others]
    #[arg(long, value_name = "NAME", env = "RANKWISE_INTERFACE", help_heading = RANKS)]
    pub interface: Option<String>,

    /// How long another node may be silent before it counts as lost [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = RANKS)]
    node_timeout: Option<Duration>,
}

impl HostOptions {
    /// Whether the user has named hosts.
    pub fn names_hosts(&self) -> bool {
        self.hostfile.is_some() || !self.hosts.is_empty()
    }

    /// The hosts that the user has named, or else those of the allocation, or else this one.
    pub fn hosts(&self) -> anyhow::Result<Hosts> {
        Ok(match &self.hostfile {
            Some(path) => Hosts::from_file(path).map_err(Usage::from)?,
            None if self.names_hosts() => Hosts::from_lists(&self.hosts, "--hosts").map_err(Usage::from)?,
            // A process that is itself a rank has been given its node, and not the allocation.
            None if Starter::detect().is_ok_and(|starter| starter.is_some()) => Hosts::local(),
            None => Hosts::of_allocation()?.unwrap_or_else(Hosts::local),
        })
    }

    pub fn site(&self) -> Result<Site, Usage> {
        let ssh = shlex::split(self.ssh.as_deref().unwrap_or_default());
        Ok(Site {
            ssh: ssh.ok_or_else(|| Usage("--ssh has a quote that is not closed".into()))?,
            interface: self.interface.clone(),
            env: self.variables.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))).collect(),
            node_timeout: self.node_timeout.unwrap_or(DEFAULT_NODE_TIMEOUT),
        })
    }

    /// The number of GPUs on each host: those that its line lists, or else those that it says it has.
    pub fn count_gpus(&self, hosts: &Hosts, may_contact: bool) -> anyhow::Result<Vec<usize>> {
        let listed = |host: &Host| if host.slots == Some(0) { Some(0) } else { host.gpus.as_ref().map(Vec::len) };
        let unknown: Vec<_> = hosts.list().iter().filter(|host| listed(host).is_none()).cloned().collect();
        if let Some(Host { name, .. }) = unknown.iter().find(|host| !may_contact && !host.is_local()) {
            let message = format!("--dry-run contacts no host, so it cannot count {name}'s GPUs: give --per-node N");
            return Err(Usage(message).into());
        }
        let mut answers = self.site()?.survey(&unknown, &doctor::COUNT_GPUS).into_iter();
        let count = |host: &Host| {
            listed(host).map(Ok).unwrap_or_else(|| {
                let count = answers.next().expect("each was asked")?.trim().parse().ok().filter(|&count| count > 0);
                count.with_context(|| format!("--per-node gpu finds no GPU on {}: see `rankwise doctor`", host.name))
            })
        };
        hosts.list().iter().map(count).collect()
    }
}

/// The name and value that `-x` stands for. A bare name that is not set has none.
fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("expected VAR or VAR=VALUE")?;
    Ok((name.into(), parts.next().map(Into::into).or_else(|| std::env::var_os(name))))
}
