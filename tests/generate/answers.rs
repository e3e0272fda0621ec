//! What an answer holds, and where it ends.

use serde_json::{Value, json};

use crate::harness::{SMOLLM2, answer, generate, parse_lines, rankwise, run};
use crate::support::{self, copy_of, patch, tiny};

fn first_line(path: std::path::PathBuf) -> Value {
    parse_lines(&std::fs::read_to_string(path).unwrap()).swap_remove(0)
}

#[test]
fn two_ranks_stream_the_answer_that_transformers_gives_and_then_their_timings() {
    let options = "-n 2 --dtype f32 --temperature 0 --max-tokens 15";
    let ask = |more: &str| run(generate(SMOLLM2, &format!("{options} {more}")).arg("Why is the sky blue?"), "");
    let (streamed, whole) = (ask(""), ask("--json").results().swap_remove(0));
    assert_eq!(whole["token_ids"], first_line(support::fixtures().join("smollm2/expected.jsonl"))["token_ids"]);
    assert_eq!(streamed.stdout, format!("{}\n", whole["text"].as_str().unwrap()));
    assert!(streamed.stderr.lines().last().unwrap().contains("15 generated"), "{}", streamed.stderr);

    // The stop string spans tokens, and a later one that is listed first does not win.
    let text = whole["text"].as_str().unwrap();
    let (late, early) = (&text[40..50], &text[10..24]);
    let stopped = run(generate(SMOLLM2, options).args(["--stop", late, "--stop", early, "Why is the sky blue?"]), "");
    assert_eq!(stopped.stdout, format!("{}\n", &text[..10]));
}

#[test]
fn any_end_token_of_either_config_ends_the_answer_unless_ignored() {
    let mut request = first_line(tiny("llama-default").join("requests.jsonl"));
    let all: Vec<u32> =
        serde_json::from_value(first_line(tiny("llama-default").join("expected.jsonl"))["token_ids"].take()).unwrap();
    let cut = |end: u32| &all[..=all.iter().position(|&token| token == end).unwrap()];
    let unused = (0..).find(|token| !all.contains(token)).unwrap();
    let ignoring = request.clone();
    request["ignore_eos"] = json!(false);

    for (config, generation, end) in
        [(json!(all[2]), json!([unused]), all[2]), (json!(unused), json!([unused, all[4]]), all[4])]
    {
        let model = copy_of("llama-default");
        patch(model.path().join("config.json"), json!({"eos_token_id": config}));
        patch(model.path().join("generation_config.json"), json!({"eos_token_id": generation}));
        let results = answer(&mut generate(&model, "--dtype f32"), &[request.clone(), ignoring.clone()]).results();
        assert_eq!([&results[0]["token_ids"], &results[0]["finish_reason"]], [&json!(cut(end)), &json!("stop")]);
        assert_eq!([&results[1]["token_ids"], &results[1]["finish_reason"]], [&json!(all), &json!("length")]);
    }
}

#[test]
fn sampling_covers_the_vocabulary_and_nothing_past_it_on_uneven_shards() {
    let model = tiny("llama-linear");
    let config: Value = serde_json::from_str(&std::fs::read_to_string(model.join("config.json")).unwrap()).unwrap();
    let requests = vec![json!({"prompt": [5], "temperature": 1000, "max_tokens": 120, "ignore_eos": true}); 32];
    let results = answer(&mut generate(&model, "-n 3 --seed 1"), &requests).results();
    let tokens = results.iter().flat_map(|result| result["token_ids"].as_array().unwrap());
    assert_eq!(tokens.map(|token| token.as_u64().unwrap()).max().unwrap() + 1, config["vocab_size"]);
}

#[test]
fn a_seeded_file_gives_the_same_answers_however_it_is_batched() {
    let request = |i: usize| json!({"prompt": vec![7 + i; 1 + i * 9], "max_tokens": 20, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 2});
    let requests: Vec<Value> = (0..12).chain([0]).map(request).collect();
    let results = |options: &str| answer(&mut generate(tiny("qwen3-default"), options), &requests).results();
    let together = results("--seed 3");
    assert_eq!(results("--seed 3 --max-num-seqs 1 --threads 1"), together);
    assert_eq!(results("--seed 3 --max-num-seqs 5 --max-num-batched-tokens 7"), together);
    assert_ne!(together[0]["token_ids"], together[12]["token_ids"], "each line has a seed of its own");
    assert_ne!(results("--seed 4"), together);
}

#[test]
fn an_answer_is_cut_at_the_end_of_the_context() {
    let request = json!({"prompt": vec![9; 30], "max_tokens": 1000, "ignore_eos": true});
    let results = answer(&mut generate(tiny("mistral-window"), "--max-model-len 33"), &[request]).results();
    assert_eq!(
        (results[0]["token_ids"].as_array().unwrap().len(), &results[0]["finish_reason"]),
        (3, &json!("length"))
    );
}

#[test]
fn an_output_file_gets_every_result_and_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("results.jsonl");
    let requests: Vec<Value> =
        (0..200).map(|i| json!({"custom_id": format!("r{i}"), "body": {"prompt": "hi"}})).collect();
    let go = || {
        answer(generate(tiny("llama-default"), "-n 2 --max-tokens 2 --max-num-seqs 4 --output").arg(&output), &requests)
    };
    // A run that failed before its first result does not stand in the way.
    assert_eq!(answer(generate(folder.path(), "--output").arg(&output), &requests).status, 1);
    assert!(go().results().is_empty());
    let written = std::fs::read_to_string(&output).unwrap();
    let mut results = parse_lines(&written);
    results.sort_by_key(|result| result["index"].as_u64());
    assert!(results.iter().map(|result| &result["custom_id"]).eq(requests.iter().map(|request| &request["custom_id"])));

    let again = go();
    assert!(again.status == 2 && again.stderr.contains("exists already"), "{}", again.stderr);
    assert_eq!(std::fs::read_to_string(&output).unwrap(), written);
}

#[test]
fn the_engine_benchmark_runs_from_a_config_alone() {
    let model = tempfile::tempdir().unwrap();
    std::fs::copy(tiny("qwen3-default").join("config.json"), model.path().join("config.json")).unwrap();
    let options =
        "bench engine -n 2 --device cpu --random-weights --json --workload first-token-128,decode-1,step-3x20 --model";
    let rows = run(rankwise().args(options.split(' ')).arg(model.path()), "").results();
    let named: Vec<_> =
        rows.iter().map(|row| (row["workload"].as_str().unwrap(), row["unit"].as_str().unwrap())).collect();
    assert_eq!(named, [("ready", "s"), ("first-token-128", "ms"), ("decode-1", "tokens/s"), ("step-3x20", "ms")]);
    assert!(rows.iter().all(|row| row["value"].as_f64().unwrap() > 0.0));
}

#[test]
fn the_comm_benchmark_times_the_ranks_that_the_options_place() {
    let rows = run(rankwise().args("bench comm --json --comm tcp --per-node 3".split(' ')), "").results();
    assert!(rows.len() == 9 && rows.iter().all(|row| row["ranks"] == 3 && row["transport"] == "tcp"), "{rows:?}");
    let refused = run(rankwise().args("bench comm --comm tcp --interface absent0".split(' ')), "");
    assert!(refused.status != 0 && refused.stderr.contains("absent0"), "{}", refused.stderr);
}
