//! A request's images on their way into its sequence: decoded on the caller's thread, then encoded by the ranks and
//! pruned on the leader's.

mod backlog;
mod cache;

use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

pub(super) use self::backlog::WhenFull;
use self::backlog::{Backlog, Room};
use self::cache::EncoderCache;
use super::{ModelArtifacts, MultimodalMetrics, RequestError, RuntimeError, VisualPrunerConfig};
use crate::model::vision::{self, Image, VisionConfig};
use crate::scheduler::{Media, Sequence};
use crate::sync::lock;
use crate::{DType, Token};

type Key = [u8; 32];

/// What all replicas share of their work on images.
pub(super) struct ImageStore {
    artifacts: Arc<ModelArtifacts>,
    cache: Mutex<EncoderCache>,
    backlog: Arc<Backlog>,
    pruner: Mutex<VisualPrunerConfig>,
    metrics: Mutex<MultimodalMetrics>,
}

/// The images of one request.
pub(super) struct Pictures {
    store: Arc<ImageStore>,
    each: Vec<Picture>,
    /// Those of the first images.
    embeddings: Vec<Arc<[f32]>>,
    prune_ratio: f64,
    _room: Room,
}

struct Picture {
    key: Key,
    /// The places of its tokens in the prompt.
    places: Vec<u32>,
    content: Content,
}

enum Content {
    Pixels(Vec<u8>),
    Embeddings(Arc<[f32]>),
}

impl Pictures {
    pub fn keys(&self) -> Vec<Key> {
        self.each.iter().map(|picture| picture.key).collect()
    }

    /// Runs the encoder on at most one image. Returns whether all then have their embeddings.
    pub fn encode_next(
        &mut self,
        encode: impl FnOnce(&[u8]) -> Result<Vec<f32>, RuntimeError>,
    ) -> Result<bool, RuntimeError> {
        let mut encode = Some(encode);
        for Picture { key, content, .. } in &self.each[self.embeddings.len()..] {
            // An earlier request may have brought the same image since.
            self.embeddings.push(match (content, self.store.cached(key)) {
                (Content::Embeddings(rows), _) => rows.clone(),
                (_, Some(rows)) => rows,
                (Content::Pixels(pixels), None) => {
                    let Some(encode) = encode.take() else { return Ok(false) };
                    let rows: Arc<[f32]> = encode(pixels)?.into();
                    lock(&self.store.cache).insert(*key, rows.clone());
                    lock(&self.store.metrics).encoded_images += 1;
                    rows
                }
            });
        }
        Ok(true)
    }

    /// Gives a sequence its images' embeddings, once all are encoded, and drops the tokens that are pruned.
    pub fn attach(self, sequence: &mut Sequence) -> Result<(), RuntimeError> {
        let Self { store, each, embeddings, prune_ratio, _room } = self;
        let (model, mut counts) = (store.artifacts.config(), MultimodalMetrics::default());
        // For each place, the image and the row of it that stand there.
        let mut sources = vec![None; sequence.tokens.len()];
        for (image, picture) in each.iter().enumerate() {
            picture.places.iter().zip(0u32..).for_each(|(&place, row)| sources[place as usize] = Some((image, row)));
        }
        let text = sequence.tokens.iter().zip(&sources).filter(|(_, source)| source.is_none()).map(|(token, _)| *token);
        let text = match prune_ratio > 0.0 {
            true => store.artifacts.weights(DType::F32).embeddings(model, &text.collect::<Vec<_>>())?,
            false => Vec::new(),
        };

        let mut is_kept = vec![true; sources.len()];
        for (Picture { places, .. }, rows) in each.iter().zip(&embeddings) {
            if prune_ratio > 0.0 {
                places.iter().for_each(|&place| is_kept[place as usize] = false);
                let kept = vision::prune(rows, &text, model.hidden, prune_ratio);
                kept.iter().for_each(|&row| is_kept[places[row as usize] as usize] = true);
            }
            counts.images += 1;
            counts.image_tokens += places.len() as u64;
        }

        let kept: Vec<u32> = (0..).zip(&is_kept).filter(|(_, is_kept)| **is_kept).map(|(place, _)| place).collect();
        let sources: Vec<_> = kept.iter().map(|&place| sources[place as usize]).collect();
        let mut start = 0;
        for run in sources.chunk_by(|a, b| a.map(|(image, _)| image) == b.map(|(image, _)| image)) {
            if let Some((image, _)) = run[0] {
                let rows: Vec<u32> = run.iter().flatten().map(|(_, row)| *row).collect();
                let values = rows.iter().map(|&row| &embeddings[image][row as usize * model.hidden..][..model.hidden]);
                let key = Sha256::new_with_prefix(each[image].key).chain_update(bytemuck::cast_slice(&rows)).finalize();
                let values = values.collect::<Vec<_>>().concat().into();
                sequence.media.push(Media { places: start..start + run.len(), values, key: key.into() });
            }
            start += run.len();
        }
        let pruned = is_kept.len() - kept.len();
        if pruned > 0 {
            sequence.tokens = kept.iter().map(|&place| sequence.tokens[place as usize]).collect();
            sequence.reuse.pinned = kept.partition_point(|&place| (place as usize) < sequence.reuse.pinned);
            (sequence.prompt_len, sequence.max_len, sequence.positions) = (kept.len(), sequence.max_len - pruned, kept);
        }
        *lock(&store.metrics) += MultimodalMetrics { pruned_tokens: pruned as u64, ..counts };
        Ok(())
    }
}

impl ImageStore {
    pub fn new(
        artifacts: Arc<ModelArtifacts>,
        cache_bytes: usize,
        pruner: VisualPrunerConfig,
        when_full: WhenFull,
    ) -> Self {
        let cache = Mutex::new(EncoderCache::new(cache_bytes));
        let backlog = Backlog::new(when_full);
        Self { artifacts, cache, backlog, pruner: Mutex::new(pruner), metrics: Mutex::default() }
    }

    pub fn set_pruner(&self, pruner: VisualPrunerConfig) {
        *lock(&self.pruner) = pruner;
    }

    pub fn metrics(&self) -> MultimodalMetrics {
        *lock(&self.metrics)
    }

    /// Decodes those of a prompt's images that the cache lacks. Only requests of one `salt` share embeddings.
    pub fn prepare(
        self: &Arc<Self>,
        vision: &VisionConfig,
        images: &[Image],
        prompt: &[Token],
        salt: Option<&str>,
    ) -> Result<Pictures, RequestError> {
        let places = vision.places(prompt, images)?;
        let look_up = |image| {
            let key =
                Sha256::new_with_prefix(Image::digest(image)).chain_update(salt.unwrap_or_default()).finalize().into();
            (image, key, self.cached(&key))
        };
        let found: Vec<_> = images.iter().map(look_up).collect();
        let tiles: usize = found.iter().filter(|(.., cached)| cached.is_none()).map(|(image, ..)| image.tiles()).sum();
        let room = self.backlog.reserve(tiles * vision.tile_bytes())?;
        let each = found.into_iter().zip(places).map(|((image, key, cached), places)| {
            let content = match cached {
                Some(embeddings) => Content::Embeddings(embeddings),
                None => Content::Pixels(vision.pixels(image)?),
            };
            Ok(Picture { key, places, content })
        });
        let each = each.collect::<Result<_, RequestError>>()?;
        let prune_ratio = lock(&self.pruner).ratio;
        Ok(Pictures { store: self.clone(), each, embeddings: Vec::new(), prune_ratio, _room: room })
    }

    fn cached(&self, key: &Key) -> Option<Arc<[f32]>> {
        lock(&self.cache).get(key)
    }
}
