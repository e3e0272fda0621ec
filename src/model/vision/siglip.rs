//! The SigLIP encoder and the connector of Idefics3 and SmolVLM.
//!
//! The connector's pixel shuffle joins each square block of patches into one row. Attention doesn't mind the order of
//! its rows, so a tile's patches go in block by block, and the shuffle becomes joining consecutive rows.

use image::RgbImage;

use super::tiling::Size;
use crate::DType;
use crate::backend::{self, Activation, Attention, Backend, Geometry, LinearWeights, Norm, Role, Rope, WeightView};
use crate::model::config::{MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_MLP};
use crate::model::error::Result;
use crate::model::loader::Destination;
use crate::model::settings::Settings;
use crate::model::weights::Weights;

const MAX_SIDE: usize = 1 << 12;
const ROOT: &str = "model.vision_model";
const CONNECTOR: &str = "model.connector.modality_projection.proj.weight";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shape {
    hidden: usize,
    mlp: usize,
    layers: usize,
    heads: usize,
    norm_epsilon: f32,
    /// The pixels along a patch.
    patch: usize,
    /// The patches along a tile. Pixels left over are not seen.
    side: usize,
    /// The patches along the table of positions.
    trained_side: usize,
    /// The patches along a block.
    block: usize,
}

impl Shape {
    /// Reads `config.json`, for tiles of this side.
    pub fn read(outer: &Settings, tile: u32) -> Result<Self> {
        let json = outer.object("vision_config")?;
        if let Some(other) = json.get::<String>("hidden_act")?.filter(|name| name != "gelu_pytorch_tanh") {
            let problem = format!("the encoder's activation {other:?} is not supported; only gelu_pytorch_tanh is");
            return Err(json.invalid(problem));
        }
        let size = |key, default, max| json.size(key, max).map(|size| size.unwrap_or(default));
        let patch = size("patch_size", 32, MAX_SIDE)?;
        let shape = Self {
            hidden: size("hidden_size", 1152, MAX_HIDDEN)?,
            mlp: size("intermediate_size", 3072, MAX_MLP)?,
            layers: size("num_hidden_layers", 12, MAX_LAYERS)?,
            heads: size("num_attention_heads", 16, MAX_HEADS)?,
            norm_epsilon: json.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
            patch,
            side: tile as usize / patch,
            trained_side: size("image_size", 224, MAX_SIDE)? / patch,
            block: outer.size("scale_factor", MAX_SIDE)?.unwrap_or(2),
        };
        let Self { hidden, heads, side, block, .. } = shape;
        if !hidden.is_multiple_of(heads) {
            return Err(json.invalid(format!("the encoder's {heads} heads do not divide its `hidden_size`, {hidden}")));
        }
        if side == 0 || shape.trained_side == 0 || !side.is_multiple_of(block) {
            return Err(json.invalid(format!(
                "tiles of {tile} pixels do not make whole blocks of {block} patches of {patch}; check `scale_factor`, \
                 `patch_size`, `image_size` and the processor's `max_image_size`"
            )));
        }
        Ok(shape)
    }

    /// The patches in a tile.
    pub fn patches(&self) -> usize {
        self.side.pow(2)
    }

    pub fn patch_bytes(&self) -> usize {
        3 * self.patch.pow(2)
    }

    /// The blocks in a tile.
    pub fn tokens(&self) -> usize {
        (self.side / self.block).pow(2)
    }

    pub fn tensor_span(&self) -> usize {
        let sides = [self.mlp, self.hidden * self.block.pow(2), self.patch_bytes(), self.trained_side.pow(2)];
        self.hidden + sides.into_iter().fold(0, usize::max)
    }

    pub fn geometry(&self, dtype: DType) -> Geometry {
        Geometry {
            role: Role::Encoder,
            dtype,
            layers: self.layers,
            hidden: self.hidden,
            head_dim: self.hidden / self.heads,
            query_groups: vec![1; self.heads],
            mlp: self.mlp,
            vocab: 0..0,
            rope: Rope { frequencies: Vec::new(), scale: 1.0 },
        }
    }

