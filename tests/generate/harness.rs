//! Runs the binary, and checks after every run that it left no process behind.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::support;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn results(&self) -> Vec<Value> {
        assert_eq!(self.status, 0, "{}", self.stderr);
        parse_lines(&self.stdout)
    }
}

pub fn rankwise() -> Command {
    Command::new(support::binary())
}

/// `generate` on the CPU, with `options` split at spaces.
pub fn generate(model: impl AsRef<Path>, options: &str) -> Command {
    let mut command = rankwise();
    command.args(["generate", "--device", "cpu", "--model"]).arg(model.as_ref()).args(options.split_whitespace());
    command
}

pub fn run(command: &mut Command, stdin: &str) -> Run {
    let state = TempDir::new().unwrap();
    command.env("XDG_STATE_HOME", state.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || pipe.write_all(stdin.as_bytes()));
        child.wait_with_output().unwrap()
    });

    let mark = state.path().to_str().unwrap();
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let environment = std::fs::read(process.path().join("environ")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&environment).contains(mark), "{process:?} outlived {command:?}");
    }
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { status: output.status.code().unwrap(), stdout, stderr }
}

/// Runs `requests` as a file.
pub fn answer(command: &mut Command, requests: &[Value]) -> Run {
    run(command.args(["--input", "-"]), &requests.iter().map(|request| format!("{request}\n")).collect::<String>())
}

/// The process ids of a running job's ranks, in rank order.
pub fn ranks_of(job: &Child) -> Vec<u32> {
    let read = |pid: u32, name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
    let children = |pid| {
        read(pid, &format!("task/{pid}/children"))
            .split_whitespace()
            .map(|pid| pid.parse().unwrap())
            .collect::<Vec<u32>>()
    };
    let mut ranks = children(children(job.id())[0]);
    ranks.sort_by_key(|&pid| {
        read(pid, "environ").split('\0').find_map(|it| it.strip_prefix("RANK=")?.parse::<u32>().ok())
    });
    ranks
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}
