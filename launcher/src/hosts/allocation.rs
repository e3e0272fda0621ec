//! The hosts of the Slurm or PBS allocation that the launcher runs in.

use std::path::Path;

use super::{Hosts, HostsError, MAX_HOSTS};

const NODE_LIST: &str = "SLURM_JOB_NODELIST";

impl Hosts {
    /// The hosts of the allocation around this process, if there is one.
    pub fn of_allocation() -> Result<Option<Self>, HostsError> {
        Self::of_allocation_in(&variable)
    }

    /// The hosts on which `srun` can start steps.
    pub(crate) fn of_slurm_job() -> Option<Self> {
        Self::from_lists(&[variable(NODE_LIST)?], NODE_LIST).ok()
    }

    pub(super) fn of_allocation_in(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>, HostsError> {
        let mut hosts = if let Some(list) = get(NODE_LIST) {
            let mut hosts = Self::from_lists(&[list], NODE_LIST)?;
            // Inside a step the counts are the step's, which need not cover the job's nodes.
            let counts = get("SLURM_TASKS_PER_NODE").and_then(|text| task_counts(&text));
            if let Some(counts) = counts.filter(|counts| counts.len() == hosts.list.len()) {
                hosts.list.iter_mut().zip(counts).for_each(|(host, count)| host.slots = Some(count));
            }
            hosts
        } else if let Some(path) = get("PBS_NODEFILE") {
            Self::from_file(Path::new(&path))?
        } else {
            return Ok(None);
        };
        hosts.is_binding = false;
        Ok(Some(hosts))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Expands `2(x3),1` to 2, 2, 2, 1.
fn task_counts(text: &str) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for run in text.split(',') {
        let (count, times) = run.strip_suffix(')').map_or(Some((run, "1")), |run| run.split_once("(x"))?;
        let times = times.parse::<usize>().ok().filter(|&times| times <= MAX_HOSTS - counts.len())?;
        counts.extend(std::iter::repeat_n(usize::from(count.parse::<u16>().ok()?), times));
    }
    Some(counts)
}
