//! What the server answers.

use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{CHAT, Server, TEXT, command, model, with};
use crate::support;

/// A fixture's requests, each with the reference's answer.
fn cases(folder: &Path) -> Vec<(Value, Value)> {
    let [requests, expected] = ["requests.jsonl", "expected.jsonl"].map(|name| folder.join(name));
    let [requests, expected] = [requests, expected].map(|path| std::fs::read_to_string(path).unwrap());
    let parse = |line| serde_json::from_str(line).unwrap();
    let cases: Vec<_> = requests.lines().map(parse).zip(expected.lines().map(parse)).collect();
    assert!(!cases.is_empty());
    cases
}

#[track_caller]
fn assert_close<'a>(logprobs: impl ExactSizeIterator<Item = &'a Value>, expected: &Value) {
    let expected = expected["logprobs"].as_array().unwrap();
    assert_eq!(logprobs.len(), expected.len());
    for (found, wanted) in logprobs.zip(expected) {
        assert!((found.as_f64().unwrap() - wanted.as_f64().unwrap()).abs() < 5e-3, "{found} is not {wanted}");
    }
}

#[test]
fn the_official_client_works_against_two_ranks() {
    let model = model("qwen3-default");
    let template = support::fixtures().join("text/templates/hermes.jinja");
    std::fs::copy(template, model.path().join("chat_template.jinja")).unwrap();
    let server = Server::start_on(model, "-n 2 --api-key sesame");
    let python = std::env::var("RANKWISE_TEST_PYTHON")
        .unwrap_or(concat!(env!("CARGO_TARGET_TMPDIR"), "/../test-tools/bin/python").into());
    let run = Command::new(python)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/serve/openai_client.py"))
        .args([&format!("http://{}/v1", server.address), "sesame"])
        .env("no_proxy", "*")
        .output()
        .expect("this needs Python with openai and jsonschema: run scripts/test, or set RANKWISE_TEST_PYTHON");
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
}

#[test]
fn the_model_and_its_adapter_answer_as_transformers_and_peft_do() {
    let (adapter, model) = (support::fixtures().join("adapters/all"), model("llama-default"));
    let mut command = command(model.path(), "--dtype f32");
    let server = Server::spawn(command.arg(format!("--lora=tuned={}", adapter.display())), model).ready();
    let listed = server.ask("GET /v1/models").json();
    assert_eq!((&listed["data"][1]["id"], &listed["data"][1]["parent"]), (&json!("tuned"), &json!("tiny")));
    for (name, folder) in [("tiny", server.model.path()), ("tuned", &adapter)] {
        for (request, expected) in cases(folder) {
            let answer = server.post(TEXT, &with(request, json!({"model": name, "return_token_ids": true}))).json();
            let choice = &answer["choices"][0];
            assert_eq!((&answer["model"], &choice["token_ids"]), (&json!(name), &expected["token_ids"]));
            assert_close(choice["logprobs"]["token_logprobs"].as_array().unwrap().iter(), &expected);
        }
    }
}

#[test]
fn images_in_data_urls_are_answered_as_transformers_does() {
    let vision = support::fixtures().join("vision");
    let server = Server::start_on(crate::support::copy_of_folder(&vision.join("model")), "--dtype f32");
    let (mut request, expected) = cases(server.model.path()).remove(3);
    let parts = request["messages"][0]["content"].as_array_mut().unwrap();
    for url in parts.iter_mut().filter_map(|part| part.pointer_mut("/image_url/url")) {
        let file = std::fs::read(vision.join("pictures").join(url.as_str().unwrap())).unwrap();
        *url = json!(format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file)));
    }
    let answer = server.post(CHAT, &request).json();
    let entries = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_close(entries.iter().map(|entry| &entry["logprob"]), &expected);
    assert_eq!(answer["usage"]["prompt_tokens"], expected["prompt_tokens"]);
    assert_eq!(server.post("/tokenize", &request).json()["count"], expected["prompt_tokens"]);
    assert_eq!(server.metric("multimodal_images_total"), 2.0);
    assert_eq!(server.metric("speculation_info{strategy=\"none\"}"), 1.0);
}

