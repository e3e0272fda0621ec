//! However a job ends, its cause is named and nothing is left running.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::harness::{Sandbox, all_gone, eventually, finish, run, signal, start, state};

/// Prints the ids of the rank, its agent, and a child that has left the rank's session.
const WITH_A_DAEMON: &str =
    "daemon=$(setsid sh -c 'echo $$; exec sleep 600 >&-' </dev/null &); echo $$ $PPID $daemon; exec sleep 600";

#[test]
fn nothing_survives_a_sigkill_of_the_launchers_process_group() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(sandbox.script(2, WITH_A_DAEMON).process_group(0), 2);
    killpg(Pid::from_raw(job.id() as i32), Signal::SIGKILL).unwrap();
    finish(job);
    eventually(|| all_gone(&pids));
}

#[test]
fn nothing_survives_a_sigkill_of_the_agent() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(&mut sandbox.script(2, WITH_A_DAEMON), 2);
    kill(pids[0][1], Signal::SIGKILL).unwrap();
    let job = finish(job);
    assert!(job.status == Some(1) && job.stderr.starts_with("error: the node agent on "), "{job:?}");
    assert!(all_gone(&pids));
}

#[test]
fn nothing_survives_a_success() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(&mut sandbox.script(2, WITH_A_DAEMON.strip_suffix("exec sleep 600").unwrap()), 2);
    assert_eq!(finish(job).status, Some(0));
    assert!(all_gone(&pids));
}

#[test]
fn a_killed_rank_ends_the_job_and_is_named() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(&mut sandbox.script(3, WITH_A_DAEMON), 3);
    kill(pids[1][0], Signal::SIGKILL).unwrap();
    let job = finish(job);
    assert_eq!(job.status, Some(137));
    assert!(job.stderr.starts_with("error: rank 1 on ") && job.stderr.contains("SIGKILL"), "{job:?}");
    assert!(all_gone(&pids));
}

#[test]
fn the_report_quotes_the_failed_ranks_last_lines() {
    let job = run(&mut Sandbox::new().script(3, "((RANK == 2)) || exec sleep 600; seq 20; printf bye; exit 7"));
    let report: Vec<_> = job.stderr.lines().collect();
    assert!(report[0].starts_with("error: rank 2 on ") && report[0].ends_with(" exited with status 7"), "{job:?}");
    assert_eq!((report[1], &report[9..]), ("  | 12", &["  | 20", "  | bye", "  its log is logs/rank-2.log"][..]));
    assert_eq!(job.status, Some(7));
}

#[test]
fn a_rank_that_only_lost_a_peer_is_not_blamed() {
    let script = r#"
        ((RANK == 0)) && note '{"end":{"lost_peer":"rank 1 died"}}'
        barrier
        ((RANK == 0)) && exit 1
        ulimit -c 0; kill -SEGV $$"#;
    let job = run(&mut Sandbox::new().script(2, script));
    assert!(job.stderr.starts_with("error: rank 1 on ") && job.stderr.contains("SIGSEGV"), "{job:?}");
    assert_eq!(job.status, Some(139));
}

#[test]
fn a_lost_peer_is_reported_when_no_other_cause_comes() {
    let script = r#"((RANK == 0)) && note '{"end":{"lost_peer":"rank 1 left"}}'; exec sleep 600"#;
    let job = run(&mut Sandbox::new().script(2, script));
    assert!(job.status == Some(1) && job.stderr.starts_with("error: rank 1 left (reported by rank 0 on "), "{job:?}");
}

#[test]
fn an_error_that_every_rank_reports_is_one_line() {
    let script = r#"note junk; note '{"end":{"error":{"status":2,"message":"no such model"}}}'; exec sleep 600"#;
    let job = run(&mut Sandbox::new().script(4, script));
    assert_eq!((job.status, job.stderr.lines().count()), (Some(2), 1), "{job:?}");
    assert!(job.stderr.starts_with("error: rank ") && job.stderr.ends_with(": no such model\n"), "{job:?}");
}

