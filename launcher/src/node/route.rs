//! The command that starts an agent on a host. Nothing of the job is on its command line.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::process::Command;

use crate::{AGENT_SUBCOMMAND, Host, Hosts, Site};

/// Settings of a Slurm job that `srun` would apply to the agent's step. The agent is one task with all that the job
/// has on its node, and its streams must pass unchanged.
const SRUN_INPUTS: [&str; 20] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STDERRMODE",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SRUN_ERROR",
    "SRUN_OUTPUT",
];

/// How a host is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Local,
    Ssh,
    Srun,
}

impl Route {
    /// The route to each of `hosts`.
    pub fn to_all<'a>(site: &Site, hosts: impl Iterator<Item = &'a Host>) -> Vec<Self> {
        let slurm = Hosts::of_slurm_job().filter(|_| site.ssh.is_empty());
        let allocated: HashSet<_> = slurm.iter().flat_map(Hosts::list).map(|host| &host.name).collect();
        let route = |host: &Host| match host {
            _ if host.is_local() => Self::Local,
            Host { name, user: None, port: None, .. } if allocated.contains(name) => Self::Srun,
            _ => Self::Ssh,
        };
        hosts.map(route).collect()
    }

    pub(super) fn command(self, site: &Site, host: &Host) -> io::Result<Command> {
        let executable = std::env::current_exe()?;
        // The copy at the launcher's own path, or else the one in PATH.
        let script = format!(r#"test -x "$0" && exec "$0" {AGENT_SUBCOMMAND}; exec rankwise {AGENT_SUBCOMMAND}"#);
        let mut command = Command::new(match self {
            Self::Local => executable.as_path(),
            Self::Ssh => Path::new(site.ssh.first().map_or("ssh", String::as_str)),
            Self::Srun => Path::new("srun"),
        });
        match self {
            Self::Local => command.arg(AGENT_SUBCOMMAND),
            Self::Ssh => {
                command.args(site.ssh.iter().skip(1));
                // Other programs need not know OpenSSH's options. Its first value for each counts, so the user's do.
                if Path::new(command.get_program()).ends_with("ssh") {
                    let alive = format!("ServerAliveInterval={}", site.node_timeout.as_secs() / 2 + 1);
                    command.args(["-T", "-o", "BatchMode=yes", "-o", &alive]);
                }
                command.args(host.user.iter().flat_map(|user| ["-l", user]));
                command.args(host.port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
                let path = executable.to_string_lossy().replace('\'', r"'\''");
                command.arg(&host.name).arg(format!("exec sh -c '{script}' '{path}'"))
            }
            Self::Srun => {
                SRUN_INPUTS.iter().for_each(|name| _ = command.env_remove(name));
                command.args(["--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"]);
                command.args(["--export=ALL", "--job-name=rankwise", "--nodelist", &host.name]);
                command.args(["/bin/sh", "-c", &script]).arg(executable)
            }
        };
        Ok(command)
    }
}
