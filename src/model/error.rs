//! Why a model cannot be loaded.

use std::io;
use std::path::{Path, PathBuf};

use crate::backend::BackendError;

pub(super) type Result<T> = std::result::Result<T, ModelError>;

/// Why a model cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// A file of the model is not there.
    #[error("{} is missing; check the model's path, or download the model again", path.display())]
    Missing {
        /// The file.
        path: PathBuf,
    },
    /// A file of the model cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file is damaged, contradicts another, or describes a model that is not supported.
    #[error("{}: {problem}", path.display())]
    Invalid {
        /// The file.
        path: PathBuf,
        /// The cause and the cure.
        problem: String,
    },
    /// There are more tensor-parallel ranks, or more stages, than the model has parts.
    #[error("cannot split this model's {parts} over {ranks} ranks; use at most {limit}")]
    TooManyRanks {
        /// The ranks asked for.
        ranks: usize,
        /// The most ranks that work.
        limit: usize,
        /// What runs out, such as `9 query heads`.
        parts: String,
    },
    /// A LoRA adapter cannot be found, does not fit the model, or uses something that is not supported.
    #[error("cannot load the adapter {name:?}: {cause}")]
    Adapter {
        /// The name that it was given.
        name: String,
        /// What is wrong with it.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The device did not take the weights.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

impl ModelError {
    pub(super) fn io(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::NotFound => Self::Missing { path: path.into() },
            _ => Self::Unreadable { path: path.into(), cause },
        }
    }

    pub(super) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid { path: path.into(), problem: problem.into() }
    }
}
