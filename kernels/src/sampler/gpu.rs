//! Launching the sampler's kernels.

mod purpose;

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use self::purpose::Purposes;
pub use self::purpose::{Purpose, Use};
use super::{Bias, CONTENDERS, Contender, Key, Mentions, Passes, Prefix, RADIX_BINS, RADIX_ROUNDS, Rule, SHORTLIST};
use crate::DType;
use crate::cuda::{Buffer, CudaError, DevicePtr, Kernel, Launch, Module, Pinned, Result, Source, Stream};
use crate::topk::{GpuCall, GpuTopK, Lengths, Shape};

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

/// The kernels that a batch needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Plan {
    passes: Passes,
    logprobs: bool,
    /// Whether rows have a [`Purpose`] other than the default.
    picks: bool,
    follows_copy: bool,
}

impl Plan {
    /// The least plan that also serves a row with this rule.
    pub fn with(self, rule: &Rule) -> Self {
        Self { passes: self.passes.max(rule.passes()), logprobs: self.logprobs || rule.logprobs > 0, ..self }
    }

    /// The least plan that also serves a row with this rule and purpose.
    pub fn with_purpose(self, rule: &Rule, purpose: Purpose<'_>) -> Self {
        let plan = Self { picks: self.picks || purpose.allowed.is_some() || purpose.kind != Use::Next, ..self };
        if let Use::Score(_) = purpose.kind { Self { logprobs: true, ..plan } } else { plan.with(rule) }
    }

    /// The same, for rows that are described after their logits have been queued.
    pub fn after_copy(self) -> Self {
        Self { follows_copy: true, ..self }
    }

    /// Whether the rows must be [described](GpuSampler::describe).
    pub fn needs_purposes(self) -> bool {
        self.picks
    }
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

// The host never reads these two, so it needs only their sizes.
const PROGRESS_BYTES: usize = (4 + CONTENDERS + SHORTLIST) * size_of::<Key>();
const TALLY_BYTES: usize = (CONTENDERS + 1) * size_of::<Prefix>() + (CONTENDERS + 1) * size_of::<u64>();

/// The parameter of the kernels. `types.cuh` describes each field.
#[derive(Clone, Copy)]
#[repr(C)]
struct Call {
    rows: DevicePtr<SampleRow>,
    logits: DevicePtr<f32>,
    stride: u64,
    rules: DevicePtr<Rule>,
    biases: DevicePtr<Bias>,
    mentions: DevicePtr<u16>,
    last_tokens: DevicePtr<u32>,
    outcomes: DevicePtr<Outcome>,
    raw: DevicePtr<f32>,
    maxima: DevicePtr<f32>,
    lengths: DevicePtr<i32>,
    groups: DevicePtr<i32>,
    has_nan: DevicePtr<u32>,
    progress: DevicePtr<u8>,
    tile_contenders: DevicePtr<Contender>,
    shortlists: DevicePtr<Key>,
    contenders: DevicePtr<Contender>,
    histograms: DevicePtr<u32>,
    tallies: DevicePtr<u8>,
    n_rows: u32,
    n_lists: u32,
    columns: u32,
    first_token: u32,
    tiles: u32,
    rank: u32,
    n_ranks: u32,
    round: u32,
    ends_at_shortlist: u32,
    /// The parameter of the plain kernels ends before this.
    purposes: DevicePtr<u32>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Scatter {
    row: DevicePtr<u16>,
    entries: DevicePtr<[u32; 2]>,
    count: u32,
}

/// The source of the sampler's kernels: the plain ones, or those for `picks` with a [`Purpose`].
pub fn kernel_source(picks: bool) -> Source {
    const FILES: &[&str] = &[
        include_str!("math.cuh"),
        include_str!("types.cuh"),
        include_str!("shortlist.cuh"),
        include_str!("contenders.cuh"),
    ];
    let sizes = [
        ("THREADS", THREADS),
        ("TILE", TILE),
        ("GROUP", GROUP),
        ("BIASES", BIASES),
        ("SHORTLIST", SHORTLIST),
        ("CONTENDERS", CONTENDERS),
        ("RADIX_BINS", RADIX_BINS),
        ("RULE_BYTES", size_of::<Rule>()),
        ("PROGRESS_BYTES", PROGRESS_BYTES),
        ("TALLY_BYTES", TALLY_BYTES),
        ("OUTCOME_BYTES", size_of::<Outcome>()),
        ("CALL_BYTES", if picks { size_of::<Call>() } else { std::mem::offset_of!(Call, purposes) }),
        ("PICKS", picks.into()),
    ];
    sizes.into_iter().fold(Source::new("sampler", FILES), |source, (name, size)| source.define(name, size))
}

struct Kernels {
    set_mentions: Kernel,
    scan: Kernel,
    shortlist: Kernel,
    merge_shortlists: Kernel,
    race: Kernel,
    unite_tiles: Kernel,
    unite_ranks: Kernel,
    histogram: Kernel,
    narrow: Kernel,
    tally: Kernel,
    finish: Kernel,
}

impl Kernels {
    fn of(module: &Module) -> Result<Self> {
        Ok(Self {
            set_mentions: module.kernel("set_mentions")?,
            scan: module.kernel("scan")?,
            shortlist: module.kernel("shortlist")?,
            merge_shortlists: module.kernel("merge_shortlists")?,
            race: module.kernel("race")?,
            unite_tiles: module.kernel("unite_tiles")?,
            unite_ranks: module.kernel("unite_ranks")?,
            histogram: module.kernel("histogram")?,
            narrow: module.kernel("narrow")?,
            tally: module.kernel("tally")?,
            finish: module.kernel("finish")?,
        })
    }
}

/// The rows of one call, on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// At most one for each slot that is to [count](Use::Next) its token.
    pub rows: DevicePtr<SampleRow>,
    /// Their number.
    pub n_rows: usize,
    /// This rank's vocabulary for each. Biases and penalties are applied in place.
    pub logits: DevicePtr<f32>,
    /// Logits from the start of one row to the start of the next.
    pub stride: usize,
    /// This rank's place in the group.
    pub rank: usize,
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

