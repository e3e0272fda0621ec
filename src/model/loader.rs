//! Cuts a shard's part out of each tensor, and hands it to a device or only measures it.

use std::ops::Range;

use super::config::ModelConfig;
use super::decoder::Stack;
use super::error::Result;
use super::shard::Shard;
use super::weights::{HEAD_MODULE, Weights};
use crate::DType;
use crate::backend::{Activation, Backend, Delta, LinearWeights, Norm, WeightView};

/// Where weights go.
pub(super) trait Destination {
    type Linear;
    type Vector;

    fn linear(&mut self, source: &Weights, weights: &LinearWeights<'_>) -> Result<Self::Linear>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
}

impl<B: Backend> Destination for B {
    type Linear = B::Linear;
    type Vector = B::Vector;

    /// Releases the product's part of `source`, so that a rank never holds its shard twice.
    fn linear(&mut self, source: &Weights, weights: &LinearWeights<'_>) -> Result<B::Linear> {
        let linear = self.load_linear(weights)?;
        weights.parts.iter().for_each(|part| source.release(part));
        Ok(linear)
    }

    fn vector(&mut self, values: &[f32]) -> Result<B::Vector> {
        Ok(self.load_vector(values)?)
    }
}

/// Adds up what a device would hold: matrices in `dtype`, biases and norms in f32.
pub(super) struct ByteCount {
    pub dtype: DType,
    pub bytes: u64,
}

impl Destination for ByteCount {
    type Linear = ();
    type Vector = ();

    fn linear(&mut self, _: &Weights, weights: &LinearWeights<'_>) -> Result<()> {
        let matrices = weights.deltas.iter().flat_map(|delta| [&delta.down, &delta.up]).chain(&weights.parts);
        self.bytes += matrices.map(|matrix| (matrix.rows() * matrix.columns() * self.dtype.size()) as u64).sum::<u64>();
        self.vector(weights.bias.as_deref().unwrap_or_default())
    }

    fn vector(&mut self, values: &[f32]) -> Result<()> {
        self.bytes += size_of_val(values) as u64;
        Ok(())
    }
}

impl Shard {
    /// The bytes that this shard's weights take on a device that runs in `dtype`, before any padding.
    pub fn weight_bytes(&self, config: &ModelConfig, weights: &Weights, dtype: DType) -> Result<u64> {
        let mut count = ByteCount { dtype, bytes: 0 };
        Stack::load(&mut count, config, weights, self)?;
        Ok(count.bytes)
    }
}

/// A product between the residual stream and a branch of `width` values, of which this rank has `own`.
pub(super) struct Part {
    pub module: String,
    pub width: usize,
    pub own: Range<usize>,
}

/// Loads one shard's tensors.
pub(super) struct Loader<'a, D> {
    pub to: &'a mut D,
    pub config: &'a ModelConfig,
    pub weights: &'a Weights,
    pub shard: &'a Shard,
}

impl<'a, D: Destination> Loader<'a, D> {
    /// This rank's rows of the embedding table, the output head, or a matrix that is both.
    pub fn vocabulary(&mut self, matrix: WeightView<'_>, is_head: bool) -> Result<D::Linear> {
        let parts = vec![matrix.window(self.shard.vocab.clone(), 0..self.config.hidden)];
        let deltas = if is_head { self.row_deltas(HEAD_MODULE, 0, &self.shard.vocab)? } else { Vec::new() };
        self.to.linear(self.weights, &LinearWeights { parts, bias: None, activation: Activation::Identity, deltas })
    }

    /// This rank's rows of several products that read the residual stream, stacked into one.
    pub fn projection_in(&mut self, parts: &[Part], has_bias: bool, activation: Activation) -> Result<D::Linear> {
        let hidden = self.config.hidden;
        let mut linear =
            LinearWeights { parts: Vec::new(), bias: has_bias.then(Vec::new), activation, deltas: Vec::new() };
        for Part { module, width, own } in parts {
            let matrix = self.weights.matrix(&format!("{module}.weight"), [*width, hidden])?;
            linear.deltas.extend(self.row_deltas(module, linear.parts.len(), own)?);
            linear.parts.push(matrix.window(own.clone(), 0..hidden));
            if let Some(bias) = &mut linear.bias {
                bias.extend(&self.weights.bias(&format!("{module}.bias"), *width)?[own.clone()]);
            }
        }
        self.to.linear(self.weights, &linear)
    }

    /// This rank's columns of a product that adds to the residual stream. The ranks' results are summed, so only
    /// the first holds the bias.
    pub fn projection_out(&mut self, Part { module, width, own }: Part, has_bias: bool) -> Result<D::Linear> {
        let hidden = self.config.hidden;
        let mut deltas = self.weights.adapters.deltas(&module, 0)?;
        deltas.iter_mut().for_each(|Delta { down, .. }| *down = down.window(0..down.rows(), own.clone()));
        let parts = vec![self.weights.matrix(&format!("{module}.weight"), [hidden, width])?.window(0..hidden, own)];
        let bias = (has_bias && self.shard.rank == 0).then(|| self.weights.bias(&format!("{module}.bias"), hidden));
        self.to.linear(
            self.weights,
            &LinearWeights { parts, bias: bias.transpose()?, activation: Activation::Identity, deltas },
        )
    }

    /// What the adapters add to these rows of a module, which are `part` of a product.
    fn row_deltas(&self, module: &str, part: usize, rows: &Range<usize>) -> Result<Vec<Delta<'a>>> {
        let mut deltas = self.weights.adapters.deltas(module, part)?;
        deltas.iter_mut().for_each(|Delta { up, .. }| *up = up.window(rows.clone(), 0..up.columns()));
        Ok(deltas)
    }

    /// A norm, whole on every rank.
    pub fn norm(&mut self, module: &str, len: usize) -> Result<Norm<D::Vector>> {
        let weight = self.to.vector(&self.weights.norm(&format!("{module}.weight"), len)?)?;
        Ok(Norm { weight, bias: None, epsilon: self.config.norm_epsilon })
    }
}
