use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{assert_refused, in_repository, read};
use crate::DType;
use crate::model::{ModelConfig, Shard, Weights};

fn shape(query_heads: usize, kv_heads: usize, mlp: usize, vocab: usize) -> ModelConfig {
    ModelConfig { query_heads, kv_heads, mlp, vocab, ..read(json!({})).unwrap() }
}

fn split(config: &ModelConfig, ranks: usize) -> Vec<Shard> {
    (0..ranks).map(|rank| Shard::new(config, rank, ranks).unwrap()).collect()
}

/// Asserts that the ranges cover `0..len` in order with none empty, and returns their least and greatest lengths.
fn assert_partition(shards: &[Shard], range: fn(&Shard) -> &Range<usize>, len: usize) -> (usize, usize) {
    let end = shards.iter().map(range).fold(0, |end, range| {
        assert!(range.start == end && !range.is_empty(), "{shards:?}");
        range.end
    });
    assert_eq!(end, len);
    let lengths = shards.iter().map(|shard| range(shard).len());
    (lengths.clone().min().unwrap(), lengths.max().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn shards_cover_the_model_evenly(
        kv_heads in 1..7_usize,
        group in 1..6_usize,
        mlp in prop_oneof![240..2000_usize, (4..200_usize).prop_map(|tiles| tiles * 64)],
        vocab in prop_oneof![240..2000_usize, 2000..200_000_usize],
        pick: prop::sample::Index,
    ) {
        let config = shape(kv_heads * group, kv_heads, mlp, vocab);
        let ranks = 1 + pick.index(config.query_heads);
        let shards = split(&config, ranks);

        let (fewest, most) = assert_partition(&shards, |shard| &shard.query_heads, config.query_heads);
        prop_assert!(most - fewest <= 1);
        for (len, (_, most)) in [
            (mlp, assert_partition(&shards, |shard| &shard.mlp, mlp)),
            (vocab, assert_partition(&shards, |shard| &shard.vocab, vocab)),
        ] {
            prop_assert!(most <= (len * 17 / 16 / ranks).max(len.div_ceil(8 * ranks) * 8));
        }
        for shard in shards {
            prop_assert!(shard.mlp.start % 8 == 0 && shard.vocab.start % 8 == 0);
            let groups = shard.geometry(&config, DType::Bf16).query_groups;
            prop_assert!(!groups.contains(&0));
            let read = shard.kv_heads.zip(groups).flat_map(|(kv_head, readers)| vec![kv_head; readers]);
            prop_assert!(read.eq(shard.query_heads.map(|head| head / group)));
        }
    }
}

#[test]
fn nine_heads_run_on_one_to_nine_ranks() {
    let config = shape(9, 3, 1536, 49152);
    for ranks in 1..=9 {
        assert_partition(&split(&config, ranks), |shard| &shard.query_heads, 9);
    }
    let halves = split(&config, 2).into_iter().map(|shard| shard.geometry(&config, DType::F32).query_groups);
    assert_eq!(Vec::from_iter(halves), [[3, 1], [2, 3]]);
    assert_refused(Shard::new(&config, 0, 10), &["9 query heads", "10 ranks", "at most 9"]);
}

#[test]
fn no_rank_is_left_without_columns_or_tokens() {
    assert_refused(Shard::new(&shape(8, 8, 24, 1000), 0, 9), &["24 MLP columns", "at most 3"]);
    assert_refused(Shard::new(&shape(8, 8, 1024, 17), 0, 4), &["17 tokens", "at most 3"]);
}

#[test]
fn a_large_model_splits_in_the_largest_tiles() {
    let config = ModelConfig::from_folder(&in_repository("benchmarks/shapes/llama-3.1-8b")).unwrap();
    for shard in (1..=8).flat_map(|ranks| split(&config, ranks)) {
        assert_eq!((shard.mlp.len() % 128, shard.vocab.len() % 128), (0, 0));
    }
}

#[test]
fn the_heaviest_stage_is_as_light_as_whole_layers_allow() {
    for name in ["qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"] {
        let config = ModelConfig::from_folder(&in_repository("benchmarks/shapes").join(name)).unwrap();
        let (weights, whole) = (Weights::random(&config, DType::Bf16), Shard::new(&config, 0, 1).unwrap());
        let bytes = |layers| Shard { layers, ..whole.clone() }.weight_bytes(&config, &weights, DType::Bf16).unwrap();
        let stages = |count| Vec::from_iter((0..count).map(|at| whole.clone().in_stage(&config, at, count).unwrap()));
        for count in 1..=config.layers {
            assert_partition(&stages(count), |shard| &shard.layers, config.layers);
        }
        let best = (1..config.layers).map(|cut| bytes(0..cut).max(bytes(cut..config.layers))).min();
        assert_eq!(stages(2).into_iter().map(|shard| bytes(shard.layers)).max(), best, "{name}");
        let counts = Vec::from_iter(stages(4).iter().map(|shard| shard.layers.len()));
        assert!(counts[0].max(counts[3]) < counts[1].min(counts[2]), "the table and the head count: {counts:?}");
        assert_refused(whole.in_stage(&config, 0, 33), &["layers over 33 ranks"]);
    }
}
