use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use super::{assert_refused, copy_of_folder, in_repository};
use crate::DType;
use crate::model::{ModelConfig, ModelError, Shard, Weights};

const SINGLE: &str = "model.safetensors";

fn copy_of(name: &str) -> TempDir {
    copy_of_folder(&in_repository("tests/fixtures/models").join(name))
}

/// A copy of a single-file fixture, after `change` has edited its tensors.
fn edited(name: &str, change: impl Fn(&mut String, &mut TensorView<'_>)) -> TempDir {
    let copy = copy_of(name);
    let bytes = fs::read(copy.path().join(SINGLE)).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.iter_mut().for_each(|(name, tensor)| change(name, tensor));
    safetensors::serialize_to_file(tensors, None, &copy.path().join(SINGLE)).unwrap();
    copy
}

fn open(folder: impl AsRef<Path>) -> Result<(ModelConfig, Weights), ModelError> {
    let config = ModelConfig::from_folder(folder.as_ref())?;
    Weights::open(folder.as_ref(), &config).map(|weights| (config, weights))
}

#[test]
fn every_fixture_opens_and_splits() {
    for folder in fs::read_dir(in_repository("tests/fixtures/models")).unwrap() {
        let (config, weights) = open(folder.unwrap().path()).unwrap();
        let bytes = |rank, ranks| Shard::new(&config, rank, ranks)?.weight_bytes(&config, &weights, DType::F32);
        let whole = bytes(0, 1).unwrap();
        for ranks in 2..=config.query_heads {
            let parts: Vec<u64> = (0..ranks).map(|rank| bytes(rank, ranks).unwrap()).collect();
            assert!(parts.iter().all(|&part| part < whole) && parts.iter().sum::<u64>() > whole);
        }
    }
}

#[test]
fn tied_embeddings_load_as_in_transformers() {
    let has_own_head = |folder: TempDir| {
        let (config, weights) = open(&folder).unwrap();
        assert!(config.tied_embeddings);
        weights.table_and_head(&config).unwrap().1.is_some()
    };
    let only_the_head = edited("llama-default", |name, _| *name = name.replace("model.embed_tokens", "lm_head"));
    assert!(!has_own_head(only_the_head));
    assert!(!has_own_head(copy_of("llama-default")), "the file has no head");
    assert!(!has_own_head(copy_of("llama-llama3")), "the file's head is a copy of the table");
    assert!(has_own_head(copy_of("qwen2-yarn")), "the file's head differs from the table");
}

#[test]
fn a_damaged_file_is_named() {
    let folder = copy_of("llama-default");
    let path = folder.path().join(SINGLE);
    let whole = fs::read(&path).unwrap();
    let cases: [(&[u8], &str); 6] = [
        (&[], "truncated"),
        (&whole[..5], "truncated"),
        (&whole[..100], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a valid safetensors file"),
    ];
    for (bytes, words) in cases {
        fs::write(&path, bytes).unwrap();
        assert_refused(open(&folder), &[SINGLE, words]);
    }
    fs::remove_file(&path).unwrap();
    assert_refused(open(&folder), &["holds neither model.safetensors nor"]);
}

#[test]
fn an_index_must_lead_to_its_files() {
    let folder = copy_of("llama-llama3");
    fs::remove_file(folder.path().join("model-00002-of-00003.safetensors")).unwrap();
    assert_refused(open(&folder), &["model-00002-of-00003.safetensors is missing"]);
    for (index, words) in [("{}", "`weight_map` needs a value"), (r#"{"weight_map": {"a": "../b"}}"#, "outside")] {
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert_refused(open(&folder), &["index.json", words]);
    }
}

#[test]
fn a_missing_misshapen_or_integer_tensor_is_named() {
    for lost in ["lm_head.weight", "model.layers.1.mlp.down_proj.bias", "model.norm.weight"] {
        let folder = edited("llama-linear", |name, _| *name = name.replace(lost, "unused"));
        assert_refused(open(folder), &[SINGLE, "has no tensor", lost]);
    }
    let down = "model.layers.1.mlp.down_proj.weight";
    for (dtype, shape, words) in [(Dtype::F32, [56, 32], "[56, 32], not [32, 56]"), (Dtype::I32, [32, 56], "I32")] {
        let folder = edited("llama-linear", |name, tensor| {
            if name == down {
                *tensor = TensorView::new(dtype, shape.into(), tensor.data()).unwrap();
            }
        });
        assert_refused(open(folder), &[SINGLE, down, words]);
    }
}

#[test]
fn the_benchmark_shapes_have_the_published_parameter_counts() {
    for (name, parameters) in
        [("qwen3-0.6b", 596_049_920), ("llama-3.2-1b", 1_235_814_400), ("llama-3.1-8b", 8_030_261_248)]
    {
        let config = ModelConfig::from_folder(&in_repository("benchmarks/shapes").join(name)).unwrap();
        let weights = Weights::random(&config, DType::Bf16);
        let bytes = Shard::new(&config, 0, 1).unwrap().weight_bytes(&config, &weights, DType::F32).unwrap();
        assert_eq!(bytes, 4 * parameters, "{name}");
    }
}

#[test]
fn random_weights_are_normal_repeatable_and_vary_by_name() {
    let config = ModelConfig::from_folder(&in_repository("benchmarks/shapes/qwen3-0.6b")).unwrap();
    let [first, second] = [(); 2].map(|()| Weights::random(&config, DType::Bf16));
    let row = |weights: &Weights, name| weights.matrix(name, [1, 20_000]).unwrap().to_f32();
    let values = row(&first, "a");
    assert_eq!(values, row(&second, "a"));
    assert_ne!(values, row(&first, "b"));
    let moment = |power| values.iter().map(|value| (value / 0.02).powi(power)).sum::<f32>() / values.len() as f32;
    assert!(moment(1).abs() < 0.05 && (moment(2) - 1.0).abs() < 0.05 && (moment(4) - 3.0).abs() < 0.3);
    assert_eq!(first.norm("norm", 3).unwrap(), [1.0; 3]);
}
