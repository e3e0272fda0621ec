//! How much is drafted. That answers stay the same is tested with the other features.

use super::*;

fn model() -> SpecDecodeDraftingConfig {
    SpecDecodeDraftingConfig::new(DraftSource::Model("draft".into()))
}

/// The speed of `count` sequences with drafts as a multiple of that without, and what was drafted.
fn speedup(config: SpecDecodeDraftingConfig, count: u64, set_up: fn(&mut Leader)) -> (f64, SpeculationMetrics) {
    let [plain, drafting] = [None, Some(config)].map(|config| {
        let mut leader = Leader::new(Terms { steps_in_flight: 2, ..terms(count as usize, 64, 800) }, config);
        set_up(&mut leader);
        leader.run((0..count).map(|id| sequence(id, id as u32, 20, 160)));
        leader
    });
    (plain.clock.div_duration_f64(drafting.clock), drafting.scheduler.metrics().speculation)
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    for (frequency_penalty, adaptive) in [(0.0, false), (1.0, false), (0.0, true), (1.0, true)] {
        let mut leader = Leader::new(terms(4, 32, 200), Some(SpecDecodeDraftingConfig { adaptive, ..model() }));
        leader.run((0..8).map(|id| {
            let params = SamplingParams { frequency_penalty, seed: id / 2, ..SamplingParams::default() };
            Sequence { params, stop_tokens: vec![device::STOP], ..sequence(id, 1, 50, 100) }
        }));
        let Metrics { speculation, generation, .. } = leader.scheduler.metrics();
        assert_eq!(speculation.accepted_tokens, speculation.drafted_tokens);
        assert!(speculation.accepted_tokens > generation.tokens / 4, "{speculation:?}");
    }
}

#[test]
fn the_draft_model_computes_a_shared_prefix_once_and_nothing_for_those_that_opt_out() {
    let mut leader = Leader::new(terms(4, 64, 200), Some(SpecDecodeDraftingConfig { adaptive: false, ..model() }));
    let draft_rows = |leader: &Leader| -> usize {
        leader.steps.iter().filter(|(model, ..)| *model == Model::Draft).map(|(_, step, _)| step.tokens()).sum()
    };
    leader.run([Sequence { speculates: false, ..sequence(0, 1, 101, 9) }]);
    assert_eq!(draft_rows(&leader), 0);
    leader.run((0..8).map(|id| sequence(id, 1, 101, 3)));
    assert_eq!(draft_rows(&leader), 100 + 8 * 2);
}

#[test]
fn drafts_follow_acceptance_cost_and_load() {
    let ngram = || SpecDecodeDraftingConfig::new(DraftSource::Ngram);
    assert!(speedup(model(), 1, |_| {}).0 > 2.0);
    assert!(speedup(ngram(), 1, |_| {}).0 > 1.3);
    let useless = [
        speedup(model(), 1, |leader| leader.draft.errors = 8),
        speedup(model(), 1, |leader| leader.costs[1] = leader.costs[0]),
        speedup(model(), 16, |leader| leader.costs[0] = (100, 300)),
        speedup(ngram(), 16, |leader| leader.costs[0] = (100, 300)),
    ];
    assert!(useless.iter().all(|(speedup, _)| *speedup > 0.95), "{useless:?}");
}

#[test]
fn a_sequence_with_nothing_to_draft_keeps_running_ahead() {
    let config = SpecDecodeDraftingConfig::new(DraftSource::Ngram);
    let mut leader = Leader::new(Terms { steps_in_flight: 2, ..terms(1, 64, 20) }, Some(config));
    // No pair of tokens occurs twice.
    leader.run([Sequence { tokens: vec![Token(20)], ..sequence(0, 1, 1, 5) }]);
    assert!(leader.steps[1..].iter().all(|(_, step, _)| step.feeds[0].input == Input::LastSampled));
}

#[test]
fn drafts_that_could_fill_every_step_let_a_new_request_in() {
    let mut leader = Leader::new(terms(4, 16, 200), Some(SpecDecodeDraftingConfig { adaptive: false, ..model() }));
    (0..2).for_each(|id| leader.scheduler.add(sequence(id, 1, 3, 200)));
    (0..20).for_each(|_| _ = leader.turn());
    leader.steps.clear();
    leader.run([sequence(2, 2, 14, 1)]);
    let mut steps = leader.steps.iter().filter(|(model, ..)| *model == Model::Target);
    assert!(steps.by_ref().take(2).all(|(_, step, _)| step.feeds.len() == 3));
    assert_eq!(steps.nth(1).unwrap().1.feeds.iter().map(|feed| feed.tokens()).collect::<Vec<_>>(), [8, 8]);
}

#[test]
fn a_draft_model_that_empties_a_pipeline_leaves_no_sequence_behind() {
    let pipeline = Terms { stages: 2, steps_in_flight: 2, ..terms(2, 32, 200) };
    let mut leader = Leader::new(pipeline, Some(SpecDecodeDraftingConfig { adaptive: false, ..model() }));
    (0..2).for_each(|id| leader.scheduler.add(sequence(id, 1, 3, 200)));
    let progress: Vec<_> = (0..100).flat_map(|_| leader.turn()).collect();
    let [first, second] = [0, 1].map(|id| progress.iter().filter(|it| it.id == RequestId(id)).count());
    assert!(first > 20 && first == second, "{first} and {second} tokens");
}

#[test]
fn requests_that_opt_out_earn_no_time_for_probing() {
    let mut leader = Leader::new(terms(1, 64, 800), Some(model()));
    leader.draft.errors = 8;
    leader.run([sequence(0, 1, 20, 160), Sequence { speculates: false, ..sequence(1, 2, 20, 2000) }]);
    leader.steps.clear();
    leader.run([sequence(2, 3, 200, 40)]);
    assert!(leader.steps.iter().all(|(model, ..)| *model == Model::Target));
}

#[test]
fn options_out_of_range_are_named() {
    assert_eq!(model().check(), Ok(()));
    let error = SpecDecodeDraftingConfig { verify_size: 65, ..model() }.check();
    assert_eq!(error, Err("verify_size is 65, but must be from 2 to 64".into()));
    assert!(SpecDecodeDraftingConfig { drafting_step: 0, ..model() }.check().is_err());
    assert!(SpecDecodeDraftingConfig { drafting_top_k: 0, ..model() }.check().is_err());
}
