//! A whole decoder on the CPU backend, against itself under other schedules and kernels.

mod deltas;
mod steps;

use std::thread;

use serde_json::json;

use super::*;
use crate::backend::{Admission, Backend, Feed, Input, PageGrant, Sample};
use crate::comm::HostComm;
use crate::model::{Decoder, ModelConfig, Shard, Weights};
use crate::sampling::{Sampled, SamplingParams, SequenceSampling};
use crate::{DType, Page, Slot, Token};

const DTYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
const PROMPT: usize = 140;
const PAGES_EACH: u32 = 10;
const LIMITS: Limits = Limits { max_seqs: 3, max_step_tokens: 256, max_picks: 64, max_len: 160 };

fn config() -> ModelConfig {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 72,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24, "intermediate_size": 200,
        "vocab_size": 401, "max_position_embeddings": 256,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    ModelConfig::from_folder(folder.path()).unwrap()
}

struct Rank {
    backend: CpuBackend,
    decoder: Decoder<CpuBackend>,
}

impl Rank {
    fn new(comm: HostComm, set: KernelSet, dtype: DType, threads: usize) -> Self {
        Self::in_groups(Groups::tensor_only(comm), set, dtype, threads)
    }

    fn in_groups(groups: Groups, set: KernelSet, dtype: DType, threads: usize) -> Self {
        let (config, Groups { tensor, pipeline, .. }) = (config(), &groups);
        let shard = Shard::new(&config, tensor.rank(), tensor.n_ranks()).unwrap();
        let shard = shard.in_stage(&config, pipeline.rank(), pipeline.n_ranks()).unwrap();
        let geometry = shard.geometry(&config, dtype);
        let mut backend = CpuBackend::with_kernels(geometry, LIMITS, groups, Some(threads), set).unwrap();
        let decoder = Decoder::load(&mut backend, &config, &Weights::random(&config, DType::Bf16), &shard).unwrap();
        backend.allocate_pages(LIMITS.max_seqs * PAGES_EACH as usize).unwrap();
        Self { backend, decoder }
    }

    fn run(&mut self, step: &Step) -> Outcome {
        self.backend.submit(step, &|backend| self.decoder.forward(backend)).unwrap();
        self.backend.collect().unwrap()
    }

    /// Runs a step that admits the feeds that start at 0. Returns the last sampled row's logits and token.
    fn step(&mut self, feeds: Vec<Feed>) -> Option<(Vec<f32>, Token)> {
        let Sampled::Token(token, _) = self.run(&admitting(feeds)).sampled.pop()? else { panic!("sampling failed") };
        Some((self.backend.logits.rchunks(self.backend.geometry.vocab.len()).next()?.to_vec(), token))
    }

    /// The logits after the prompt and after the token that follows it, each fed alone.
    fn plain_run(&mut self) -> [Vec<f32>; 2] {
        let (first, token) = self.step(vec![prompt(0, 0, PROMPT, true)]).unwrap();
        let next = Feed::new(Slot(0), PROMPT as u32, Input::Given(vec![token]), Sample::Next);
        [first, self.step(vec![next]).unwrap().0]
    }

    /// The same, with the prompt in chunks and other sequences in the batch.
    fn crowded_run(&mut self) -> [Vec<f32>; 2] {
        assert!(self.step(vec![prompt(2, 0, 1, false)]).is_none());
        self.step(vec![prompt(0, 0, 30, true), prompt(2, 1, 36, false), prompt(1, 0, 5, true)]);
        let last = vec![prompt(0, 30, 3, false), prompt(1, 5, 20, true), prompt(2, 37, PROMPT - 37, true)];
        let (first, _) = self.step(last).unwrap();
        let next = Feed::new(Slot(2), PROMPT as u32, Input::LastSampled, Sample::Next);
        [first, self.step(vec![prompt(1, 25, 1, true), next, prompt(0, 33, 9, false)]).unwrap().0]
    }
}

/// A step that admits the feeds that start at 0, as greedy sequences with log-probabilities.
fn admitting(feeds: Vec<Feed>) -> Step {
    let mut step = Step { feeds, ..Step::default() };
    for slot in step.feeds.iter().filter(|feed| feed.start == 0).map(|feed| feed.slot) {
        let params = SamplingParams { temperature: 0.0, logprobs: Some(1), ..SamplingParams::default() };
        let sampling = SequenceSampling { params, stop_tokens: vec![], prompt_len: 0, history: vec![] };
        step.admitted.push(Admission { slot, sampling, adapter: None });
        let page = |index| Page(index * LIMITS.max_seqs as u32 + slot.0);
        step.pages.extend((0..PAGES_EACH).map(|index| PageGrant { slot, index, page: page(index) }));
    }
    step
}

fn token_at(position: usize) -> Token {
    Token((position * position * 7 + 3) as u32 % 401)
}

fn prompt(slot: u32, start: usize, len: usize, sample: bool) -> Feed {
    let tokens = (start..start + len).map(token_at).collect();
    Feed::new(Slot(slot), start as u32, Input::Given(tokens), if sample { Sample::Next } else { Sample::Nothing })
}

/// Each rank's result, in rank order.
fn on_ranks<T: Send>(ranks: usize, run: impl Fn(HostComm) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let ranks: Vec<_> = HostComm::threads(ranks).into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn logits_are_identical_whatever_the_batch_chunks_and_threads() {
    for set in KernelSet::available() {
        for (dtype, ranks) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 3)]) {
            let plain = on_ranks(ranks, |comm| Rank::new(comm, set, dtype, 1).plain_run());
            let crowded = on_ranks(ranks, |comm| Rank::new(comm, set, dtype, 3).crowded_run());
            assert!(plain == crowded, "{set}, {dtype}, {ranks} ranks");
        }
    }
}

#[test]
fn kernel_sets_and_plans_agree_in_f32() {
    let logits = |set, ranks| {
        let shards = on_ranks(ranks, |comm| Rank::new(comm, set, DType::F32, 1).plain_run());
        shards.into_iter().flat_map(|[_, next]| next).collect::<Vec<f32>>()
    };
    let expected = logits(KernelSet::available()[0], 1);
    assert!(expected.iter().any(|logit| logit.abs() > 0.1));
    for (set, ranks) in KernelSet::available().into_iter().flat_map(|set| [(set, 1), (set, 4)]) {
        let actual = logits(set, ranks);
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5), "{set}, {ranks} ranks");
    }
}
