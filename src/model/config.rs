//! What `config.json` says about a model.

use std::path::Path;

use super::error::Result;
use super::generation::GenerationDefaults;
use super::rope::{self, MAX_CONTEXT};
use super::settings::Settings;
use super::vision::VisionConfig;
use crate::DType;
use crate::backend::Rope;

// Far above any published model, and low enough that no product of sizes overflows.
const MAX_VOCAB: usize = 1 << 22;
pub(super) const MAX_HIDDEN: usize = 1 << 17;
pub(super) const MAX_MLP: usize = 1 << 20;
pub(super) const MAX_LAYERS: usize = 1 << 10;
pub(super) const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;

/// A family of decoders, as `model_type` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Llama 2 and 3, and SmolLM2.
    Llama,
    /// Llama with a sliding window.
    Mistral,
    /// Qwen2 and 2.5: biases on queries, keys and values.
    Qwen2,
    /// Qwen3: a norm over each query and key head.
    Qwen3,
}

impl Architecture {
    fn named(name: &str, json: &Settings) -> Result<Self> {
        match name {
            "llama" => Ok(Self::Llama),
            "mistral" => Ok(Self::Mistral),
            "qwen2" => Ok(Self::Qwen2),
            "qwen3" => Ok(Self::Qwen3),
            other => Err(json.invalid(format!(
                "the architecture {other:?} is not supported; use llama, mistral, qwen2, qwen3, idefics3 or smolvlm"
            ))),
        }
    }

    /// Fills in what transformers assumes where a file is silent.
    fn add_defaults(self, json: &mut Settings) {
        let (vocab, mlp, positions) = match self {
            Self::Llama => (32_000, 11_008, 2048),
            Self::Mistral => (32_000, 14_336, 131_072),
            Self::Qwen2 | Self::Qwen3 => (151_936, 22_016, 32_768),
        };
        json.add_defaults(&[
            ("vocab_size", vocab),
            ("hidden_size", 4096),
            ("intermediate_size", mlp),
            ("num_hidden_layers", 32),
            ("num_attention_heads", 32),
            ("max_position_embeddings", positions),
            ("sliding_window", 4096),
            ("max_window_layers", 28),
        ]);
        json.add_defaults(match self {
            Self::Llama => &[],
            Self::Mistral => &[("num_key_value_heads", 8)],
            Self::Qwen2 => &[("num_key_value_heads", 32)],
            Self::Qwen3 => &[("num_key_value_heads", 32), ("head_dim", 128)],
        });
    }
}

/// A decoder's shape and options, checked and with every default filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The family.
    pub architecture: Architecture,
    /// Rows of the embedding table.
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of the MLP.
    pub mlp: usize,
    /// Layers.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub query_heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_dim: usize,
    /// The epsilon of every RMS norm.
    pub norm_epsilon: f32,
    /// The rotation of queries and keys.
    #[doc(hidden)]
    pub rope: Rope,
    /// Each layer's sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    /// Whether queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether attention's output has a bias.
    pub output_bias: bool,
    /// Whether the MLP's three products have biases.
    pub mlp_bias: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether the embedding table is also the output head.
    pub tied_embeddings: bool,
    /// The most tokens in a sequence, with the rope's scaling.
    pub context_len: usize,
    /// The type that the model was saved in, if the file says.
    pub dtype: Option<DType>,
    /// The end tokens, and the sampling that the model's authors suggest.
    pub generation: GenerationDefaults,
    /// How it reads images, if it does.
    pub vision: Option<VisionConfig>,
}

