//! The decoder of Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, head norms and windows.

use std::ops::Range;

use super::config::ModelConfig;
use super::error::ModelError;
use super::loader::{Destination, Loader, Part};
use super::shard::Shard;
use super::weights::Weights;
use crate::backend::{self, Activation, Attention, Backend, Norm, Outcome};

/// One rank's shard of a decoder, on its device.
pub struct Decoder<B: Backend> {
    stack: Stack<B::Linear, B::Vector>,
    /// The model's last point, and the norm that follows it.
    last_point: u32,
    last_norm: Norm<Vec<f32>>,
}

/// One stage. Matrices are [outputs, inputs]. Heads, MLP columns and tokens are this rank's.
pub(super) struct Stack<L, V> {
    /// The layers in earlier stages.
    before: u32,
    table: Option<L>, // [tokens, hidden], in the first stage
    first_norm: Norm<V>,
    layers: Vec<Layer<L, V>>,
    exit: Exit<L>,
}

/// What follows a stage's layers.
enum Exit<L> {
    NextStage,
    Head(L), // [tokens, hidden]
    /// The table, as the output head.
    Table,
}

struct Layer<L, V> {
    qkv: L, // [(query heads + 2 × KV heads) × head_dim, hidden]
    attention: Attention<V>,
    output: L, // [hidden, query heads × head_dim]
    mlp_norm: Norm<V>,
    gate_up: L, // [2 × mlp, hidden]
    down: L,    // [hidden, mlp]
    /// The norm that opens the next layer, or closes the last.
    next_norm: Norm<V>,
}

impl<B: Backend> Decoder<B> {
    /// Copies a shard's weights to a backend that was built for its geometry.
    pub fn load(backend: &mut B, config: &ModelConfig, weights: &Weights, shard: &Shard) -> Result<Self, ModelError> {
        let weight = weights.norm(&format!("{}.weight", norm_before(config.layers, config)), config.hidden)?;
        Ok(Self {
            stack: Stack::load(backend, config, weights, shard)?,
            last_point: config.layers as u32,
            last_norm: Norm { weight, bias: None, epsilon: config.norm_epsilon },
        })
    }

    /// Runs this stage's part of the backend's current step: from its tokens, in the first, to their logits, in the last.
    pub fn forward(&self, backend: &mut B) -> backend::Result<()> {
        let Stack { before, table, first_norm, layers, exit } = &self.stack;
        match table {
            Some(table) => {
                backend.embed(table, first_norm)?; // x = E[token]; h = norm(x)
                backend.observe(0)?;
            }
            None => backend.receive(first_norm)?,
        }
        for (layer, point) in layers.iter().zip(before + 1..) {
            backend.project_in(&layer.qkv)?; // q, k, v = h Wq, h Wk, h Wv
            backend.attend(&layer.attention)?; // a = softmax(rope(q) rope(k)ᵀ / √d) v
            backend.project_out(&layer.output, &layer.mlp_norm)?; // x += a Wo; h = norm(x)
            backend.project_in(&layer.gate_up)?; // m = silu(h Wgate) × h Wup
            backend.project_out(&layer.down, &layer.next_norm)?; // x += m Wdown; h = norm(x)
            backend.observe(point)?;
        }
        match (exit, table) {
            (Exit::Head(head), _) | (Exit::Table, Some(head)) => backend.project_logits(head), // logits = h Eᵀ
            _ => backend.send(),
        }
    }

    /// Norms what was observed after the model's last layer, as transformers does. Call it once on each outcome.
    pub(crate) fn norm_last_point(&self, outcome: &mut Outcome) {
        let Norm { weight, epsilon, .. } = &self.last_norm;
        let last = outcome.observations.iter_mut().filter(|observation| observation.point == self.last_point);
        for row in last.flat_map(|observation| observation.values.chunks_mut(weight.len())) {
            let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            let scale = ((squares / row.len() as f64) as f32 + epsilon).sqrt().recip();
            row.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
        }
    }
}

impl<L, V> Stack<L, V> {
    /// Hands each of the shard's tensors to `to`, under its name in the checkpoint.
    pub(super) fn load(
        to: &mut impl Destination<Linear = L, Vector = V>,
        config: &ModelConfig,
        weights: &Weights,
        shard: &Shard,
    ) -> Result<Self, ModelError> {
        let mut loader = Loader { to, config, weights, shard };
        let (table, head) = weights.table_and_head(config)?;
        let (first, last) = (shard.layers.start == 0, shard.layers.end == config.layers);
        Ok(Self {
            before: shard.layers.start as u32,
            table: first.then(|| loader.vocabulary(table, last && head.is_none())).transpose()?,
            first_norm: loader.norm(&norm_before(shard.layers.start, config), config.hidden)?,
            layers: shard.layers.clone().map(|layer| Layer::load(&mut loader, layer)).collect::<Result<_, _>>()?,
            exit: match head {
                _ if !last => Exit::NextStage,
                None if first => Exit::Table,
                _ => Exit::Head(loader.vocabulary(head.unwrap_or(table), true)?),
            },
        })
    }
}

impl<L, V> Layer<L, V> {
    fn load(loader: &mut Loader<impl Destination<Linear = L, Vector = V>>, layer: usize) -> Result<Self, ModelError> {
        let (config, shard) = (loader.config, loader.shard);
        let name = |module: &str| format!("{}.layers.{layer}.{module}", config.root());
        let heads = |module, all: usize, own: &Range<usize>| Part {
            module: name(module),
            width: all * config.head_dim,
            own: own.start * config.head_dim..own.end * config.head_dim,
        };
        let query = |module| heads(module, config.query_heads, &shard.query_heads);
        let kv = |module| heads(module, config.kv_heads, &shard.kv_heads);
        let mlp = |module| Part { module: name(module), width: config.mlp, own: shard.mlp.clone() };

        let qkv = [query("self_attn.q_proj"), kv("self_attn.k_proj"), kv("self_attn.v_proj")];
        let gate_up = [mlp("mlp.gate_proj"), mlp("mlp.up_proj")];
        let mut head_norm = |module| loader.norm(&name(module), config.head_dim);
        let head_norms = match config.head_norms {
            true => Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?]),
            false => None,
        };
        Ok(Self {
            qkv: loader.projection_in(&qkv, config.qkv_bias, Activation::Identity)?,
            attention: Attention { layer: layer - shard.layers.start, head_norms, window: config.windows[layer] },
            output: loader.projection_out(query("self_attn.o_proj"), config.output_bias)?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), config.hidden)?,
            gate_up: loader.projection_in(&gate_up, config.mlp_bias, Activation::GatedSilu)?,
            down: loader.projection_out(mlp("mlp.down_proj"), config.mlp_bias)?,
            next_norm: loader.norm(&norm_before(layer + 1, config), config.hidden)?,
        })
    }
}

/// The norm that opens a layer. The output head counts as the layer after the last.
fn norm_before(layer: usize, config: &ModelConfig) -> String {
    let root = config.root();
    if layer < config.layers { format!("{root}.layers.{layer}.input_layernorm") } else { format!("{root}.norm") }
}
