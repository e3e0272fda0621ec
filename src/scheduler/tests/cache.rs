//! What the context cache keeps, and for whom.

use super::*;

/// The tokens of a text's first 13 that the cache has. It leaves three full pages there.
fn probe(leader: &mut Leader, text: u32, reuse: Reuse) -> usize {
    leader.run([Sequence { reuse, ..sequence(0, text, 13, 1) }])[0]
}

fn plain(leader: &mut Leader, text: u32) -> usize {
    probe(leader, text, Reuse::default())
}

fn in_session() -> Reuse {
    Reuse { session: Some(SessionId("chat".into())), ..Reuse::default() }
}

fn keeping(cached_pages: usize) -> Leader {
    let mut terms = terms(4, 64, 40);
    terms.capacity.cached_pages = cached_pages;
    Leader::new(terms, None)
}

#[test]
fn salts_and_bypasses_share_nothing() {
    let leader = &mut keeping(40);
    let salted = |salt: &str| Reuse { salt: Some(salt.into()), ..Reuse::default() };
    let bypass = || Reuse { bypass: true, ..Reuse::default() };
    let turns = [bypass(), Reuse::default(), salted(""), salted("a"), salted("a"), bypass(), Reuse::default()];
    assert_eq!(turns.map(|reuse| probe(leader, 1, reuse)), [0, 0, 0, 0, 12, 0, 12]);
    assert_eq!([1, 1].map(|text| plain(&mut keeping(0), text)), [0, 0]);
}

#[test]
fn the_least_recently_used_prefix_goes_first_and_from_its_end() {
    let leader = &mut keeping(8);
    assert_eq!([1, 2, 1, 3, 1, 2].map(|text| plain(leader, text)), [0, 0, 12, 0, 12, 8]);
    let highest = leader.steps.iter().flat_map(|(_, step, _)| &step.pages).map(|grant| grant.page.0).max();
    assert_eq!(highest, Some(9), "six cached pages and four in use need no higher page");
}

#[test]
fn sessions_outlast_other_pages_until_they_end_and_pins_outlast_sessions() {
    let leader = &mut keeping(6);
    probe(leader, 1, in_session());
    assert_eq!([2, 3, 4, 1].map(|text| plain(leader, text)), [0, 0, 0, 12]);
    leader.scheduler.end_session(&SessionId("chat".into()));
    assert_eq!([2, 3, 1].map(|text| plain(leader, text)), [0, 0, 0]);

    let leader = &mut keeping(3);
    probe(leader, 1, Reuse { pinned: 9, ..Reuse::default() });
    assert_eq!([2, 2].map(|text| probe(leader, text, in_session())), [0, 4]);
    assert_eq!(plain(leader, 1), 8);
}

#[test]
fn old_pins_do_not_crowd_out_the_rest_of_the_cache() {
    let leader = &mut keeping(12);
    (1..=6).for_each(|text| _ = probe(leader, text, Reuse { pinned: 13, ..Reuse::default() }));
    assert_eq!([7, 8, 7, 8, 6, 5].map(|text| plain(leader, text)), [0, 0, 12, 12, 12, 12]);
}

#[test]
fn a_pin_yields_only_to_a_request_that_cannot_run_otherwise() {
    let leader = &mut Leader::new(terms(4, 64, 10), None);
    probe(leader, 1, Reuse { pinned: 13, ..Reuse::default() });
    leader.run((0..6).map(|id| sequence(id, 2 + id as u32, 6, 20)));
    assert_eq!(plain(leader, 1), 12);
    leader.run([sequence(0, 9, 20, 16)]);
    assert_eq!(plain(leader, 1), 4);
}

#[test]
fn pins_leave_half_of_the_pages_for_batching_and_the_oldest_go_first() {
    let leader = &mut Leader::new(terms(4, 64, 24), None);
    (1..=8).for_each(|text| _ = probe(leader, text, Reuse { pinned: 13, ..Reuse::default() }));
    leader.steps.clear();
    leader.run((0..3).map(|id| sequence(id, 10 + id as u32, 4, 8)));
    assert_eq!(leader.rows()[1..], [[1, 1, 1]; 7]);
    assert_eq!([8, 5, 1].map(|text| plain(leader, text)), [12, 12, 0]);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for stages in [1, 3] {
        let mut leader = Leader::new(Terms { stages, steps_in_flight: 3, ..terms(8, 512, 80) }, None);
        let cached = leader.run((0..6).map(|id| sequence(id, id as u32 / 3, 41, 2)));
        assert_eq!(cached, [0, 40, 40, 0, 40, 40]);
        let Metrics { prefill, context_cache, .. } = leader.scheduler.metrics();
        assert_eq!(prefill, PrefillMetrics { prompts: 6, prompt_tokens: 246, computed_tokens: 86 });
        assert_eq!(context_cache.hit_tokens, 160);
        assert!(stages > 1 || leader.rows()[0] == [41, 41], "those that wait hold up nobody");
    }
}

#[test]
fn a_preempted_sequence_finds_the_pages_of_its_prompt_and_answer() {
    let mut leader = Leader::new(terms(2, 64, 12), None);
    // Both need a seventh page at once. The first then ends, having taken only the last page of the second.
    assert_eq!(leader.run([sequence(0, 1, 4, 24), sequence(1, 2, 4, 30)]), [0, 0]);
    let Metrics { generation, prefill, .. } = leader.scheduler.metrics();
    assert_eq!((generation.preemptions, prefill.computed_tokens), (1, 4 + 4 + 5));
}
