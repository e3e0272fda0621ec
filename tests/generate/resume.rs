//! Files of requests that are interrupted, resumed and sharded.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{generate, parse_lines, ranks_of, run, signal};
use crate::support::{self, copy_of, patch, tiny};

const OPTIONS: &str = "--seed 1 --top-p 0.92 --max-num-seqs 2 --threads 1 --ignore-eos";
/// Enough for a job to be running still when a test on a loaded machine gets to signal it.
const REQUESTS: usize = 1500;

struct Job {
    folder: TempDir,
}

impl Job {
    /// One of its lines is rejected.
    fn new(requests: usize) -> Self {
        let job = Self { folder: TempDir::new().unwrap() };
        let line =
            |i: usize| format!("{}\n", json!({"prompt": [i % 200], "max_tokens": if i == 1 { 0 } else { 4 + i % 9 }}));
        std::fs::write(job.path("in"), (0..requests).map(line).collect::<String>()).unwrap();
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, model: &str, options: &str) -> Command {
        let mut command = generate(tiny(model), &format!("{OPTIONS} --input in {options}"));
        command.current_dir(&self.folder).env("XDG_STATE_HOME", self.folder.path());
        command
    }

    fn written(&self) -> String {
        std::fs::read_to_string(self.path("out")).unwrap_or_default()
    }

    /// Starts the job, and returns once it has added a result.
    fn start(&self, options: &str) -> Child {
        let before = self.written().matches('\n').count();
        let mut child = self.command("llama-default", options).stderr(Stdio::piped()).spawn().unwrap();
        while self.written().matches('\n').count() <= before {
            assert!(child.try_wait().unwrap().is_none(), "{:?}", child.wait_with_output());
            std::thread::sleep(Duration::from_millis(1));
        }
        child
    }

    /// Checks that the output has the results of an undisturbed job, each once.
    fn assert_complete(&self, options: &str) {
        let mut results = parse_lines(&self.written());
        results.sort_by_key(|result| result["index"].as_u64());
        assert_eq!(results.len(), REQUESTS);
        assert_eq!(results, parse_lines(&run(&mut self.command("llama-default", options), "").stdout));
    }
}

#[test]
fn a_job_killed_five_times_gives_the_results_of_an_undisturbed_one() {
    let job = Job::new(REQUESTS);
    for _ in 0..5 {
        let mut child = job.start("--output out --resume");
        child.kill().unwrap();
        child.wait().unwrap();
        std::fs::File::options().append(true).open(job.path("out")).unwrap().write_all(b"{\"index\":29").unwrap();
    }
    for _ in 0..2 {
        let resumed = run(&mut job.command("llama-default", "--output out --resume"), "");
        assert!(resumed.status == 3 && resumed.stderr.contains("earlier runs), 1 rejected"), "{}", resumed.stderr);
        job.assert_complete("");
    }
}

#[test]
fn sigterm_to_every_rank_flushes_and_exits_75() {
    let job = Job::new(REQUESTS);
    let child = job.start("-n 2 --output out");
    ranks_of(&child).into_iter().rev().for_each(|pid| signal(pid, Signal::SIGTERM));
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(75) && message.contains("--resume"), "{message}");
    assert!(message.contains(&format!("\n{} requests", parse_lines(&job.written()).len())), "{message}");

    assert_eq!(run(&mut job.command("llama-default", "-n 2 --output out --resume"), "").status, 3);
    job.assert_complete("-n 2");
}