    /// Queues the sampling of `batch`. With several ranks, `all_gather(all, bytes)` must queue a gather in place of
    /// `bytes` from each.
    ///
    /// # Safety
    /// The batch's memory must be live until the call has run, and its rows must be written before the kernel that
    /// precedes this call starts. They must name admitted slots that `plan` serves, and outcomes that exist and that
    /// nothing reads meanwhile. If the plan needs purposes, the rows must have been described by then too, unless it
    /// comes [after that copy](Plan::after_copy).
    pub unsafe fn launch<E: From<CudaError>>(
        &self,
        stream: &Stream,
        plan: Plan,
        batch: Batch,
        all_gather: impl Fn(DevicePtr<u8>, usize) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let Batch { rows, n_rows, logits, stride, rank } = batch;
        assert!(n_rows <= self.rows && rank < self.call.n_ranks as usize);
        if n_rows == 0 {
            return Ok(());
        }
        let n_lists = if plan.logprobs { 2 * n_rows } else { n_rows };
        let ends_at_shortlist = plan.passes == Passes::Shortlist && !plan.logprobs;
        let call = Call {
            rows,
            logits,
            stride: stride as u64,
            n_rows: n_rows as u32,
            n_lists: n_lists as u32,
            rank: rank as u32,
            ends_at_shortlist: ends_at_shortlist.into(),
            ..self.call
        };
        let kernels = if plan.picks { &self.picks.as_ref().expect(NOT_LOADED).kernels } else { &self.kernels };
        let (tiles, is_alone) = (call.tiles as usize, call.n_ranks == 1);
        let shape = |grid| Launch::new(grid, THREADS).dependent(true);
        let (by_tile, by_row, by_list) = (shape([tiles, n_rows, 1]), shape([n_rows, 1, 1]), shape([n_lists, 1, 1]));
        // SAFETY: the caller vouches for the batch, and the rest of `call` has room for the rows.
        let run = |kernel: &Kernel, launch, call: Call| unsafe { kernel.launch(stream, launch, call) };
        // An exchange may end in something other than a kernel, so what follows it is an ordinary launch.
        let exchange = |all, bytes, launch: Launch| -> std::result::Result<Launch, E> {
            if !is_alone {
                all_gather(all, bytes)?;
            }
            Ok(launch.dependent(is_alone))
        };

        run(&kernels.scan, by_tile.dependent(!plan.follows_copy), call)?;
        let groups = GpuCall::new(Shape::new(n_lists, tiles * TILE / GROUP, SHORTLIST), call.maxima, call.groups);
        let groups = GpuCall { lengths: Lengths::PerRow(call.lengths), dependent: true, ..groups };
        // SAFETY: the three arrays have room for two lists for every row.
        unsafe { self.top_k.launch(stream, &groups) }?;
        run(&kernels.shortlist, by_list, call)?;
        if !is_alone {
            let next = exchange(call.shortlists.cast(), n_lists * size_of::<[Key; SHORTLIST]>(), by_list)?;
            run(&kernels.merge_shortlists, next, call)?;
        }
        if plan.passes >= Passes::Race {
            run(&kernels.race, by_tile, call)?;
            run(&kernels.unite_tiles, by_row, call)?;
            if !is_alone {
                let next = exchange(call.contenders.cast(), n_rows * size_of::<[Contender; CONTENDERS]>(), by_row)?;
                run(&kernels.unite_ranks, next, call)?;
            }
        }
        if plan.passes >= Passes::Cutoff {
            for round in 0..RADIX_ROUNDS {
                run(&kernels.histogram, by_tile, Call { round, ..call })?;
                let next = exchange(call.histograms.cast(), n_rows * size_of::<[u32; RADIX_BINS]>(), by_row)?;
                run(&kernels.narrow, next, call)?;
            }
        }
        if plan.passes >= Passes::Tally || plan.logprobs {
            run(&kernels.tally, by_tile, call)?;
            run(&kernels.finish, exchange(call.tallies, n_rows * TALLY_BYTES, by_row)?, call)?;
        } else if !ends_at_shortlist {
            run(&kernels.finish, by_row, call)?;
        }
        Ok(())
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
