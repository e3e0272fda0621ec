//! The files that a process's ranks load: the model, its adapters and its draft model.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::DType;
use crate::model::{Adapters, checkpoint_fingerprint};
use crate::runtime::{DraftSource, ModelArtifacts, ModelSource, RuntimeConfig, RuntimeError};

/// Embedding tables are padded, and fine-tunes add a few tokens. Sizes further apart are not one vocabulary.
const MOST_PADDING: usize = 1024;

/// Opened and checked once for all the ranks of a process.
pub(in crate::runtime) struct Assets {
    pub model: Arc<ModelArtifacts>,
    pub adapters: Adapters,
    pub draft: Option<ModelArtifacts>,
}

impl Assets {
    /// Opens what `config` adds to the model, downloading it once on each node. *Collective.*
    pub fn open(model: &Arc<ModelArtifacts>, config: &RuntimeConfig, dtype: DType) -> Result<Self, RuntimeError> {
        config.parallel.load_once_per_node(|| {
            let adapters = match config.lora.is_empty() {
                true => Adapters::default(),
                false => Adapters::open(&config.lora, model.config(), &model.weights(dtype))?,
            };
            let draft = match config.drafting.as_ref().map(|drafting| &drafting.source) {
                Some(DraftSource::Model(name)) => Some(open_draft(name, model)?),
                Some(DraftSource::Ngram) | None => None,
            };
            Ok(Self { model: model.clone(), adapters, draft })
        })
    }

    /// What each kind of file is, in words that are the same for a copy.
    pub fn identities(&self) -> Result<[(&'static str, String); 3], RuntimeError> {
        let draft = self.draft.as_ref().map_or(Ok("none".into()), identity)?;
        let adapters = self.adapters.fingerprints()?;
        let adapters: Vec<_> = adapters.iter().map(|(name, digest)| format!("{name} ({digest:.16})")).collect();
        Ok([("checkpoint", identity(&self.model)?), ("adapters", format!("{adapters:?}")), ("draft model", draft)])
    }
}

fn identity(model: &ModelArtifacts) -> Result<String, RuntimeError> {
    if model.has_random_weights() {
        let config = model.config();
        return Ok(format!("{} random layers of width {}", config.layers, config.hidden));
    }
    Ok(format!("{:.16}", checkpoint_fingerprint(model.folder())?))
}

fn open_draft(name: &str, target: &ModelArtifacts) -> Result<ModelArtifacts, RuntimeError> {
    let source = if target.has_random_weights() { ModelSource::RandomWeights } else { ModelSource::Checkpoint };
    let refuse = |cause: String| RuntimeError::Config(format!("cannot draft with {name}: {cause}"));
    let draft = ModelArtifacts::load(source(name)).map_err(|error| refuse(error.to_string()))?;
    let (its, ours) = (draft.config().vocab, target.config().vocab);
    if its.abs_diff(ours) > MOST_PADDING {
        return Err(refuse(format!("it has {its} tokens and the model {ours}; choose one with the same tokenizer")));
    }
    if !pieces_agree(draft.folder(), target.folder()) {
        return Err(refuse("its tokens are not the model's; choose one with the same tokenizer".into()));
    }
    Ok(draft)
}

/// Whether two folders' tokenizers give ordinary tokens the same ids, as far as the folders can tell.
fn pieces_agree(first: &Path, second: &Path) -> bool {
    #[derive(Deserialize, PartialEq)]
    struct File {
        model: Pieces,
    }
    #[derive(Deserialize, PartialEq)]
    struct Pieces {
        vocab: Value,
    }
    let [Ok(first), Ok(second)] = [first, second].map(|folder| std::fs::read_to_string(folder.join("tokenizer.json")))
    else {
        return true;
    };
    let pieces = |text: &str| serde_json::from_str::<File>(text.trim_start_matches('\u{feff}')).ok();
    first == second || pieces(&first) == pieces(&second)
}