#[test]
fn an_interrupt_prints_the_results_that_wait_for_an_earlier_one() {
    // With standard input open, the job ends only by the signal. Its first line is the last that could finish.
    let model = copy_of("llama-default");
    patch(model.path().join("config.json"), json!({"max_position_embeddings": 1 << 20}));
    let mut command = generate(&model, &format!("{OPTIONS} --input -"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    writeln!(input, "{}", json!({"prompt": [1], "max_tokens": 1_000_000})).unwrap();
    // These overflow the pipe, so the job has run most of them once they are written.
    for _ in 0..400 {
        writeln!(input, "{:1000}", json!({"prompt": [2], "max_tokens": 1}).to_string()).unwrap();
    }
    signal(child.id(), Signal::SIGTERM);
    let output = child.wait_with_output().unwrap();
    let results = parse_lines(&String::from_utf8(output.stdout).unwrap());
    assert_eq!(output.status.code(), Some(75));
    assert!(results.iter().map(|result| &result["index"]).take(200).eq(1..=200), "{} results", results.len());
}

#[test]
fn a_resumed_job_keeps_the_length_that_memory_allowed_the_first_run() {
    let job = Job::new(0);
    let line = |tokens| format!("{}\n", json!({"prompt": vec![3; tokens], "max_tokens": 40}));
    std::fs::write(job.path("in"), line(1) + &line(10)).unwrap();
    run(&mut job.command("llama-default", "--output out"), "").results();
    std::fs::write(job.path("out"), job.written().split_inclusive('\n').next().unwrap()).unwrap();
    patch(job.path("out.job"), json!({"max_len": 32}));
    run(&mut job.command("llama-default", "--output out --resume"), "").results();
    assert_eq!(parse_lines(&job.written())[1]["token_ids"].as_array().unwrap().len(), 22);
}

#[test]
fn a_restart_by_the_launcher_resumes() {
    let job = Job::new(REQUESTS);
    let child = job.start("-n 2 --max-restarts 1 --output out");
    signal(ranks_of(&child)[0], Signal::SIGKILL);
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(3) && String::from_utf8_lossy(&output.stderr).contains("earlier runs"),
        "{output:?}"
    );
    job.assert_complete("-n 2");
}

#[test]
fn resuming_with_another_input_model_or_option_is_refused_and_loses_nothing() {
    let job = Job::new(100);
    run(&mut job.command("llama-default", "--output out --shard 0/50"), "");
    let record: Value = serde_json::from_str(&std::fs::read_to_string(job.path("out.job")).unwrap()).unwrap();
    let options = json!({"seed": 1, "top_p": 0.92, "ignore_eos": true, "shard": {"first": 0, "count": 50}});
    assert_eq!([&record["format"], &record["options"]], [&json!(1), &options], "stored records must stay valid");
    let written = job.written() + "{\"torn";
    std::fs::write(job.path("out"), &written).unwrap();
    let assert_refused = |model, options, cause| {
        let refused = run(&mut job.command(model, &format!("--output out --resume {options}")), "");
        assert!(refused.status == 1 && refused.stderr.contains(cause), "{}", refused.stderr);
        assert_eq!(job.written(), written);
    };
    assert_refused("llama-default", "--shard 1/50", "another --shard");
    assert_refused("llama-default", "--shard 0/50 --top-k 3", "another --top-k");
    assert_refused("llama-default", "--shard 0/50 --dtype f32", "another --dtype");
    assert_refused("qwen3-default", "--shard 0/50", "another model");
    std::fs::write(job.path("in"), "{\"prompt\": [1]}\n").unwrap();
    assert_refused("llama-default", "--shard 0/50", "another input");
    std::fs::remove_file(job.path("out.job")).unwrap();
    assert_refused("llama-default", "--shard 0/50", "out.job");
}

#[test]
fn shards_divide_a_file_and_keep_its_indices_and_seeds() {
    let job = Job::new(100);
    let results = |options: &str| parse_lines(&run(&mut job.command("llama-default", options), "").stdout);
    let whole = results("");
    for first in 0..3 {
        let share: Vec<Value> = whole.iter().skip(first).step_by(3).cloned().collect();
        assert_eq!(results(&format!("--shard {first}/3")), share);
    }
    assert_eq!(run(&mut job.command("llama-default", "--shard 3/3"), "").status, 2);
}

#[test]
fn a_file_with_the_name_of_the_record_is_left_alone() {
    let job = Job::new(1);
    std::fs::write(job.path("out.job"), "#!/bin/sh").unwrap();
    assert!(run(&mut job.command("llama-default", "--output out"), "").stderr.contains("in the way"));
    assert_eq!(std::fs::read_to_string(job.path("out.job")).unwrap(), "#!/bin/sh");

    std::fs::remove_file(job.path("out")).unwrap();
    std::os::unix::fs::symlink("/dev/null", job.path("out")).unwrap();
    assert_eq!(run(&mut job.command("llama-default", "--output out"), "").status, 0);
    assert_eq!(std::fs::read_to_string(job.path("out.job")).unwrap(), "#!/bin/sh");
}

#[test]
fn resuming_notices_a_changed_adapter_or_schema_but_not_a_moved_one() {
    let job = Job::new(3);
    std::fs::create_dir(job.path("a")).unwrap();
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        std::fs::copy(support::fixtures().join("adapters/all").join(name), job.path("a").join(name)).unwrap();
    }
    std::fs::write(job.path("schema"), r#"{"type": "null"}"#).unwrap();
    let resume = |options: &str| {
        let options = format!("--input in --output out --resume --json-schema schema {options}");
        run(generate(tiny("llama-default"), &options).current_dir(&job.folder), "").stderr
    };
    assert!(resume("--lora x=a").starts_with("3 requests, 1 rejected"));
    std::fs::rename(job.path("a"), job.path("b")).unwrap();
    assert!(resume("--lora x=b").starts_with("3 requests (3 from earlier runs)"));
    assert!(resume("").contains("other adapters"));
    patch(job.path("b/adapter_config.json"), json!({"lora_alpha": 3}));
    assert!(resume("--lora x=b").contains("other adapters"));
    std::fs::write(job.path("schema"), r#"{"type": "array"}"#).unwrap();
    assert!(resume("--lora x=b").contains("another --json-schema"));
}

#[test]
fn a_job_that_the_first_format_stored_resumes() {
    let job = Job::new(3);
    let stored = support::fixtures().join("text/stored");
    for name in ["in", "out", "out.job"] {
        std::fs::copy(stored.join(name), job.path(name)).unwrap();
    }
    let resumed = run(&mut job.command("llama-default", "--output out --resume --logprobs 1"), "");
    assert!(resumed.status == 0 && resumed.stderr.starts_with("3 requests (1 from earlier"), "{}", resumed.stderr);
}
