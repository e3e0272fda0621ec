//! Images: from a file's bytes to rows of the decoder's residual stream.

use super::{ModelConfig, ModelError, Weights};
use crate::DType;
use crate::backend::{self, Backend};

/// How a model reads images.
#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {}

impl VisionConfig {
    /// The bytes of one tile, as the encoder takes it.
    pub fn tile_bytes(&self) -> usize {
        todo!()
    }

    /// The image tokens that one tile becomes.
    pub fn tile_tokens(&self) -> usize {
        todo!()
    }
}

/// A whole image encoder, on a backend of its own.
pub struct Encoder<B: Backend>(B);

impl<B: Backend> Encoder<B> {
    /// Loads the model's encoder, if it has one, on the same device as `decoder`.
    pub fn load(_decoder: &B, config: &ModelConfig, _: &Weights, _: DType) -> Result<Option<Self>, ModelError> {
        Ok(config.vision.as_ref().map(|_| todo!()))
    }

    /// The embeddings of any number of whole tiles, in order.
    pub fn encode(&mut self, _pixels: &[u8]) -> backend::Result<Vec<f32>> {
        todo!()
    }
}

/// The bytes that the model's encoder takes on a device that runs in `dtype`, if it has one.
pub fn encoder_bytes(config: &ModelConfig, _: &Weights, _: DType) -> Result<u64, ModelError> {
    Ok(config.vision.as_ref().map_or(0, |_| todo!()))
}
