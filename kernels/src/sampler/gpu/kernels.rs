//! The sampler's kernels, and the parameters that they take.

use super::{BIASES, GROUP, Outcome, SampleRow, THREADS, TILE};
use crate::cuda::{DevicePtr, Kernel, Module, Result, Source};
use crate::sampler::{Bias, CONTENDERS, Contender, Key, Prefix, RADIX_BINS, Rule, SHORTLIST};

// The host never reads these two, so it needs only their sizes.
pub(super) const PROGRESS_BYTES: usize = (4 + CONTENDERS + SHORTLIST) * size_of::<Key>();
pub(super) const TALLY_BYTES: usize = (CONTENDERS + 1) * size_of::<Prefix>() + (CONTENDERS + 1) * size_of::<u64>();

/// The parameter of the kernels. `types.cuh` describes each field.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Call {
    pub rows: DevicePtr<SampleRow>,
    pub logits: DevicePtr<f32>,
    pub stride: u64,
    pub rules: DevicePtr<Rule>,
    pub biases: DevicePtr<Bias>,
    pub mentions: DevicePtr<u16>,
    pub last_tokens: DevicePtr<u32>,
    pub outcomes: DevicePtr<Outcome>,
    pub raw: DevicePtr<f32>,
    pub maxima: DevicePtr<f32>,
    pub lengths: DevicePtr<i32>,
    pub groups: DevicePtr<i32>,
    pub has_nan: DevicePtr<u32>,
    pub progress: DevicePtr<u8>,
    pub tile_contenders: DevicePtr<Contender>,
    pub shortlists: DevicePtr<Key>,
    pub contenders: DevicePtr<Contender>,
    pub histograms: DevicePtr<u32>,
    pub tallies: DevicePtr<u8>,
    pub n_rows: u32,
    pub n_lists: u32,
    pub columns: u32,
    pub first_token: u32,
    pub tiles: u32,
    pub rank: u32,
    pub n_ranks: u32,
    pub round: u32,
    pub ends_at_shortlist: u32,
    /// The parameter of the plain kernels ends before this.
    pub purposes: DevicePtr<u32>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Scatter {
    pub row: DevicePtr<u16>,
    pub entries: DevicePtr<[u32; 2]>,
    pub count: u32,
}

/// The source of the sampler's kernels: the plain ones, or those for `picks` with a [`Purpose`](super::Purpose).
pub fn kernel_source(picks: bool) -> Source {
    const FILES: &[&str] = &[
        include_str!("../math.cuh"),
        include_str!("../types.cuh"),
        include_str!("../shortlist.cuh"),
        include_str!("../contenders.cuh"),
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

pub(super) struct Kernels {
    pub set_mentions: Kernel,
    pub scan: Kernel,
    pub shortlist: Kernel,
    pub merge_shortlists: Kernel,
    pub race: Kernel,
    pub unite_tiles: Kernel,
    pub unite_ranks: Kernel,
    pub histogram: Kernel,
    pub narrow: Kernel,
    pub tally: Kernel,
    pub finish: Kernel,
}

impl Kernels {
    pub(super) fn of(module: &Module) -> Result<Self> {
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
