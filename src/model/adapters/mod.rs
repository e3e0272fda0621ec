//! LoRA adapters, as PEFT saves them.

mod lora;
mod options;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::config::ModelConfig;
use super::error::{ModelError, Result};
use super::hub::{self, Files};
use super::weights::Weights;
use crate::Adapter;
use crate::backend::Delta;
use lora::Lora;

pub(super) const OPTIONS_FILE: &str = "adapter_config.json";
pub(super) const TENSORS_FILE: &str = "adapter_model.safetensors";

/// A model's adapters, mapped into memory and numbered in the order of their names. Clones share them.
#[derive(Clone, Default)]
pub struct Adapters(Arc<[(String, Lora)]>);

impl Adapters {
    /// Opens each name's folder or hub id, and checks it against the model. It needs no device. It may download, so it
    /// must not be called from async code.
    pub fn open(sources: &BTreeMap<String, String>, config: &ModelConfig, weights: &Weights) -> Result<Self> {
        let open = |source: &str| -> std::result::Result<Lora, Box<dyn std::error::Error + Send + Sync>> {
            let check = |folder: &_| Ok::<_, hub::HubError>(options::Options::read(folder).map(drop)?);
            Ok(Lora::open(&hub::resolve(source, Files::Adapter, check)?, config, weights)?)
        };
        let named = |(name, source): (&String, &String)| match open(source) {
            Ok(lora) => Ok((name.clone(), lora)),
            Err(cause) => Err(ModelError::Adapter { name: name.clone(), cause }),
        };
        sources.iter().map(named).collect::<Result<_>>().map(Self)
    }

    /// Each name with a digest of its adapter's files. Jobs store it, so it must not change.
    pub fn fingerprints(&self) -> Result<BTreeMap<String, String>> {
        self.0.iter().map(|(name, lora)| Ok((name.clone(), lora.fingerprint()?))).collect()
    }

    /// What the adapters add to the whole of a module, which is `part` of a product.
    pub(super) fn deltas(&self, module: &str, part: usize) -> Result<Vec<Delta<'_>>> {
        let deltas = self.0.iter().zip(0..).map(|((_, lora), index)| lora.delta(module, Adapter(index), part));
        deltas.filter_map(Result::transpose).collect()
    }
}
