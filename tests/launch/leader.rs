//! Commands that launch copies of themselves, with `generate` standing for them all.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{Sandbox, all_gone, eventually, finish, generate_args, run, signal};

fn generate(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = sandbox.rankwise(&[]);
    command.args(generate_args()).args(args);
    command
}

/// Starts three ranks that wait for requests, and returns their process ids once they have joined.
fn start_idle(sandbox: &Sandbox, args: &[&str]) -> (Child, Vec<Vec<Pid>>) {
    let mut command = generate(sandbox, &["-n", "3", "--input", "/dev/stdin", "--log-dir", "logs"]);
    let job = command.args(["--log-level", "debug"]).args(args).stdin(Stdio::piped()).spawn().unwrap();
    let pid = |rank| {
        let log = || fs::read_to_string(sandbox.path(&format!("logs/rank-{rank}.log"))).unwrap_or_default();
        eventually(|| log().contains("joined as rank"));
        let pid = log().lines().find_map(|line| line.split_once(" job started with pid ")?.1.parse().ok());
        vec![Pid::from_raw(pid.unwrap())]
    };
    (job, (0..3).map(pid).collect())
}

#[test]
fn rank_0_has_the_standard_streams_and_no_log_or_command_line_has_a_prompt_or_key() {
    let sandbox = Sandbox::new();
    let (mut job, pids) = start_idle(&sandbox, &["--stop", "confidential", "-x", "KEY=confidential"]);
    for pid in pids.iter().flatten() {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
        assert!(words.contains("rankwise") && !words.contains("confidential"), "{words:?}");
    }
    job.stdin.as_mut().unwrap().write_all(b"{\"prompt\": \"confidential\"}\n").unwrap();
    let job = finish(job);
    let result: serde_json::Value = serde_json::from_str(&job.stdout).unwrap();
    assert!(job.status == Some(0) && result["token_ids"].is_array(), "{job:?}");
    for rank in 0..3 {
        let log = sandbox.read(&format!("logs/rank-{rank}.log"));
        assert!(!log.contains("confidential") && !log.contains("token_ids"), "{log}");
    }
}

#[test]
fn rank_0s_own_status_is_the_jobs() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("requests"), "not JSON\n").unwrap();
    let job = run(&mut generate(&sandbox, &["-n", "2", "--input", "requests"]));
    assert!(job.status == Some(3) && !job.stderr.contains("its log is"), "{job:?}");
}

#[test]
fn an_error_on_every_rank_or_on_one_is_one_message() {
    let sandbox = Sandbox::new();
    for mut command in [
        sandbox.rankwise(&["generate", "-n", "3", "--device", "cpu", "--model", "./absent", "hello"]),
        generate(&sandbox, &["-n", "3", "--input", "absent"]),
    ] {
        let job = run(&mut command);
        assert_eq!((job.status, job.stderr.lines().count()), (Some(1), 1), "{job:?}");
        assert!(job.stderr.contains("absent"), "{job:?}");
    }
}

#[test]
fn a_killed_rank_is_named_and_not_those_that_lost_it() {
    for rank in [0, 2] {
        let sandbox = Sandbox::new();
        let (mut job, pids) = start_idle(&sandbox, &[]);
        let _open = job.stdin.take();
        kill(pids[rank][0], Signal::SIGKILL).unwrap();
        let job = finish(job);
        let report = job.stderr.lines().find(|line| line.starts_with("error: ")).unwrap();
        assert!(report.starts_with(&format!("error: rank {rank} on ")) && report.contains("SIGKILL"), "{job:?}");
        assert!(all_gone(&pids));
    }
}

#[test]
fn a_stopped_rank_is_named_by_a_timeout() {
    let sandbox = Sandbox::new();
    let (mut job, pids) = start_idle(&sandbox, &["--comm-timeout", "3"]);
    kill(pids[1][0], Signal::SIGSTOP).unwrap();
    job.stdin.as_mut().unwrap().write_all(b"{\"prompt\": \"hello\"}\n").unwrap();
    let job = finish(job);
    assert!(job.status == Some(1) && job.stderr.contains("error: rank 1 has "), "{job:?}");
    assert!(sandbox.read("logs/rank-1.log").contains("state stopped"));
    assert!(all_gone(&pids));
}

#[test]
fn an_interrupt_ends_every_rank_without_a_report() {
    let sandbox = Sandbox::new();
    let (mut job, pids) = start_idle(&sandbox, &[]);
    let _open = job.stdin.take();
    signal(&job, Signal::SIGINT);
    let job = finish(job);
    assert!(job.status != Some(0) && !job.stderr.contains("error: "), "{job:?}");
    assert!(all_gone(&pids));
}
