//! Restarts, time limits, `status` and `logs`.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};

use crate::harness::{REQUEST, Sandbox, all_gone, eventually, finish, generate_args, run, signal, start, state};

/// The lines that `logs` prints, without their times.
fn logs(sandbox: &Sandbox, options: &[&str]) -> Vec<String> {
    let shown = run(sandbox.rankwise(&["logs"]).args(options));
    assert_eq!(shown.status, Some(0), "{shown:?}");
    shown.stdout.lines().map(|line| line.split_once(' ').unwrap().1.into()).collect()
}

#[test]
fn a_crash_restarts_the_whole_job_with_its_input_and_keeps_the_logs() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("input"), "text\n").unwrap();
    let script =
        "echo attempt $RANKWISE_ATTEMPT $(cat); barrier; ((RANK == 1 && RANKWISE_ATTEMPT < 2)) && exit 4; barrier";
    let with = |restarts| {
        let mut command = sandbox.script_with(&["-n", "2", "--max-restarts", restarts], script);
        run(command.stdin(File::open(sandbox.path("input")).unwrap()))
    };
    let job = with("5");
    assert_eq!((job.status, job.stderr.matches("restarting the job").count()), (Some(0), 2), "{job:?}");
    let expected = [0, 1, 2].map(|attempt| format!("[0] out attempt {attempt} text"));
    assert_eq!(logs(&sandbox, &["--rank", "0", "--grep", "^attempt"]), expected);
    assert_eq!(with("1").status, Some(4));
}

#[test]
fn a_job_is_not_restarted_without_its_input_or_after_an_interrupt() {
    let sandbox = Sandbox::new();
    let options = ["--max-restarts", "3"];
    let mut job = sandbox.script_with(&options, "cat; exit 4").stdin(Stdio::piped()).spawn().unwrap();
    job.stdin.as_mut().unwrap().write_all(b"text\n").unwrap();
    let job = finish(job);
    assert!(job.status == Some(4) && job.stdout == "[0] text\n" && job.stderr.contains("not restarted"), "{job:?}");

    let (job, _) = start(&mut sandbox.script_with(&options, "trap 'kill -KILL $$' TERM; echo $$; sleep 600 & wait"), 1);
    signal(&job, Signal::SIGTERM);
    let job = finish(job);
    assert!(job.status == Some(137) && !job.stderr.contains("restarting"), "{job:?}");
}

#[test]
fn a_timeout_logs_where_each_rank_is_and_ends_the_job() {
    let sandbox = Sandbox::new();
    // The limit must come after the answer, which a loaded machine is slow to give.
    let answered = ["3", "15", "60"].into_iter().any(|limit| {
        let mut command = sandbox.rankwise(&[]);
        command.args(generate_args()).args(["-n", "2", "--input", "-", "--timeout", limit, "--max-restarts", "1"]);
        let mut job = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut input = job.stdin.take().unwrap();
        input.write_all(REQUEST.as_bytes()).unwrap();
        let job = finish(job);
        let report = format!("error: the job has run past its --timeout of {limit}s");
        assert!(job.status == Some(124) && job.stderr.contains(&report), "{job:?}");
        job.stdout.contains("token_ids")
    });
    assert!(answered);
    let log = logs(&sandbox, &["--rank", "1"]).join("\n");
    assert!(
        log.contains("entered broadcast from root 0") && log.contains("awaits rank 0") && log.contains("::follow\n"),
        "{log}"
    );
    assert!(log.contains("status: rank 1") && !log.contains("step 0") && !log.contains("attempt=1"), "{log}");
}

#[test]
fn status_sees_any_program_and_logs_follows_it_to_its_end() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.script(2, "echo $$; ((RANK)) || read; barrier; echo last");
    let (job, pids) = start(command.stdin(Stdio::piped()), 2);
    let follower = sandbox.rankwise(&["logs", "--follow", "--grep", "last"]).spawn().unwrap();
    kill(pids[1][0], Signal::SIGSTOP).unwrap();
    eventually(|| state(pids[1][0]) == Some('T'));
    let status = run(&mut sandbox.rankwise(&["status", "--json", "--stacks"]));
    for (rank, expected) in ["running", "stopped"].into_iter().enumerate() {
        let row: serde_json::Value = serde_json::from_str(status.stdout.lines().nth(rank).unwrap()).unwrap();
        assert!(row["state"] == expected && row["pid"] == pids[rank][0].as_raw(), "{row}");
        assert!(row["stacks"].as_str().unwrap().contains("(bash)"), "{row}");
    }
    assert!(logs(&sandbox, &["--list"])[1].contains("running"));

    kill(pids[1][0], Signal::SIGCONT).unwrap();
    assert!(finish(job).status == Some(0) && all_gone(&pids));
    assert_eq!(finish(follower).stdout.matches("] out last\n").count(), 2);
    assert!(run(&mut sandbox.rankwise(&["status"])).stderr.contains("no job is running"));
}

#[test]
fn logs_finds_a_job_by_id_slurm_id_or_folder_and_merges_its_ranks() {
    let sandbox = Sandbox::new();
    let script = "for turn in 1 0; do ((RANK == turn)) && echo say $1$turn; barrier; done";
    for (word, slurm_id) in [("a", "7"), ("b", "7"), ("c", "17")] {
        assert_eq!(run(sandbox.script(2, script).arg(word).env("SLURM_JOB_ID", slurm_id)).status, Some(0));
    }
    let said = |job: &[&str]| {
        let lines = logs(&sandbox, &[job, &["--grep", "^say"]].concat());
        lines.iter().map(|line| line.rsplit(' ').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let list = run(&mut sandbox.rankwise(&["logs", "--list"])).stdout;
    assert_eq!(said(&[]), "c1 c0");
    assert_eq!(said(&[list.lines().nth(2).unwrap().split(' ').next().unwrap()]), "b1 b0");
    assert_eq!(said(&["7"]), "a1 a0 b1 b0");
    assert_eq!(said(&["logs", "--rank", "1"]), "a1 b1 c1");
    for (options, status) in [(["8", "-f"], 1), (["--rank", "2"], 1), (["--grep", "("], 2)] {
        assert_eq!(run(sandbox.rankwise(&["logs"]).args(options)).status, Some(status));
    }
}

#[test]
fn ranks_under_mpiexec_write_the_same_logs_themselves() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("mpiexec.hydra");
    let job =
        run(command.args(["-n", "2"]).arg(crate::support::binary()).args(generate_args()).args(["--raw", "secret"]));
    assert_eq!(job.status, Some(0), "{job:?}");
    let log = logs(&sandbox, &["--rank", "1"]);
    assert!(log[0].starts_with("[1] head format=1 job=") && log[2].contains("loaded"), "{log:?}");
    assert_eq!(log.last().unwrap(), "[1] job exited with status 0");
    assert!(logs(&sandbox, &["--grep", "secret"]).is_empty());
}