#[test]
fn a_rank_that_never_comes_to_a_pmi_barrier_is_named() {
    let job = run(&mut Sandbox::new().script(3, "((RANK == 1)) || barrier"));
    assert!(job.stderr.starts_with("error: rank 1 on ") && job.stderr.contains("were waiting for it"), "{job:?}");
    assert_eq!(job.status, Some(1));
}

#[test]
fn a_rank_that_exits_without_finalizing_is_named() {
    let script = "pmi 'cmd=init pmi_version=1 pmi_subversion=1'; ((RANK == 1)) || exec sleep 600";
    let job = run(&mut Sandbox::new().script(2, script));
    assert!(job.stderr.starts_with("error: rank 1 on ") && job.stderr.contains("MPI_Finalize"), "{job:?}");
    assert_eq!(job.status, Some(1));
}

#[test]
fn a_pmi_abort_ends_the_job_with_its_status() {
    let job = run(&mut Sandbox::new().script(2, "((RANK == 1)) && pmi 'cmd=abort exitcode=9'; exec sleep 600"));
    assert!(job.status == Some(9) && job.stderr.contains("aborted the job"), "{job:?}");
}

#[test]
fn an_interrupt_is_forwarded_and_each_rank_gets_time_to_finish() {
    for interrupt in [Signal::SIGINT, Signal::SIGTERM] {
        let sandbox = Sandbox::new();
        let script = "trap '((RANK)) && sleep 0.1; echo done; exit 75' INT TERM; echo $$; while :; do sleep 0.05; done";
        let (job, _) = start(&mut sandbox.script(2, script), 2);
        signal(&job, interrupt);
        let job = finish(job);
        assert_eq!((job.status, job.sorted_lines()), (Some(75), vec!["[0] done", "[1] done"]));
        assert!(!job.stderr.contains("error"), "{job:?}");
    }
}

#[test]
fn an_ignored_interrupt_is_enforced() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(&mut sandbox.script(2, &format!("trap '' TERM; {WITH_A_DAEMON}")), 2);
    signal(&job, Signal::SIGTERM);
    let job = finish(job);
    assert_eq!((job.status, job.stderr.as_str()), (Some(143), ""));
    assert!(all_gone(&pids));
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let sandbox = Sandbox::new();
    let (job, pids) = start(&mut sandbox.script(2, "echo $$; exec sleep 600"), 2);
    signal(&job, Signal::SIGTSTP);
    let stopped = |pid| state(pid) == Some('T');
    eventually(|| stopped(Pid::from_raw(job.id() as i32)) && pids.iter().all(|it| stopped(it[0])));
    signal(&job, Signal::SIGCONT);
    eventually(|| !pids.iter().any(|it| stopped(it[0])));
    signal(&job, Signal::SIGINT);
    assert_eq!(finish(job).status, Some(130));
}

#[test]
fn a_console_that_nobody_reads_does_not_delay_the_end_of_the_ranks() {
    let sandbox = Sandbox::new();
    let script = "echo $$; barrier; ((RANK)) && exec sleep 600; exec yes $(seq 1000)";
    let (job, pids) = start(&mut sandbox.script(2, script), 2);
    eventually(|| sandbox.read("logs/rank-0.log").len() > 4000 && state(pids[0][0]) == Some('S'));
    kill(pids[1][0], Signal::SIGKILL).unwrap();
    eventually(|| pids.iter().all(|it| state(it[0]).is_none()));
    assert_eq!(finish(job).status, Some(137));
}

#[test]
fn a_closed_console_ends_the_job_quietly() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.script(2, "exec yes").spawn().unwrap();
    drop(job.stdout.take());
    let job = finish(job);
    assert_eq!((job.status, job.stderr.as_str()), (Some(141), ""));
}
