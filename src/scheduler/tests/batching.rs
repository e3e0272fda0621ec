//! The shape of steps.

use super::device::Rule;
use super::*;

#[test]
fn a_long_prompt_is_chunked_without_holding_up_decodes() {
    let mut leader = Leader::new(Terms { steps_in_flight: 3, ..terms(2, 8, 20) }, None);
    leader.run([sequence(0, 1, 3, 3), sequence(1, 2, 15, 1)]);
    assert_eq!(leader.rows(), [[3, 5], [1, 7], [1, 3]]);
    assert_eq!(leader.steps[2].1.feeds[0].input, Input::LastSampled);
}

#[test]
fn a_failed_sample_ends_only_its_own_sequence() {
    let mut scheduler = Scheduler::new(terms(2, 8, 8), None);
    (0..2).for_each(|id| scheduler.add(sequence(id, 1, 1, 7)));
    scheduler.plan().unwrap();
    let sampled = vec![Sampled::Failed, Sampled::Token(Token(5), None)];
    let progress = scheduler.retire(Outcome { sampled, observations: vec![] }, Duration::ZERO);
    assert_eq!((progress[0].id, &progress[0].sampled), (RequestId(0), &Sampled::Failed));
    let feeds = scheduler.plan().unwrap().1.feeds;
    assert_eq!(feeds.iter().map(|feed| &feed.input).collect::<Vec<_>>(), [&Input::Given(vec![Token(5)])]);
}

#[test]
fn a_pipeline_divides_prompts_and_sequences_among_its_stages() {
    let pipeline = Terms { stages: 3, steps_in_flight: 3, ..terms(8, 512, 100) };
    let mut leader = Leader::new(pipeline, None);
    leader.run([sequence(0, 1, 90, 1)]);
    assert_eq!(leader.rows(), [[30], [30], [30]]);

    // The prompts fit one step, so the sequences start out together.
    let mut leader = Leader::new(pipeline, None);
    leader.run((0..6).map(|id| sequence(id, id as u32, 2, 11)));
    assert_eq!(leader.rows()[1..], [[1, 1]; 30]);
    assert!(leader.steps[3..].iter().all(|&(.., in_flight)| in_flight == 2));
}

#[test]
fn a_constraint_never_halves_the_other_sequences() {
    let run = |constrained: u64| {
        let mut leader = Leader::new(Terms { steps_in_flight: 2, ..terms(4, 8, 40) }, None);
        let constraint = |id| (id < constrained).then(|| Box::new(Rule::default()) as _);
        leader.run((0..4).map(|id| Sequence { constraint: constraint(id), ..sequence(id, 1, 1, 10) }));
        let steps = leader.steps[1..10].iter();
        steps.map(|(_, step, in_flight)| (step.feeds.len(), *in_flight)).collect::<Vec<_>>()
    };
    assert_eq!(run(0), [(4, 1); 9]);
    assert_eq!(run(1)[..4], [(3, 1), (4, 1), (3, 1), (4, 1)]);
    assert_eq!(run(3), [(4, 0); 9]);
}