#[test]
fn a_prompt_is_scored_as_it_would_be_generated() {
    let server = Server::start("--dtype f32");
    let start = json!({"prompt": [40, 41, 42], "logprobs": 2, "seed": 1, "ignore_eos": true, "return_token_ids": true});
    let made = server.post(TEXT, &start).json()["choices"][0].take();
    let whole = [made["prompt_token_ids"].as_array().unwrap().clone(), made["token_ids"].as_array().unwrap().clone()];
    let scoring = json!({"prompt": [whole.concat(), whole[0]], "echo": true, "logprobs": 2, "max_tokens": 0});
    let scored = server.post(TEXT, &scoring).json();
    assert_eq!((&scored["usage"]["prompt_tokens"], &scored["usage"]["completion_tokens"]), (&json!(22), &json!(0)));
    for column in ["tokens", "token_logprobs", "top_logprobs"] {
        let scores = scored["choices"][0]["logprobs"][column].as_array().unwrap();
        assert_eq!(scores[3..], made["logprobs"][column].as_array().unwrap()[..], "{column}");
        assert_eq!(scores[0].is_null(), column != "tokens");
    }
    assert_eq!(scored["choices"][1]["text"], "FGH");

    let streamed: Vec<_> = server.post(TEXT, &with(scoring, json!({"stream": true}))).events().collect();
    let first = streamed.iter().find(|chunk| chunk["choices"][0]["index"] == 0).unwrap();
    assert_eq!(first["choices"][0], scored["choices"][0]);

    let by_id = server.post(TEXT, &json!({"prompt": whole.concat(), "prompt_logprobs": 0, "max_tokens": 1})).json();
    let (choice, token) = (&by_id["choices"][0], whole[1][0].to_string());
    assert_eq!(choice["prompt_logprobs"][3][token]["logprob"], made["logprobs"]["token_logprobs"][0]);
    assert!(choice["logprobs"].is_null());
}

#[test]
fn offsets_count_characters_and_tokens_round_trip() {
    let (server, text) = (Server::start(""), "a é<|turn|>b");
    let listed = server.post("/tokenize", &json!({"prompt": text, "return_token_strs": true})).json();
    assert_eq!(listed["token_strs"], json!(["a", " ", "bytes:\\xc3", "bytes:\\xa9", "<|turn|>", "b"]));
    assert_eq!(listed["count"], 6);
    assert_eq!(server.post("/detokenize", &json!({"tokens": listed["tokens"]})).json()["prompt"], text);

    let echoed = server.post(TEXT, &json!({"prompt": text, "echo": true, "logprobs": 0, "max_tokens": 1})).json();
    assert_eq!(echoed["choices"][0]["logprobs"]["text_offset"], json!([0, 1, 2, 2, 3, 11, 12]));
    assert!(echoed["choices"][0]["text"].as_str().unwrap().starts_with(text));

    let chat = json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1});
    assert_eq!(
        server.post("/tokenize", &chat).json()["count"],
        server.post(CHAT, &chat).json()["usage"]["prompt_tokens"]
    );
}

#[test]
fn hidden_states_have_a_row_for_each_token() {
    let body = json!({"prompt": [7, 8, 7], "hidden_states": [0, 2], "max_tokens": 1});
    let states = Server::start("").post(TEXT, &body).json()["choices"][0]["hidden_states"].take();
    assert_eq!((&states["prefill_length"], &states["input_ids"]), (&json!(3), &body["prompt"]));
    let rows = |layer: &str| states["layers"][layer].as_array().unwrap().chunks(40).collect::<Vec<_>>();
    // The embeddings of a token are the same anywhere, and the outputs are not.
    assert!(rows("0").len() == 3 && rows("0")[0] == rows("0")[2] && rows("2")[0] != rows("2")[2]);
}

#[test]
fn the_benchmark_runs_through_the_server() {
    let run = Command::new(support::binary())
        .args("bench engine --http --random-weights --device cpu --threads 1 --workload batch-8 --json".split(' '))
        .arg("--model")
        .arg(support::fixtures().join("models/llama-default"))
        .output()
        .unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    assert!(String::from_utf8_lossy(&run.stdout).contains(r#"{"workload":"batch-8","value":"#));
}