    /// The column and row of each patch of a tile, in the order of the encoder's rows.
    fn patch_order(&self) -> impl Iterator<Item = [usize; 2]> {
        let (block, blocks) = (self.block, self.side / self.block);
        let square = |side: usize| (0..side * side).map(move |index| [index % side, index / side]);
        square(blocks).flat_map(move |[x, y]| square(block).map(move |[dx, dy]| [x * block + dx, y * block + dy]))
    }

    /// Appends the patches of the tile at this corner of a picture.
    pub fn gather(&self, picture: &RgbImage, [left, top]: Size, out: &mut Vec<u8>) {
        for [x, y] in self.patch_order().map(|patch| patch.map(|index| index * self.patch)) {
            for line in y..y + self.patch {
                let start = (top as usize + line) * picture.width() as usize + left as usize + x;
                out.extend_from_slice(&picture.as_raw()[3 * start..][..3 * self.patch]);
            }
        }
    }
}

/// Matrices are [outputs, inputs].
pub(super) struct Siglip<L, V> {
    patches: L,   // [hidden, patch × patch × 3]
    positions: V, // [patches, hidden]
    first_norm: Norm<V>,
    layers: Vec<Layer<L, V>>,
    connector: L, // [the decoder's hidden, block × block × hidden]
}

struct Layer<L, V> {
    qkv: L, // [3 × hidden, hidden]
    attention: Attention<V>,
    output: L, // [hidden, hidden]
    mlp_norm: Norm<V>,
    up: L,   // [mlp, hidden]
    down: L, // [hidden, mlp]
    /// The norm that opens the next layer, or closes the last.
    next_norm: Norm<V>,
}

impl<L, V> Siglip<L, V> {
    /// Runs the backend's current tiles, from their pixels to their embeddings.
    pub fn forward(&self, backend: &mut impl Backend<Linear = L, Vector = V>) -> backend::Result<()> {
        backend.embed_patches(&self.patches, &self.positions, &self.first_norm)?; // x = pixels W + P; h = norm(x)
        for layer in &self.layers {
            backend.project_in(&layer.qkv)?; // q, k, v = h Wq, h Wk, h Wv
            backend.attend(&layer.attention)?; // a = softmax(q kᵀ / √d) v
            backend.project_out(&layer.output, &layer.mlp_norm)?; // x += a Wo; h = norm(x)
            backend.project_in(&layer.up)?; // m = gelu(h Wup)
            backend.project_out(&layer.down, &layer.next_norm)?; // x += m Wdown; h = norm(x)
        }
        backend.project_features(&self.connector) // embeddings = shuffle(h) Wc
    }

    /// Hands each tensor to `to`. The decoder's residual stream has this `width`.
    pub fn load(
        to: &mut impl Destination<Linear = L, Vector = V>,
        shape: &Shape,
        width: usize,
        weights: &Weights,
    ) -> Result<Self> {
        let mut loader = Loader { to, shape, weights };
        let connector = weights.matrix(CONNECTOR, [width, shape.block.pow(2) * shape.hidden])?;
        Ok(Self {
            patches: loader.patches()?,
            positions: loader.positions()?,
            first_norm: loader.norm_before(0)?,
            layers: (0..shape.layers).map(|layer| loader.layer(layer)).collect::<Result<_>>()?,
            connector: loader.to.linear(loader.weights, &plain(connector, None))?,
        })
    }
}

struct Loader<'a, D> {
    to: &'a mut D,
    shape: &'a Shape,
    weights: &'a Weights,
}

