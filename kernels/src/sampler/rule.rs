//! One sequence's options, in the form that the passes read. `types.cuh` has the same layouts.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::math::{Key, Noise, below, ln, weight};

/// The greatest top-k that is served from a list of the best tokens.
pub const SHORTLIST: usize = 64;
/// Room for a row's contenders. Their number is a sum of independent trials with a mean of at most 1 + ln(vocabulary),
/// so for a million tokens the chance of more than this is under 10⁻²⁰. Such a row fails.
pub const CONTENDERS: usize = 64;
/// The histograms that find the k-th logit, a byte at a time.
pub const RADIX_ROUNDS: u32 = 4;
/// The bins of each.
pub const RADIX_BINS: usize = 256;

/// The passes over the logits that a row needs. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Passes {
    /// The best tokens: enough for greedy rows and a small top-k.
    #[default]
    Shortlist,
    /// The best score of all: enough without top-k and top-p.
    Race,
    /// The contenders, and what is ahead of each.
    Tally,
    /// The k-th logit too, since top-p follows a large top-k.
    Cutoff,
}

/// A sequence's options.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    /// Fixes the noise.
    pub seed: u64,
    /// Multiplies the logits. Finite and positive.
    pub inverse_temperature: f32,
    /// `u32::MAX` keeps all.
    pub top_k: u32,
    /// Above 0. 1 keeps all.
    pub top_p: f32,
    /// The least scaled logit, relative to the best, that is kept: see [`Rule::floor_of`].
    pub floor: f32,
    /// Scales the logits of tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Subtracted once for a token in the answer.
    pub presence_penalty: f32,
    /// Subtracted each time.
    pub frequency_penalty: f32,
    /// 1 if any of the three has an effect.
    pub has_penalties: u32,
    /// The length of the sequence's list of [`Bias`]es.
    pub biases: u32,
    /// 0 for no log-probabilities, or else 1 more than the number of alternatives.
    pub logprobs: u32,
}

impl Rule {
    /// The floor that applies `min_p`, and also drops the tokens that no noise could lift to the top.
    pub fn floor_of(min_p: f32) -> f32 {
        ln(min_p.max(f32::MIN_POSITIVE)).max(-Noise::SPREAD)
    }

    /// The passes that pick the token.
    pub fn passes(&self) -> Passes {
        match (self.top_k, self.top_p < 1.0) {
            (top_k, _) if top_k as usize <= SHORTLIST => Passes::Shortlist,
            (u32::MAX, false) => Passes::Race,
            (u32::MAX, true) | (_, false) => Passes::Tally,
            (_, true) => Passes::Cutoff,
        }
    }

    /// A logit relative to the row's maximum, over the temperature.
    #[inline(always)]
    pub(super) fn scaled(&self, logit: f32, max: f32) -> f32 {
        below(logit, max) * self.inverse_temperature
    }

    /// A token's score, or −∞ under the floor. Infinite logits tie whatever the noise.
    #[inline(always)]
    pub(super) fn score(&self, logit: f32, max: f32, gumbel: f32) -> f32 {
        let scaled = self.scaled(logit, max);
        let gumbel = if max == f32::INFINITY { 0.0 } else { gumbel };
        if scaled >= self.floor { scaled + gumbel } else { f32::NEG_INFINITY }
    }

    /// A token with its score.
    #[inline(always)]
    pub(super) fn contender(&self, logit: Key, max: f32, noise: Noise) -> Contender {
        let score = self.score(logit.value(), max, noise.gumbel(logit.token()));
        Contender { logit, score: Key::new(score, logit.token()) }
    }

    /// Whether top-k and top-p keep a token with this much ahead of it, when top-k keeps `total` mass.
    pub fn keeps(&self, ahead: Prefix, total: u64) -> bool {
        ahead.count < self.top_k.into()
            && (self.top_p >= 1.0 || (ahead.mass as f64) < f64::from(self.top_p) * total as f64)
    }

    /// The mass that top-k keeps, given the k-th logit and what is ahead of the tokens that have it.
    pub fn total(&self, cutoff: Key, ahead: Prefix, max: f32) -> u64 {
        let tied = u64::from(self.top_k).saturating_sub(ahead.count);
        ahead.mass + tied * weight(cutoff.value(), max, self.inverse_temperature)
    }

    /// The token picked from a row's `top_k` best, which come best first.
    pub fn pick(&self, best: &[Key], noise: Noise) -> Option<Key> {
        let max = best.first()?.value();
        let weight = |key: &Key| weight(key.value(), max, self.inverse_temperature);
        let total = best.iter().map(weight).sum();
        let mut ahead = Prefix::default();
        let kept = best.iter().take_while(|key| {
            let kept = self.keeps(ahead, total);
            ahead = Prefix { count: ahead.count + 1, mass: ahead.mass + weight(key) };
            kept
        });
        kept.copied().max_by_key(|&key| self.contender(key, max, noise).score)
    }

    /// Applies the penalties to the logit of a token in [`Mentions`].
    pub(super) fn penalize(&self, logit: f32, mention: u16) -> f32 {
        let logit = if logit > 0.0 { logit / self.repetition_penalty } else { logit * self.repetition_penalty };
        match mention - 1 {
            0 => logit,
            times => logit - self.frequency_penalty.mul_add(times.into(), self.presence_penalty),
        }
    }
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Bias {
    /// The token's place in this rank's vocabulary.
    pub column: u32,
    /// Added to the logit.
    pub add: f32,
    /// The token is not allowed before this position.
    pub held_until: u32,
}

/// The tokens of one rank that a sequence has used, by column. Each has 1 more than its count in the answer.
#[derive(Clone, Debug, Default)]
pub struct Mentions(BTreeMap<u32, u16>);

impl Mentions {
    /// Notes those of the prompt's `tokens` that are in `vocab`.
    pub fn add_prompt(&mut self, tokens: &[u32], vocab: &Range<usize>) {
        self.add(tokens, vocab, 0);
    }

    /// Counts those of the answer's `tokens` that are in `vocab`.
    pub fn add_answer(&mut self, tokens: &[u32], vocab: &Range<usize>) {
        self.add(tokens, vocab, 1);
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How often the answer has the token of `column`.
    pub(super) fn times(&self, column: u32) -> u16 {
        self.0.get(&column).map_or(0, |mention| mention - 1)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, u16)> {
        self.0.iter().map(|(&column, &mention)| (column, mention))
    }

    fn add(&mut self, tokens: &[u32], vocab: &Range<usize>, times: u16) {
        for &token in tokens.iter().filter(|&&token| vocab.contains(&(token as usize))) {
            let mention = self.0.entry(token - vocab.start as u32).or_insert(1);
            *mention = mention.saturating_add(times);
        }
    }
}

/// A token that outscores all those ahead of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Contender {
    /// Its place among the logits.
    pub logit: Key,
    /// Its place among the scores.
    pub score: Key,
}

/// The tokens ahead of some key.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Prefix {
    /// Their number.
    pub count: u64,
    /// The sum of their weights.
    pub mass: u64,
}
