//! One adapter's tensors, each of which must have a place in the model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::options::{MERGE, Options};
use super::{OPTIONS_FILE, TENSORS_FILE};
use crate::Adapter;
use crate::backend::{Delta, WeightView};
use crate::model::checkpoint::Checkpoint;
use crate::model::config::ModelConfig;
use crate::model::error::{ModelError, Result};
use crate::model::weights::{HEAD_MODULE, Weights};

const OTHER_MODEL: &str = "check that the adapter was trained on this model";

pub(super) struct Lora {
    folder: PathBuf,
    tensors: Checkpoint,
    /// By the module's name in the model's checkpoint.
    modules: BTreeMap<String, Module>,
}

struct Module {
    /// The names and shapes of A and B.
    factors: [(String, [usize; 2]); 2],
    scale: f32,
}

impl Lora {
    pub fn open(folder: &Path, config: &ModelConfig, weights: &Weights) -> Result<Self> {
        let (options, path) = (Options::read(folder)?, folder.join(TENSORS_FILE));
        if !path.exists() {
            let problem = format!("has no {TENSORS_FILE}; save the adapter with PEFT's `safe_serialization=True`");
            return Err(ModelError::invalid(folder, problem));
        }
        let mut lora = Self { folder: folder.into(), tensors: Checkpoint::open_file(path)?, modules: BTreeMap::new() };
        for name in lora.tensors.names() {
            let key = name.strip_prefix("base_model.model.").unwrap_or(&name);
            match split_factor(key) {
                Some((module, ending)) => {
                    let stem = &name[..name.len() - key.len() + module.len()];
                    let names = ["A", "B"].map(|factor| format!("{stem}.lora_{factor}{ending}"));
                    lora.add(module, names, &options, config)?;
                }
                None => lora.check_unchanged(&name, key, config, weights)?,
            }
        }
        if lora.modules.is_empty() {
            return Err(lora.invalid("holds no LoRA tensors; save the adapter again".into()));
        }
        if options.ties_embeddings && config.tied_embeddings && lora.modules.contains_key(HEAD_MODULE) {
            return Err(lora.invalid(format!("`ensure_weight_tying` makes it adapt the embeddings; {MERGE}")));
        }
        Ok(lora)
    }

    /// Adds the pair of tensors that adapt a module, unless the other of them already has.
    fn add(&mut self, saved_as: &str, [a, b]: [String; 2], options: &Options, config: &ModelConfig) -> Result<()> {
        let Some((module, [outputs, inputs])) = find_linear(saved_as, config) else {
            return Err(self.invalid(if saved_as.contains("vision_model.") || saved_as.contains("connector.") {
                format!("adapts {saved_as}, but adapters on the image encoder are not supported; {MERGE}")
            } else {
                format!("adapts {saved_as}, which is not a linear layer of this model's decoder; {OTHER_MODEL}")
            }));
        };
        match self.modules.get(&module) {
            Some(known) if known.factors[0].0 == a => return Ok(()),
            Some(_) => return Err(self.invalid(format!("adapts {module} twice; save each adapter on its own"))),
            None => {}
        }
        let rank = options.rank(saved_as);
        let factors = [(a, [rank, inputs]), (b, [outputs, rank])];
        for (name, shape) in &factors {
            match self.tensors.shape(name) {
                None => return Err(self.invalid(format!("has no tensor {name}; save the adapter again"))),
                Some(saved) if saved != shape => {
                    return Err(self.invalid(format!(
                        "{name} has the shape {saved:?}, but this model and a rank of {rank} need {shape:?}; \
                         {OTHER_MODEL}"
                    )));
                }
                Some(_) => {}
            }
            if !self.tensors.view(name, shape)?.to_f32().into_iter().all(f32::is_finite) {
                return Err(self.invalid(format!("{name} holds NaN or infinity; use an earlier checkpoint")));
            }
        }
        self.modules.insert(module, Module { factors, scale: options.scale(saved_as) });
        Ok(())
    }

