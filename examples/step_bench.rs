//! Times what drafts and adapters add to a step on the GPU, with Llama-3.1-8B's shape and random weights.
//!
//! `cargo run --release --example step_bench` needs a GPU with 32 GB.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::prelude::*;
use rankwise::backend::cuda::CudaBackend;
use rankwise::backend::{
    Activation, Admission, Attention, Backend, Delta, Draft, Feed, Geometry, Groups, Input, Limits, LinearWeights,
    Norm, PageGrant, Role, Rope, Sample, Step, WeightView,
};
use rankwise::sampling::{SamplingParams, SequenceSampling};
use rankwise::{Adapter, DType, Page, Slot, Token};

const LAYERS: usize = 32;
const HIDDEN: usize = 4096;
const HEAD_DIM: usize = 128;
const KV_HEADS: usize = 8;
const MLP: usize = 14336;
const VOCAB: usize = 128_256;
const ADAPTERS: u32 = 8;
const RANK: usize = 16;
const LIMITS: Limits = Limits { max_seqs: 64, max_step_tokens: 4096, max_picks: 256, max_len: 33_024 };
const PAGES: usize = 640;
const STEPS: u32 = 50;

type Linear = <CudaBackend as Backend>::Linear;
type Vector = <CudaBackend as Backend>::Vector;

struct Model {
    table: Linear,
    norm: Norm<Vector>,
    /// Queries, keys and values; the output; gate and up; down.
    layers: Vec<[Linear; 4]>,
}

impl Model {
    /// Every matrix is a view of the same random values, with overlapping rows.
    fn load(backend: &mut CudaBackend) -> Result<Self> {
        let rng = &mut StdRng::seed_from_u64(0);
        let values: Vec<_> = (0..VOCAB + MLP).map(|_| half::bf16::from_f32(rng.random_range(-0.02..0.02))).collect();
        let view = |rows, columns| WeightView::new(bytemuck::cast_slice(&values), DType::Bf16, [rows, columns], 1);
        let norm = Norm { weight: backend.load_vector(&[1.0; HIDDEN])?, bias: None, epsilon: 1e-5 };
        let mut linear = |parts: &[usize], columns, activation, adapters| {
            let deltas = (0..adapters).map(Adapter).flat_map(|adapter| {
                let (down, parts) = (view(RANK, columns), parts.iter().enumerate());
                parts.map(move |(part, &rows)| Delta { adapter, part, down, up: view(rows, RANK), scale: 1.0 })
            });
            let parts = parts.iter().map(|&rows| view(rows, columns)).collect();
            backend.load_linear(&LinearWeights { parts, bias: None, activation, deltas: deltas.collect() })
        };
        let (plain, kv) = (Activation::Identity, KV_HEADS * HEAD_DIM);
        let table = linear(&[VOCAB], HIDDEN, plain, 0)?;
        let layers = (0..LAYERS).map(|_| {
            Ok([
                linear(&[HIDDEN, kv, kv], HIDDEN, plain, ADAPTERS)?,
                linear(&[HIDDEN], HIDDEN, plain, ADAPTERS)?,
                linear(&[MLP, MLP], HIDDEN, Activation::GatedSilu, ADAPTERS)?,
                linear(&[HIDDEN], MLP, plain, ADAPTERS)?,
            ])
        });
        Ok(Self { table, norm, layers: layers.collect::<Result<_>>()? })
    }

    fn forward(&self, backend: &mut CudaBackend) -> rankwise::backend::Result<()> {
        backend.embed(&self.table, &self.norm)?;
        for (layer, [qkv, output, gate_up, down]) in self.layers.iter().enumerate() {
            backend.project_in(qkv)?;
            backend.attend(&Attention { layer, head_norms: None, window: None })?;
            backend.project_out(output, &self.norm)?;
            backend.project_in(gate_up)?;
            backend.project_out(down, &self.norm)?;
        }
        backend.project_logits(&self.table)
    }
}

struct Bench {
    backend: CudaBackend,
    model: Model,
}

