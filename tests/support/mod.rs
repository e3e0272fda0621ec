//! What the test binaries share. A bundle of GPU tests moves the binary and the fixtures, and says where to.

// Each test binary uses only some of these.
#![allow(dead_code)]

use std::env::var_os;
use std::path::{Path, PathBuf};

/// The `rankwise` executable.
pub fn binary() -> PathBuf {
    var_os("RANKWISE_TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_rankwise").into(), PathBuf::from)
}

/// The folder `tests/fixtures`.
pub fn fixtures() -> PathBuf {
    var_os("RANKWISE_TEST_FIXTURES")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), PathBuf::from)
}
