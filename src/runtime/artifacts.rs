//! A model's files, opened and checked but not yet on any device.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::RuntimeError;
use crate::DType;
use crate::model::hub::{self, Files};
use crate::model::{ModelConfig, Weights};
use crate::text::Tokenizer;

/// Where a model comes from: a folder, or a Hugging Face id whose files are fetched unless the cache has them.
#[derive(Clone, Copy, Debug)]
pub enum ModelSource<'a> {
    /// The model as it was saved. A plain string converts to this.
    Checkpoint(&'a str),
    /// Its `config.json` alone, with random weights and no tokenizer, so prompts must be token ids.
    RandomWeights(&'a str),
}

impl<'a> From<&'a str> for ModelSource<'a> {
    fn from(model: &'a str) -> Self {
        Self::Checkpoint(model)
    }
}

/// A model's configuration and mapped weights. Several runtimes can be built from one.
pub struct ModelArtifacts {
    folder: PathBuf,
    config: ModelConfig,
    /// `None` for random weights.
    checkpoint: Option<Arc<Weights>>,
}

impl ModelArtifacts {
    /// Opens a model's files and checks them.
    pub fn load<'a>(source: impl Into<ModelSource<'a>>) -> Result<Self, RuntimeError> {
        let (model, files) = match source.into() {
            ModelSource::Checkpoint(model) => (model, Files::All),
            ModelSource::RandomWeights(model) => (model, Files::Config),
        };
        let folder =
            hub::resolve::<RuntimeError>(model, files, |folder| Ok(ModelConfig::from_folder(folder).map(drop)?))?;
        let config = ModelConfig::from_folder(&folder)?;
        let checkpoint = (files == Files::All).then(|| Weights::open(&folder, &config).map(Arc::new)).transpose()?;
        Ok(Self { folder, config, checkpoint })
    }

    /// The model's shape and defaults.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn has_random_weights(&self) -> bool {
        self.checkpoint.is_none()
    }

    pub(super) fn weights(&self, dtype: DType) -> Arc<Weights> {
        self.checkpoint.clone().unwrap_or_else(|| Arc::new(Weights::random(&self.config, dtype)))
    }

    pub(super) fn load_tokenizer(&self) -> Result<Option<Arc<Tokenizer>>, RuntimeError> {
        Ok(self.checkpoint.as_ref().map(|_| Tokenizer::from_folder(&self.folder).map(Arc::new)).transpose()?)
    }
}
