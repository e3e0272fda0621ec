//! The sampler's state on a GPU.

mod kernels;
mod launch;
mod purpose;

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub use self::kernels::kernel_source;
use self::kernels::{Call, Kernels, PROGRESS_BYTES, Scatter, TALLY_BYTES};
pub use self::launch::{Batch, Plan};
use self::purpose::Purposes;
pub use self::purpose::{Purpose, Use};
use super::{Bias, CONTENDERS, Mentions, RADIX_BINS, Rule, SHORTLIST};
use crate::DType;
use crate::cuda::{Buffer, DevicePtr, Kernel, Launch, Module, Pinned, Result, Stream};
use crate::topk::GpuTopK;

/// The most [`Bias`]es of one sequence.
pub const BIASES: usize = 1280;
const THREADS: usize = 256;
/// The logits of one block.
const TILE: usize = 4096;
/// The logits that share a maximum.
const GROUP: usize = 16;
/// The mentions in one copy. The driver queues a copy of up to 64 KB from ordinary memory without waiting.
const STAGED_MENTIONS: usize = 4096;

const NOT_LOADED: &str = "the kernels for picks are not loaded";

/// One row of logits to sample.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SampleRow {
    /// The sequence's slot, or `u32::MAX` for a padding row, whose logits are not read.
    pub slot: u32,
    /// The position of the token to pick.
    pub position: u32,
    /// The outcome to write.
    pub outcome: u32,
}

/// What the kernels found for one row.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Outcome {
    token: u32,
    logprobs: u32,
    logprob: f32,
    top: [u32; SHORTLIST],
    top_logprobs: [f32; SHORTLIST],
}

impl Outcome {
    /// The token picked, unless the row failed.
    pub fn token(&self) -> Option<u32> {
        (self.token != u32::MAX).then_some(self.token)
    }

    /// Its log-probability and the alternatives with theirs, if the rule asked for them.
    pub fn logprobs(&self) -> Option<(f32, impl Iterator<Item = (u32, f32)> + use<>)> {
        let listed = self.logprobs.checked_sub(1)? as usize;
        Some((self.logprob, self.top.into_iter().zip(self.top_logprobs).take(listed)))
    }
}

/// One rank's kernels, slots and workspace.
pub struct GpuSampler {
    kernels: Kernels,
    top_k: GpuTopK,
    /// The fields that are the same in every call.
    call: Call,
    slots: usize,
    rows: usize,
    picks: Option<Picks>,
    staged_mentions: Buffer<[u32; 2]>,
    outcomes: Pinned<Outcome>,
    _arrays: Arrays,
}

/// What rows with a [`Purpose`] need.
struct Picks {
    kernels: Kernels,
    add_mentions: Kernel,
    purposes: Purposes,
}

/// Owns the device memory that a [`Call`] points to.
#[derive(Default)]
struct Arrays(Vec<Buffer<u8>>);

impl Arrays {
    fn add<T>(&mut self, stream: &Stream, len: usize) -> Result<DevicePtr<T>> {
        Ok(self.0.push_mut(Buffer::zeroed(stream, len * size_of::<T>())?).ptr().cast())
    }
}

