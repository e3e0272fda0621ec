//! Hostfiles on the command line, and nodes that go wrong, with shell scripts standing for ssh.

use std::fs;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::harness::{Finished, Sandbox, all_gone, eventually, finish, run, signal};

/// Launches `echo` on the host `far`, with `script` in the place of ssh.
fn through(script: &str, options: &[&str]) -> Finished {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("shell"), script).unwrap();
    run(sandbox.rankwise(&["launch", "--ssh", "bash shell", "--host", "far"]).args(options).args(["echo", "hello"]))
}

#[test]
fn what_a_login_prints_is_passed_over() {
    let job = through(r#"printf 'Welcome to %s' "$1"; echo note >&2; exec sh -c "$2""#, &[]);
    assert_eq!((job.status, job.stdout.as_str(), job.stderr.as_str()), (Some(0), "[0] hello\n", ""));
}

#[test]
fn a_node_that_cannot_take_part_is_named_with_the_reason() {
    for (script, options, words) in [
        (r#"PATH=/usr/bin:/bin exec sh -c "${2%\'}.absent'""#, &[][..], "rankwise is missing there"),
        ("echo rankwise-agent 0.0.9; exec sleep 600", &[], "is version 0.0.9, and this is "),
        ("echo 'No route to host' >&2; exit 255", &[], "\n  | No route to host"),
        ("exec yes 'Choose a project:'", &[], "over 1 MiB came before it started"),
        ("exec cat /dev/zero", &[], "over 1 MiB came before it started"),
        ("exec sleep 600", &["--node-timeout", "0.2"], "has not answered for 200ms"),
    ] {
        let job = through(script, options);
        assert!(job.status == Some(1) && job.stderr.starts_with("error: the node agent on far "), "{job:?}");
        assert!(job.stderr.contains(words), "{job:?}");
    }
}

#[test]
fn a_dry_run_places_ranks_and_contacts_no_host() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("hosts"), "\u{feff}a slots=2\r\nb[1-2] gpus=0,2").unwrap();
    let dry_run = |options: &[&str]| {
        run(sandbox.rankwise(&["launch", "--ssh", "touch contacted", "--hostfile", "hosts", "--dry-run"]).args(options))
    };
    assert_eq!(dry_run(&["-n", "3"]).stdout.lines().last(), Some("rank 2 on b1, local rank 0"));
    assert_eq!(dry_run(&["--per-node", "1"]).stdout.lines().last(), Some("rank 2 on b2, local rank 0"));
    for (options, words) in [(["-n", "7"], "-n is 7, but the hosts have 6 slots"), (["--per-node", "gpu"], "a's GPUs")]
    {
        let job = dry_run(&options);
        assert!(job.status == Some(2) && job.stderr.contains(words), "{job:?}");
    }
    assert!(!sandbox.path("contacted").exists());
}

#[test]
fn per_node_gpu_on_a_host_without_one_is_an_error() {
    let job = run(Sandbox::new().rankwise(&["launch", "--per-node", "gpu", "true"]).env("CUDA_VISIBLE_DEVICES", ""));
    assert!(job.status == Some(1) && job.stderr.contains("finds no GPU on "), "{job:?}");
}

#[test]
fn the_doctor_gives_a_cure_for_a_fault() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("rankwise"), "").unwrap();
    let doctor = run(&mut sandbox.rankwise(&["doctor"]));
    assert!(doctor.status == Some(1) && doctor.stdout.contains("cure: set XDG_STATE_HOME"), "{doctor:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_doctor_per_node_and_status_see_the_gpu() {
    let sandbox = Sandbox::new();
    let doctor = run(&mut sandbox.rankwise(&["doctor"]));
    assert!(doctor.stdout.contains("GPU 0: NVIDIA") && doctor.stdout.contains("libnvrtc.so loads"), "{doctor:?}");
    let job = run(sandbox.rankwise(&["launch", "--per-node", "gpu", "echo"]).env("CUDA_VISIBLE_DEVICES", "0"));
    assert_eq!(job.stdout, "[0] \n", "{job:?}");

    let mut command = sandbox.rankwise(&["generate", "--input", "-", "--log-dir", "logs", "--model"]);
    command.arg(crate::support::fixtures().join("models/llama-default")).env("CUDA_VISIBLE_DEVICES", "0");
    let job = command.stdin(std::process::Stdio::piped()).spawn().unwrap();
    sandbox.wait_for_log(0, "loaded");
    let status = run(&mut sandbox.rankwise(&["status", "--json", "--stacks"]));
    assert!(status.stdout.contains(r#""gpu":"0""#), "{status:?}");
    assert_eq!(finish(job).status, Some(0));
}

#[test]
fn an_ssh_that_is_still_connecting_ends_with_the_launcher() {
    for command in [&["launch", "true"][..], &["doctor"]] {
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("shell"), "echo $$ >draft; mv draft pid; exec sleep 600").unwrap();
        let options = ["--ssh", "bash shell", "--host", "far"];
        let job = sandbox.rankwise(&command[..1]).args(options).args(&command[1..]).spawn().unwrap();
        eventually(|| sandbox.path("pid").exists());
        signal(&job, Signal::SIGKILL);
        finish(job);
        eventually(|| all_gone(&[vec![Pid::from_raw(sandbox.read("pid").trim().parse().unwrap())]]));
    }
}

#[test]
fn the_interface_and_the_users_exceptions_reach_another_node() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("shell"), r#"exec env -i PATH="$PATH" sh -c "$2""#).unwrap();
    let mut command = sandbox.rankwise(&["launch", "--ssh", "bash shell", "--host", "far", "--interface", "lo"]);
    command.envs([("RANKWISE_INTERFACE", "old"), ("GLOO_SOCKET_IFNAME", "own")]).env_remove("NCCL_SOCKET_IFNAME");
    let job = run(command.args(["sh", "-c", "echo $RANKWISE_INTERFACE $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME"]));
    assert_eq!(job.stdout, "[0] lo lo own\n", "{job:?}");
}

#[test]
fn the_doctor_gives_up_on_a_check_that_hangs() {
    let sandbox = Sandbox::new();
    // The loader waits for ever to open a pipe that nobody writes to.
    assert_eq!(run(sandbox.command("mkfifo").arg("stuck")).status, Some(0));
    let doctor = run(&mut sandbox.rankwise(&["doctor", "-x", "LD_PRELOAD=./stuck", "--node-timeout", "0.05"]));
    assert!(doctor.status == Some(1) && doctor.stdout.contains("has not finished a check in 200ms"), "{doctor:?}");
}
