//! Hostfiles on the command line, and nodes that go wrong, with shell scripts standing for ssh.

use std::fs;

use crate::harness::{Finished, Sandbox, run};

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
    assert_eq!(crate::harness::finish(job).status, Some(0));
}
