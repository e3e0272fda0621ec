//! Guesses that the text goes on as it did where its latest tokens occurred before.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Guess;
use super::estimates::{CLASSES, Odds};
use crate::Token;

/// The least length of a match in each class.
const LENGTHS: [usize; CLASSES] = [0, 1, 2, 3, 4, 6, 10, 16];
/// What is assumed of those classes at first.
pub(super) const CHANCES: [f32; CLASSES] = [0.02, 0.2, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9];
/// Matches are compared up to this length.
const LONGEST: usize = LENGTHS[CLASSES - 1];
/// Only this many of a pair's latest occurrences are compared.
const MOST_CANDIDATES: usize = 16;

/// An earlier place whose token may come next, because the `len` tokens before it are also the latest.
#[derive(Clone, Copy)]
struct Match {
    place: usize,
    len: usize,
}

fn class(len: usize) -> usize {
    LENGTHS.partition_point(|&least| least <= len) - 1
}

/// An index of one sequence by pairs of tokens.
pub(in crate::scheduler) struct Lookup {
    /// The place after each pair's latest occurrence.
    latest: HashMap<[Token; 2], u32>,
    /// For each place, the one before it that follows the same pair, or 0.
    earlier: Vec<u32>,
    /// The best matches that differ in their token, longest first.
    matches: Vec<Match>,
    branches: usize,
    odds: Odds,
}

impl Lookup {
    pub(super) fn new(tokens: &[Token], branches: usize, odds: Odds) -> Self {
        let latest = HashMap::with_capacity(tokens.len());
        let mut lookup = Self { latest, earlier: vec![0], matches: Vec::new(), branches, odds };
        (1..=tokens.len()).for_each(|len| lookup.index(&tokens[..len]));
        lookup.search(tokens);
        lookup
    }

    /// Takes in the tokens that are new. Each tests the best match, drafted or not, so the odds cost nothing to learn.
    pub(super) fn follow(&mut self, tokens: &[Token], all: &mut Odds) {
        for len in self.earlier.len()..=tokens.len() {
            self.matches.truncate(1);
            if let Some(best) = self.matches.first_mut() {
                let right = tokens[best.place] == tokens[len - 1];
                self.odds.record(all, class(best.len), right);
                // A match that fails stays a candidate: an edit often replaces one token and goes on.
                *best = Match { place: best.place + 1, len: if right { best.len + 1 } else { 0 } };
            }
            self.index(&tokens[..len]);
            self.search(&tokens[..len]);
        }
    }

    fn index(&mut self, tokens: &[Token]) {
        let earlier = tokens.last_chunk().and_then(|&pair| self.latest.insert(pair, tokens.len() as u32));
        self.earlier.push(earlier.unwrap_or(0));
    }

    fn search(&mut self, tokens: &[Token]) {
        let places = std::iter::successors(Some(tokens.len()), |&place| Some(self.earlier[place] as usize));
        for place in places.skip(1).take(MOST_CANDIDATES).take_while(|&place| place > 0) {
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev()).take(LONGEST);
            let found = Match { place, len: pairs.take_while(|(then, now)| then == now).count() };
            match self.matches.iter_mut().find(|known| tokens[known.place] == tokens[place]) {
                Some(known) if known.len < found.len => *known = found,
                Some(_) => {}
                None => self.matches.push(found),
            }
        }
        self.matches.sort_by_key(|found| Reverse(found.len));
        self.matches.truncate(self.branches);
    }

    /// A chain of up to `depth` guesses for each match, as far as their chance is at least `floor`.
    pub(super) fn guesses(&self, tokens: &[Token], depth: usize, floor: f32) -> Vec<Guess> {
        let (mut guesses, mut unclaimed) = (Vec::new(), 1.0);
        for &Match { place, len } in self.matches.iter().filter(|found| found.len > 0) {
            let (mut chance, mut parent) = (unclaimed, None);
            // A match that runs into the present is a repetition.
            for (&token, len) in tokens[place..].iter().cycle().zip(len..len + depth) {
                chance *= self.odds.chance(class(len));
                if chance < floor {
                    break;
                }
                guesses.push(Guess { token, parent: parent.replace(guesses.len()), chance });
            }
            unclaimed *= 1.0 - self.odds.chance(class(len));
        }
        guesses
    }
}
