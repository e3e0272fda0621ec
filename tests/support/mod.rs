//! What the test binaries share. A bundle of GPU tests moves the binary and the fixtures, and says where to.

// Each test binary uses only some of these.
#![allow(dead_code)]

use std::env::var_os;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

/// The `rankwise` executable.
pub fn binary() -> PathBuf {
    var_os("RANKWISE_TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_rankwise").into(), PathBuf::from)
}

/// The folder `tests/fixtures`.
pub fn fixtures() -> PathBuf {
    var_os("RANKWISE_TEST_FIXTURES")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), PathBuf::from)
}

pub fn tiny(name: &str) -> PathBuf {
    fixtures().join("models").join(name)
}

/// A copy of a tiny model, to damage or to change.
pub fn copy_of(name: &str) -> TempDir {
    copy_of_folder(&tiny(name))
}

pub fn copy_of_folder(folder: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

/// A copy of a tiny model whose context is long enough for an answer to outlast any test.
pub fn with_long_context(name: &str) -> TempDir {
    let copy = copy_of(name);
    patch(copy.path().join("config.json"), json!({"max_position_embeddings": 1 << 17}));
    copy
}

/// Sets fields of a JSON file, which is created if it is missing.
pub fn patch(path: PathBuf, fields: Value) {
    let mut json: Value = serde_json::from_str(&std::fs::read_to_string(&path).unwrap_or("{}".into())).unwrap();
    json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    std::fs::write(path, json.to_string()).unwrap();
}

/// A number from a process's `/proc` status, such as `PPid`, or `None` if the process has ended. Sizes are in KiB.
pub fn process_status(pid: impl std::fmt::Display, field: &str) -> Option<i64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}
