//! Tests of the model's parts. Whole models are compared with transformers end to end.

mod config;
mod shard;
mod weights;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{ModelConfig, ModelError};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Reads a folder that holds these files.
fn read_files(files: &[(&str, String)]) -> Result<ModelConfig, ModelError> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    ModelConfig::from_folder(folder.path())
}

/// Reads a config.json, which is a Llama's unless it says otherwise.
fn read(mut json: Value) -> Result<ModelConfig, ModelError> {
    json.as_object_mut().unwrap().entry("model_type").or_insert(json!("llama"));
    read_files(&[("config.json", json.to_string())])
}

#[track_caller]
fn assert_refused<T>(result: Result<T, ModelError>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("accepted, despite {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
