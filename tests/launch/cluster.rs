//! Three test hosts with a real sshd or Slurm, which `cluster.sh` makes.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use nix::unistd::Pid;

use crate::harness::{Sandbox, eventually, run};
use crate::support;

const NAMESPACES: [&str; 7] = ["--mount", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"];

static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("host-packages");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/unpack-host-packages");
    assert!(Command::new(script).arg(&folder).status().unwrap().success());
    folder
});

static HAS_NAMESPACES: LazyLock<bool> =
    LazyLock::new(|| Command::new("unshare").args(NAMESPACES).arg("true").output().is_ok_and(|it| it.status.success()));

/// Whether the hosts are network namespaces, which takes root. If not, there is no link to cut and no Slurm.
pub fn has_namespaces() -> bool {
    *HAS_NAMESPACES
}

/// Whether a test that needs namespaces must be skipped, which is then said where the harness cannot hide it.
pub fn is_skipped() -> bool {
    if !has_namespaces() {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let notice = format!("SKIPPED {test}: it needs root, to make network namespaces\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    !has_namespaces()
}

/// The hosts `node1` to `node3`. They and all that runs on them end when this is dropped, or the test is killed.
pub struct Cluster {
    keeper: Child,
    pub sandbox: Sandbox,
}

impl Cluster {
    pub fn with_sshd() -> Self {
        Self::start(if has_namespaces() { "namespaces" } else { "loopback" })
    }

    pub fn with_slurm() -> Option<Self> {
        (!is_skipped()).then(|| Self::start("slurm"))
    }

    fn start(mode: &str) -> Self {
        let sandbox = Sandbox::new();
        let mut command = Command::new("unshare");
        command.args(NAMESPACES.iter().filter(|_| *HAS_NAMESPACES));
        command.args(["bash", "-c", include_str!("cluster.sh"), "cluster.sh"]).arg(&*PACKAGES).arg(mode);
        let mut keeper =
            command.current_dir(sandbox.path("")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(keeper.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self { keeper, sandbox }
    }

    /// A command on the head node, which has `rankwise` in its `PATH`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.sandbox.command(if *HAS_NAMESPACES { "nsenter" } else { "env" });
        if *HAS_NAMESPACES {
            let keeper = self.keeper.id();
            command.args([format!("--target={keeper}"), format!("--pid=/proc/{keeper}/ns/pid_for_children")]);
            command.args(["--mount", "--net", "--uts", "--wd"]);
        }
        let path =
            format!("{}:{}:/usr/sbin", support::binary().parent().unwrap().display(), std::env::var("PATH").unwrap());
        command
            .env("PATH", path)
            .env("RANKWISE_SSH", "ssh -F ssh_config")
            .env("SLURM_CONF", self.sandbox.path("slurm.conf"));
        command.args(words);
        command
    }

    /// What a command on the head node prints. It must succeed.
    pub fn output(&self, words: &[&str]) -> String {
        let finished = run(&mut self.command(words));
        assert_eq!(finished.status, Some(0), "{words:?}: {finished:?}");
        finished.stdout
    }

    /// The processes of this cluster's jobs that have all of `variables`, on any node.
    pub fn processes(&self, variables: &[&str]) -> Vec<Pid> {
        let mark = format!("XDG_STATE_HOME={}", self.sandbox.path("").components().as_path().display());
        let matches = |process: &fs::DirEntry| {
            let environment = fs::read(process.path().join("environ")).unwrap_or_default();
            let has = |variable: &str| environment.split(|&byte| byte == 0).any(|it| it == variable.as_bytes());
            has(&mark) && variables.iter().copied().all(has)
        };
        let pid = |name: &OsStr| name.to_str()?.parse().ok().map(Pid::from_raw);
        fs::read_dir("/proc").unwrap().flatten().filter(matches).filter_map(|it| pid(&it.file_name())).collect()
    }

    /// The launcher that [`Self::command`] has started as `job`.
    pub fn launcher(&self, job: &Child) -> Pid {
        let started = Pid::from_raw(job.id() as i32);
        if *HAS_NAMESPACES {
            self.processes(&[]).into_iter().find(|&pid| parent(pid) == Some(started)).unwrap()
        } else {
            started
        }
    }

    /// The process that the agent has started as this rank, and that agent.
    pub fn rank_and_agent(&self, rank: usize) -> (Pid, Pid) {
        let all = self.processes(&[&format!("RANK={rank}")]);
        all.iter().filter_map(|&pid| Some((pid, parent(pid)?))).find(|(_, parent)| !all.contains(parent)).unwrap()
    }

    pub fn wait_until_nothing_runs(&self) {
        eventually(|| self.processes(&[]).is_empty());
    }
}

/// `None` for a process that has ended.
pub fn parent(pid: Pid) -> Option<Pid> {
    support::process_status(pid, "PPid").filter(|&parent| parent > 0).map(|parent| Pid::from_raw(parent as i32))
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.keeper.wait();
    }
}
