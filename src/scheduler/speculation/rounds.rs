//! When the draft model runs, and for whom. Each of its steps lengthens some sequences' chains by one guess.

use super::estimates::Cost;
use super::model::DraftStep;
use super::{Speculator, Verdict};
use crate::scheduler::pages::Pool;
use crate::scheduler::retire::Fed;
use crate::scheduler::{Running, Sequence};

/// A step of the draft model must promise to save this many times what it costs.
const LEAST_RETURN: f64 = 1.15;
/// The cost of the draft model beside the target's, until it has been timed.
const USUAL_DRAFT_COST: f64 = 0.25;
/// An answer is expected to go on for as many tokens as it has, and at least this many.
const SHORTEST_HORIZON: usize = 32;

impl Speculator {
    /// The members of a batch for which the draft model should guess one token further, with `room` guesses in all.
    pub(super) fn choose_drafters(&mut self, batch: &mut [&mut Running], mut room: usize) -> Vec<usize> {
        let target = self.target.cost().unwrap_or(Cost::USUAL);
        let draft = self.target.cost().and(self.draft.cost()).unwrap_or(target.scaled(USUAL_DRAFT_COST));
        let token_time = target.of(batch.len() as f64) / batch.len() as f64;
        let (mut chosen, mut saving, mut forced) = (Vec::new(), -LEAST_RETURN * draft.fixed, false);
        let mut idle = Vec::new();
        for (index, Running { entry, drafter, .. }) in batch.iter_mut().map(|member| &mut **member).enumerate() {
            let Some(drafter) = drafter else { continue };
            room = room.saturating_sub(drafter.depth());
            let has_room = drafter.depth() < self.bounds(&entry.sequence).1;
            let Some(chance) = drafter.prospect().filter(|_| has_room) else { continue };
            let catching_up = drafter.lag() as f64 / rounds_left(&entry.sequence);
            let cost = target.per_row + draft.per_row * (1.0 + catching_up);
            let worth = f64::from(chance) * token_time - LEAST_RETURN * cost;
            let must = drafter.probes || !self.config.adaptive;
            if worth > 0.0 || must {
                chosen.push(index);
                (saving, forced) = (saving + worth, forced || must);
            }
            idle.extend((drafter.depth() == 0).then_some((index, drafter)));
        }
        if saving <= 0.0 && !forced {
            chosen.clear();
            if let Some((index, nearest)) = idle.into_iter().min_by_key(|(_, drafter)| drafter.lag())
                && self.credit >= draft.of(nearest.lag() as f64 + 1.0)
            {
                (nearest.probes, self.credit) = (true, 0.0);
                chosen.push(index);
            }
        }
        chosen.truncate(room);
        chosen
    }

    /// The step for the `chosen`, unless none of them has the pages. It leaves `spare` pages.
    pub(super) fn draft_step(
        &self,
        batch: &mut [&mut Running],
        chosen: &[usize],
        pool: &mut Pool,
        spare: usize,
    ) -> Option<Verdict> {
        let next_depth = |member: &Running| member.drafter.as_ref().map_or(0, |drafter| drafter.depth() + 1);
        let rows: usize = chosen.iter().map(|&index| next_depth(batch[index])).sum();
        let (mut plan, mut feeds) = (DraftStep::default(), Vec::new());
        plan.spare_rows = self.terms.limits.max_step_tokens - rows;
        for &index in chosen {
            let (depth, member) = (next_depth(batch[index]), &mut *batch[index]);
            if member.reserve(depth, pool, spare) == depth
                && let Some(drafter) = &mut member.drafter
                && drafter.feed(&member.entry.sequence, member.slot, &member.pages, pool, &mut plan)
            {
                feeds.extend(plan.step.feeds.last().map(|feed| Fed::new(member, feed)));
            }
        }
        (!feeds.is_empty()).then_some(Verdict::Draft(plan.step, feeds))
    }
}

/// The verifications, of about two tokens each, that can be expected to pay for catching up.
fn rounds_left(Sequence { tokens, prompt_len, max_len, .. }: &Sequence) -> f64 {
    (tokens.len() - prompt_len).max(SHORTEST_HORIZON).min(max_len - tokens.len()) as f64 / 2.0
}