impl Bench {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.backend.submit(step, &|backend| self.model.forward(backend))?;
        self.backend.collect()?;
        Ok(())
    }

    /// Admits `batch` greedy sequences, with the adapters in turn if `adapted`, and times feeding each `context` tokens.
    fn prefill(&mut self, batch: u32, context: u32, adapted: bool) -> Result<Duration> {
        let params = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
        let sampling = SequenceSampling { params, stop_tokens: vec![], prompt_len: context, history: vec![] };
        let (pages, started) = (context / CudaBackend::PAGE_TOKENS as u32 + 1, Instant::now());
        for slot in (0..batch).map(Slot) {
            let adapter = adapted.then_some(Adapter(slot.0 % ADAPTERS));
            let mut step = Step {
                admitted: vec![Admission { slot, sampling: sampling.clone(), adapter }],
                pages: (0..pages).map(|index| PageGrant { slot, index, page: Page(slot.0 * pages + index) }).collect(),
                ..Step::default()
            };
            for start in (0..context).step_by(LIMITS.max_step_tokens) {
                let tokens = (start..context).take(LIMITS.max_step_tokens).map(Token).collect();
                step.feeds = vec![Feed::new(slot, start, Input::Given(tokens), Sample::Nothing)];
                self.run(&std::mem::take(&mut step))?;
            }
        }
        Ok(started.elapsed())
    }

    /// The time from submitting a step that feeds each sequence one token to having its outcome.
    fn step(&mut self, batch: u32, context: u32, sample: Sample) -> Result<Duration> {
        let feed = |slot| Feed::new(Slot(slot), context, Input::Given(vec![Token(slot)]), sample.clone());
        let step = Step { feeds: (0..batch).map(feed).collect(), ..Step::default() };
        (0..5).try_for_each(|_| self.run(&step))?;
        let started = Instant::now();
        (0..STEPS).try_for_each(|_| self.run(&step))?;
        Ok(started.elapsed() / STEPS)
    }
}

fn report(case: &str, plain: Duration, other: Duration) {
    println!("{case:<44} {plain:>10.2?} {other:>10.2?} {:>6.3}", other.div_duration_f64(plain));
}

fn main() -> Result<()> {
    let frequencies = (0..HEAD_DIM / 2).map(|pair| 5e5f32.powf(-2.0 * pair as f32 / HEAD_DIM as f32)).collect();
    let geometry = Geometry {
        role: Role::Decoder,
        dtype: DType::Bf16,
        layers: LAYERS,
        hidden: HIDDEN,
        head_dim: HEAD_DIM,
        query_groups: vec![HIDDEN / HEAD_DIM / KV_HEADS; KV_HEADS],
        mlp: MLP,
        vocab: 0..VOCAB,
        rope: Rope { frequencies, scale: 1.0 },
    };
    let mut backend = CudaBackend::new(geometry, LIMITS, Groups::alone(), 0, 0.9)?;
    let model = Model::load(&mut backend)?;
    backend.allocate_pages(PAGES)?;
    let mut bench = Bench { backend, model };

    println!("{:<44} {:>10} {:>10} {:>6}", "case", "plain", "with it", "ratio");
    for context in [512, 8192, 32_768] {
        bench.prefill(1, context, false)?;
        let plain = bench.step(1, context, Sample::Next)?;
        for (name, fan) in [("chain", 1), ("tree", 2)] {
            let drafts = (0..7u32).map(|index| Draft { token: Token(index), parent: (index / fan).checked_sub(1) });
            let verified = bench.step(1, context, Sample::Trials(drafts.collect()))?;
            report(&format!("verify 8 tokens as a {name}, context {context}"), plain, verified);
        }
    }
    for batch in [8, 32, 64] {
        let [plain, adapted] = [false, true].map(|adapted| {
            bench.prefill(batch, 512, adapted)?;
            bench.step(batch, 512, Sample::Next)
        });
        report(&format!("decode {batch} with {ADAPTERS} adapters of rank {RANK}"), plain?, adapted?);
    }
    // The first of each pair chooses the library's algorithms.
    let [_, plain, _, adapted] = [false, false, true, true].map(|adapted| bench.prefill(4, 4096, adapted));
    report("prefill 4 × 4096 with adapters", plain?, adapted?);
    Ok(())
}