impl<D: Destination> Loader<'_, D> {
    /// The convolution, as a product whose columns are in the order of a patch's bytes.
    fn patches(&mut self) -> Result<D::Linear> {
        let (&Shape { hidden, patch, .. }, columns) = (self.shape, self.shape.patch_bytes());
        let name = |tensor| format!("{ROOT}.embeddings.patch_embedding.{tensor}");
        let planes = self.weights.tensor(&name("weight"), &[hidden, 3, patch, patch])?.to_f32();
        let rows = planes.chunks(columns);
        let values: Vec<f32> =
            rows.flat_map(|row| (0..columns).map(move |byte| row[byte % 3 * patch * patch + byte / 3])).collect();
        let matrix = WeightView::new(bytemuck::cast_slice(&values), DType::F32, [hidden, columns], columns);
        self.to.linear(self.weights, &plain(matrix, Some(self.weights.bias(&name("bias"), hidden)?)))
    }

    /// Each patch takes the position that its top left corner falls in.
    fn positions(&mut self) -> Result<D::Vector> {
        let &Shape { hidden, side, trained_side, .. } = self.shape;
        let name = format!("{ROOT}.embeddings.position_embedding.weight");
        let table = self.weights.matrix(&name, [trained_side.pow(2), hidden])?.to_f32();
        let cells = self.shape.patch_order().map(|patch| patch.map(|index| index * trained_side / side));
        let rows: Vec<&[f32]> = cells.map(|[x, y]| &table[(y * trained_side + x) * hidden..][..hidden]).collect();
        self.to.vector(&rows.concat())
    }

    fn layer(&mut self, layer: usize) -> Result<Layer<D::Linear, D::Vector>> {
        let &Shape { hidden, mlp, .. } = self.shape;
        let name = |module| format!("{ROOT}.encoder.layers.{layer}.{module}");
        let qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(name);
        Ok(Layer {
            qkv: self.linear(&qkv, [hidden, hidden], Activation::Identity)?,
            attention: Attention { layer, head_norms: None, window: None },
            output: self.linear(&[name("self_attn.out_proj")], [hidden, hidden], Activation::Identity)?,
            mlp_norm: self.norm(&name("layer_norm2"))?,
            up: self.linear(&[name("mlp.fc1")], [mlp, hidden], Activation::GeluTanh)?,
            down: self.linear(&[name("mlp.fc2")], [hidden, mlp], Activation::Identity)?,
            next_norm: self.norm_before(layer + 1)?,
        })
    }

    /// Products of one shape, stacked.
    fn linear(&mut self, modules: &[String], shape: [usize; 2], activation: Activation) -> Result<D::Linear> {
        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        for module in modules {
            parts.push(self.weights.matrix(&format!("{module}.weight"), shape)?);
            bias.extend(self.weights.bias(&format!("{module}.bias"), shape[0])?);
        }
        self.to.linear(self.weights, &LinearWeights { parts, bias: Some(bias), activation, deltas: Vec::new() })
    }

    /// The norm that opens a layer. The connector counts as the layer after the last.
    fn norm_before(&mut self, layer: usize) -> Result<Norm<D::Vector>> {
        match layer < self.shape.layers {
            true => self.norm(&format!("{ROOT}.encoder.layers.{layer}.layer_norm1")),
            false => self.norm(&format!("{ROOT}.post_layernorm")),
        }
    }

    fn norm(&mut self, module: &str) -> Result<Norm<D::Vector>> {
        let weight = self.to.vector(&self.weights.norm(&format!("{module}.weight"), self.shape.hidden)?)?;
        let bias = self.to.vector(&self.weights.bias(&format!("{module}.bias"), self.shape.hidden)?)?;
        Ok(Norm { weight, bias: Some(bias), epsilon: self.shape.norm_epsilon })
    }
}

fn plain(matrix: WeightView<'_>, bias: Option<Vec<f32>>) -> LinearWeights<'_> {
    LinearWeights { parts: vec![matrix], bias, activation: Activation::Identity, deltas: Vec::new() }
}
