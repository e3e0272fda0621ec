//! Every field of a step.

use super::toy::{LAYERS, random};
use super::*;
use crate::backend::{Acceptance, Draft, Embedded, Feed, Input, MAX_DRAFTS, Sample};

fn tokens(seed: u32, len: usize) -> Vec<Token> {
    (seed..).take(len).map(|at| Token((at * at * 7 + at * 3 + seed) % VOCAB as u32)).collect()
}

fn feed(slot: u32, start: u32, len: usize, sample: Sample) -> Feed {
    Feed::new(Slot(slot), start, Input::Given(tokens(start + slot, len)), sample)
}

/// Drafts of which each has up to `fan` children. With 1 they are a chain.
fn drafts(count: usize, fan: u32) -> Sample {
    let draft = |(token, index): (Token, u32)| Draft { token, parent: (index / fan).checked_sub(1) };
    Sample::Trials(tokens(count as u32, count).into_iter().zip(0..).map(draft).collect())
}

fn turn(feeds: impl Into<Vec<Feed>>) -> Turn {
    Turn { step: Step { feeds: feeds.into(), ..Step::default() }, ..Turn::default() }
}

impl Turn {
    /// Admits the first slots, with these adapters.
    fn admitting(mut self, adapters: &[Option<u32>]) -> Self {
        self.step.admitted = (0..).zip(adapters).map(|(slot, &adapter)| admission(slot, adapter)).collect();
        self
    }

    /// Keeps the drafts of `slot` on this path, whose first would have place `end`.
    fn accepting(mut self, slot: u32, end: u32, path: &[u32]) -> Self {
        let moves = (end..).zip(path).map(|(to, draft)| (end + draft, to)).filter(|(from, to)| from != to).collect();
        self.step.accepted.push(Acceptance { slot: Slot(slot), tokens: tokens(end, 20), moves });
        self
    }

    /// Leaves these picks a few tokens each.
    fn masking(mut self, picks: &[u32]) -> Self {
        self.masks =
            picks.iter().map(|&pick| Mask { pick, allowed: vec![0x0101_0101 << (pick % 8), 1 << 9] }).collect();
        self
    }
}

/// Chains and trees, after short and long contexts and across pages, beside prompts and plain rows. Their steps have
/// the token counts of each product kernel.
fn speculation(adapters: [Option<u32>; 4]) -> Vec<Turn> {
    let mut sharing = turn([feed(4, 64, 1, drafts(3, 1)), feed(0, 508, 1, Sample::Next)]);
    (sharing.step.admitted, sharing.shares) = (vec![admission(4, adapters[0])], Some((Slot(4), Slot(0))));
    vec![
        turn([feed(0, 0, 440, Sample::Nothing), feed(1, 0, 1, drafts(2, 2)), feed(2, 0, 60, Sample::Nothing)])
            .admitting(&adapters),
        turn([feed(0, 440, 1, drafts(7, 1))]),
        turn([feed(0, 444, 1, drafts(10, 2))]).accepting(0, 441, &[0, 1, 2]),
        turn([feed(2, 60, 2, drafts(14, 3)), feed(0, 448, 1, drafts(0, 1)), feed(1, 2, 1, Sample::Nothing)])
            .accepting(1, 1, &[1])
            .accepting(0, 445, &[1, 4, 9])
            .masking(&[3, 15, 0]),
        turn([
            feed(3, 0, 70, drafts(5, 2)),
            feed(0, 449, 59, drafts(6, 2)),
            feed(2, 64, 1, drafts(MAX_DRAFTS, 4)),
            feed(1, 3, 9, Sample::Nothing),
        ])
        .accepting(2, 62, &[2, 10]),
        sharing.accepting(3, 70, &[1, 4]).accepting(2, 65, &[3, 17]),
        turn([feed(3, 72, 1, Sample::Next), feed(2, 67, 1, Sample::Next), feed(1, 12, 1, drafts(0, 1))]).masking(&[1]),
    ]
}

