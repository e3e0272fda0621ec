//! Why a model's name didn't lead to a folder.

use std::io;
use std::path::{Path, PathBuf};

use crate::model::ModelError;

/// A model that can't be found or fetched.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant means")]
pub enum HubError {
    #[error("there is no folder {0:?}; check the path, or give a hub id such as `owner/name`")]
    NoFolder(PathBuf),
    #[error("{0:?} is a file; give the folder that holds it")]
    NotAFolder(PathBuf),
    #[error("{0} is neither a folder nor a model on the hub; check the spelling, or set HF_TOKEN if it is private")]
    UnknownModel(String),
    #[error("{id} has no revision {revision:?}; give a branch, a tag or a commit after the `@`")]
    UnknownRevision { id: String, revision: String },
    #[error("{0} is gated; request access on its hub page, and set HF_TOKEN to a token of that account")]
    Gated(String),
    #[error("{0} has no safetensors weights in transformers' layout; use a copy of it that has model.safetensors")]
    NoSafetensors(String),
    #[error("{model} has no {file} on the hub; use a complete copy of it in transformers' format")]
    MissingFile { model: String, file: String },
    #[error(transparent)]
    BadFile(#[from] ModelError),
    #[error("{model} is neither a folder nor complete in {cache}, and HF_HUB_OFFLINE is set; unset it to download")]
    Offline { model: String, cache: PathBuf },
    #[error(
        "{model} is not a folder, and fetching it from the hub failed: {reason}; check the network and HF_ENDPOINT, \
         then run again to resume"
    )]
    Network { model: String, reason: String },
    #[error("there is no home folder to cache models in; set HF_HOME")]
    NoCache,
    #[error("cannot write {path}: {error}; free some space, or set HF_HUB_CACHE to another folder")]
    Cache { path: PathBuf, error: io::Error },
}

impl HubError {
    /// For `map_err` on an operation on `path` in the cache.
    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Cache { path: path.into(), error }
    }
}
