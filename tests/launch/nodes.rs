//! Jobs on three hosts, over a real sshd.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};

use crate::cluster::{Cluster, has_namespaces, is_skipped, parent};
use crate::harness::{
    Finished, REQUEST, eventually, finish, first_numbers, generate_args, run, state, tokens_of_one_rank,
};

const HOSTS: [&str; 2] = ["--hosts", "node[1-3]"];

/// Starts `generate` on the three nodes, and returns once it has loaded and waits for requests.
fn start_idle(cluster: &Cluster, options: &[&str]) -> Child {
    let _ = fs::remove_dir_all(cluster.sandbox.path("logs"));
    let mut command = cluster.command(&["rankwise"]);
    command.args(generate_args()).args(HOSTS).args(["--input", "-", "--log-dir", "logs"]).args(options);
    let job = command.stdin(Stdio::piped()).spawn().unwrap();
    (0..3).for_each(|rank| cluster.sandbox.wait_for_log(rank, "loaded"));
    job
}

/// Starts a shell script on the three nodes, each rank with a child that has left its session.
fn start_daemons(cluster: &Cluster, prelude: &str) -> Child {
    let script = format!("{prelude} setsid sh -c 'echo $$; exec sleep 600' & while :; do sleep 0.1; done");
    let mut job = cluster.command(&["rankwise", "launch"]).args(HOSTS).args(["bash", "-c", &script]).spawn().unwrap();
    first_numbers(&mut job, 3);
    job
}

/// Waits for a job whose input stays open, and for all that it has started.
fn ended(cluster: &Cluster, mut job: Child) -> Finished {
    let _open = job.stdin.take();
    let job = finish(job);
    cluster.wait_until_nothing_runs();
    job
}

#[test]
fn three_nodes_talk_tcp_and_generate_the_tokens_of_one_rank() {
    let cluster = Cluster::with_sshd();
    let mut job = start_idle(&cluster, if has_namespaces() { &[] } else { &["--comm", "tcp"] });
    for node in ["node2", "node3"].into_iter().filter(|_| has_namespaces()) {
        let sockets = cluster.output(&["ss", "-N", node, "-Htnp", "state", "established", "dst", "198.51.100.1"]);
        assert!(sockets.contains("\"rankwise\""), "{sockets}");
    }
    let status = cluster.output(&["rankwise", "status", "--stacks"]);
    let row: Vec<_> = status.lines().nth(3).unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[1], row[3], row[5]], ["2", "node3", "running", "0"], "{status}");
    assert!(status.contains("::follow\n"), "{status}");

    job.stdin.as_mut().unwrap().write_all(REQUEST.as_bytes()).unwrap();
    assert_eq!(finish(job).tokens(), tokens_of_one_rank());
    cluster.wait_until_nothing_runs();
}

#[test]
fn uneven_nodes_make_a_pipeline_and_replicas_with_the_tokens_of_one_rank() {
    let cluster = Cluster::with_sshd();
    fs::write(cluster.sandbox.path("requests"), REQUEST.repeat(4)).unwrap();
    let mut command = cluster.command(&["rankwise"]);
    command.args(generate_args()).args(["--hosts", "node1:4,node2:2,node3:2", "-n", "8", "--dp", "2"]);
    let job = run(command.args(["--input", "requests"]));
    let plan = "8 ranks on 3 nodes: tensor 2 × pipeline 2 × data 2\n";
    assert!(job.status == Some(0) && (job.stderr.contains(plan) || !has_namespaces()), "{job:?}");
    let tokens = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["token_ids"].clone();
    assert_eq!(job.stdout.lines().map(tokens).collect::<Vec<_>>(), vec![serde_json::json!(tokens_of_one_rank()); 4]);
    cluster.wait_until_nothing_runs();
}

#[test]
fn a_killed_rank_agent_or_launcher_ends_the_model_everywhere() {
    let cluster = Cluster::with_sshd();
    let job = start_idle(&cluster, &[]);
    kill(cluster.rank_and_agent(1).0, Signal::SIGKILL).unwrap();
    let job = ended(&cluster, job);
    assert!(
        job.status == Some(137) && job.stderr.contains("\nerror: rank 1 on node2 was killed by SIGKILL"),
        "{job:?}"
    );

    let job = start_idle(&cluster, &[]);
    kill(cluster.rank_and_agent(2).1, Signal::SIGKILL).unwrap();
    let job = ended(&cluster, job);
    assert!(job.stderr.contains("\nerror: the node agent on node3 died (signal: 9"), "{job:?}");

    let job = start_idle(&cluster, &[]);
    kill(cluster.launcher(&job), Signal::SIGKILL).unwrap();
    ended(&cluster, job);
}

#[test]
fn a_cut_link_is_named_and_both_sides_clean_up() {
    if is_skipped() {
        return;
    }
    let cluster = Cluster::with_sshd();
    let job = start_idle(&cluster, &["--node-timeout", "6"]);
    cluster.output(&["ip", "link", "set", "node2", "down"]);
    let job = ended(&cluster, job);
    assert!(
        job.status == Some(1) && job.stderr.contains("\nerror: the node agent on node2 has not answered"),
        "{job:?}"
    );
}

