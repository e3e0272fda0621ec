//! Where a step's rows lie in the cache.
//!
//! Attention sums in the order of a sequence's places, so a guess must find its ancestors in consecutive places. Where
//! guesses branch, each further *branch* is therefore a sequence of its own. It shares the whole pages before the
//! guesses, and has spare pages for the rest, into which its path is copied in each layer.

use std::iter::successors;
use std::ops::Range;

use super::PAGE_TOKENS;
use super::cache::{Layout, Place};

/// The tokens that a step feeds one sequence.
pub struct Chunk<'a> {
    /// The place in the sequence of the first.
    pub start: usize,
    /// How many.
    pub tokens: usize,
    /// The sequence's pages, up to that of the last token.
    pub pages: &'a [u32],
    /// How many of the last tokens are among [`Rows::Kept`](super::Rows::Kept).
    pub kept: usize,
    /// If the last tokens form a tree: the one of them that each follows, or `None` for the token before them all.
    pub parents: &'a [Option<u32>],
}

/// Adjacent rows that attend as consecutive tokens of one sequence.
pub(super) struct Sequence {
    pub(super) rows: Range<usize>,
    /// The place of the first.
    pub(super) start: usize,
    /// Where its page table starts in the step's tables.
    pub(super) table: usize,
    /// How many of its last rows are kept.
    pub(super) kept: usize,
}

/// Tokens whose keys and values go to the same page.
pub(super) struct Run {
    pub(super) rows: Range<usize>,
    /// Where the first goes.
    pub(super) to: Place,
}

/// A spare page of a branch.
pub(super) struct Graft {
    /// Its first cell.
    pub(super) page: u32,
    /// The page that it starts as a copy of, if it holds tokens from before the guesses.
    pub(super) base: Option<u32>,
    /// Each token to copy, and its place in this page.
    pub(super) tokens: Vec<(Place, usize)>,
}

/// The layout of one step.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) rows: usize,
    pub(super) sequences: Vec<Sequence>,
    /// The page tables, with each page named by its first cell.
    pub(super) tables: Vec<u32>,
    pub(super) runs: Vec<Run>,
    pub(super) grafts: Vec<Graft>,
}

/// The most spare pages that one branch of at most `guesses` guesses needs.
pub(super) fn branch_pages(guesses: usize) -> usize {
    (PAGE_TOKENS - 1 + guesses).div_ceil(PAGE_TOKENS)
}

impl Batch {
    pub(super) fn clear(&mut self) {
        self.rows = 0;
        self.sequences.clear();
        self.tables.clear();
        self.runs.clear();
        self.grafts.clear();
    }

    pub(super) fn add(&mut self, layout: &Layout, chunk: &Chunk<'_>) {
        let &Chunk { start, tokens, pages, kept, parents } = chunk;
        let (row, end, table) = (self.rows, start + tokens, self.tables.len());
        self.rows += tokens;
        let pages = pages[..end.div_ceil(PAGE_TOKENS)].iter().map(|&page| layout.first_cell(page));
        self.tables.extend(pages.clone());
        self.runs.extend(pages.enumerate().skip(start / PAGE_TOKENS).map(|(index, page)| {
            let (from, to) = (start.max(index * PAGE_TOKENS), end.min((index + 1) * PAGE_TOKENS));
            Run { rows: row + from - start..row + to - start, to: Place { page, index: from % PAGE_TOKENS } }
        }));

        // The place and the row of the first guess.
        let (root, root_row) = (end - parents.len(), self.rows - parents.len());
        let parent = |guess: usize| parents[guess].map(|parent| parent as usize);
        let mut forks = (0..parents.len()).filter(|&guess| parent(guess) != guess.checked_sub(1)).peekable();
        let first_kept = self.rows - kept;
        let sequence = |rows: Range<usize>, start, table| Sequence {
            kept: rows.end.saturating_sub(first_kept.max(rows.start)),
            rows,
            start,
            table,
        };
        self.sequences.push(sequence(row..root_row + forks.peek().unwrap_or(&parents.len()), start, table));
        while let Some(first) = forks.next() {
            let guesses = first..forks.peek().copied().unwrap_or(parents.len());
            let mut path: Vec<_> = successors(Some(guesses.end - 1), |&guess| parent(guess)).collect();
            path.reverse();
            let rows = root_row + guesses.start..root_row + guesses.end;
            self.sequences.push(sequence(rows, root + path.len() - guesses.len(), self.tables.len()));
            self.graft(layout, table, root, &path);
        }
    }

    /// Adds the page table of a branch: that at `table` up to the place `root`, and then the guesses of `path`.
    fn graft(&mut self, layout: &Layout, table: usize, root: usize, path: &[usize]) {
        self.tables.extend_from_within(table..table + root / PAGE_TOKENS);
        for (place, guess) in (root..).zip(path) {
            let index = place % PAGE_TOKENS;
            if place == root || index == 0 {
                let page = layout.spare_cell(self.grafts.len());
                let base = (index > 0).then(|| self.tables[table + root / PAGE_TOKENS]);
                self.grafts.push(Graft { page, base, tokens: Vec::new() });
                self.tables.push(page);
            }
            let (from, last) = (root + guess, self.grafts.len() - 1);
            let from = Place { page: self.tables[table + from / PAGE_TOKENS], index: from % PAGE_TOKENS };
            self.grafts[last].tokens.push((from, index));
        }
    }
}
