use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Nine query heads.
fn model(layers: usize) -> ModelConfig {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama-default");
    ModelConfig { layers, ..ModelConfig::from_folder(folder.as_ref()).unwrap() }
}

/// `nodes` has a letter for each rank's node.
fn resolve(wanted: [usize; 3], nodes: &str, layers: usize) -> Result<ParallelPlan, String> {
    let nodes: Vec<_> = nodes.bytes().map(usize::from).collect();
    ParallelPlan::resolve(wanted, &nodes, Some(&model(layers))).map_err(|error| error.to_string())
}

#[test]
fn open_sizes_put_tensor_groups_within_nodes_and_stages_across_them() {
    for (wanted, nodes, layers, sizes) in [
        ([0, 0, 0], "a", 8, [1, 1, 1]),
        ([0, 0, 0], "aaaaa", 8, [5, 1, 1]),
        ([0, 0, 0], "aaaabbbb", 8, [4, 2, 1]),
        ([0, 0, 0], "aaaabb", 8, [2, 3, 1]),
        ([0, 0, 0], "aab", 8, [1, 3, 1]),
        // With too few layers for a stage on each node, tensor groups span the nodes.
        ([0, 0, 0], "abc", 2, [3, 1, 1]),
        ([0, 0, 0], "abcd", 2, [2, 2, 1]),
        ([0, 0, 2], "aaaabbbb", 8, [4, 1, 2]),
        ([0, 0, 2], "aaaa", 8, [2, 1, 2]),
        ([2, 0, 0], "aaaaaa", 8, [2, 3, 1]),
        ([0, 1, 0], "aabb", 8, [4, 1, 1]),
        ([2, 2, 0], "aaaaaaaa", 8, [2, 2, 2]),
    ] {
        assert_eq!(resolve(wanted, nodes, layers).unwrap().sizes(), sizes, "{wanted:?} on {nodes}");
    }
}

#[test]
fn tensor_groups_follow_the_nodes_and_not_the_ranks_numbers() {
    let dealt_in_turn = resolve([0; 3], "abab", 8).unwrap();
    assert_eq!(dealt_in_turn.grid, [0, 2, 1, 3]);
    assert_eq!(dealt_in_turn.to_string(), "4 ranks on 2 nodes: tensor 2 × pipeline 2 × data 1");
    let uneven = resolve([2, 0, 0], "aaabbbbc", 8).unwrap();
    assert_eq!(uneven.grid, [0, 1, 2, 7, 3, 4, 5, 6]);
    assert!(uneven.to_string().ends_with("; a tensor group spans nodes"));
}

#[test]
fn a_refusal_gives_the_cause_and_the_nearest_plans() {
    for (wanted, ranks, cause, nearest) in [
        ([0, 0, 0], 12, "9 query heads over 12 ranks", "--tp 6 --pp 2, or --tp 6 --dp 2, or "),
        ([0, 4, 0], 4, "2 layers over 4 ranks", "--tp 2 --pp 2, or --pp 2 --dp 2, or "),
        ([3, 0, 0], 4, "--tp 3 does not fit 4 ranks", "--tp 4, or --tp 2 --pp 2, or "),
        ([2, 2, 2], 4, "--tp 2 --pp 2 --dp 2 does not fit 4 ranks", "--tp 2 --pp 2, or "),
    ] {
        let refusal = resolve(wanted, &"a".repeat(ranks), 2).unwrap_err();
        assert!(refusal.contains(cause) && refusal.contains(&format!("that work are: {nearest}")), "{refusal}");
    }
    assert_eq!(resolve([0; 3], "", 2).unwrap_err(), "a plan needs at least one rank");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_rank_has_one_seat_and_rank_0_the_first(
        (sizes, nodes) in [1..4usize, 1..4usize, 1..4usize]
            .prop_flat_map(|sizes| (Just(sizes), prop::collection::vec(0..4usize, sizes.iter().product::<usize>())))
    ) {
        let plan = ParallelPlan::resolve(sizes, &nodes, None).unwrap();
        prop_assert_eq!(plan.seat(0), Seat { replica: 0, stage: 0, shard: 0 });
        for rank in 0..nodes.len() {
            let Seat { replica, stage, shard } = plan.seat(rank);
            prop_assert_eq!(plan.tensor_group(replica, stage)[shard], rank);
        }
        let within_a_node = |group: &&[usize]| group.iter().all(|&rank| nodes[rank] == nodes[group[0]]);
        let most: usize = (0..4).map(|node| nodes.iter().filter(|&&its| its == node).count() / sizes[0]).sum();
        prop_assert_eq!(plan.grid.chunks(sizes[0]).filter(within_a_node).count(), most);
    }
}
