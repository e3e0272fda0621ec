//! What `adapter_config.json` says: each module's rank and scale, and whether the adapter is plain LoRA.

use std::path::Path;

use regex_automata::meta::Regex;
use serde_json::Value;

use super::OPTIONS_FILE;
use crate::model::error::Result;
use crate::model::settings::Settings;

const MAX_RANK: usize = 1 << 12;

/// The options that are read here, that only guide training, or whose whole effect shows in the saved tensors. Any
/// other may change the result, so it must be off.
const UNDERSTOOD: &str = "alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config \
    ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern \
    layers_to_transform loftq_config lora_alpha lora_dropout lora_ga_config megatron_config megatron_core \
    merge_weights peft_type peft_version qalora_group_size r rank_pattern revision target_modules task_type \
    use_rslora velora_config";

/// The initializations that leave the base model as it is.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub(super) const MERGE: &str = "merge the adapter into its model with PEFT's `merge_and_unload`";

pub(super) struct Options {
    ranks: PerModule<usize>,
    alphas: PerModule<f64>,
    rank_stabilized: bool,
    /// Whether an adapter on a tied output head acts on the embeddings too.
    pub ties_embeddings: bool,
}

impl Options {
    pub fn read(folder: &Path) -> Result<Self> {
        let json = Settings::read(&folder.join(OPTIONS_FILE))?;
        refuse_unsupported(&json)?;
        Ok(Self {
            ranks: PerModule::read(&json, "r", 8, "rank_pattern", |json, key| json.size(key, MAX_RANK))?,
            alphas: PerModule::read(&json, "lora_alpha", 8.0, "alpha_pattern", Settings::get)?,
            rank_stabilized: json.flag("use_rslora")?,
            ties_embeddings: json.flag("ensure_weight_tying")?,
        })
    }

    pub fn rank(&self, module: &str) -> usize {
        self.ranks.of(module)
    }

    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.rank(module) as f64;
        (self.alphas.of(module) / if self.rank_stabilized { rank.sqrt() } else { rank }) as f32
    }
}

/// A value, and its exceptions: the first whose pattern matches the end of a module's name applies.
struct PerModule<T> {
    usual: T,
    exceptions: Vec<(Regex, T)>,
}

impl<T: Copy> PerModule<T> {
    fn read(
        json: &Settings,
        key: &str,
        default: T,
        patterns_key: &str,
        read: impl Fn(&Settings, &str) -> Result<Option<T>>,
    ) -> Result<Self> {
        let patterns = json.object(patterns_key)?;
        let exception = |pattern: &str| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                json.invalid(format!("`{patterns_key}` has {pattern:?}, which is not a supported regular expression"))
            })?;
            Ok((regex, patterns.require(pattern, &read)?))
        };
        let exceptions = patterns.keys().map(exception).collect::<Result<_>>()?;
        Ok(Self { usual: read(json, key)?.unwrap_or(default), exceptions })
    }

    fn of(&self, module: &str) -> T {
        self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |&(_, value)| value)
    }
}

fn refuse_unsupported(json: &Settings) -> Result<()> {
    let method: String = json.require("peft_type", Settings::get)?;
    if method != "LORA" {
        return Err(json.invalid(format!("the method {method:?} is not supported; use a LoRA adapter")));
    }
    for key in json.keys().filter(|&key| !UNDERSTOOD.split(' ').any(|known| known == key)) {
        if json.get(key)?.is_some_and(|value| is_on(&value)) {
            let feature = if key == "use_dora" { "DoRA (`use_dora`)".into() } else { format!("`{key}`") };
            return Err(json.invalid(format!("{feature} is not supported; {MERGE}")));
        }
    }
    match json.get("init_lora_weights")? {
        Some(Value::String(init)) if !PLAIN_INITS.contains(&init.to_lowercase().as_str()) => {
            Err(json.invalid(format!(
                "`init_lora_weights` is {init:?}, which changes the model's own weights; have PEFT convert the \
                 adapter to plain LoRA, or {MERGE}"
            )))
        }
        _ => Ok(()),
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
