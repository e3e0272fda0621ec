//! LoRA adapters, as PEFT saves them.

use std::collections::BTreeMap;

use super::config::ModelConfig;
use super::error::Result;
use super::weights::Weights;
use crate::Adapter;

/// A model's adapters, mapped into memory and numbered in the order of their names. Clones share them.
#[derive(Clone, Default)]
pub struct Adapters(Vec<String>);

impl Adapters {
    /// Opens each name's folder or hub id, and checks it against the model. It needs no device. It may download, so it
    /// must not be called from async code.
    pub fn open(sources: &BTreeMap<String, String>, _: &ModelConfig, _: &Weights) -> Result<Self> {
        if sources.is_empty() { Ok(Self::default()) } else { todo!() }
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// The adapter of this name.
    pub fn find(&self, name: &str) -> Option<Adapter> {
        self.names().position(|known| known == name).map(|index| Adapter(index as _))
    }

    /// Each name with a digest of its adapter, which is the same for a copy.
    pub fn fingerprints(&self) -> Result<BTreeMap<String, String>> {
        if self.0.is_empty() { Ok(BTreeMap::new()) } else { todo!() }
    }
}
