//! Which layers each rank holds, and which of their heads, MLP columns and tokens.

use std::ops::Range;

use super::config::ModelConfig;
use super::error::ModelError;
use crate::DType;
use crate::backend::{Geometry, Role};

/// The units that the MLP and the vocabulary are split in. Kernels run best on the larger ones.
const TILES: [usize; 4] = [128, 64, 32, 16];

/// The unit when no larger one balances.
const SMALLEST_TILE: usize = 8;

/// A split balances if no rank has over 1 part in this many more than an even share.
const SLACK: usize = 16;

/// One rank's part of each layer of its stage. No range is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The rank, within its tensor group.
    pub rank: usize,
    /// Its stage's layers. The first stage also holds the embedding table, and the last the output head.
    pub layers: Range<usize>,
    /// Its query heads.
    pub query_heads: Range<usize>,
    /// The KV heads that those read. A neighbouring rank may hold the first or the last as well.
    pub kv_heads: Range<usize>,
    /// Its MLP columns.
    pub mlp: Range<usize>,
    /// Its rows of the embedding table and the output head.
    pub vocab: Range<usize>,
}

impl Shard {
    /// The part that `rank` holds when `ranks` share every layer.
    ///
    /// # Panics
    /// If `rank` is not below `ranks`.
    pub fn new(config: &ModelConfig, rank: usize, ranks: usize) -> Result<Self, ModelError> {
        assert!(rank < ranks);
        let limits = [
            (config.query_heads, config.query_heads, "query heads"),
            (config.mlp.div_ceil(SMALLEST_TILE), config.mlp, "MLP columns"),
            (config.vocab.div_ceil(SMALLEST_TILE), config.vocab, "tokens"),
        ];
        if let Some((limit, count, what)) = limits.into_iter().filter(|part| part.0 < ranks).min_by_key(|part| part.0) {
            return Err(ModelError::TooManyRanks { ranks, limit, parts: format!("{count} {what}") });
        }
        let query_heads = share(config.query_heads, 1, rank, ranks);
        let group = config.query_heads / config.kv_heads;
        let whole_tiles = TILES.into_iter().filter(|&tile| config.mlp.is_multiple_of(tile));
        Ok(Self {
            rank,
            layers: 0..config.layers,
            kv_heads: query_heads.start / group..query_heads.end.div_ceil(group),
            query_heads,
            mlp: balanced_share(config.mlp, whole_tiles, rank, ranks),
            vocab: balanced_share(config.vocab, TILES, rank, ranks),
        })
    }

    /// The same part of only the layers of one stage of a pipeline. Stages are as even in bytes as whole layers allow.
    ///
    /// # Panics
    /// If `stage` is not below `stages`.
    pub(crate) fn in_stage(self, config: &ModelConfig, stage: usize, stages: usize) -> Result<Self, ModelError> {
        assert!(stage < stages);
        if stages > config.layers {
            let parts = format!("{} layers", config.layers);
            return Err(ModelError::TooManyRanks { ranks: stages, limit: config.layers, parts });
        }
        let counts = layer_counts(config, stages);
        let start = counts[..stage].iter().sum();
        Ok(Self { layers: start..start + counts[stage], ..self })
    }

    /// The sizes to build this rank's backend for.
    pub fn geometry(&self, config: &ModelConfig, dtype: DType) -> Geometry {
        let group = config.query_heads / config.kv_heads;
        let readers = |kv_head| self.query_heads.clone().filter(|head| head / group == kv_head).count();
        Geometry {
            role: Role::Decoder,
            dtype,
            layers: self.layers.len(),
            hidden: config.hidden,
            head_dim: config.head_dim,
            query_groups: self.kv_heads.clone().map(readers).collect(),
            mlp: self.mlp.len(),
            vocab: self.vocab.clone(),
            rope: config.rope.clone(),
        }
    }
}

/// How many layers each stage holds: one, and then each further layer goes to the first of the lightest stages.
fn layer_counts(config: &ModelConfig, stages: usize) -> Vec<usize> {
    // In rows of `hidden` values.
    let layer = 2 * (config.query_heads + config.kv_heads) * config.head_dim + 3 * config.mlp;
    let ends = |stage| config.vocab * (usize::from(stage == 0) + usize::from(stage + 1 == stages));
    let mut counts = vec![1; stages];
    for _ in stages..config.layers {
        let lightest = (0..stages).min_by_key(|&stage| counts[stage] * layer + ends(stage));
        counts[lightest.expect("there is a stage")] += 1;
    }
    counts
}

/// A rank's share of `0..len`, in the first of `tiles` that balances.
fn balanced_share(len: usize, tiles: impl IntoIterator<Item = usize>, rank: usize, ranks: usize) -> Range<usize> {
    let balances = |&tile: &usize| {
        let mut sizes = (0..ranks).map(|rank| share(len, tile, rank, ranks).len());
        sizes.all(|size| size > 0 && size * ranks <= len + len / SLACK)
    };
    share(len, tiles.into_iter().find(balances).unwrap_or(SMALLEST_TILE), rank, ranks)
}

/// A rank's share of `0..len`, when tiles are dealt as evenly as can be. The last tile may be partial.
fn share(len: usize, tile: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| (len.div_ceil(tile) * rank / ranks * tile).min(len);
    start(rank)..start(rank + 1)
}