    /// Passes only a copy of the model's own embedding table or head, which PEFT saves beside an adapter on either.
    fn check_unchanged(&self, name: &str, key: &str, config: &ModelConfig, weights: &Weights) -> Result<()> {
        let (table, head) = weights.table_and_head(config)?;
        let own = match key.replace(".base_layer.", ".") {
            key if key == "lm_head.weight" => head.unwrap_or(table),
            key if key.ends_with("embed_tokens.weight") => table,
            _ => {
                return Err(self.invalid(format!("holds {name}, but only LoRA on linear layers is supported; {MERGE}")));
            }
        };
        let shape = [own.rows(), own.columns()];
        if self.tensors.shape(name) != Some(&shape) || !same_values(self.tensors.view(name, &shape)?, own) {
            return Err(self.invalid(format!("{name} differs from the model's own; {OTHER_MODEL}, or {MERGE}")));
        }
        Ok(())
    }

    fn invalid(&self, problem: String) -> ModelError {
        ModelError::invalid(&self.folder.join(TENSORS_FILE), problem)
    }

    /// What this adapter adds to the whole of a module, if anything.
    pub fn delta(&self, module: &str, adapter: Adapter, part: usize) -> Result<Option<Delta<'_>>> {
        let Some(Module { factors, scale }) = self.modules.get(module) else { return Ok(None) };
        let [down, up] = factors.each_ref().map(|(name, shape)| self.tensors.view(name, shape));
        Ok(Some(Delta { adapter, part, down: down?, up: up?, scale: *scale }))
    }

    /// The SHA-256 of the options' file followed by the tensors' file.
    pub fn fingerprint(&self) -> Result<String> {
        let path = self.folder.join(OPTIONS_FILE);
        let mut digest = Sha256::new_with_prefix(std::fs::read(&path).map_err(|cause| ModelError::io(&path, cause))?);
        self.tensors.files().for_each(|bytes| digest.update(bytes));
        Ok(hex::encode(digest.finalize()))
    }
}

/// Splits `MODULE.lora_A.weight`, or the same with B or with the adapter's name before `weight`, around `.lora_A`.
fn split_factor(key: &str) -> Option<(&str, &str)> {
    let (module, ending) = key.split_once(".lora_A").or_else(|| key.split_once(".lora_B"))?;
    (ending.starts_with('.') && ending.ends_with(".weight")).then_some((module, ending))
}

/// The checkpoint's name and the [outputs, inputs] of a linear layer. PEFT names it from the model that it wrapped,
/// which may be the whole or only the stack of layers.
fn find_linear(saved_as: &str, config: &ModelConfig) -> Option<(String, [usize; 2])> {
    let &ModelConfig { hidden, mlp, .. } = config;
    if saved_as == HEAD_MODULE {
        return Some((saved_as.into(), [config.vocab, hidden]));
    }
    let (root, rest) = saved_as.split_once("layers.")?;
    let (layer, module) = rest.split_once('.')?;
    let layer = layer.parse::<usize>().ok().filter(|&layer| layer < config.layers)?;
    let [queries, keys] = [config.query_heads, config.kv_heads].map(|heads| heads * config.head_dim);
    let shape = match module {
        "self_attn.q_proj" => [queries, hidden],
        "self_attn.k_proj" | "self_attn.v_proj" => [keys, hidden],
        "self_attn.o_proj" => [hidden, queries],
        "mlp.gate_proj" | "mlp.up_proj" => [mlp, hidden],
        "mlp.down_proj" => [hidden, mlp],
        _ => return None,
    };
    let is_decoder = format!(".{}.", config.root()).ends_with(&format!(".{root}"));
    is_decoder.then(|| (format!("{}.layers.{layer}.{module}", config.root()), shape))
}

fn same_values(first: WeightView<'_>, second: WeightView<'_>) -> bool {
    let values = |matrix: WeightView<'_>, row: usize| matrix.window(row..row + 1, 0..matrix.columns()).to_f32();
    (0..first.rows()).all(|row| values(first, row) == values(second, row))
}
