//! The passes over one row of one rank's logits, on the CPU.
//!
//! Each works on blocks of logits with loops that the compiler vectorizes, and skips the blocks whose best logit
//! shows that they cannot matter.

use super::math::{Weight, order, weight};
use super::{Bias, Contender, Key, Mentions, Noise, Passes, Prefix, RADIX_BINS, Rule};
use crate::cpu::KernelSet;
use crate::cpu::simd::with_simd;
use crate::topk::Selector;

const BLOCK: usize = 128;
/// The logits that one branch covers within a block.
const RUN: usize = 16;

/// One rank's part of a row.
#[derive(Clone, Copy, Debug)]
pub struct Shard<'a> {
    /// The logits.
    pub logits: &'a [f32],
    /// The token of the first.
    pub first_token: u32,
    /// The instruction set that the passes run with.
    pub kernels: KernelSet,
}

impl Shard<'_> {
    /// The logit of `token`, if this rank has it.
    pub fn logit(self, token: u32) -> Option<f32> {
        self.logits.get(token.checked_sub(self.first_token)? as usize).copied()
    }

    /// Appends `k` keys to `list`: the best tokens above −∞, best first, then [`Key::NONE`]. A NaN makes them all
    /// [`Key::FAILED`].
    pub fn shortlist(self, selector: &mut Selector, k: usize, list: &mut Vec<Key>) {
        let end = list.len() + k;
        if with_simd!(self.kernels, |_simd| self.logits.iter().fold(false, |any, logit| any | logit.is_nan())) {
            return list.resize(end, Key::FAILED);
        }
        let best = selector.select(self.logits, k, true).filter(|&column| self.logits[column] > f32::NEG_INFINITY);
        list.extend(best.map(|column| Key::new(self.logits[column], self.first_token + column as u32)));
        list.resize(end, Key::NONE);
    }

    /// The contenders among these tokens and `best`, the best token of the whole row; best score first. A rule
    /// that needs no tally gets the first alone.
    pub fn race(self, rule: &Rule, noise: Noise, best: Key) -> Vec<Contender> {
        let max = best.value();
        let contender = |logit| rule.contender(logit, max, noise);
        let mut contenders = vec![contender(best)];
        let room = if rule.passes() == Passes::Race { 1 } else { usize::MAX };
        self.for_each_block(
            #[inline(always)]
            |block, first_token, first| {
                // A contender that is ahead of the whole block sets a score to beat.
                let rival = contenders.iter().find(|it| room == 1 || it.logit >= first);
                let bar = rival.map_or(f32::MIN, |it| it.score.value());
                let scaled = rule.scaled(first.value(), max);
                if scaled < rule.floor || scaled + Noise::CEILING < bar {
                    return;
                }
                let mut bounds = [0.0; BLOCK];
                for (i, bound) in bounds.iter_mut().enumerate() {
                    *bound = rule.score(block[i], max, noise.bound(first_token.wrapping_add(i as u32)));
                }
                for (run, start) in bounds.as_chunks::<RUN>().0.iter().zip((0..).step_by(RUN)) {
                    if !run.iter().fold(false, |any, &bound| any | (bound >= bar)) {
                        continue;
                    }
                    for i in (start..start + RUN).filter(|&i| bounds[i] >= bar) {
                        enter(&mut contenders, contender(Key::new(block[i], first_token + i as u32)));
                        contenders.truncate(room);
                    }
                }
            },
        );
        contenders
    }

    /// The tokens here that are ahead of each of `marks`. Tokens of no weight may go uncounted: they are behind
    /// every contender, and add nothing to the mass that top-k keeps.
    pub fn tally(self, max: f32, inverse_temperature: f32, marks: &[Key]) -> Vec<Prefix> {
        let mut sums = vec![Prefix::default(); marks.len()];
        self.for_each_block(
            #[inline(always)]
            |block, first_token, first| {
                if weight(first.value(), max, inverse_temperature) == 0 {
                    return;
                }
                let mut weights = [Weight::default(); BLOCK];
                for (i, it) in weights.iter_mut().enumerate() {
                    *it = Weight::new(block[i], max, inverse_temperature);
                }
                for (&mark, ahead) in marks.iter().zip(&mut sums).filter(|(mark, _)| **mark < first) {
                    let (value, token) = (mark.value(), mark.token());
                    let mut count = 0u32;
                    let mut kept = [Weight::default(); BLOCK];
                    for i in 0..BLOCK {
                        let is_earlier = first_token.wrapping_add(i as u32) < token;
                        let is_ahead = (block[i] > value) | (block[i] == value) & is_earlier;
                        count = count.wrapping_add(is_ahead.into());
                        kept[i] = if is_ahead { weights[i] } else { Weight::default() };
                    }
                    let mass = kept.iter().fold(0u64, |sum, it| sum.wrapping_add(it.fixed()));
                    *ahead = Prefix { count: ahead.count + u64::from(count), mass: ahead.mass + mass };
                }
            },
        );
        sums
    }

    /// The orders of the best `k` logits, among which are all that can be in the whole row's best `k`.
    pub fn best_orders(self, selector: &mut Selector, k: usize) -> Vec<u32> {
        selector.select(self.logits, k, false).map(|column| order(self.logits[column])).collect()
    }

    /// Calls `visit` with each block, padded with −∞; its first token; and a key that none of its own is ahead of.
    #[inline(always)]
    fn for_each_block(self, mut visit: impl FnMut(&[f32; BLOCK], u32, Key)) {
        let (blocks, rest) = self.logits.as_chunks();
        let mut last = [f32::NEG_INFINITY; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        with_simd!(self.kernels, |_simd| {
            for (block, first_token) in blocks.iter().chain([&last]).zip((self.first_token..).step_by(BLOCK)) {
                let top = block.iter().fold(0, |top, &logit| top.max(order(logit)));
                visit(block, first_token, Key::new(Key::first_of(top).value(), first_token));
            }
        });
    }
}

