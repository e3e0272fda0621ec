//! An image encoder on a device.

use super::config::VisionConfig;
use super::siglip::Siglip;
use crate::DType;
use crate::backend::{self, Backend, Limits, Patches};
use crate::model::loader::ByteCount;
use crate::model::{ModelConfig, ModelError, Weights};

/// The most patches encoded at once, which bounds the memory for activations.
const MAX_BATCH_PATCHES: usize = 20 << 10;

/// A whole image encoder, on a backend of its own.
pub struct Encoder<B: Backend> {
    // Dropped before the weights: it can abort device work that freeing them would wait for.
    backend: B,
    model: Siglip<B::Linear, B::Vector>,
    vision: VisionConfig,
    /// The most tiles at once.
    batch: usize,
}

impl<B: Backend> Encoder<B> {
    /// Loads the model's encoder, if it has one, on the same device as `decoder`.
    pub fn load(
        decoder: &B,
        config: &ModelConfig,
        weights: &Weights,
        dtype: DType,
    ) -> Result<Option<Self>, ModelError> {
        let Some(vision) = config.vision.clone() else { return Ok(None) };
        let patches = vision.shape.patches();
        let batch = (MAX_BATCH_PATCHES / patches).clamp(1, vision.tiling.most_tiles());
        let limits = Limits { max_seqs: batch, max_step_tokens: batch * patches, max_picks: batch, max_len: patches };
        let mut backend = decoder.sibling(vision.shape.geometry(dtype), limits)?;
        let model = Siglip::load(&mut backend, &vision.shape, config.hidden, weights)?;
        Ok(Some(Self { backend, model, vision, batch }))
    }

    /// The embeddings of any number of whole tiles, in order.
    pub fn encode(&mut self, pixels: &[u8]) -> backend::Result<Vec<f32>> {
        let (tile_bytes, mut rows) = (self.vision.tile_bytes(), Vec::new());
        for pixels in pixels.chunks(self.batch * tile_bytes) {
            let patches = Patches { pixels, tiles: pixels.len() / tile_bytes, levels: &self.vision.levels };
            rows.append(&mut self.backend.encode(&patches, &|backend| self.model.forward(backend))?);
        }
        Ok(rows)
    }
}

/// The bytes that the weights of the model's encoder take on a device that runs in `dtype`: 0 if it has none.
pub fn encoder_bytes(config: &ModelConfig, weights: &Weights, dtype: DType) -> Result<u64, ModelError> {
    let mut count = ByteCount { dtype, bytes: 0 };
    if let Some(vision) = &config.vision {
        Siglip::load(&mut count, &vision.shape, config.hidden, weights)?;
    }
    Ok(count.bytes)
}