/// Scores, observations, embedded rows and positions, in prompts and in steps of one token for each sequence.
fn prompts(sizes: Sizes, adapters: [Option<u32>; 4]) -> Vec<Turn> {
    let scored = |feed: Feed, count| Feed { scored: tokens(5, count), ..feed };
    let observed = |feed: Feed| Feed { observed: (0..=LAYERS as u32).collect(), ..feed };
    let embedded = |feed: Feed, row, rows| {
        let values = random(row as usize, rows * sizes.hidden, 0.2);
        Feed { embedded: [feed.embedded.clone(), vec![Embedded { row, values }]].concat(), ..feed }
    };
    let pruned = |feed: Feed| Feed { positions: (feed.start..feed.end()).map(|place| 3 * place).collect(), ..feed };
    vec![
        turn([
            scored(feed(0, 0, 140, Sample::Next), 139),
            feed(1, 0, 1, Sample::Nothing),
            feed(2, 0, 5, Sample::Nothing),
        ])
        .admitting(&adapters),
        turn([
            pruned(embedded(embedded(feed(3, 0, 30, Sample::Nothing), 2, 9), 20, 10)),
            observed(feed(1, 1, 6, Sample::Next)),
        ]),
        turn([feed(2, 5, 3, Sample::Nothing)]),
        turn([
            observed(scored(feed(2, 8, 1, Sample::Nothing), 1)),
            pruned(embedded(feed(3, 30, 1, Sample::Nothing), 0, 1)),
        ]),
        turn([pruned(feed(3, 31, 1, drafts(3, 2))), observed(feed(2, 9, 4, drafts(2, 1)))]),
        turn([pruned(feed(3, 32, 1, Sample::Next)), scored(feed(2, 13, 3, Sample::Nothing), 3)]),
    ]
}

const MIXED: [Option<u32>; 4] = [Some(0), None, Some(2), Some(1)];

#[test]
#[ignore = "needs a GPU"]
fn drafts_and_masks_match_the_cpu() {
    SIZES.into_iter().for_each(|sizes| assert_matches_the_cpu(sizes, [1, 1], &speculation([None; 4])));
}

#[test]
#[ignore = "needs a GPU"]
fn scores_observations_and_embedded_rows_match_the_cpu() {
    SIZES.into_iter().for_each(|sizes| assert_matches_the_cpu(sizes, [1, 1], &prompts(sizes, [None; 4])));
}

#[test]
#[ignore = "needs a GPU"]
fn adapters_match_the_cpu() {
    for sizes in SIZES.into_iter().take(3) {
        let turns = [speculation(MIXED), prompts(sizes, [Some(1), Some(3), Some(0), None])].concat();
        assert_matches_the_cpu(sizes, [1, 1], &turns);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tensor_groups_and_stages_match_the_cpu() {
    let folded = Sizes { dtype: DType::Bf16, ..SIZES[2] };
    for (sizes, plan) in [(SIZES[1], [2, 1]), (folded, [1, 2]), (SIZES[2], [2, 2])] {
        assert_matches_the_cpu(sizes, plan, &[speculation(MIXED), prompts(sizes, MIXED)].concat());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sibling_verifies_from_one_graph_whatever_the_adapters() {
    let (alone, sizes) = (Groups::alone(), SIZES[2]);
    let parent = CudaBackend::new(SIZES[3].geometry(&alone), LIMITS, alone.clone(), 0, 0.5).unwrap();
    let mut backend = parent.sibling(sizes.geometry(&alone), LIMITS).unwrap();
    let verify = |adapters: [Option<u32>; 2], fan| {
        turn([feed(0, 0, 1, drafts(5, fan)), feed(1, 0, 1, drafts(3, 1))]).admitting(&adapters)
    };
    let turns = [verify([Some(0), None], 1), verify([Some(1), Some(2)], 2), verify([Some(0), None], 1)];
    let outcomes = play(&mut backend, sizes, &alone, &turns);
    assert!(outcomes[2] == outcomes[0] && outcomes[1] != outcomes[0]);
    let graphs = &backend.engine.decoder().unwrap().graphs.captured;
    assert_eq!(graphs.keys().filter(|launches| launches.shape.trees > 0).count(), 1);
}
