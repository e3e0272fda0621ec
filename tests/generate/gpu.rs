//! Cache hits, drafts, grammars and stages on a GPU, against transformers and the CPU in float32.

use serde_json::{Value, json};

use crate::harness::{answer, generate};
use crate::reference::{CHUNKED, assert_near_on, cases, generate_on};
use crate::support::tiny;

/// Chains and trees of both strategies, with drafts of the full length.
fn strategies(draft: &str) -> [String; 3] {
    let draft = tiny(draft).display().to_string();
    ["ngram --draft-top-k 3".into(), draft.clone(), format!("{draft} --draft-top-k 3")]
        .map(|source| format!("--no-adaptive-draft --draft {source}"))
}

#[test]
#[ignore = "needs a GPU"]
fn drafts_stay_near_float32() {
    for (name, dtype) in [("qwen3-default", "bf16"), ("mistral-window", "f16")] {
        for strategy in strategies(name) {
            let model = tiny(name);
            assert_near_on(
                &mut generate_on("cuda", &format!("{strategy} {CHUNKED}")),
                &model,
                &cases(&model),
                dtype,
                2,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cache_hits_stay_near_float32() {
    let (model, in_turn) = (tiny("qwen3-default"), || generate_on("cuda", "--max-num-seqs 1"));
    let cases = cases(&model);
    assert_near_on(&mut in_turn(), &model, &cases, "f16", 3);
    let (longest, _) = cases.last().unwrap();
    let results = answer(in_turn().arg("--model").arg(&model), &[longest.clone(), longest.clone()]).results();
    assert_eq!(results[1]["cached_tokens"], 192, "three pages of {}", results[1]);
}

#[test]
#[ignore = "needs a GPU"]
fn stages_and_replicas_stay_near_float32() {
    let model = tiny("qwen2-window");
    for plan in ["-n 2 --pp 2", "-n 4 --pp 2", "-n 2 --dp 2", "-n 2 --pp 2 --comm thread"] {
        assert_near_on(&mut generate_on("cuda", &format!("{plan} {CHUNKED}")), &model, &cases(&model), "f16", 2);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sampling_under_a_grammar_and_penalties_gives_the_cpus_tokens() {
    let schema = json!({"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 4, "maxItems": 6});
    let request = |seed: u32| {
        let prompt: Vec<_> = (0..45).map(|place| 3 + place % 11 * 17).collect();
        let mut request =
            json!({"prompt": prompt, "max_tokens": 16, "seed": seed, "temperature": 0.7, "frequency_penalty": 1.5});
        if seed.is_multiple_of(2) {
            request["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "list", "schema": schema}});
        }
        request
    };
    let (model, requests) = (tiny("llama-default"), Vec::from_iter((0..8).map(request)));
    let tokens = |results: Vec<Value>| Vec::from_iter(results.into_iter().map(|result| result["token_ids"].clone()));
    let expected = tokens(answer(&mut generate(&model, "--dtype f32"), &requests).results());
    let [ngram, chain, tree] = strategies("llama-default");
    for options in [String::new(), ngram, format!("{chain} -n 2"), format!("{tree} -n 2 --pp 2"), tree] {
        let mut command = generate_on("cuda", &format!("--dtype f16 {options}"));
        let answers = tokens(answer(command.arg("--model").arg(&model), &requests).results());
        // Rounding may flip a near-tie.
        let same = answers.iter().zip(&expected).filter(|(got, want)| got == want).count();
        assert!(same + 2 >= requests.len(), "{options}: {answers:?}, not {expected:?}");
    }
}