/// Counts the `orders` that start with the `round` bytes of `prefix`, by their next byte.
pub fn histogram(orders: &[u32], round: u32, prefix: u32) -> [u64; RADIX_BINS] {
    let mut bins = [0; RADIX_BINS];
    for order in orders {
        if let Some(bin) = bins.get_mut((order >> (24 - 8 * round)).wrapping_sub(prefix << 8) as usize) {
            *bin += 1;
        }
    }
    bins
}

/// The best `k` of the ranks' shortlists, best first, without the unused places.
pub fn merge(mut keys: Vec<Key>, k: usize) -> Vec<Key> {
    keys.retain(|&key| key != Key::NONE);
    keys.sort_by(|a, b| b.cmp(a));
    keys.truncate(k);
    keys
}

/// The contenders of a row among those of its parts, best score first.
pub fn unite(parts: &[Contender]) -> Vec<Contender> {
    let mut contenders = Vec::new();
    parts.iter().for_each(|&it| enter(&mut contenders, it));
    contenders
}

/// Adds `new` to `contenders`, which are ordered best score first, unless one of them is ahead of it and outscores it.
fn enter(contenders: &mut Vec<Contender>, new: Contender) {
    let beats = |a: &Contender, b: &Contender| a.logit >= b.logit && a.score >= b.score;
    if !contenders.iter().any(|it| beats(it, &new)) {
        contenders.retain(|it| !beats(&new, it));
        contenders.insert(contenders.partition_point(|it| it.score > new.score), new);
    }
}

/// Applies a sequence's biases, penalties and held tokens to its logits for `position`. The penalties count the tokens
/// `ahead` as part of the answer.
pub fn edit(logits: &mut [f32], rule: &Rule, biases: &[Bias], [mentions, ahead]: [&Mentions; 2], position: u32) {
    for bias in biases {
        let logit = &mut logits[bias.column as usize];
        *logit = if position < bias.held_until { forbidden(*logit) } else { *logit + bias.add };
    }
    let with_both = |(column, mention): (u32, u16)| {
        (column, rule.penalize(logits[column as usize], mention.saturating_add(mentions.times(column))))
    };
    let ahead: Vec<_> = ahead.iter().map(with_both).collect();
    for (column, mention) in mentions.iter() {
        logits[column as usize] = rule.penalize(logits[column as usize], mention);
    }
    ahead.into_iter().for_each(|(column, logit)| logits[column as usize] = logit);
}

/// Forbids each token t, from `first_token` on, unless bit `t % 32` of word `t / 32` allows it.
pub fn mask(kernels: KernelSet, logits: &mut [f32], first_token: usize, allowed: &[u32]) {
    let word = |index: usize| u64::from(allowed.get(index).copied().unwrap_or(0));
    with_simd!(kernels, |_simd| {
        for (logits, index) in logits.chunks_mut(32).zip(first_token / 32..) {
            let bits = ((word(index) | word(index + 1) << 32) >> (first_token % 32)) as u32;
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 0 { forbidden(*logit) } else { *logit };
            }
        }
    });
}

/// −∞, but for a NaN, which must still fail its row.
#[inline(always)]
fn forbidden(logit: f32) -> f32 {
    if logit.is_nan() { logit } else { f32::NEG_INFINITY }
}
