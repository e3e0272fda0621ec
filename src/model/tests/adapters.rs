use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_refused, copy_of_folder, in_repository, patch};
use crate::DType;
use crate::model::{Adapters, ModelConfig, ModelError, Shard, Weights};

const TENSORS: &str = "adapter_model.safetensors";
const QUERY: &str = "base_model.model.model.layers.1.self_attn.q_proj";

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn model(fixture: &str) -> (ModelConfig, Weights) {
    let folder = in_repository("tests/fixtures").join(fixture);
    let config = ModelConfig::from_folder(&folder).unwrap();
    let weights = Weights::open(&folder, &config).unwrap();
    (config, weights)
}

fn open_on(fixture: &str, adapter: impl AsRef<Path>) -> Result<Adapters, ModelError> {
    let (config, weights) = model(fixture);
    Adapters::open(&[("mine".into(), adapter.as_ref().to_str().unwrap().into())].into(), &config, &weights)
}

fn open(adapter: impl AsRef<Path>) -> Result<Adapters, ModelError> {
    open_on("models/llama-default", adapter)
}

fn with_options(fields: Value) -> TempDir {
    let copy = copy_of_folder(&in_repository("tests/fixtures/adapters/all"));
    patch(&copy.path().join("adapter_config.json"), fields);
    copy
}

fn with_tensors(change: impl Fn(&mut Tensors)) -> TempDir {
    let copy = with_options(json!({}));
    let bytes = fs::read(copy.path().join(TENSORS)).unwrap();
    let saved = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut tensors = saved.map(|(name, it)| (name, (it.dtype(), it.shape().into(), it.data().into()))).collect();
    change(&mut tensors);
    let views = tensors.iter().map(|(name, it)| (name, TensorView::new(it.0, it.1.clone(), &it.2).unwrap()));
    safetensors::serialize_to_file(views, None, &copy.path().join(TENSORS)).unwrap();
    copy
}

fn renamed(from: &str, to: &str) -> TempDir {
    with_tensors(|all| *all = all.iter().map(|(name, it)| (name.replace(from, to), it.clone())).collect())
}

/// The bytes that adapters add to the whole model.
fn added_bytes(adapters: &Adapters) -> u64 {
    let (config, weights) = model("models/llama-default");
    let bytes = |weights| Shard::new(&config, 0, 1).unwrap().weight_bytes(&config, weights, DType::F32).unwrap();
    bytes(&weights.adapted(adapters)) - bytes(&weights)
}

#[test]
fn every_tensor_is_loaded_under_any_prefix_that_peft_writes() {
    // The inputs and outputs of q and o, of k and v, of the MLP's three, and of the head.
    let parameters = 4 * (2 * (2 * (72 + 144) + 2 * (72 + 48) + 3 * (72 + 88)) + (72 + 277));
    let spellings = [("", ""), ("base_model.model.", ""), ("model.model.layers", "model.layers")];
    for (from, to) in spellings {
        assert_eq!(added_bytes(&open(renamed(from, to)).unwrap()), 4 * parameters, "{from}");
    }
    let named = with_tensors(|all| {
        all.retain(|name, _| name.contains("lora_"));
        *all = all.iter().map(|(name, it)| (name.replace(".weight", ".default.weight"), it.clone())).collect();
    });
    assert_eq!(added_bytes(&open(named).unwrap()), 4 * parameters);
}

#[test]
fn options_that_would_change_the_result_are_refused_by_name() {
    let cases = [
        (json!({"use_dora": true}), "DoRA"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"lora_bias": true}), "lora_bias"),
        (json!({"layer_replication": [[0, 2], [1, 2]]}), "layer_replication"),
        (json!({"alora_invocation_tokens": [5]}), "alora_invocation_tokens"),
        (json!({"trainable_token_indices": [5]}), "trainable_token_indices"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"ensure_weight_tying": true}), "ensure_weight_tying"),
        (json!({"use_next_years_variant": true}), "use_next_years_variant"),
        (json!({"rank_pattern": {"(?<!x)q": 4}}), "regular expression"),
        (json!({"r": 0}), "`r` is 0"),
        (json!({"r": 8}), "a rank of 8"),
    ];
    for (fields, words) in cases {
        assert_refused(open(with_options(fields)), &["the adapter \"mine\"", words]);
    }
    let harmless = json!({"modules_to_save": [], "use_next_years_variant": false, "init_lora_weights": "gaussian"});
    assert!(open(with_options(harmless)).is_ok());
}

