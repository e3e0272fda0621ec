//! Which rows of a step get which adapter's deltas.

use rankwise_kernels::cuda::{Buffer, Stream};
use rankwise_kernels::decoder::{AdapterKernels, AdapterTile, AdapterTiles, Deltas, NONE, Specialization};

use super::batch::{Batch, Shape};
use crate::Adapter;
use crate::backend::{Limits, Result};

/// The sizes of all the deltas that a rank has loaded.
#[derive(Clone, Copy, Default)]
pub(super) struct AdapterSizes {
    adapters: usize,
    width: usize,
}

impl AdapterSizes {
    pub fn include(&mut self, deltas: &Deltas) {
        *self = Self { adapters: self.adapters.max(deltas.adapters()), width: self.width.max(deltas.width()) };
    }
}

/// The adapter kernels, and the current step's rows grouped by adapter.
pub(super) struct Adapters {
    pub kernels: AdapterKernels,
    /// The tiles of the token rows, then those of the rows of logits.
    tiles: Buffer<AdapterTile>,
    adapters: usize,
    /// The most adapters in one step, counting none as one.
    kinds: usize,
}

impl Adapters {
    /// Loads the kernels, if there are any deltas.
    pub fn new(stream: &Stream, spec: Specialization, limits: Limits, sizes: AdapterSizes) -> Result<Option<Self>> {
        let AdapterSizes { adapters, width } = sizes;
        if adapters == 0 {
            return Ok(None);
        }
        let kinds = adapters.min(limits.max_seqs) + 1;
        let most = AdapterTile::count(limits.max_step_tokens, kinds);
        let kernels = AdapterKernels::new(stream.device(), spec, most, width)?;
        Ok(Some(Self { kernels, tiles: Buffer::uninitialized(stream.device(), 2 * most)?, adapters, kinds }))
    }

    /// Queues the tiles of a step whose slots have these adapters.
    pub fn write(&self, stream: &Stream, batch: &Batch, slots: &[Option<Adapter>]) -> Result<()> {
        let of = |slot: u32| {
            let adapter = slots.get(slot as usize).copied().flatten();
            adapter.filter(|adapter| adapter.index() < self.adapters).map_or(NONE, |adapter| adapter.0)
        };
        let tokens: Vec<_> = batch.rows.iter().map(|row| of(row.slot)).collect();
        let samples: Vec<_> = batch.picks.iter().map(|pick| pick.as_ref().map_or(NONE, |it| of(it.1.slot.0))).collect();
        let tiles = [tokens, samples].map(|rows| AdapterTile::list(&rows, self.kinds)).concat();
        Ok(self.tiles.write(stream, 0, &tiles)?)
    }

    /// The tiles of a step's token rows, and of its rows of logits.
    pub fn tiles(&self, shape: Shape) -> [AdapterTiles; 2] {
        let [tokens, samples] = [shape.tokens, shape.samples].map(|rows| AdapterTile::count(rows, self.kinds));
        let first = self.tiles.ptr();
        [AdapterTiles { first, count: tokens }, AdapterTiles { first: first.at(tokens), count: samples }]
    }
}
