//! A step as the kernels read it: a few arrays of 32-bit words, sent to the device in one copy.

use rankwise_kernels::cuda::DevicePtr;
use rankwise_kernels::decoder::{AttentionWork, DecodePart, NONE, QueryTile, TREE_ROWS, TokenRow, Tree, TreeWork};

use super::sampler::SampleRow;
use crate::backend::{Embedded, Feed, Input, Limits, MAX_DRAFTS, Sample, Step};
use crate::sampling::Pick;

const PADDING_TOKEN: TokenRow = TokenRow { token: 0, slot: NONE, position: 0 };
const PADDING_SAMPLE: SampleRow = SampleRow { slot: NONE, position: 0, outcome: 0 };
/// A token that no rank holds, so that its row starts as zeros.
const NO_EMBEDDING: u32 = NONE - 1;

const _: () = assert!(MAX_DRAFTS < TREE_ROWS);

/// The sizes of a step's arrays, and its kind. They fix every launch and address, so steps of one shape can share a
/// graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Token rows. Those of sequences that are fed one token come first.
    pub tokens: usize,
    /// Attention parts of those. In a step with trees, each is a tree instead.
    pub parts: usize,
    /// Room for trees: drafts, with the tokens that they follow.
    pub trees: usize,
    /// Attention tiles over the other rows.
    pub tiles: usize,
    /// Rows of logits.
    pub samples: usize,
    /// The rows whose results are needed after the last layer.
    pub needed: Needed,
    /// Whether any row has an adapter.
    pub adapted: bool,
}

/// Which rows the last layer must compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Needed {
    /// Trees, and the last row of each prompt.
    #[default]
    Ends,
    /// Any rows that have logits.
    Picks,
    /// All, since the step observes.
    All,
}

impl Shape {
    /// Whether every row is a sequence of its own, with a row of logits.
    pub fn is_decode(self) -> bool {
        self.tiles == 0 && self.trees == 0
    }
}

/// Where a step's arrays are on the device.
pub(super) struct Arrays {
    pub rows: DevicePtr<TokenRow>,
    pub parts: DevicePtr<DecodePart>,
    pub tiles: DevicePtr<QueryTile>,
    pub samples: DevicePtr<SampleRow>,
    /// The token row of each sample.
    pub sources: DevicePtr<u32>,
    pub trees: DevicePtr<u32>,
    /// A count, then pairs of a page-table index and a page.
    pub grants: DevicePtr<u32>,
}

/// A step, laid out.
pub(super) struct Batch {
    pub shape: Shape,
    pub words: Vec<u32>,
    pub rows: Vec<TokenRow>,
    /// The first row of each feed.
    pub first_rows: Vec<usize>,
    /// For each row of logits that is no padding, its pick and the index of that in the step.
    pub picks: Vec<Option<(usize, Pick)>>,
}

/// Lays steps out. The rows and the shape's tokens depend only on the limits, so all stages agree on them.
pub(super) struct Layout {
    pub limits: Limits,
    pub hidden: usize,
    /// The entries in one slot's page table.
    pub table_len: usize,
    pub attention: AttentionWork,
    pub trees: TreeWork,
}

impl Layout {
    /// The most words that a step can take.
    pub fn capacity(&self) -> usize {
        let Limits { max_seqs, max_step_tokens, max_picks, .. } = self.limits;
        let bytes = max_step_tokens * size_of::<TokenRow>()
            + self.attention.part_count(max_seqs) * size_of::<DecodePart>()
            + self.attention.most_tiles(max_seqs, max_step_tokens) * size_of::<QueryTile>()
            + max_picks * size_of::<SampleRow>();
        bytes / 4 + max_picks + self.trees.words(max_seqs, max_step_tokens) + 1 + 2 * max_seqs * self.table_len
    }

    /// The arrays of a step whose words start at `start`.
    pub fn arrays(&self, shape: Shape, start: DevicePtr<u32>) -> Arrays {
        let rows: DevicePtr<TokenRow> = start.cast();
        let parts: DevicePtr<DecodePart> = rows.at(shape.tokens).cast();
        let tiles: DevicePtr<QueryTile> = parts.at(shape.parts).cast();
        let samples: DevicePtr<SampleRow> = tiles.at(shape.tiles).cast();
        let sources: DevicePtr<u32> = samples.at(shape.samples).cast();
        let trees = sources.at(shape.samples);
        let grants = trees.at(self.trees.words(shape.trees, shape.tokens));
        Arrays { rows, parts, tiles, samples, sources, trees, grants }
    }

    /// The shape of a step that feeds `sequences` one token each.
    pub fn decode_shape(&self, sequences: usize) -> Shape {
        let tokens = padded(sequences).min(self.limits.max_seqs);
        Shape { tokens, parts: self.attention.part_count(tokens), samples: tokens, ..Shape::default() }
    }

