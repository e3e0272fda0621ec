//! Jobs under a real Slurm, on three hosts.

use std::fs;
use std::process::{Command, Stdio};

use crate::cluster::Cluster;
use crate::harness::{Finished, REQUEST, eventually, finish, generate_args, run, tokens_of_one_rank};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/generate.sbatch");

fn slurm(cluster: &Cluster, words: &[&str]) -> Command {
    fs::write(cluster.sandbox.path("requests"), REQUEST).unwrap();
    let mut command = cluster.command(words);
    command.env_remove("RANKWISE_SSH");
    command
}

/// Checks that a Slurm job id finds the log of a rank on each node.
fn assert_logged(cluster: &Cluster, slurm_id: &str) {
    let log = cluster.output(&["rankwise", "logs", slurm_id]);
    for rank in 0..3 {
        assert!(log.contains(&format!("rank={rank} host=node{}", rank + 1)), "{log}");
        assert!(log.lines().any(|line| line.contains(&format!("[{rank}] log ")) && line.contains("loaded")), "{log}");
    }
}

#[test]
fn srun_starts_the_ranks_which_log_and_answer_status_themselves() {
    let Some(cluster) = Cluster::with_slurm() else { return };
    for (slurm_id, mpi) in [("1", "--mpi=none"), ("2", "--mpi=pmi2")] {
        let mut command = slurm(&cluster, &["srun", "--nodes=3", mpi, "rankwise"]);
        let mut job = command.args(generate_args()).args(["--input", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        let loaded = || run(&mut cluster.command(&["rankwise", "logs", slurm_id, "--grep", "loaded"])).stdout;
        eventually(|| loaded().lines().count() == 3);
        let status = cluster.output(&["rankwise", "status", slurm_id]);
        assert!(status.contains("node3") && status.matches("running").count() == 3, "{status}");
        std::io::Write::write_all(job.stdin.as_mut().unwrap(), REQUEST.as_bytes()).unwrap();
        assert_eq!(finish(job).tokens(), tokens_of_one_rank());
        assert_logged(&cluster, slurm_id);
    }
    cluster.wait_until_nothing_runs();
}

#[test]
fn the_documented_sbatch_script_starts_its_agents_with_srun() {
    assert!(include_str!("../../docs/clusters.md").contains(&fs::read_to_string(SCRIPT).unwrap()));
    let Some(cluster) = Cluster::with_slurm() else { return };
    let mut command = slurm(&cluster, &["sbatch", "--wait", SCRIPT]);
    let job = run(command.args(&generate_args()[1..]).args(["--input", "requests", "--output", "results"]));
    assert_eq!(job.status, Some(0), "{}", cluster.sandbox.read("slurm-1.out"));
    assert_eq!(Finished { stdout: cluster.sandbox.read("results"), ..job }.tokens(), tokens_of_one_rank());
    assert_logged(&cluster, "1");
    cluster.wait_until_nothing_runs();
}

#[test]
fn a_requeued_job_keeps_the_logs_of_its_first_run() {
    let Some(cluster) = Cluster::with_slurm() else { return };
    let script = "exec rankwise launch sh -c 'echo run ${SLURM_RESTART_COUNT:-0}; exec sleep 600'";
    assert_eq!(run(&mut slurm(&cluster, &["sbatch", "--nodes=2", "--wrap", script])).status, Some(0));
    let count = |text| run(&mut cluster.command(&["rankwise", "logs", "1"])).stdout.matches(text).count();
    eventually(|| count("out run 0") == 2);
    cluster.output(&["scontrol", "requeue", "1"]);
    eventually(|| cluster.output(&["squeue", "--noheader", "--format=%T"]) == "PENDING\n");
    // A node refuses a job that starts in the second in which it was killed there.
    std::thread::sleep(std::time::Duration::from_secs(1));
    eventually(|| {
        // Slurm would hold the job back for two minutes.
        run(&mut cluster.command(&["scontrol", "update", "job=1", "starttime=now"]));
        std::thread::sleep(std::time::Duration::from_millis(200));
        count("out run 1") == 2
    });
    assert_eq!(count("out run 0"), 2);
    cluster.output(&["scancel", "1"]);
    cluster.wait_until_nothing_runs();
}

#[test]
fn a_launch_fills_the_allocation_and_a_failure_empties_it() {
    let Some(cluster) = Cluster::with_slurm() else { return };
    let script = "hostname; echo cmd=barrier_in >&$PMI_FD; read <&$PMI_FD; ((RANK == 5)) && exit 7; exec sleep 600";
    let mut command = slurm(&cluster, &["salloc", "--quiet", "--nodes=3", "--ntasks-per-node=2"]);
    let job = run(command.args(["rankwise", "launch", "bash", "-c", script]));
    assert_eq!(job.sorted_lines(), (0..6).map(|rank| format!("[{rank}] node{}", rank / 2 + 1)).collect::<Vec<_>>());
    assert!(job.status == Some(7) && job.stderr.starts_with("error: rank 5 on node3 exited"), "{job:?}");
    cluster.wait_until_nothing_runs();
}

#[test]
fn nodes_with_their_own_state_folders_each_list_the_job() {
    let Some(cluster) = Cluster::with_slurm() else { return };
    let script = r#"XDG_STATE_HOME=$PWD/$(hostname) exec rankwise "$@""#;
    let mut command = slurm(&cluster, &["srun", "--nodes=2", "--mpi=pmi2", "sh", "-c", script, "sh"]);
    run(command.args(generate_args()).args(["--input", "requests", "--log-dir", "logs"])).tokens();
    for node in ["node1", "node2"] {
        assert_eq!(fs::read_dir(cluster.sandbox.path(node).join("rankwise/jobs")).unwrap().count(), 1);
    }
}
