//! `rankwise generate` as the ranks of a group, under each starter.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Output};
use std::thread::{sleep, spawn};
use std::time::Duration;

use nix::sys::stat::Mode;

use crate::job::{HYDRA, MPIRUN, command_of};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama-default");

/// `starter` is `env` for our own launcher.
fn generate(starter: &str, model: &str, options: &[&str]) -> Output {
    let (mut command, state) = (command_of(starter), tempfile::tempdir().unwrap());
    command.arg(env!("CARGO_BIN_EXE_rankwise")).args(["generate", "--model", model, "--device", "cpu"]);
    command.args(["--dtype", "f32", "--temperature", "0", "--max-tokens", "12", "--json", "--raw", "Once upon a time"]);
    command.args(options).env("XDG_STATE_HOME", state.path()).output().unwrap()
}

/// The starters, each with the options for its ranks.
fn starters() -> Vec<(String, &'static [&'static str])> {
    let plain = [(MPIRUN, &[][..]), (HYDRA, &[])];
    let linked = if crate::job::Start::linked_mpi() == crate::job::Start::Hydra { HYDRA } else { MPIRUN };
    let over_mpi = cfg!(feature = "mpi").then_some((linked, &["--comm", "mpi"][..]));
    plain.into_iter().chain(over_mpi).map(|(starter, options)| (format!("{starter} -n 2"), options)).collect()
}

#[test]
fn every_starter_prints_the_same_tokens_once() {
    let tokens = |output: Output| {
        assert!(output.status.success(), "{output:?}");
        let only_line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        only_line["token_ids"].as_array().filter(|tokens| !tokens.is_empty()).unwrap().clone()
    };
    let expected = tokens(generate("env", MODEL, &["-n", "2"]));
    assert_eq!(tokens(generate("env", MODEL, &["-n", "2", "--comm", "tcp"])), expected);
    for (starter, options) in starters() {
        assert_eq!(tokens(generate(&starter, MODEL, options)), expected, "{starter} {options:?}");
    }
}

#[test]
fn a_failure_of_all_ranks_is_printed_once() {
    let empty = tempfile::tempdir().unwrap();
    for (starter, options) in starters() {
        let output = generate(&starter, empty.path().to_str().unwrap(), options);
        let messages = String::from_utf8_lossy(&output.stderr).matches("error: ").count();
        assert!(!output.status.success() && messages == 1, "{starter} {options:?}: {output:?}");
    }
}

#[test]
fn an_input_that_opens_late_or_pauses_is_no_timeout() {
    let (none, pause) = (Duration::ZERO, Duration::from_millis(4500));
    let run = |transport, (before_opening, between_lines)| {
        let folder = tempfile::tempdir().unwrap();
        let input = folder.path().join("input");
        nix::unistd::mkfifo(&input, Mode::S_IRWXU).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        command.args(["generate", "--model", MODEL, "--device", "cpu", "--max-tokens", "2", "--input"]).arg(&input);
        command.args(["-n", "2", "--comm", transport, "--comm-timeout", "3"]).env("XDG_STATE_HOME", folder.path());
        spawn(move || {
            sleep(before_opening);
            let mut input = File::options().write(true).open(input)?;
            writeln!(input, r#"{{"prompt": "one"}}"#)?;
            sleep(between_lines);
            writeln!(input, r#"{{"prompt": "two"}}"#)
        });
        let output = command.output().unwrap();
        let answers = String::from_utf8_lossy(&output.stdout).matches("token_ids").count();
        assert!(output.status.success() && answers == 2, "{transport}: {output:?}");
    };
    std::thread::scope(|scope| {
        for transport in ["shm", "tcp"] {
            for pauses in [(pause, none), (none, pause)] {
                scope.spawn(move || run(transport, pauses));
            }
        }
    });
}
