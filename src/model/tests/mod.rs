//! Tests of the model's parts. Whole models are compared with transformers end to end.

mod adapters;
mod config;
mod shard;
mod weights;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{ModelConfig, ModelError};

pub(super) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A copy of a fixture, to change or to damage.
pub(super) fn copy_of_folder(folder: &Path) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        std::fs::write(copy.path().join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

/// Sets fields of a JSON file.
pub(super) fn patch(path: &Path, fields: Value) {
    let mut json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    std::fs::write(path, json.to_string()).unwrap();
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
pub(super) fn assert_refused<T>(result: Result<T, ModelError>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("accepted, despite {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
