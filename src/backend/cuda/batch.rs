//! A step as the kernels read it: a few arrays of 32-bit words, sent to the device in one copy.

use rankwise_kernels::cuda::DevicePtr;
use rankwise_kernels::decoder::{AttentionWork, DecodePart, NONE, QueryTile, TokenRow};

use super::sampler::SampleRow;
use crate::backend::{Feed, Input, Limits, Sample, Step};

const PADDING_TOKEN: TokenRow = TokenRow { token: 0, slot: NONE, position: 0 };
const PADDING_SAMPLE: SampleRow = SampleRow { slot: NONE, position: 0, outcome: 0 };

/// The sizes of a step's arrays. They fix every launch and address, so steps of one shape can share a graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Token rows. Those of sequences that are fed one token come first.
    pub tokens: usize,
    /// Attention parts of those.
    pub parts: usize,
    /// Attention tiles over the other rows.
    pub tiles: usize,
    /// Rows of logits.
    pub samples: usize,
}

/// Where a step's arrays are on the device.
pub(super) struct Arrays {
    pub rows: DevicePtr<TokenRow>,
    pub parts: DevicePtr<DecodePart>,
    pub tiles: DevicePtr<QueryTile>,
    pub samples: DevicePtr<SampleRow>,
    /// The token row of each sample.
    pub sources: DevicePtr<u32>,
    /// A count, then pairs of a page-table index and a page.
    pub grants: DevicePtr<u32>,
}

impl Shape {
    /// Whether every row is a sequence of its own, with a row of logits.
    pub fn is_decode(self) -> bool {
        self.tiles == 0
    }

    /// The arrays of a step whose words start at `start`.
    pub fn arrays(self, start: DevicePtr<u32>) -> Arrays {
        let rows: DevicePtr<TokenRow> = start.cast();
        let parts: DevicePtr<DecodePart> = rows.at(self.tokens).cast();
        let tiles: DevicePtr<QueryTile> = parts.at(self.parts).cast();
        let samples: DevicePtr<SampleRow> = tiles.at(self.tiles).cast();
        let sources: DevicePtr<u32> = samples.at(self.samples).cast();
        Arrays { rows, parts, tiles, samples, sources, grants: sources.at(self.samples) }
    }
}

/// Lays steps out.
pub(super) struct Layout {
    pub limits: Limits,
    /// The entries in one slot's page table.
    pub table_len: usize,
    pub attention: AttentionWork,
}

impl Layout {
    /// The most words that a step can take.
    pub fn capacity(&self) -> usize {
        let Limits { max_seqs, max_step_tokens, .. } = self.limits;
        let bytes = max_step_tokens * size_of::<TokenRow>()
            + self.attention.part_count(max_seqs) * size_of::<DecodePart>()
            + self.attention.most_tiles(max_seqs, max_step_tokens) * size_of::<QueryTile>()
            + max_seqs * size_of::<SampleRow>();
        bytes / 4 + max_seqs + 1 + 2 * max_seqs * self.table_len
    }

    /// The shape of a step that feeds `sequences` one token each.
    pub fn decode_shape(&self, sequences: usize) -> Shape {
        let tokens = self.padded(sequences);
        Shape { tokens, parts: self.attention.part_count(tokens), tiles: 0, samples: tokens }
    }

    /// Rounds a number of sequences up, so that few shapes occur.
    fn padded(&self, sequences: usize) -> usize {
        let step = match sequences {
            ..=2 => 1,
            3..=16 => 4,
            _ => 16,
        };
        sequences.next_multiple_of(step).min(self.limits.max_seqs)
    }

    /// The shape and words of `step`. Its feeds that sample get outcomes numbered from `first_outcome`.
    pub fn encode(&self, step: &Step, first_outcome: usize) -> (Shape, Vec<u32>) {
        let mut outcomes = first_outcome as u32..;
        let mut feeds: Vec<(&Feed, Option<u32>)> = step
            .feeds
            .iter()
            .map(|feed| (feed, (feed.sample == Sample::Next).then(|| outcomes.next()).flatten()))
            .collect();
        feeds.sort_by_key(|(feed, _)| feed.tokens() > 1);
        let decodes = feeds.partition_point(|(feed, _)| feed.tokens() == 1);
        let only_decodes = decodes == feeds.len();

        let (mut rows, mut prefills, mut samples, mut sources) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (feed, outcome) in feeds {
            let slot = feed.slot.0;
            if feed.tokens() > 1 {
                prefills.push((rows.len(), slot, feed.start..feed.end()));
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

        let tiles = self.attention.tiles(prefills);
        let mut shape = self.decode_shape(decodes);
        if !only_decodes {
            let tokens = rows.len().next_multiple_of(16).min(self.limits.max_step_tokens);
            shape = Shape { tokens, tiles: tiles.len(), samples: self.padded(samples.len()), ..shape };
        }
        let parts = self.attention.parts(&rows[..decodes], shape.parts);
        rows.resize(shape.tokens, PADDING_TOKEN);
        samples.resize(shape.samples, PADDING_SAMPLE);
        sources.resize(shape.samples, 0);

        use bytemuck::cast_slice as words;
        let mut all =
            [words(&rows), words(&parts), words(&tiles), words(&samples), &sources, &[step.pages.len() as u32]]
                .concat();
        all.extend(
            step.pages.iter().flat_map(|grant| [grant.slot.0 * self.table_len as u32 + grant.index, grant.page.0]),
        );
        (shape, all)
    }
}
