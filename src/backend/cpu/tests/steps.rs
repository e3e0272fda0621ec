//! Each part of a step, against plainer steps that must give the same bits.

use super::*;
use crate::backend::{Acceptance, Draft, Embedded};

fn alone(dtype: DType) -> Rank {
    Rank::in_groups(Groups::alone(), KernelSet::available()[0], dtype, 2)
}

#[test]
fn each_draft_of_a_tree_gets_the_logits_of_plain_decoding() {
    const ROOT: u32 = 126;
    let parents = [None, None, Some(0), Some(1), Some(1), Some(4), Some(5), Some(2)];
    let drafts = (0..).zip(parents).map(|(index, parent)| Draft { token: Token(50 * index), parent }).collect();
    let tree = Feed { sample: Sample::Trials(drafts), ..prompt(0, 0, ROOT as usize, false) };
    let after = |start, path: &[u32]| {
        Feed::new(Slot(0), start, Input::Given(path.iter().copied().map(Token).collect()), Sample::Next)
    };
    for dtype in DTYPES {
        let (mut plain, mut rank) = (alone(dtype), alone(dtype));
        let mut expected = plain.step(vec![prompt(0, 0, ROOT as usize, true)]).unwrap().0;
        for path in
            [&[0][..], &[50], &[0, 100], &[50, 150], &[50, 200], &[50, 200, 250], &[50, 200, 250, 300], &[0, 100, 350]]
        {
            expected.extend(plain.step(vec![after(ROOT, path)]).unwrap().0);
        }
        rank.step(vec![prompt(1, 0, 9, false), tree.clone(), prompt(2, 0, 3, false)]);
        assert!(*rank.backend.logits == expected, "{dtype}");

        let moves = vec![(ROOT + 1, ROOT), (ROOT + 4, ROOT + 1), (ROOT + 5, ROOT + 2)];
        let accepted = vec![Acceptance { slot: Slot(0), tokens: vec![], moves }];
        rank.run(&Step { accepted, ..admitting(vec![after(ROOT + 3, &[7])]) });
        assert!(*rank.backend.logits == plain.step(vec![after(ROOT, &[50, 200, 250, 7])]).unwrap().0, "{dtype}");
    }
}

#[test]
fn scored_rows_get_the_logits_of_their_prefixes() {
    let mut rank = alone(DType::Bf16);
    let expected = [1, 2, 3, 20].map(|len| rank.step(vec![prompt(0, 0, len, true)]).unwrap().0).concat();
    let scored = Feed { scored: (1..4).map(token_at).collect(), ..prompt(0, 0, 20, true) };
    let sampled = rank.run(&admitting(vec![prompt(1, 0, 5, false), scored])).sampled;
    assert!(*rank.backend.logits == expected);
    for ((sampled, logits), token) in sampled.iter().zip(expected.chunks(401)).zip((1..4).map(token_at)) {
        let logprob = logits[token.index()] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert!(
            matches!(sampled, Sampled::Token(it, Some(its)) if *it == token && (its.logprob - logprob).abs() < 1e-4)
        );
    }
}

#[test]
fn observed_embeddings_can_stand_in_for_tokens() {
    let outcomes = on_ranks(2, |comm| {
        let mut rank = Rank::new(comm.clone(), KernelSet::available()[0], DType::Bf16, 1);
        let observed = Feed { observed: vec![0, 2], ..prompt(0, 0, 10, true) };
        let outcome = rank.run(&admitting(vec![prompt(1, 0, 5, false), observed]));
        let mut values = outcome.observations.first().map_or(vec![], |it| it.values[2 * 72..7 * 72].to_vec());
        comm.broadcast(&mut values, 0).unwrap();

        let input =
            Input::Given((0..10).map(|at| if (2..7).contains(&at) { Token(0) } else { token_at(at) }).collect());
        let feed =
            Feed { input, embedded: vec![Embedded { row: 2, values }], observed: vec![0, 2], ..prompt(0, 0, 10, true) };
        assert_eq!(rank.run(&admitting(vec![prompt(2, 0, 3, false), feed])), outcome);
        outcome.observations.iter().map(|it| (it.slot, it.point, it.values.len())).collect::<Vec<_>>()
    });
    assert_eq!(outcomes, [vec![(Slot(0), 0, 720), (Slot(0), 2, 720)], vec![]]);
}

#[test]
fn only_the_distances_between_positions_matter() {
    let mut rank = alone(DType::F32);
    let mut logits = |positions| rank.step(vec![Feed { positions, ..prompt(0, 0, 4, true) }]).unwrap().0;
    let [plain, shifted, spread] = [vec![], vec![9, 10, 11, 12], vec![0, 30, 31, 90]].map(&mut logits);
    let gap = |other: &[f32]| plain.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(gap(&shifted) < 1e-5 && gap(&spread) > 1e-3, "{} {}", gap(&shifted), gap(&spread));
}

#[test]
fn a_masked_step_samples_once_it_is_constrained() {
    let Rank { mut backend, decoder } = alone(DType::Bf16);
    let step = Step { masked: true, ..admitting(vec![prompt(0, 0, 4, true), prompt(1, 0, 4, true)]) };
    backend.submit(&step, &|backend| decoder.forward(backend)).unwrap();
    backend.constrain(&[Mask { pick: 1, allowed: vec![0, 1 << 5] }]).unwrap();
    let sampled = backend.collect().unwrap().sampled;
    assert!(matches!(sampled[..], [Sampled::Token(free, _), Sampled::Token(Token(37), _)] if free != Token(37)));
}

#[test]
fn two_stages_give_the_outcome_of_one() {
    let observed = Feed { observed: vec![0, 1, 2], ..prompt(0, 0, 30, true) };
    let step = admitting(vec![prompt(1, 0, 5, false), observed, prompt(2, 0, 7, true)]);
    let stages = on_ranks(2, |all| {
        let groups = Groups { tensor: Groups::alone().tensor, pipeline: all.clone(), all };
        Rank::in_groups(groups, KernelSet::available()[0], DType::Bf16, 1).run(&step)
    });
    let mut whole = alone(DType::Bf16).run(&step);
    let first = Outcome { sampled: vec![], observations: whole.observations.drain(..2).collect() };
    assert_eq!(stages, [first, whole]);
}
