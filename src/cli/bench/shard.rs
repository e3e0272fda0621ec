//! `rankwise bench shard`: one rank's part of a model that is too large for the GPUs at hand.

use std::io::Write;
use std::num::NonZeroU16;
use std::time::Instant;

use anyhow::ensure;
use clap::Args;
use rankwise::backend::cuda::CudaBackend;
use rankwise::backend::{Admission, Backend, Feed, Groups, Input, Limits, PageGrant, Sample, Step};
use rankwise::model::{Decoder, Shard, Weights};
use rankwise::runtime::{ModelArtifacts, ModelSource};
use rankwise::sampling::{SamplingParams, SequenceSampling};
use rankwise::{DType, Page, Slot, Token};
use rankwise_kernels::cuda::Device;
use serde_json::json;

use crate::cli::exit::Status;

const DTYPE: DType = DType::Bf16;
const RUNS: usize = 5;

/// Time the decode steps of rank 0's shard alone on a GPU, with random weights and no exchanges
#[derive(Args)]
pub struct OneShard {
    /// A folder or a Hugging Face id; only its config.json is read
    #[arg(long, value_name = "M")]
    model: String,

    /// The tensor ranks that the model is split over
    #[arg(long, value_name = "N")]
    tp: NonZeroU16,

    /// The tokens in the prompt
    #[arg(long, value_name = "N", default_value = "128")]
    prompt: NonZeroU16,

    /// The steps in one timed run
    #[arg(long, value_name = "N", default_value = "64")]
    steps: NonZeroU16,

    /// Print a line of JSON for each figure
    #[arg(long)]
    json: bool,
}

impl OneShard {
    pub fn run(self) -> anyhow::Result<Status> {
        ensure!(Device::count()? > 0, "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES");
        let model = ModelArtifacts::load(ModelSource::RandomWeights(&self.model))?;
        let (config, prompt, steps) = (model.config(), self.prompt.get().into(), usize::from(self.steps.get()));
        let (shard, weights) = (Shard::new(config, 0, self.tp.get().into())?, Weights::random(config, DTYPE));
        let limits =
            Limits { max_seqs: 1, max_step_tokens: prompt, max_picks: 1, max_len: prompt + (RUNS + 1) * steps };
        let mut backend = CudaBackend::new(shard.geometry(config, DTYPE), limits, Groups::alone(), 0, 1.0)?;
        let decoder = Decoder::load(&mut backend, config, &weights, &shard)?;
        let pages = limits.max_len.div_ceil(CudaBackend::PAGE_TOKENS);
        backend.allocate_pages(pages)?;

        let forward = |backend: &mut CudaBackend| decoder.forward(backend);
        backend.submit(&first_step(prompt, pages), &forward)?;
        let mut places = prompt as u32..;
        // As in the engine, a step is always waiting behind the one that runs.
        let mut run = || {
            let started = Instant::now();
            for place in places.by_ref().take(steps) {
                let feeds = vec![Feed::new(Slot(0), place, Input::LastSampled, Sample::Next)];
                backend.submit(&Step { feeds, ..Step::default() }, &forward)?;
                backend.collect()?;
            }
            anyhow::Ok(started.elapsed().as_secs_f64() / steps as f64)
        };
        run()?;
        let seconds = super::median(&mut (0..RUNS).map(|_| run()).collect::<Result<Vec<_>, _>>()?);
        backend.collect()?;

        // A step reads one row of an embedding table that is not also the output head.
        let table = if config.tied_embeddings { 0 } else { shard.vocab.len() * config.hidden * DTYPE.size() };
        let bytes = (shard.weight_bytes(config, &weights, DTYPE)? - table as u64) as f64;
        let peak = Device::open(0)?.peak_bandwidth()?;
        let figures = [
            ("step", seconds * 1e3, "ms"),
            ("weights", bytes / 1e9, "GB a step"),
            ("streamed", bytes / seconds / 1e9, "GB/s"),
            ("peak", peak / 1e9, "GB/s"),
            ("share", 100.0 * bytes / seconds / peak, "% of the peak"),
        ];
        for (figure, value, unit) in figures {
            match self.json {
                true => writeln!(std::io::stdout(), "{}", json!({"figure": figure, "value": value, "unit": unit})),
                false => writeln!(std::io::stdout(), "{figure:9} {value:10.3} {unit}"),
            }?;
        }
        Ok(Status::SUCCESS)
    }
}

/// Admits one greedy sequence, with all the pages.
fn first_step(prompt: usize, pages: usize) -> Step {
    let (slot, params) = (Slot(0), SamplingParams { temperature: 0.0, ..SamplingParams::default() });
    let sampling = SequenceSampling { params, stop_tokens: Vec::new(), prompt_len: prompt as u32, history: Vec::new() };
    Step {
        admitted: vec![Admission { slot, sampling, adapter: None }],
        pages: (0..pages as u32).map(|index| PageGrant { slot, index, page: Page(index) }).collect(),
        feeds: vec![Feed::new(slot, 0, Input::Given(vec![Token(0); prompt]), Sample::Next)],
        ..Step::default()
    }
}
