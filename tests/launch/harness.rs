//! Runs jobs in a private folder, and looks at what they leave.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

/// Shell functions for ranks.
const PRELUDE: &str = r#"
pmi() { echo "$1" >&"$PMI_FD"; read -r reply <&"$PMI_FD"; }
barrier() { pmi cmd=barrier_in; }
note() { echo "$1" >&"${RANKWISE_REPORT%:*}"; }
"#;

/// The working and state folder of a test's jobs.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Waits until a rank's log in `logs/` holds `text`.
    pub fn wait_for_log(&self, rank: usize, text: &str) {
        eventually(|| {
            fs::read_to_string(self.path(&format!("logs/rank-{rank}.log"))).is_ok_and(|it| it.contains(text))
        });
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("XDG_STATE_HOME", self.0.path());
        // Tests that run inside an allocation must stay off its nodes.
        command.env_remove("SLURM_JOB_NODELIST").env_remove("PBS_NODEFILE");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn rankwise(&self, args: &[&str]) -> Command {
        let mut command = self.command(crate::support::binary());
        command.args(args);
        command
    }

    /// A job of `n_ranks` copies of a bash script, with its logs in `logs/`.
    pub fn script(&self, n_ranks: usize, script: &str) -> Command {
        self.script_with(&["-n", &n_ranks.to_string()], script)
    }

    pub fn script_with(&self, options: &[&str], script: &str) -> Command {
        let script = format!("{PRELUDE}{script}");
        self.rankwise(&[&["launch", "--log-dir", "logs"], options, &["--", "bash", "-c", &script, "bash"]].concat())
    }
}

pub const REQUEST: &str = "{\"prompt\": \"The quick brown fox\", \"ignore_eos\": true}\n";

/// Greedy `generate` on a tiny model.
pub fn generate_args() -> Vec<OsString> {
    let words = "generate --device cpu --dtype f32 --threads 1 --temperature 0 --max-tokens 8 --model".split(' ');
    words.map(Into::into).chain([crate::support::fixtures().join("models/llama-default").into()]).collect()
}

/// The answer to [`REQUEST`] without a launcher.
pub fn tokens_of_one_rank() -> Vec<u32> {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("requests"), REQUEST).unwrap();
    let tokens = run(sandbox.rankwise(&[]).args(generate_args()).args(["--input", "requests"])).tokens();
    assert_eq!(tokens.len(), 8);
    tokens
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The tokens of the one result that a successful job has printed.
    pub fn tokens(&self) -> Vec<u32> {
        assert_eq!(self.status, Some(0), "{self:?}");
        let mut result: serde_json::Value = serde_json::from_str(&self.stdout).unwrap();
        serde_json::from_value(result["token_ids"].take()).unwrap()
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

pub fn run(command: &mut Command) -> Finished {
    finish(command.spawn().unwrap())
}

pub fn finish(job: Child) -> Finished {
    let output = job.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Waits for each rank to print a line of numbers, and returns them by rank.
pub fn first_numbers(job: &mut Child, n_ranks: usize) -> Vec<Vec<i32>> {
    let stdout = BufReader::new(job.stdout.as_mut().unwrap());
    let mut lines: Vec<_> = stdout.lines().take(n_ranks).map(Result::unwrap).collect();
    assert_eq!(lines.len(), n_ranks);
    lines.sort_unstable();
    lines.iter().map(|line| line.split(' ').skip(1).map(|number| number.parse().unwrap()).collect()).collect()
}

/// Starts a job whose ranks each print a line of process ids, and returns those by rank.
pub fn start(command: &mut Command, n_ranks: usize) -> (Child, Vec<Vec<Pid>>) {
    let mut job = command.spawn().unwrap();
    let pids = first_numbers(&mut job, n_ranks).into_iter().map(|it| it.into_iter().map(Pid::from_raw).collect());
    (job, pids.collect())
}

pub fn signal(job: &Child, signal: Signal) {
    kill(Pid::from_raw(job.id() as i32), signal).unwrap();
}

/// The letter that `ps` shows for a process's state.
pub fn state(pid: Pid) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn all_gone(pids: &[Vec<Pid>]) -> bool {
    pids.iter().flatten().all(|&pid| matches!(state(pid), None | Some('Z')))
}

pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        std::thread::sleep(Duration::from_millis(5));
    }
}
