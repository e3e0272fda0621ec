//! Request files of each kind, and what their results hold.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{answer, generate, parse_lines, run};
use crate::support::{self, tiny};

fn fixture(path: &str) -> PathBuf {
    support::fixtures().join(path)
}

fn lines_of(path: impl AsRef<Path>) -> Vec<Value> {
    parse_lines(&std::fs::read_to_string(path).unwrap())
}

#[test]
fn model_or_the_option_selects_an_adapter() {
    let references = ["adapters/all", "adapters/rslora", "models/llama-default"];
    let request = |(folder, model): (&str, Value)| {
        let mut request = lines_of(fixture(folder).join("requests.jsonl")).swap_remove(1);
        request["model"] = model;
        request
    };
    let models = [json!("all"), json!(null), json!("llama-default"), json!("al")];
    let requests: Vec<_> = references.into_iter().cycle().zip(models).map(request).collect();
    let options = "--dtype f32 --lora all=all --lora rslora=rslora --adapter rslora";
    let ran = answer(generate(tiny("llama-default"), options).current_dir(fixture("adapters")), &requests);
    let results = parse_lines(&ran.stdout);
    for (result, folder) in results.iter().zip(references) {
        assert_eq!(result["token_ids"], lines_of(fixture(folder).join("expected.jsonl"))[1]["token_ids"], "{folder}");
    }
    assert!(ran.status == 3 && results[3]["error"].as_str().unwrap().contains("rslora"));
    assert_eq!(run(&mut generate(tiny("llama-default"), "--adapter missing hi"), "").status, 2);
}

#[test]
fn an_edge_llm_file_brings_its_adapters_and_images_to_every_rank_and_resumes_in_shards() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in.json"), folder.path().join("out"));
    let question = &lines_of(fixture("vision/model/requests.jsonl"))[0]["messages"][0]["content"][1];
    let request = |picture: &str, adapter: &str| {
        let content = json!([{"type": "image", "image": picture}, question]);
        json!({"messages": [{"role": "user", "content": content}], "lora_name": adapter})
    };
    let requests = [request("wide.png", "tuned"), request("missing.png", ""), request("tiny.png", "")];
    let file = json!({
        "temperature": 0, "max_generate_length": 12, "available_lora_weights": {"tuned": "../adapter"},
        "requests": requests,
    });
    std::fs::write(&input, format!("{file:#}")).unwrap();
    let command = |options: &str| {
        let mut command = generate(fixture("vision/model"), &format!("--dtype f32 {options} --input"));
        command.arg(&input).current_dir(fixture("vision/pictures"));
        command
    };
    let first_shard = |more| run(command(&format!("--shard 0/2 --resume {more}")).arg("--output").arg(&output), "");
    first_shard("-n 2").results();
    let whole = std::fs::read_to_string(&output).unwrap();
    std::fs::write(&output, &whole[..whole.len() - 9]).unwrap();
    assert!(first_shard("").stderr.contains("2 requests (1 from earlier runs)"));
    let results = lines_of(&output);
    for (index, reference) in [(0, "vision/adapter"), (2, "vision/model")] {
        let result = results.iter().find(|result| result["index"] == index).unwrap();
        assert_eq!(result["token_ids"], lines_of(fixture(reference).join("expected.jsonl"))[index]["token_ids"]);
    }
    let error = parse_lines(&run(&mut command("--shard 1/2"), "").stdout)[0]["error"].to_string();
    assert!(error.contains("line 26: cannot read the image"), "{error}");
}

#[test]
fn results_hold_the_prompts_scores_and_states_only_when_asked() {
    let plain = lines_of(tiny("llama-default").join("requests.jsonl")).swap_remove(0);
    let expected = lines_of(tiny("llama-default").join("expected.jsonl")).swap_remove(0);
    let prompt = [&plain["prompt"][0], &expected["token_ids"][0], &expected["token_ids"][1]];
    let asking = json!({"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 1, "hidden_states": [0, 2]});
    let results = answer(&mut generate(tiny("llama-default"), "--dtype f32"), &[plain.clone(), asking]).results();
    assert!(["prompt_logprobs", "hidden_states", "speculation"].iter().all(|name| results[0].get(name).is_none()));

    let scores = results[1]["prompt_logprobs"].as_array().unwrap();
    assert!(scores.iter().map(|at| &at["token_id"]).eq(prompt[1..].iter().copied()));
    assert!((scores[1]["logprob"].as_f64().unwrap() - expected["logprobs"][1].as_f64().unwrap()).abs() < 1e-3);
    let states = &results[1]["hidden_states"];
    let rows: Vec<Vec<f32>> = serde_json::from_value(states["layers"]["2"].clone()).unwrap();
    assert_eq!((&states["input_ids"], rows.len(), rows[2].len()), (&json!(prompt), 3, 72));
}

#[test]
fn lines_that_share_a_system_prompt_or_a_session_reuse_it() {
    let system = json!({"role": "system", "content": "x".repeat(100)});
    let chat = |question: &str| json!({"messages": [system, {"role": "user", "content": question}]});
    let turn = |tokens: usize| json!({"prompt": vec![7; tokens], "session_id": "s"});
    let requests = [chat("a"), chat("b"), turn(70), turn(90)];
    let results = answer(&mut generate(tiny("llama-default"), "--max-tokens 2"), &requests).results();
    let cached: Vec<_> = results.iter().map(|result| result["cached_tokens"].as_u64().unwrap()).collect();
    assert!(matches!(cached[..], [0, 64..200, 0, 64..200]), "{cached:?}");
}

#[test]
fn drafts_show_in_results_and_timings() {
    let mut command = generate(tiny("llama-default"), "--json --ignore-eos --max-tokens 20 hi --draft");
    let ran = run(command.arg(tiny("llama-default")), "");
    let drafted = ran.results()[0]["speculation"]["drafted_tokens"].as_u64().unwrap();
    assert!(ran.stderr.contains(&format!(" of {drafted} drafts accepted (draft-model)")), "{}", ran.stderr);
}
