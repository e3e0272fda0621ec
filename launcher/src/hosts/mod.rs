//! The hosts that a job may use, and how its ranks are laid out on them.

mod allocation;
mod layout;
mod parse;
mod range;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub use self::layout::{Demand, Layout, MAX_LOCAL_RANKS, MAX_RANKS, Placement};
use crate::network;

/// The most hosts in one list.
const MAX_HOSTS: usize = 1 << 16;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A list of hosts that cannot be read, or cannot hold the ranks asked for.
#[derive(Debug, thiserror::Error)]
pub enum HostsError {
    /// The file could not be read.
    #[error("cannot read the hostfile {}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// The list is malformed.
    #[error("{place}: {problem}")]
    Malformed {
        /// The file and line, the option or the variable.
        place: String,
        /// What is wrong there.
        problem: String,
    },
    /// The ranks do not fit. The message gives the counts.
    #[error("{0}")]
    Counts(String),
}

/// One node, and what its list says of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// A name or an address. It holds no shell syntax and does not start with `-`.
    pub name: String,
    /// The user to log in as.
    pub user: Option<String>,
    /// The port of its ssh server.
    pub port: Option<u16>,
    /// How many ranks it takes, if the list says.
    pub slots: Option<usize>,
    /// How many it takes when oversubscribed.
    pub max_slots: Option<usize>,
    /// The GPUs to use, by their place among those visible on the node.
    pub gpus: Option<Vec<usize>>,
}

impl Host {
    /// Whether this is the launcher's own machine and user, which needs no ssh.
    pub fn is_local(&self) -> bool {
        if self.user.is_some() || self.port.is_some() {
            return false;
        }
        if let Ok(ip) = self.name.parse::<IpAddr>() {
            return network::is_own(ip);
        }
        let (name, own) = (self.name.to_lowercase(), network::host_name().to_lowercase());
        let is_short_for = |short: &str, long: &str| long.split('.').next() == Some(short);
        name == "localhost" || name == own || is_short_for(&name, &own) || is_short_for(&own, &name)
    }
}

/// Distinct hosts, in the order of their first mention.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts {
    list: Vec<Host>,
    /// Whether the user wrote the list, so that exceeding its slots takes `--oversubscribe`.
    is_binding: bool,
}

impl Hosts {
    /// This machine alone.
    pub fn local() -> Self {
        Self { list: vec![Host { name: network::host_name(), ..Host::default() }], is_binding: false }
    }

    /// Reads a hostfile in the form of Open MPI, DeepSpeed, MPICH, PBS or Slurm.
    pub fn from_file(path: &Path) -> Result<Self, HostsError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|source| HostsError::Unreadable { path: path.into(), source })?;
        let origin = path.display().to_string();
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(malformed(origin, format!("a hostfile may hold at most {} MiB", MAX_FILE_BYTES >> 20)));
        }
        Self::from_text(&String::from_utf8_lossy(&bytes), &origin)
    }

    /// Reads lists such as `a:4,b:4` or `gpu[01-04]`. `origin` names them in errors.
    pub fn from_lists(lists: &[String], origin: &str) -> Result<Self, HostsError> {
        Self::from_lines(lists.iter().map(String::as_str), origin, |_| origin.into())
    }

    fn from_text(text: &str, origin: &str) -> Result<Self, HostsError> {
        let lines = text.lines().flat_map(|line| line.split('\r')).map(|line| line.trim_start_matches('\u{feff}'));
        Self::from_lines(lines, origin, |number| format!("{origin}, line {number}"))
    }

    fn from_lines<'a>(
        lines: impl Iterator<Item = &'a str>,
        origin: &str,
        place: impl Fn(usize) -> String,
    ) -> Result<Self, HostsError> {
        let mut merged = Merged::default();
        for (index, line) in lines.enumerate() {
            parse::line(line, &mut |host| merged.add(host)).map_err(|problem| malformed(place(index + 1), problem))?;
        }
        if merged.list.is_empty() {
            return Err(malformed(origin.into(), "no host is listed".into()));
        }
        Ok(Self { list: merged.list, is_binding: true })
    }

    /// The hosts.
    pub fn list(&self) -> &[Host] {
        &self.list
    }
}

fn malformed(place: String, problem: String) -> HostsError {
    HostsError::Malformed { place, problem }
}

/// Adds up the mentions of each host.
#[derive(Default)]
struct Merged {
    list: Vec<Host>,
    index: HashMap<(String, Option<String>, Option<u16>), usize>,
    mentions: usize,
}

impl Merged {
    fn add(&mut self, host: Host) -> Result<(), String> {
        self.mentions += 1;
        let key = (host.name.to_lowercase(), host.user.clone(), host.port);
        let at = *self.index.entry(key).or_insert(self.list.len());
        if at == MAX_HOSTS || self.mentions > MAX_RANKS {
            return Err(format!("a list may hold at most {MAX_HOSTS} hosts, in {MAX_RANKS} mentions"));
        }
        let Some(known) = self.list.get_mut(at) else {
            self.list.push(host);
            return Ok(());
        };
        known.slots = Some(known.slots.unwrap_or(1) + host.slots.unwrap_or(1));
        known.max_slots =
            known.max_slots.zip(host.max_slots).map(|(a, b)| a + b).or(known.max_slots.or(host.max_slots));
        if let Some(more) = host.gpus {
            let gpus = known.gpus.get_or_insert_default();
            gpus.extend(more);
        }
        parse::check(known)
    }
}