#[test]
fn no_tensor_is_ignored() {
    let extras = [
        format!("{QUERY}.lora_magnitude_vector"),
        format!("{QUERY}.lora_B.bias"),
        format!("{QUERY}.base_layer.bias"),
        "base_model.model.model.embed_tokens.lora_embedding_A".into(),
        "base_model.model.model.norm.weight".into(),
        "base_model.model.model.embed_tokens.weight".into(),
    ];
    for extra in extras {
        let adapter = with_tensors(|all| drop(all.insert(extra.clone(), (Dtype::F32, vec![1], vec![0; 4]))));
        assert_refused(open(adapter), &["\"mine\"", &extra]);
    }
    let (a, b) = (format!("{QUERY}.lora_A.weight"), format!("{QUERY}.lora_B.weight"));
    let twice = with_tensors(|all| drop(all.insert(a.replace(".weight", ".other.weight"), all[&a].clone())));
    let trained_head = with_tensors(|all| all.get_mut("base_model.model.lm_head.base_layer.weight").unwrap().2[9] ^= 1);
    let cases = [
        (with_tensors(|all| drop(all.remove(&a))), &*a),
        (with_tensors(|all| drop(all.remove(&b))), &*b),
        (with_tensors(|all| all.get_mut(&b).unwrap().2[..4].fill(0xff)), "NaN"),
        (with_tensors(Tensors::clear), "no LoRA tensors"),
        (twice, "q_proj"),
        (trained_head, "differs from the model's own"),
        (renamed("layers.1.", "layers.2."), "layers.2."),
        (renamed("q_proj", "qkv_proj"), "qkv_proj"),
        (renamed("model.layers", "model.vision_model.encoder.layers"), "image encoder"),
    ];
    for (adapter, words) in cases {
        assert_refused(open(adapter), &["\"mine\"", words]);
    }
}

#[test]
fn an_adapter_of_another_model_or_format_is_refused() {
    let fixture = |name| in_repository("tests/fixtures").join(name);
    assert_refused(open_on("models/qwen3-default", fixture("adapters/rslora")), &["has the shape", "trained on"]);
    assert_refused(open_on("vision/model", fixture("adapters/rslora")), &["not a linear layer"]);
    assert_refused(open(fixture("vision/adapter")), &["text_model", "not a linear layer"]);
    assert_refused(open(fixture("models/llama-default")), &["\"mine\"", "adapter_config.json is missing"]);
    assert_refused(open(fixture("nowhere")), &["\"mine\"", "there is no folder"]);
    let pickled = with_options(json!({}));
    fs::rename(pickled.path().join(TENSORS), pickled.path().join("adapter_model.bin")).unwrap();
    assert_refused(open(pickled), &["safe_serialization"]);
}

#[test]
fn a_fingerprint_follows_the_contents() {
    let fingerprint = |folder: TempDir| open(&folder).unwrap().fingerprints().unwrap()["mine"].clone();
    let same = fingerprint(with_tensors(|_| ()));
    assert_eq!(fingerprint(with_tensors(|_| ())), same);
    assert_ne!(
        fingerprint(with_tensors(|all| all.get_mut(&format!("{QUERY}.lora_A.weight")).unwrap().2[0] ^= 1)),
        same
    );
    assert_ne!(fingerprint(with_options(json!({"lora_alpha": 7}))), fingerprint(with_options(json!({}))));
}