impl ModelConfig {
    /// Reads `config.json`, `generation_config.json` if there is one, and a vision-language model's processor.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let json = Settings::read(&folder.join("config.json"))?;
        if !VisionConfig::is_in(&json) {
            let architecture = Architecture::named(&json.require("model_type", Settings::get::<String>)?, &json)?;
            check_class(&json, "ForCausalLM")?;
            return Self::read_decoder(folder, json, architecture);
        }
        check_class(&json, "ForConditionalGeneration")?;
        refuse_unsupported(&json)?;
        let text = json.object("text_config")?;
        let architecture = Architecture::named(text.get::<String>("model_type")?.as_deref().unwrap_or("llama"), &text)?;
        let decoder = Self::read_decoder(folder, text, architecture)?;
        Ok(Self {
            tied_embeddings: json.flag("tie_word_embeddings")?,
            dtype: read_dtype(&json)?.or(decoder.dtype),
            vision: Some(VisionConfig::read(folder, &json, decoder.vocab)?),
            ..decoder
        })
    }

    /// The module that holds the decoder's embedding table and layers in a checkpoint.
    pub(super) fn root(&self) -> &'static str {
        if self.vision.is_some() { "model.text_model" } else { "model" }
    }

    fn read_decoder(folder: &Path, mut json: Settings, architecture: Architecture) -> Result<Self> {
        use Architecture::{Llama, Qwen2, Qwen3};

        refuse_unsupported(&json)?;
        architecture.add_defaults(&mut json);

        let size = |key, max| json.require(key, |json, key| json.size(key, max));
        let vocab = size("vocab_size", MAX_VOCAB)?;
        let hidden = size("hidden_size", MAX_HIDDEN)?;
        let layers = size("num_hidden_layers", MAX_LAYERS)?;
        let query_heads = size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = json.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            return Err(json.invalid(format!(
                "`num_attention_heads` is {query_heads}, but must be a multiple of `num_key_value_heads`, {kv_heads}"
            )));
        }
        let head_dim = json.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(hidden / query_heads);
        if !head_dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(json.invalid(format!("`head_dim` is {head_dim}, but must be even, from 2 to {MAX_HEAD_DIM}")));
        }
        let (rope, context_len) = rope::read(&json, head_dim, size("max_position_embeddings", MAX_CONTEXT)?)?;
        let attention_bias = matches!(architecture, Llama | Qwen3) && json.flag("attention_bias")?;

        Ok(Self {
            architecture,
            vocab,
            hidden,
            mlp: size("intermediate_size", MAX_MLP)?,
            layers,
            query_heads,
            kv_heads,
            head_dim,
            norm_epsilon: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope,
            windows: read_windows(&json, architecture, layers)?,
            qkv_bias: attention_bias || architecture == Qwen2,
            output_bias: attention_bias,
            mlp_bias: architecture == Llama && json.flag("mlp_bias")?,
            head_norms: architecture == Qwen3,
            tied_embeddings: json.flag("tie_word_embeddings")?,
            context_len,
            dtype: read_dtype(&json)?,
            generation: GenerationDefaults::read(folder, &json, architecture, vocab)?,
            vision: None,
        })
    }
}

fn check_class(json: &Settings, kind: &str) -> Result<()> {
    let classes: Vec<String> = json.get("architectures")?.unwrap_or_default();
    if !classes.is_empty() && !classes.iter().any(|class| class.ends_with(kind)) {
        return Err(
            json.invalid(format!("the architecture {:?} does not generate text; use a {kind} model", classes[0]))
        );
    }
    Ok(())
}

fn refuse_unsupported(json: &Settings) -> Result<()> {
    if !json.object("quantization_config")?.is_empty() || !json.object("quantization")?.is_empty() {
        return Err(json.invalid("quantized checkpoints are not supported; use the model's bf16, f16 or f32 release"));
    }
    match json.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(json.invalid(format!("the activation {other:?} is not supported; only silu is"))),
    }
}

fn read_dtype(json: &Settings) -> Result<Option<DType>> {
    match json.get::<String>("dtype")?.or(json.get("torch_dtype")?).as_deref() {
        None | Some("auto") => Ok(None),
        Some("bfloat16") => Ok(Some(DType::Bf16)),
        Some("float16" | "half") => Ok(Some(DType::F16)),
        Some("float32" | "float") => Ok(Some(DType::F32)),
        Some(other) => Err(json.invalid(format!("the dtype {other:?} is not supported; use bf16, f16 or f32 weights"))),
    }
}

fn read_windows(json: &Settings, architecture: Architecture, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = || json.size("sliding_window", MAX_CONTEXT);
    let (window, first_sliding) = match architecture {
        Architecture::Llama => return Ok(vec![None; layers]),
        Architecture::Mistral => (window()?, 0),
        Architecture::Qwen2 | Architecture::Qwen3 if json.flag("use_sliding_window")? => {
            (window()?, json.require("max_window_layers", Settings::get::<usize>)?)
        }
        Architecture::Qwen2 | Architecture::Qwen3 => (None, 0),
    };
    let Some(types) = json.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect());
    };
    if types.len() != layers {
        return Err(json.invalid(format!("`layer_types` has {} entries for {layers} layers", types.len())));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => Err(json.invalid(
            "`layer_types` has sliding layers but no window is on; set `sliding_window` and `use_sliding_window`",
        )),
        other => Err(json.invalid(format!("the layer type {other:?} is not supported"))),
    };
    types.iter().map(window_of).collect()
}