#[test]
fn no_daemon_survives_the_death_of_either_agent_process_or_the_launcher() {
    let cluster = Cluster::with_sshd();
    for generation in 0..3 {
        let job = start_daemons(&cluster, "");
        let agent = cluster.rank_and_agent(1).1;
        kill([agent, parent(agent).unwrap(), cluster.launcher(&job)][generation], Signal::SIGKILL).unwrap();
        let job = ended(&cluster, job);
        assert!(generation == 2 || job.stderr.starts_with("error: the node agent on node2 died"), "{job:?}");
    }
}

#[test]
fn signals_reach_every_node() {
    let cluster = Cluster::with_sshd();
    let job = start_daemons(&cluster, "trap 'echo done; exit 75' INT;");
    let (launcher, rank) = (cluster.launcher(&job), cluster.rank_and_agent(2).0);
    kill(launcher, Signal::SIGTSTP).unwrap();
    eventually(|| state(rank) == Some('T') && state(launcher) == Some('T'));
    // nsenter stops when its child does.
    eventually(|| state(nix::unistd::Pid::from_raw(job.id() as i32)) == Some('T'));
    crate::harness::signal(&job, Signal::SIGCONT);
    eventually(|| state(rank) != Some('T'));
    kill(launcher, Signal::SIGINT).unwrap();
    let job = ended(&cluster, job);
    assert_eq!((job.status, job.sorted_lines()), (Some(75), vec!["[0] done", "[1] done", "[2] done"]));
}

#[test]
fn ranks_get_their_place_arguments_variables_and_input() {
    let cluster = Cluster::with_sshd();
    let sandbox = &cluster.sandbox;
    fs::write(sandbox.path("hosts"), "node1 slots=2\nnode2 gpus=1\nnode3:1\n").unwrap();
    let input: Vec<_> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    fs::write(sandbox.path("input"), &input).unwrap();
    let script = r#"printf %s "$1" >arg-$RANK; cat >input-$RANK; echo $MASTER_ADDR:$MASTER_PORT >master-$RANK
        echo cmd=barrier_in >&$PMI_FD; read -r <&$PMI_FD
        echo $GROUP_RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $NCCL_A $HF_B $C ${D-unset} $CUDA_VISIBLE_DEVICES"#;
    let argument = b"it's \"quoted\" $HOME `id`\n* \xff";
    let mut command = cluster.command(&["rankwise", "launch", "--hostfile", "hosts", "-x", "C"]);
    command.args(["-x", "CUDA_VISIBLE_DEVICES=4,6", "bash", "-c", script, "bash"]).arg(OsStr::from_bytes(argument));
    command.envs([("NCCL_A", "a"), ("HF_B", "b"), ("C", "c"), ("D", "d")]);
    let job = run(command.stdin(File::open(sandbox.path("input")).unwrap()));
    let expected = [
        "[0] 0 0/2 a b c unset 4,6",
        "[1] 0 1/2 a b c unset 4,6",
        "[2] 1 0/1 a b c unset 6",
        "[3] 2 0/1 a b c unset 4,6",
    ];
    assert_eq!(job.sorted_lines(), expected, "{job:?}");
    assert!(fs::read(sandbox.path("input-0")).unwrap() == input);
    assert!(sandbox.read("master-0").starts_with(if has_namespaces() { "198.51.100.1:" } else { "127.0.0.1:" }));
    for rank in 0..4 {
        assert_eq!(fs::read(sandbox.path(&format!("arg-{rank}"))).unwrap(), argument);
        assert_eq!(sandbox.read(&format!("master-{rank}")), sandbox.read("master-0"));
    }
}

#[test]
fn a_host_that_refuses_ssh_is_named_and_no_rank_starts() {
    let cluster = Cluster::with_sshd();
    let hosts = ["--host", "node1,nobody@node2,node3"];
    let job = run(cluster.command(&["rankwise", "launch"]).args(hosts).args(["touch", "started"]));
    assert!(job.stderr.starts_with("error: the node agent on node2 was not reached"), "{job:?}");
    assert!(job.stderr.contains("Permission denied") && !cluster.sandbox.path("started").exists(), "{job:?}");
    cluster.wait_until_nothing_runs();

    let doctor = run(cluster.command(&["rankwise", "doctor"]).args(hosts));
    assert!(doctor.status == Some(1) && doctor.stdout.contains("node2\n  FAULT"), "{doctor:?}");
    assert!(doctor.stdout.contains("node3\n  ok"), "{doctor:?}");
    let doctor = run(cluster.command(&["rankwise", "doctor"]).args(HOSTS));
    assert!(doctor.stdout.contains("ok     3 nodes form a group"), "{doctor:?}");
    assert!(doctor.stdout.contains("ok     an all-reduce through the host takes"), "{doctor:?}");
}
