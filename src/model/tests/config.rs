use serde_json::{Value, json};

use super::{assert_refused, in_repository, read, read_files};
use crate::backend::Rope;
use crate::model::GenerationDefaults;
use crate::sampling::SamplingParams;
use crate::{DType, Token};

#[test]
fn both_spellings_of_rope_and_dtype_give_one_model() {
    let old = json!({"torch_dtype": "float16", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}});
    let new = json!({"dtype": "float16", "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}});
    let old = read(old).unwrap();
    assert_eq!(old, read(new).unwrap());
    assert_eq!((old.dtype, old.rope.frequencies[0]), (Some(DType::F16), 0.5));
}

#[test]
fn each_family_has_the_defaults_of_transformers() {
    let summary = |family| {
        let config = read(json!({"model_type": family, "num_attention_heads": 64})).unwrap();
        let sizes = [config.vocab, config.mlp, config.kv_heads, config.head_dim, config.context_len];
        (sizes, config.windows[31], config.qkv_bias, config.head_norms, config.generation.end_tokens)
    };
    assert_eq!(summary("llama"), ([32000, 11008, 64, 64, 2048], None, false, false, vec![Token(2)]));
    assert_eq!(summary("mistral"), ([32000, 14336, 8, 64, 131072], Some(4096), false, false, vec![Token(2)]));
    assert_eq!(summary("qwen2"), ([151936, 22016, 32, 64, 32768], None, true, false, vec![]));
    assert_eq!(summary("qwen3"), ([151936, 22016, 32, 128, 32768], None, false, true, vec![]));
}

#[test]
fn null_is_not_the_same_as_absent() {
    let config = read(json!({"model_type": "mistral", "sliding_window": null, "num_key_value_heads": null})).unwrap();
    assert_eq!((config.windows[0], config.kv_heads), (None, 32));
}

#[test]
fn windows_follow_the_switch_the_first_layer_and_the_layer_types() {
    let windows = |family, on, types: Value| {
        let json = json!({"model_type": family, "num_hidden_layers": 3, "sliding_window": 8, "max_window_layers": 1,
            "use_sliding_window": on, "layer_types": types});
        read(json).unwrap().windows
    };
    let types = json!(["sliding_attention", "full_attention", "sliding_attention"]);
    assert_eq!(windows("qwen2", false, Value::Null), [None; 3]);
    assert_eq!(windows("qwen2", true, Value::Null), [None, Some(8), Some(8)]);
    assert_eq!(windows("qwen3", true, types.clone()), [Some(8), None, Some(8)]);
    assert_eq!(windows("mistral", false, Value::Null), [Some(8); 3]);
    assert_eq!(windows("mistral", false, types), [Some(8), None, Some(8)]);
    assert_eq!(windows("llama", true, Value::Null), [None; 3]);
}

#[test]
fn rope_frequencies_match_transformers() {
    let cases = std::fs::read_to_string(in_repository("tests/fixtures/ropes.jsonl")).unwrap();
    let (mut exact, mut total) = (0, 0);
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let Rope { frequencies, scale } = read(case["config"].clone()).unwrap().rope;
        let expected: Vec<f32> = serde_json::from_value(case["frequencies"].clone()).unwrap();
        assert_eq!(scale, case["scale"].as_f64().unwrap() as f32, "{}", case["config"]);
        assert_eq!(frequencies.len(), expected.len());
        for (ours, theirs) in frequencies.iter().zip(expected) {
            assert!(ours.to_bits().abs_diff(theirs.to_bits()) <= 2, "{ours} is not {theirs}: {}", case["config"]);
            exact += usize::from(*ours == theirs);
            total += 1;
        }
    }
    // PyTorch's vectorized `pow` is now and then off by one in the last place.
    assert!(total > 0 && exact * 100 >= total * 97, "only {exact} of {total} are exact");
}

