//! The exchanges by which the ranks reach the same outcome for rows of logits in host memory.

use bytemuck::{Pod, cast_slice_mut, zeroed_vec};
use rankwise_kernels::sampler::cpu::{self, Shard};
use rankwise_kernels::sampler::{
    CONTENDERS, Contender, Key, Noise, Passes, Prefix, RADIX_BINS, RADIX_ROUNDS, Rule, log_probability,
};
use rankwise_kernels::topk::Selector;

use super::{Logprobs, Sampled};
use crate::Token;
use crate::comm::{CommError, HostComm, RedOp};

/// A row on its way to a token.
pub(super) struct Row<'a> {
    rule: Rule,
    noise: Noise,
    raw: Shard<'a>,
    edited: Shard<'a>,
    /// The token to report, instead of picking one.
    scored: Option<Token>,
    /// The best edited logit of all ranks.
    best: Key,
    /// The best raw logits of all ranks, for log-probabilities.
    alternatives: Vec<Key>,
    /// The tokens that may still win, best score first. A row that fails has none.
    contenders: Vec<Key>,
    /// Top-k keeps the tokens ahead of this, and perhaps some with its logit.
    cutoff: Key,
}

impl<'a> Row<'a> {
    pub(super) fn new(rule: Rule, position: u32, [raw, edited]: [Shard<'a>; 2], scored: Option<Token>) -> Self {
        Self {
            // A score needs only the best token, which tells whether the row fails.
            rule: if scored.is_some() { Rule { top_k: 1, ..rule } } else { rule },
            noise: Noise::new(rule.seed, position),
            raw,
            edited,
            scored,
            best: Key::NONE,
            alternatives: Vec::new(),
            contenders: Vec::new(),
            cutoff: Key::last(),
        }
    }

    fn needs(&self, passes: Passes) -> bool {
        !self.contenders.is_empty() && self.rule.passes() >= passes
    }

    fn shortlist_len(&self) -> usize {
        if self.rule.passes() == Passes::Shortlist { self.rule.top_k as usize } else { 1 }
    }

    fn contenders_len(&self) -> usize {
        if self.rule.passes() == Passes::Race { 1 } else { CONTENDERS }
    }
}

/// Gives each row's outcome. *Collective.*
pub(super) fn settle(comm: &HostComm, selector: &mut Selector, mut rows: Vec<Row>) -> Result<Vec<Sampled>, CommError> {
    shortlist(comm, selector, &mut rows)?;
    race(comm, needing(&mut rows, Passes::Race))?;
    find_cutoffs(comm, selector, needing(&mut rows, Passes::Cutoff))?;
    // The best score is usually kept, so the other contenders are tallied only where it is not.
    let unsettled = tally(comm, needing(&mut rows, Passes::Tally), 1)?;
    tally(comm, unsettled, CONTENDERS)?;
    report(comm, &rows)
}

fn needing<'b, 'a>(batch: &'b mut [Row<'a>], passes: Passes) -> Vec<&'b mut Row<'a>> {
    batch.iter_mut().filter(|row| row.needs(passes)).collect()
}

/// Every rank's list, to be read piece by piece. Nothing is exchanged if the lists are empty.
struct Gathered<T> {
    all: Vec<T>,
    each: usize,
    read: usize,
}

impl<T: Pod> Gathered<T> {
    fn new(comm: &HostComm, mine: &[T]) -> Result<Self, CommError> {
        let mut all = zeroed_vec(mine.len() * comm.n_ranks());
        if !mine.is_empty() {
            comm.all_gather_slice(mine, &mut all)?;
        }
        Ok(Self { all, each: mine.len(), read: 0 })
    }

    /// The next `len` entries of each rank.
    fn take(&mut self, len: usize) -> Vec<T> {
        let piece = self.read..self.read + len;
        self.read = piece.end;
        self.all.chunks(self.each).map(|list| &list[piece.clone()]).collect::<Vec<_>>().concat()
    }
}

/// Sums `values`, which are made of `u64`s, over the ranks.
fn sum<T: Pod>(comm: &HostComm, values: &mut [T]) -> Result<(), CommError> {
    if values.is_empty() { Ok(()) } else { comm.all_reduce(cast_slice_mut::<T, u64>(values), RedOp::Sum) }
}

/// Merges the ranks' best tokens. That settles the rows with a small top-k, and gives the others their maximum.
fn shortlist(comm: &HostComm, selector: &mut Selector, rows: &mut [Row]) -> Result<(), CommError> {
    let mut mine = Vec::new();
    for row in &*rows {
        row.edited.shortlist(selector, row.shortlist_len(), &mut mine);
        if row.rule.logprobs > 0 {
            row.raw.shortlist(selector, row.rule.logprobs as usize, &mut mine);
        }
    }
    let mut lists = Gathered::new(comm, &mine)?;
    let mut merged = |len| cpu::merge(lists.take(len), len);
    for row in rows {
        let best = merged(row.shortlist_len());
        row.alternatives = merged(row.rule.logprobs as usize);
        if let Some(&first) = best.first().filter(|&&first| first != Key::FAILED) {
            row.best = first;
            let scored = row.scored.map(|token| Key::new(0.0, token.0));
            row.contenders.extend(scored.or_else(|| row.rule.pick(&best, row.noise)));
        }
    }
    Ok(())
}

