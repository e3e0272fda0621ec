//! A step as the kernels read it: a few arrays of 32-bit words, sent to the device in one copy.

use rankwise_kernels::cuda::DevicePtr;
use rankwise_kernels::decoder::{NONE, QueryTile, TokenRow};

use super::sampler::SampleRow;
use crate::backend::{Feed, Input, Limits, Step};

const PADDING_TOKEN: TokenRow = TokenRow { token: 0, slot: NONE, position: 0 };
const PADDING_SAMPLE: SampleRow = SampleRow { slot: NONE, position: 0, outcome: 0 };

/// The sizes of a step's arrays. They fix every launch and address, so steps of one shape can share a graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Token rows. Those of sequences that are fed one token come first.
    pub tokens: usize,
    /// How many come first.
    pub decodes: usize,
    /// Attention tiles over the other rows.
    pub tiles: usize,
    /// Rows of logits.
    pub samples: usize,
}

/// Where a step's arrays are on the device.
pub(super) struct Arrays {
    pub rows: DevicePtr<TokenRow>,
    pub tiles: DevicePtr<QueryTile>,
    pub samples: DevicePtr<SampleRow>,
    /// The token row of each sample.
    pub sources: DevicePtr<u32>,
    /// A count, then pairs of a page-table index and a page.
    pub grants: DevicePtr<u32>,
}

impl Shape {
    /// The shape of a step that feeds `sequences` one token each, padded so that few shapes occur.
    pub fn of_decode(sequences: usize, limits: Limits) -> Self {
        let padded = match sequences {
            ..=8 => sequences.next_power_of_two(),
            9..=16 => sequences.next_multiple_of(4),
            _ => sequences.next_multiple_of(16),
        };
        let tokens = padded.min(limits.max_seqs);
        Self { tokens, decodes: tokens, tiles: 0, samples: tokens }
    }

    /// Whether every row is a sequence of its own, with a row of logits.
    pub fn is_decode(self) -> bool {
        self.tiles == 0
    }

    /// The arrays of a step whose words start at `start`.
    pub fn arrays(self, start: DevicePtr<u32>) -> Arrays {
        let rows: DevicePtr<TokenRow> = start.cast();
        let tiles: DevicePtr<QueryTile> = rows.at(self.tokens).cast();
        let samples: DevicePtr<SampleRow> = tiles.at(self.tiles).cast();
        let sources: DevicePtr<u32> = samples.at(self.samples).cast();
        Arrays { rows, tiles, samples, sources, grants: sources.at(self.samples) }
    }
}

/// Lays steps out.
pub(super) struct Layout {
    pub limits: Limits,
    /// The entries in one slot's page table.
    pub table_len: usize,
    /// The most tokens in an attention tile.
    pub tile_tokens: usize,
}

impl Layout {
    /// The most words that a step can take.
    pub fn capacity(&self) -> usize {
        let Limits { max_seqs, max_step_tokens, .. } = self.limits;
        let tiles = max_seqs + max_step_tokens / self.tile_tokens;
        let bytes = max_step_tokens * size_of::<TokenRow>()
            + tiles * size_of::<QueryTile>()
            + max_seqs * size_of::<SampleRow>();
        bytes / 4 + max_seqs + 1 + 2 * max_seqs * self.table_len
    }

    /// The shape and words of `step`. Its feeds that sample get outcomes numbered from `first_outcome`.
    pub fn encode(&self, step: &Step, first_outcome: usize) -> (Shape, Vec<u32>) {
        let mut outcomes = first_outcome as u32..;
        let mut feeds: Vec<(&Feed, Option<u32>)> =
            step.feeds.iter().map(|feed| (feed, feed.sample.then(|| outcomes.next()).flatten())).collect();
        feeds.sort_by_key(|(feed, _)| feed.tokens() > 1);
        let decodes = feeds.partition_point(|(feed, _)| feed.tokens() == 1);
        let only_decodes = decodes == feeds.len();

        let (mut rows, mut tiles, mut samples, mut sources) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (feed, outcome) in feeds {
            let slot = feed.slot.0;
            if feed.tokens() > 1 {
                tiles.extend(QueryTile::cover(rows.len(), slot, feed.start..feed.end(), self.tile_tokens));
            }
            let tokens = match &feed.input {
                Input::Given(tokens) => bytemuck::cast_slice(tokens),
                Input::LastSampled => &[NONE][..],
            };
            rows.extend(tokens.iter().zip(feed.start..).map(|(&token, position)| TokenRow { token, slot, position }));
            let sample = outcome.map(|outcome| SampleRow { slot, position: feed.end(), outcome });
            if let Some(sample) = sample.or(only_decodes.then_some(PADDING_SAMPLE)) {
                samples.push(sample);
                sources.push(rows.len() as u32 - 1);
            }
        }
        // The tiles with the most keys start first, so that short ones fill the end of the launch.
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.first_position));

        let shape = match only_decodes {
            true => Shape::of_decode(decodes, self.limits),
            false => Shape { tokens: rows.len(), decodes, tiles: tiles.len(), samples: samples.len() },
        };
        rows.resize(shape.tokens, PADDING_TOKEN);
        samples.resize(shape.samples, PADDING_SAMPLE);
        sources.resize(shape.samples, 0);

        use bytemuck::cast_slice as words;
        let mut all = [words(&rows), words(&tiles), words(&samples), &sources, &[step.pages.len() as u32]].concat();
        all.extend(
            step.pages.iter().flat_map(|grant| [grant.slot.0 * self.table_len as u32 + grant.index, grant.page.0]),
        );
        (shape, all)
    }
}