#[test]
fn scaling_stretches_the_context() {
    let context = |rope| read(json!({"max_position_embeddings": 4096, "rope_scaling": rope})).unwrap().context_len;
    assert_eq!(context(json!({"type": "linear", "factor": 4})), 16384);
    assert_eq!(context(json!({"type": "yarn", "factor": 4})), 16384);
    assert_eq!(context(json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024})), 4096);
    assert_eq!(context(json!({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4})), 4096);
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let cases = [
        (json!({"model_type": "gemma2"}), "\"gemma2\" is not supported"),
        (json!({"model_type": null}), "`model_type` needs a value"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "does not generate text"),
        (json!({"hidden_act": "gelu"}), "\"gelu\" is not supported"),
        (json!({"torch_dtype": "float8_e4m3fn"}), "\"float8_e4m3fn\" is not supported"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "quantized"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "\"dynamic\" is not supported"),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), "\"longrope\" is not supported"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}), "each layer type"),
        (json!({"rope_scaling": {"type": "llama3", "factor": 8}}), "`low_freq_factor` needs a value"),
        (json!({"rope_scaling": {"type": "linear", "factor": 0}}), "`factor` is 0"),
        (json!({"rope_theta": 1e300}), "out of range"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (json!({"num_key_value_heads": 5}), "multiple of `num_key_value_heads`"),
        (json!({"num_hidden_layers": 1_000_000_000_000_u64}), "`num_hidden_layers` is 1000000000000"),
        (json!({"vocab_size": -1}), "`vocab_size` is -1"),
        (json!({"hidden_size": "big"}), "`hidden_size`"),
        (json!({"hidden_size": 8}), "`head_dim` is 0"),
        (json!({"head_dim": 33}), "must be even"),
        (json!({"model_type": "mistral", "sliding_window": 0}), "`sliding_window` is 0"),
        (json!({"model_type": "qwen3", "layer_types": ["full_attention"]}), "1 entries for 32 layers"),
        (json!({"model_type": "qwen3", "layer_types": vec!["linear_attention"; 32]}), "\"linear_attention\""),
        (json!({"model_type": "qwen3", "layer_types": vec!["sliding_attention"; 32]}), "no window is on"),
    ];
    for (json, words) in cases {
        assert_refused(read(json), &["config.json", words]);
    }
}

#[test]
fn a_missing_or_broken_file_is_named() {
    let config = ("config.json", r#"{"model_type": "llama"}"#.to_string());
    assert_refused(read_files(&[]), &["config.json is missing"]);
    assert_refused(read_files(&[("config.json", "{\"model_".into())]), &["config.json", "not a JSON object"]);
    assert_refused(read_files(&[config, ("generation_config.json", String::new())]), &["generation_config.json"]);
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = read_files(&[("config.json", "\u{feff}{\r\n\"model_type\": \"llama\"\r\n}\r\n".into())]);
    assert_eq!(saved.unwrap(), read(json!({})).unwrap());
}

fn generation(json: Value) -> GenerationDefaults {
    let config = json!({"model_type": "llama", "eos_token_id": 7}).to_string();
    read_files(&[("config.json", config), ("generation_config.json", json.to_string())]).unwrap().generation
}

#[test]
fn the_end_tokens_of_both_files_count() {
    assert_eq!(generation(json!({"eos_token_id": [9, 3, 7]})).end_tokens, [3, 7, 9].map(Token));
    assert_eq!(generation(json!({"eos_token_id": 5})).end_tokens, [5, 7].map(Token));
    assert_eq!(generation(json!({"eos_token_id": [-1, 32000]})).end_tokens, [Token(7)]);
}

#[test]
fn sampling_defaults_mind_do_sample() {
    let base = SamplingParams { temperature: 0.3, min_p: 0.1, ..SamplingParams::default() };
    let sampling = |json| generation(json).over(base.clone());
    assert_eq!(sampling(json!({})), base);
    assert_eq!(sampling(json!({"do_sample": false, "temperature": 0.7})).temperature, 0.0);
    assert_eq!(sampling(json!({"do_sample": true})).temperature, 1.0);
    assert_eq!(
        sampling(json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1})),
        SamplingParams { temperature: 0.7, top_k: 20, top_p: 0.8, repetition_penalty: 1.1, ..base.clone() }
    );
}
