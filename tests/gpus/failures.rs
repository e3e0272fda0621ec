//! A rank is lost in the middle of an answer, while its peers' kernels wait for it.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rankwise_kernels::cuda::Device;
use serde_json::json;

use crate::harness::{ranks_of, run, signal};
use crate::job::{Job, Ranks};

const PEER: Ranks = Ranks::Processes("peer");
const NCCL: Ranks = Ranks::Hosts("nccl");
/// Less than a process's context takes.
const MEMORY_SLACK: usize = 128 << 20;

/// Sends `blow` to rank 1 while it decodes, and returns the job's message and the time that it took to end.
fn strike(route: Ranks, plan: [usize; 3], blow: Signal, options: &[&str]) -> (String, Duration) {
    let device = Device::open(0).unwrap();
    let (free, _) = device.memory().unwrap();
    let requests = [3, 90_000].map(|tokens| json!({"prompt": [5], "max_tokens": tokens, "ignore_eos": true}));
    let mut job = Job::new(route, plan, &requests);
    job.command.args(options).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = job.command.spawn().unwrap();
    while !job.has_a_result() {
        assert!(child.try_wait().unwrap().is_none(), "{:?}", child.wait_with_output());
        std::thread::sleep(Duration::from_millis(10));
    }
    let (ranks, struck) = (ranks_of(&child), Instant::now());
    signal(ranks[1], blow);
    let (output, took) = (child.wait_with_output().unwrap(), struck.elapsed());

    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success(), "{route:?} {plan:?}: {message}");
    assert!(ranks.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()), "{route:?} {plan:?}");
    assert!(device.memory().unwrap().0 + MEMORY_SLACK > free, "{route:?} {plan:?}: memory is still held");
    assert!(job.results()[1..].iter().all(|result| result["token_ids"].is_null()), "{route:?} {plan:?}");
    (message, took)
}

#[test]
#[ignore = "needs a GPU"]
fn a_killed_rank_ends_the_job_within_5_seconds_and_frees_the_card() {
    for (route, plan) in [(PEER, [2, 1, 1]), (NCCL, [2, 1, 1]), (PEER, [2, 2, 1]), (NCCL, [2, 2, 1])] {
        let (message, took) = strike(route, plan, Signal::SIGKILL, &[]);
        assert!(message.contains("error: rank 1") && took.as_secs() < 5, "{route:?} {plan:?}: {took:?}, {message}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_stopped_rank_is_named() {
    for (route, plan) in [(PEER, [2, 1, 1]), (NCCL, [2, 1, 1]), (NCCL, [1, 2, 1])] {
        let (message, _) = strike(route, plan, Signal::SIGSTOP, &["--comm-timeout", "4"]);
        let names_it = |line: &str| line.starts_with("error: ") && line.contains("rank 1 has ");
        assert!(message.lines().any(names_it), "{route:?} {plan:?}: {message}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_unknown_route_is_refused_with_the_known_ones() {
    let run = run(&mut Job::new(Ranks::Processes("nvlink"), [2, 1, 1], &[json!({"prompt": [5]})]).command, "");
    assert!(run.status == 1 && run.stderr.contains("use auto, nccl, peer or host"), "{}", run.stderr);
}