impl GpuSampler {
    /// Loads the plain kernels and allocates their memory, for calls of up to `rows` on a rank that holds the logits
    /// of the tokens in `vocab`.
    pub fn new(
        stream: &Stream,
        vocab: Range<usize>,
        n_ranks: usize,
        [slots, rows, outcomes]: [usize; 3],
    ) -> Result<Self> {
        let (module, top_k) = std::thread::scope(|scope| {
            let module = scope.spawn(|| Module::load(stream.device(), &kernel_source(false)));
            let top_k = GpuTopK::new(stream, DType::F32);
            (module.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), top_k)
        });
        let outcomes = Pinned::zeroed(stream.device(), outcomes)?;
        let tiles = vocab.len().div_ceil(TILE).max(1);
        let (width, lists) = (tiles * TILE, 2 * rows);
        let mut arrays = Arrays::default();
        let call = Call {
            rows: DevicePtr::NULL,
            logits: DevicePtr::NULL,
            stride: 0,
            rules: arrays.add(stream, slots)?,
            biases: arrays.add(stream, slots * BIASES)?,
            mentions: arrays.add(stream, slots * width)?,
            last_tokens: arrays.add(stream, slots)?,
            outcomes: outcomes.ptr(),
            raw: arrays.add(stream, rows * width)?,
            maxima: arrays.add(stream, lists * width / GROUP)?,
            lengths: arrays.add(stream, lists)?,
            groups: arrays.add(stream, lists * SHORTLIST)?,
            has_nan: arrays.add(stream, lists)?,
            progress: arrays.add(stream, rows * PROGRESS_BYTES)?,
            tile_contenders: arrays.add(stream, rows * tiles * CONTENDERS)?,
            shortlists: arrays.add(stream, n_ranks * lists * SHORTLIST)?,
            contenders: arrays.add(stream, n_ranks * rows * CONTENDERS)?,
            histograms: arrays.add(stream, n_ranks * rows * RADIX_BINS)?,
            tallies: arrays.add(stream, n_ranks * rows * TALLY_BYTES)?,
            n_rows: 0,
            n_lists: 0,
            columns: vocab.len() as u32,
            first_token: vocab.start as u32,
            tiles: tiles as u32,
            rank: 0,
            n_ranks: n_ranks as u32,
            round: 0,
            ends_at_shortlist: 0,
            purposes: DevicePtr::NULL,
        };
        let (kernels, top_k) = (Kernels::of(&module?)?, top_k?);
        let staged_mentions = Buffer::uninitialized(stream.device(), STAGED_MENTIONS)?;
        Ok(Self { kernels, top_k, call, slots, rows, picks: None, staged_mentions, outcomes, _arrays: arrays })
    }

    /// Loads what [`describe`](Self::describe) and [`accept`](Self::accept) need, for paths of up to `longest_path`
    /// tokens. Not during a graph's capture.
    pub fn load_picks(&mut self, stream: &Stream, longest_path: usize) -> Result<()> {
        if self.has_picks() {
            return Ok(());
        }
        let module = Module::load(stream.device(), &kernel_source(true))?;
        let vocab = self.call.first_token as usize..(self.call.first_token + self.call.columns) as usize;
        let purposes = Purposes::new(stream.device(), vocab, self.rows, longest_path)?;
        self.call.purposes = purposes.ptr();
        let (kernels, add_mentions) = (Kernels::of(&module)?, module.kernel("add_mentions")?);
        self.picks = Some(Picks { kernels, add_mentions, purposes });
        Ok(())
    }

    /// Whether that has been done.
    pub fn has_picks(&self) -> bool {
        self.picks.is_some()
    }

    /// Queues the purpose of each row of the next call, padding included. A graph must not capture it.
    ///
    /// # Panics
    /// Before [`load_picks`](Self::load_picks), or if a path is longer than that allowed for.
    pub fn describe(&mut self, stream: &Stream, purposes: &[Purpose<'_>]) -> Result<()> {
        self.picks.as_mut().expect(NOT_LOADED).purposes.write(stream, purposes)
    }

    /// Queues counting tokens, each with its slot, as part of the answers. A graph must not capture it.
    ///
    /// # Panics
    /// Before [`load_picks`](Self::load_picks), or if a slot is out of range.
    pub fn accept(&self, stream: &Stream, tokens: impl Iterator<Item = (usize, u32)>) -> Result<()> {
        let mut times = BTreeMap::<u32, u32>::new();
        for (slot, token) in tokens {
            assert!(slot < self.slots);
            let column = token.wrapping_sub(self.call.first_token);
            if column < self.call.columns {
                *times.entry(slot as u32 * self.call.tiles * TILE as u32 + column).or_default() += 1;
            }
        }
        if times.is_empty() {
            return Ok(());
        }
        let entries: Vec<_> = times.into_iter().map(<[u32; 2]>::from).collect();
        let kernel = &self.picks.as_ref().expect(NOT_LOADED).add_mentions;
        // SAFETY: the checks above keep each entry inside the array.
        unsafe { self.scatter(stream, kernel, self.call.mentions, &entries) }
    }

    /// # Safety
    /// Each entry must name an element from `row` on.
    unsafe fn scatter(
        &self,
        stream: &Stream,
        kernel: &Kernel,
        row: DevicePtr<u16>,
        entries: &[[u32; 2]],
    ) -> Result<()> {
        for entries in entries.chunks(STAGED_MENTIONS) {
            self.staged_mentions.write(stream, 0, entries)?;
            let scatter = Scatter { row, entries: self.staged_mentions.ptr(), count: entries.len() as u32 };
            let launch = Launch::new([entries.len().div_ceil(THREADS), 1, 1], THREADS);
            // SAFETY: the struct mirrors the kernels', and the caller vouches for the entries.
            unsafe { kernel.launch(stream, launch, scatter) }?;
        }
        Ok(())
    }

    /// Queues a slot's new state, without waiting for the device.
    ///
    /// # Panics
    /// If the slot or a column is out of range, or `biases` is too long or not as long as the rule says.
    pub fn admit(&self, stream: &Stream, slot: usize, rule: &Rule, biases: &[Bias], mentions: &Mentions) -> Result<()> {
        let entries: Vec<_> = mentions.iter().map(|(column, mention)| [column, mention.into()]).collect();
        let mut columns = biases.iter().map(|bias| bias.column).chain(entries.iter().map(|entry| entry[0]));
        assert!(slot < self.slots && columns.all(|column| column < self.call.columns));
        assert!(biases.len() == rule.biases as usize && biases.len() <= BIASES && rule.logprobs as usize <= SHORTLIST);
        let width = self.call.tiles as usize * TILE;
        let row = self.call.mentions.at(slot * width);
        // SAFETY: the checks above keep each write inside the slot's part of its array.
        unsafe {
            self.call.rules.at(slot).write(stream, &[*rule])?;
            if !biases.is_empty() {
                self.call.biases.at(slot * BIASES).write(stream, biases)?;
            }
            if rule.has_penalties != 0 {
                cudarc::driver::result::memset_d8_async(row.address(), 0, width * size_of::<u16>(), stream.raw())?;
            }
            self.scatter(stream, &self.kernels.set_mentions, row, &entries)
        }
    }

    /// Each slot's latest token, which is 0 after a failure.
    pub fn last_tokens(&self) -> DevicePtr<u32> {
        self.call.last_tokens
    }

    /// An outcome, once the call that writes it has run.
    pub fn outcome(&self, index: usize) -> &Outcome {
        &self.outcomes[index]
    }
}