/// Finds each row's contenders.
fn race(comm: &HostComm, rows: Vec<&mut Row>) -> Result<(), CommError> {
    let mut mine = Vec::new();
    for row in &rows {
        let mut contenders = row.edited.race(&row.rule, row.noise, row.best);
        if contenders.len() > CONTENDERS {
            contenders = vec![Contender { logit: Key::FAILED, score: Key::FAILED }];
        }
        contenders.resize(row.contenders_len(), Contender::default());
        mine.append(&mut contenders);
    }
    let mut lists = Gathered::new(comm, &mine)?;
    for row in rows {
        let contenders = cpu::unite(&lists.take(row.contenders_len()));
        let has_failed = contenders.len() > CONTENDERS || contenders[0].logit == Key::FAILED;
        row.contenders = if has_failed { Vec::new() } else { contenders.iter().map(|it| it.logit).collect() };
    }
    Ok(())
}

/// Finds each row's k-th logit, a byte at a time.
fn find_cutoffs(comm: &HostComm, selector: &mut Selector, rows: Vec<&mut Row>) -> Result<(), CommError> {
    let orders: Vec<_> = rows.iter().map(|row| row.edited.best_orders(selector, row.rule.top_k as usize)).collect();
    // The bytes found so far, and the place wanted among the logits that start with them.
    let mut searches: Vec<_> = rows.iter().map(|row| (0, u64::from(row.rule.top_k))).collect();
    for round in 0..RADIX_ROUNDS {
        let mut histograms: Vec<[u64; RADIX_BINS]> =
            orders.iter().zip(&searches).map(|(orders, search)| cpu::histogram(orders, round, search.0)).collect();
        sum(comm, &mut histograms)?;
        for ((prefix, place), bins) in searches.iter_mut().zip(&histograms) {
            let mut bin = RADIX_BINS - 1;
            while bin > 0 && bins[bin] < *place {
                *place -= bins[bin];
                bin -= 1;
            }
            *prefix = *prefix << 8 | bin as u32;
        }
    }
    for (row, (order, _)) in rows.into_iter().zip(searches) {
        row.cutoff = Key::first_of(order).max(Key::last());
    }
    Ok(())
}

/// Drops those of each row's first `count` contenders that top-k and top-p do not keep. Returns the rows that lost any.
fn tally<'b, 'a>(
    comm: &HostComm,
    mut rows: Vec<&'b mut Row<'a>>,
    count: usize,
) -> Result<Vec<&'b mut Row<'a>>, CommError> {
    let tallied = |row: &Row| row.contenders.len().min(count);
    let mut sums = Vec::new();
    for row in &rows {
        let marks = [&[row.cutoff], &row.contenders[..tallied(row)]].concat();
        sums.extend(row.edited.tally(row.best.value(), row.rule.inverse_temperature, &marks));
    }
    sum(comm, &mut sums)?;
    let mut rest = &sums[..];
    rows.retain_mut(|row| {
        let sums;
        (sums, rest) = rest.split_at(1 + tallied(row));
        let total = row.rule.total(row.cutoff, sums[0], row.best.value());
        let dropped = sums[1..].partition_point(|&ahead| !row.rule.keeps(ahead, total));
        row.contenders.drain(..dropped);
        dropped > 0
    });
    Ok(rows)
}

/// Takes each row's first contender, with the log-probabilities that it asks for.
fn report(comm: &HostComm, rows: &[Row]) -> Result<Vec<Sampled>, CommError> {
    // The row's mass, and the bits of the winner's logit from the one rank that has it.
    let share = |row: &Row| {
        let (winner, max) = (row.contenders.first()?, row.alternatives.first()?.value());
        let Prefix { mass, .. } = row.raw.tally(max, 1.0, &[Key::last()])[0];
        Some([mass, row.raw.logit(winner.token()).map_or(0, f32::to_bits).into()])
    };
    let mut sums: Vec<[u64; 2]> = rows.iter().filter_map(share).collect();
    sum(comm, &mut sums)?;
    let mut sums = sums.into_iter();
    let outcome = |row: &Row| {
        let Some(winner) = row.contenders.first() else { return Sampled::Failed };
        let logprobs = row.alternatives.first().and_then(|best| {
            let [mass, bits] = sums.next()?;
            let logprob = |logit| log_probability(logit, best.value(), mass);
            let top = row.alternatives.iter().take(row.rule.logprobs as usize - 1);
            let top = top.map(|key| (Token(key.token()), logprob(key.value()))).collect();
            Some(Logprobs { logprob: logprob(f32::from_bits(bits as u32)), top })
        });
        Sampled::Token(Token(winner.token()), logprobs)
    };
    Ok(rows.iter().map(outcome).collect())
}
