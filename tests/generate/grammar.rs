//! Answers under a schema, and replies with reasoning and tool calls.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{answer, generate, parse_lines, run};
use crate::support::{self, copy_of, tiny};

fn schema() -> Value {
    let properties = json!({"n": {"type": "integer", "minimum": 0, "maximum": 99}, "s": {"enum": ["é", "b"]}});
    json!({"type": "object", "properties": properties, "required": ["n", "s"], "additionalProperties": false})
}

#[track_caller]
fn assert_fits_schema(json: &str) {
    let value: Value = serde_json::from_str(json).unwrap();
    assert!(value["n"].as_u64().unwrap() < 100 && ["é", "b"].contains(&value["s"].as_str().unwrap()), "{json}");
    assert_eq!(value.as_object().unwrap().len(), 2);
}

/// A model that reasons, and calls tools in the Hermes format.
fn agent() -> TempDir {
    let model = copy_of("llama-default");
    let template = support::fixtures().join("text/templates/hermes.jinja");
    std::fs::copy(template, model.path().join("chat_template.jinja")).unwrap();
    model
}

#[test]
fn sampled_answers_fit_their_schema_with_and_without_drafts() {
    let refused = json!({"prompt": "a", "guided_json": {"$ref": "other.json"}});
    let requests: Vec<_> = std::iter::repeat_n(json!({"prompt": "a"}), 12).chain([refused]).collect();
    let texts = |options: &str| {
        let mut command = generate(tiny("llama-default"), &format!("-n 2 --seed 1 --temperature 2 {options}"));
        let mut results =
            parse_lines(&answer(command.args(["--json-schema", &schema().to_string()]), &requests).stdout);
        assert!(results.pop().unwrap()["error"].as_str().unwrap().contains("$ref"));
        assert!(results.iter().all(|result| result["finish_reason"] == "stop"));
        results.iter().map(|result| result["text"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let plain = texts("");
    plain.iter().for_each(|text| assert_fits_schema(text));
    assert!(plain.iter().any(|text| *text != plain[0]));
    assert_eq!(texts("--draft ngram"), plain);
}

#[test]
fn a_result_has_the_reasoning_and_the_calls_of_its_reply() {
    let ask = |more: Value| {
        let mut body = json!({"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 200});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        body
    };
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": schema()}});
    let no_thinking = json!({"enable_thinking": false});
    let tokenizer = rankwise::text::Tokenizer::from_folder(tiny("llama-default")).unwrap();
    let less_than = tokenizer.token("<").unwrap().0.to_string();
    let requests = [
        ask(json!({"tools": [tool], "tool_choice": tool, "chat_template_kwargs": no_thinking})),
        ask(json!({"guided_choice": ["Yes."], "logit_bias": {less_than: 100}, "max_tokens": 10})),
    ];
    let results = answer(&mut generate(agent().path(), ""), &requests).results();
    let call = &results[0]["tool_calls"][0];
    assert_eq!([&call["name"], &results[0]["content"]], ["f", ""]);
    assert_fits_schema(call["arguments"].as_str().unwrap());
    let reasoning = results[1]["reasoning"].as_str().unwrap();
    assert!(reasoning.starts_with("<<<") && results[1]["text"] == format!("<think>{reasoning}"), "{}", results[1]);
}

#[test]
fn under_a_schema_reasoning_stays_out_of_standard_output() {
    let model = agent();
    std::fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}<think>").unwrap();
    let mut command = generate(&model, "--seed 1 --max-tokens 30 hi --json-schema");
    let ran = run(command.arg(schema().to_string()), "");
    assert!(ran.status == 0 && ran.stdout == "\n" && ran.stderr.find("\n\nloaded in") > Some(10), "{}", ran.stderr);
}
