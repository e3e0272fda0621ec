//! Each failure gives one clear message, on one rank or several. The harness checks that nothing is left running.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::harness::{answer, generate, parse_lines, ranks_of, rankwise, run, signal};
use crate::support::{copy_of, patch, tiny};

#[track_caller]
fn assert_one_message(model: impl AsRef<Path>, options: &str, prompt: &str, words: &str) {
    for ranks in ["", "-n 3", "-n 3 --comm thread"] {
        let run = run(generate(&model, &format!("--raw --log-level warn {ranks} {options}")).arg(prompt), "");
        let message = run.stderr.trim_end();
        assert!(
            message.starts_with("error: ") && message.contains(words) && !message.contains('\n'),
            "{ranks}: {message}"
        );
        assert_eq!((run.status, run.stdout.as_str()), (1, ""));
    }
}

#[test]
fn a_missing_checkpoint() {
    let model = copy_of("llama-llama3");
    std::fs::remove_file(model.path().join("model-00002-of-00003.safetensors")).unwrap();
    assert_one_message(&model, "", "hi", "model-00002-of-00003.safetensors is missing");
    assert_one_message(model.path().join("elsewhere"), "", "hi", "elsewhere");
}

#[test]
fn a_truncated_checkpoint() {
    let model = copy_of("qwen2-window");
    let file = std::fs::File::options().write(true).open(model.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 100).unwrap();
    assert_one_message(&model, "", "hi", "model.safetensors");
}

#[test]
fn a_missing_tokenizer() {
    let model = copy_of("qwen2-window");
    std::fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    assert_one_message(&model, "", "hi", "no tokenizer.json");
}

#[test]
fn an_unsupported_architecture() {
    let model = copy_of("llama-default");
    patch(model.path().join("config.json"), json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}));
    assert_one_message(&model, "", "hi", "gpt2");
}

#[test]
fn a_model_too_large_for_memory() {
    let model = copy_of("llama-default");
    let huge = json!({"hidden_size": 32768, "intermediate_size": 131072, "num_hidden_layers": 900, "num_attention_heads": 256, "num_key_value_heads": 8, "head_dim": 128});
    patch(model.path().join("config.json"), huge);
    assert_one_message(&model, "--random-weights", "hi", "too large for memory");
}

#[test]
fn an_over_long_prompt() {
    assert_one_message(tiny("llama-default"), "--max-model-len 20", &"word ".repeat(30), "at most 20");
}

#[test]
fn more_ranks_than_heads() {
    let run = run(&mut generate(tiny("llama-default"), "-n 1000 hi"), "");
    assert!(run.status == 1 && run.stderr.lines().count() == 1 && run.stderr.contains("use at most"), "{}", run.stderr);
}

#[test]
fn an_option_out_of_range_is_wrong_usage() {
    let run = run(&mut generate(tiny("llama-default"), "--top-p 2 hi"), "");
    assert!(run.status == 2 && run.stderr.contains("top_p"), "{}", run.stderr);
}

#[test]
fn an_invalid_request_costs_only_itself() {
    let good = json!({"prompt": [4, 5], "max_tokens": 4, "temperature": 0});
    let bad = [
        json!({"prompt": [1_000_000]}),
        json!({"prompt": []}),
        json!({"prompt": vec![1; 100]}),
        json!({"prompt": "a", "temperature": -1}),
        json!({"prompt": "a", "logit_bias": {"1000000": 1}}),
        json!({"messages": [{"role": "user", "text": "hi"}]}),
        json!("not an object"),
    ];
    let requests = [std::slice::from_ref(&good), &bad, std::slice::from_ref(&good)].concat();
    let run = answer(&mut generate(tiny("llama-default"), "-n 2 --max-model-len 64"), &requests);
    let results = parse_lines(&run.stdout);
    assert_eq!((run.status, results.len()), (3, 9), "{}", run.stderr);
    assert!(results[0]["token_ids"].is_array() && results[0]["token_ids"] == results[8]["token_ids"]);
    for (result, line) in results[1..8].iter().zip(2..) {
        assert!(result["error"].as_str().unwrap().starts_with(&format!("line {line}: ")), "{result}");
    }
}

#[test]
fn a_killed_rank_ends_the_job_and_is_named() {
    let logs = tempfile::tempdir().unwrap();
    let mut command = generate(tiny("llama-default"), "-n 3 --log-level warn --max-tokens 2 --input - --log-dir");
    command.arg(logs.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut job = command.spawn().unwrap();
    let mut stdin = job.stdin.take().unwrap();
    writeln!(stdin, "{}", json!({"prompt": "hi"})).unwrap();
    assert!(BufReader::new(job.stdout.take().unwrap()).lines().next().unwrap().unwrap().contains("token_ids"));

    let ranks = ranks_of(&job);
    signal(ranks[2], nix::sys::signal::SIGKILL);

    let output = job.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && message.starts_with("error: rank 2"), "{message}");
    assert!(ranks.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
}

/// Starts two ranks with torchrun's variables, but no starter that would end a survivor. Kills rank 1 once rank 0
/// has printed something.
fn assert_rank_0_names_its_lost_peer_and_exits(options: &str, stdin: &str) {
    let home = tempfile::tempdir().unwrap();
    let [mut leader, mut follower] = ["0", "1"].map(|rank| {
        let mut command = rankwise();
        command.arg("generate").args(options.split(' ')).arg("--group-file").arg(home.path().join("group"));
        command.arg("--model").arg(tiny("qwen3-default")).env("XDG_STATE_HOME", home.path());
        command.envs([("TORCHELASTIC_RUN_ID", "test"), ("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", "2")]);
        command.envs([("LOCAL_WORLD_SIZE", "2"), ("NCCL_HOSTID", rank), ("NCCL_SOCKET_IFNAME", "lo")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let mut still_open = leader.stdin.take().unwrap();
    still_open.write_all(stdin.as_bytes()).unwrap();
    let printing = leader.stdout.as_mut().unwrap().read_exact(&mut [0; 4]);
    follower.kill().unwrap();
    follower.wait().unwrap();
    let output = leader.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(printing.is_ok() && output.status.code() == Some(1) && message.contains("rank 1 died"), "{message}");
}

#[test]
fn a_rank_that_waits_for_input_does_not_outlive_its_peer() {
    assert_rank_0_names_its_lost_peer_and_exits("--device cpu --max-tokens 1 --input -", "{\"prompt\": \"hi\"}\n");
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_decodes_over_nccl_does_not_outlive_its_peer() {
    assert_rank_0_names_its_lost_peer_and_exits("--raw --ignore-eos --temperature 100 hi", "");
}
