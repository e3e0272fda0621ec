//! A model's tensors on the host, from a checkpoint or made up.

use std::path::Path;
use std::sync::Arc;

use super::adapters::Adapters;
use super::checkpoint::{Checkpoint, as_matrix};
use super::config::ModelConfig;
use super::error::Result;
use super::random::RandomPool;
use super::shard::Shard;
use super::vision::encoder_bytes;
use crate::backend::WeightView;
use crate::{DType, Token};

pub(super) const HEAD_MODULE: &str = "lm_head";
const HEAD: &str = "lm_head.weight";

/// A model's tensors, by their names in a Hugging Face checkpoint. Ranks in one process can share it, and it can be
/// dropped once they have loaded.
pub struct Weights {
    source: Arc<Source>,
    pub(super) adapters: Adapters,
    table: String,
    /// `None` if the table serves as the output head.
    head: Option<&'static str>,
}

enum Source {
    Checkpoint(Checkpoint),
    Random(RandomPool),
}

impl Weights {
    /// Maps the folder's safetensors files, and checks the name, shape and type of every tensor that `config` calls
    /// for. It needs no device, so a bad checkpoint can be refused before any rank starts.
    pub fn open(folder: &Path, config: &ModelConfig) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let (table, head) = find_table_and_head(&checkpoint, config)?;
        let weights =
            Self { source: Source::Checkpoint(checkpoint).into(), adapters: Adapters::default(), table, head };
        // Measuring the whole model looks up every tensor.
        Shard::new(config, 0, 1)?.weight_bytes(config, &weights, DType::F32)?;
        encoder_bytes(config, &weights, DType::F32)?;
        Ok(weights)
    }

    /// Seeded random weights, the same in every process, for measuring speed. Stored as the `dtype` that the model
    /// will run in, they load without conversion.
    pub fn random(config: &ModelConfig, dtype: DType) -> Self {
        let head = (!config.tied_embeddings).then_some(HEAD);
        let source = Source::Random(RandomPool::new(config, dtype)).into();
        Self { source, adapters: Adapters::default(), table: table_name(config), head }
    }

    /// The same tensors, which now load with these adapters' deltas.
    pub(crate) fn adapted(&self, adapters: &Adapters) -> Self {
        Self { source: self.source.clone(), adapters: adapters.clone(), table: self.table.clone(), head: self.head }
    }

    /// The whole embedding table, as it is stored: a row for each token.
    pub fn embedding_table(&self, config: &ModelConfig) -> Result<WeightView<'_>> {
        self.matrix(&self.table, [config.vocab, config.hidden])
    }

    /// The embeddings of these tokens, row by row.
    ///
    /// # Panics
    /// If one is not in the vocabulary.
    pub(crate) fn embeddings(&self, config: &ModelConfig, tokens: &[Token]) -> Result<Vec<f32>> {
        let (table, mut rows) = (self.embedding_table(config)?, vec![0.0; tokens.len() * config.hidden]);
        for (token, row) in tokens.iter().zip(rows.chunks_mut(config.hidden)) {
            table.dtype().decode(table.row(token.0 as usize), row);
        }
        Ok(rows)
    }

    /// The embedding table, and the output head unless it is the same matrix.
    pub(super) fn table_and_head(&self, config: &ModelConfig) -> Result<(WeightView<'_>, Option<WeightView<'_>>)> {
        let matrix = |name| self.matrix(name, [config.vocab, config.hidden]);
        Ok((matrix(&self.table)?, self.head.map(matrix).transpose()?))
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize]) -> Result<WeightView<'_>> {
        match &*self.source {
            Source::Checkpoint(checkpoint) => checkpoint.view(name, shape),
            Source::Random(pool) => Ok(pool.view(name, as_matrix(shape))),
        }
    }

    /// Stops holding the memory behind `view`, of which a device now has its own copy. It can still be read.
    pub(super) fn release(&self, view: &WeightView<'_>) {
        if let Source::Checkpoint(checkpoint) = &*self.source {
            checkpoint.release(view);
        }
    }

    pub(super) fn matrix(&self, name: &str, shape: [usize; 2]) -> Result<WeightView<'_>> {
        self.tensor(name, &shape)
    }

    pub(super) fn bias(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.tensor(name, &[len])?.to_f32())
    }

    pub(super) fn norm(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        match &*self.source {
            Source::Checkpoint(_) => self.bias(name, len),
            Source::Random(_) => Ok(vec![1.0; len]),
        }
    }
}

fn table_name(config: &ModelConfig) -> String {
    format!("{}.embed_tokens.weight", config.root())
}

/// As in transformers, either tensor of a tied pair stands for both, and two that differ stay apart.
fn find_table_and_head(checkpoint: &Checkpoint, config: &ModelConfig) -> Result<(String, Option<&'static str>)> {
    let name = table_name(config);
    if !config.tied_embeddings {
        return Ok((name, Some(HEAD)));
    }
    if !checkpoint.contains(HEAD) {
        return Ok((name, None));
    }
    if !checkpoint.contains(&name) {
        return Ok((HEAD.into(), None));
    }
    let shape = [config.vocab, config.hidden];
    let (table, head) = (checkpoint.view(&name, &shape)?, checkpoint.view(HEAD, &shape)?);
    let same = table.dtype() == head.dtype() && (0..config.vocab).all(|row| table.row(row) == head.row(row));
    Ok((name, (!same).then_some(HEAD)))
}