    /// Lays out `step`, whose picks get outcomes numbered from `first_outcome`.
    ///
    /// # Panics
    /// If the step breaks the limits.
    pub fn encode(&self, step: &Step, first_outcome: usize) -> Batch {
        let Limits { max_seqs, max_step_tokens, max_picks, .. } = self.limits;
        let mut counted = 0..;
        let mut feeds: Vec<(usize, &Feed, Vec<_>)> = (step.feeds.iter().enumerate())
            .map(|(index, feed)| (index, feed, feed.picks().zip(&mut counted).collect()))
            .collect();
        assert!(step.tokens() <= max_step_tokens && counted.start <= max_picks, "a step with too many rows");
        feeds.sort_by_key(|(_, feed, _)| feed.tokens() > 1);
        let only_decodes = step.feeds.iter().all(|feed| feed.tokens() == 1);
        let has_trees = step.feeds.iter().any(|feed| feed.tokens() > 1 && tree_rows(feed) > 0);

        let (mut rows, mut first_rows) = (Vec::new(), vec![0; feeds.len()]);
        let (mut decodes, mut trees, mut prefills) = (Vec::new(), Vec::new(), Vec::new());
        let (mut picks, mut sources) = (Vec::new(), Vec::new());
        for (index, feed, its_picks) in feeds {
            let (slot, first_row) = (feed.slot.0, rows.len());
            first_rows[index] = first_row;
            push_rows(feed, self.hidden, &mut rows);
            let before = feed.tokens() - tree_rows(feed);
            if before > 0 {
                prefills.push((first_row, slot, feed.start..feed.start + before as u32));
            }
            if before < feed.tokens() && has_trees {
                let (root, sights) = (feed.start + before as u32, sights(feed, feed.input_len() - before));
                trees.push(Tree { first_row: first_row + before, slot, root, settled: feed.start, sights });
            } else if before == 0 {
                decodes.push(TokenRow { position: feed.start, ..rows[first_row] });
            }
            if only_decodes && its_picks.is_empty() {
                picks.push(None);
                sources.push(first_row as u32);
            }
            for ((row, pick), index) in its_picks {
                picks.push(Some((index, pick)));
                sources.push((first_row + row) as u32);
            }
        }

        let tiles = self.attention.tiles(prefills);
        let mut shape = self.decode_shape(decodes.len());
        if !only_decodes {
            let tokens = if tiles.is_empty() { padded(rows.len()) } else { rows.len().next_multiple_of(16) };
            shape.tokens = tokens.min(max_step_tokens);
            (shape.trees, shape.tiles) = (padded(trees.len()).min(max_seqs), tiles.len());
            shape.samples = padded(picks.len()).min(if picks.len() <= max_seqs { max_seqs } else { max_picks });
            if step.feeds.iter().any(|feed| !feed.observed.is_empty()) {
                shape.needed = Needed::All;
            } else if step.feeds.iter().any(|feed| !feed.scored.is_empty()) {
                shape.needed = Needed::Picks;
            }
        }
        rows.resize(shape.tokens, PADDING_TOKEN);
        picks.resize(shape.samples, None);
        sources.resize(shape.samples, 0);
        let sample = |(index, pick): &(usize, Pick)| SampleRow {
            slot: pick.slot.0,
            position: pick.position,
            outcome: (first_outcome + index) as u32,
        };
        let samples: Vec<_> = picks.iter().map(|pick| pick.as_ref().map_or(PADDING_SAMPLE, sample)).collect();
        let parts = self.attention.parts(&decodes, shape.parts);
        let trees = self.trees.encode(&trees, shape.trees, shape.tokens);

        use bytemuck::cast_slice as cast;
        let grants = [step.pages.len() as u32];
        let mut words = [cast(&rows), cast(&parts), cast(&tiles), cast(&samples), &sources, &trees, &grants].concat();
        words.extend(
            step.pages.iter().flat_map(|grant| [grant.slot.0 * self.table_len as u32 + grant.index, grant.page.0]),
        );
        Batch { shape, words, rows, first_rows, picks }
    }
}

/// Rounds a number of rows up, so that few shapes occur.
fn padded(rows: usize) -> usize {
    let step = match rows {
        ..=2 => 1,
        3..=16 => 4,
        _ => 16,
    };
    rows.next_multiple_of(step)
}

fn push_rows(feed: &Feed, hidden: usize, rows: &mut Vec<TokenRow>) {
    let first = rows.len();
    let input = match &feed.input {
        Input::Given(tokens) => bytemuck::cast_slice(tokens),
        Input::LastSampled => &[NONE][..],
    };
    let tokens = input.iter().copied().chain(feed.drafts().iter().map(|draft| draft.token.0));
    rows.extend(tokens.zip(feed.row_positions()).map(|(token, position)| TokenRow {
        token,
        slot: feed.slot.0,
        position,
    }));
    for Embedded { row, values } in &feed.embedded {
        rows[first + *row as usize..][..values.len() / hidden].iter_mut().for_each(|row| row.token = NO_EMBEDDING);
    }
}

/// How many of a feed's last rows are not left to the prefill kernel.
fn tree_rows(feed: &Feed) -> usize {
    match &feed.sample {
        Sample::Trials(_) if feed.tokens() <= TREE_ROWS => feed.tokens(),
        Sample::Trials(drafts) if !drafts.is_empty() => 1 + drafts.len(),
        _ => usize::from(feed.tokens() == 1),
    }
}

/// What each row sees of a tree that is the last `trunk` tokens of a feed's input, and its drafts.
fn sights(feed: &Feed, trunk: usize) -> Vec<u64> {
    let mut sights: Vec<_> = (0..trunk).map(|row| u64::MAX >> (TREE_ROWS - 1 - row)).collect();
    for draft in feed.drafts() {
        let parent = draft.parent.map_or(trunk - 1, |parent| trunk + parent as usize);
        sights.push(sights[parent] | 1 << sights.len());
    }
    sights
}
