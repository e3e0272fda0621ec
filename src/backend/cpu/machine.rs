//! A rank's fair part of its machine's cores and memory.

use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::backend::{BackendError, Result};

/// Where a rank runs.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Seat {
    /// The kernel's boot id: containers on one machine share its cores and memory.
    machine: String,
    /// The affinity mask.
    cores: Vec<usize>,
    /// The cores that the mask and the cgroup's quota allow.
    parallelism: usize,
    /// The cgroup's namespace and paths.
    cgroup: String,
}

impl Seat {
    pub(super) fn current() -> Self {
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        let cores = match sched_getaffinity(Pid::from_raw(0)) {
            Ok(mask) => (0..CpuSet::count()).filter(|&core| mask.is_set(core) == Ok(true)).collect(),
            // The machine has more cores than a mask holds.
            Err(_) => (0..parallelism).collect(),
        };
        let namespace = fs::read_link("/proc/self/ns/cgroup").unwrap_or_default();
        let cgroup = format!("{}{}", namespace.display(), read("/proc/self/cgroup"));
        Self { machine: read("/proc/sys/kernel/random/boot_id"), cores, parallelism, cgroup }
    }

    /// Those of `group`, which includes this seat, that are on this machine.
    pub(super) fn neighbours<'a>(&'a self, group: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        group.iter().filter(|seat| seat.machine == self.machine)
    }

    /// This rank's threads, when each core and each quota is divided among the ranks that may use it.
    pub(super) fn threads(&self, group: &[Self]) -> usize {
        let users = |core| self.neighbours(group).filter(|seat| seat.cores.binary_search(core).is_ok()).count();
        // The margin keeps thirds from adding up to just under a whole core.
        let cores = (self.cores.iter().map(|core| 1.0 / users(core) as f64).sum::<f64>() + 1e-6) as usize;
        let has_quota = self.parallelism < self.cores.len();
        let quota = self.parallelism / self.neighbours(group).filter(|seat| seat.cgroup == self.cgroup).count();
        if has_quota { cores.min(quota) } else { cores }.max(1)
    }
}

/// Where one version of cgroups keeps its memory accounts.
struct Hierarchy {
    /// Its entry in the controller lists of `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys of `memory.stat` for page cache, which counts as used but is given up on demand.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

impl Hierarchy {
    /// The bytes left under the limit of the cgroup in `folder`, if it has one.
    fn headroom(&self, folder: &Path) -> Option<u64> {
        let number = |file| read(folder.join(file)).trim().parse::<u64>().ok();
        let stat = read(folder.join("memory.stat"));
        let cache = self.cache.iter().filter_map(|key| field(&stat, key)).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cache)))
    }
}

/// The bytes that this process can still use, by the accounts under `root`: the machine's, and those of its cgroups.
pub(super) fn available_memory(root: &Path) -> Result<u64> {
    let unknown = || BackendError::Unsupported("/proc/meminfo does not give MemAvailable; mount /proc".into());
    let mut available = field(&read(root.join("proc/meminfo")), "MemAvailable:").ok_or_else(unknown)? * 1024;
    let memberships = read(root.join("proc/self/cgroup"));
    for (controllers, path) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for hierarchy in HIERARCHIES.iter().filter(|kind| controllers.split(',').any(|name| name == kind.controller)) {
            let folders = Path::new(path).ancestors().map(|cgroup| root.join(hierarchy.mount).join(cgroup));
            available = folders.filter_map(|folder| hierarchy.headroom(&folder)).fold(available, u64::min);
        }
    }
    Ok(available)
}

/// A file's text, or nothing if the system doesn't have it.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number after `key` on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(key)).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn threads(seats: &[(&str, Range<usize>, usize)]) -> Vec<usize> {
        let seat = |(machine, cores, parallelism): &(&str, Range<usize>, usize)| Seat {
            machine: machine.to_string(),
            cores: cores.clone().collect(),
            parallelism: *parallelism,
            cgroup: String::new(),
        };
        let group: Vec<Seat> = seats.iter().map(seat).collect();
        group.iter().map(|seat| seat.threads(&group)).collect()
    }

    #[test]
    fn cores_are_divided_among_the_ranks_that_share_them() {
        assert_eq!(threads(&[("a", 0..6, 6), ("a", 0..6, 6), ("a", 0..6, 6), ("b", 0..6, 6)]), [2, 2, 2, 6]);
        assert_eq!(threads(&[("a", 0..2, 2), ("a", 0..2, 2), ("a", 0..2, 2)]), [1, 1, 1]);
    }

    #[test]
    fn pinned_ranks_follow_their_masks() {
        assert_eq!(threads(&[("a", 0..1, 1), ("a", 1..2, 1), ("a", 2..6, 4)]), [1, 1, 4]);
    }

    #[test]
    fn a_quota_is_divided_too() {
        assert_eq!(threads(&[("a", 0..64, 8), ("a", 0..64, 8)]), [4, 4]);
    }

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:  99 kB\nMemAvailable:   10 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_memory(root.path()).unwrap()
    }

    #[test]
    fn memory_is_the_least_that_the_machine_and_the_cgroups_leave() {
        assert_eq!(available_with(&[]), 10240);
        let limit_on_a_parent = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "10\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(available_with(&limit_on_a_parent), 1300);
        let version_1_in_a_container = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/1f\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n"),
        ];
        assert_eq!(available_with(&version_1_in_a_container), 2500);
    }
}
