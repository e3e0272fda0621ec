//! Putting a rank's models on its device, and agreeing on the size of the KV cache.

use std::collections::VecDeque;
use std::sync::Arc;

use indicatif::HumanBytes;

use super::{LlmRankRuntime, Runner};
use crate::backend::{Backend, Groups, Limits};
use crate::comm::RedOp;
use crate::model::vision::{Encoder, encoder_bytes};
use crate::model::{Decoder, ModelConfig, ModelError, Shard};
use crate::runtime::coordinator::Assets;
use crate::runtime::plan::{RankPlan, Setup};
use crate::runtime::{DeviceKind, RuntimeError, activity};
use crate::scheduler::{Capacity, Terms};

/// What a CPU rank's context cache may take by default: that memory is the whole machine's.
const CPU_CACHE_BYTES: usize = 1 << 30;
/// The most tokens that a context cache keeps by default, however small the model.
const MOST_CACHED_TOKENS: usize = 1 << 22;

/// All of a rank but its backend.
type Loaded<B> = (Decoder<B>, Option<Runner<B>>, Option<Encoder<B>>, Terms);

impl<B: Backend> LlmRankRuntime<B> {
    /// Loads the shard, and agrees with all other ranks on the size of the KV cache. *Collective.*
    pub fn load(mut backend: B, groups: Groups, plan: &RankPlan, assets: &Assets) -> Result<Self, RuntimeError> {
        // Dropping a backend may wait for its peers, so they must hear of a failure first.
        let (decoder, draft, encoder, terms) =
            fill(&mut backend, &groups, plan, assets).inspect_err(|error| _ = groups.all.abort(error))?;
        let tile_bytes = assets.model.config().vision.as_ref().map_or(0, |vision| vision.tile_bytes());
        let (target, replies, flights) = (Runner { backend, decoder }, VecDeque::new(), VecDeque::new());
        activity::note_steps(0);
        Ok(Self { target, draft, encoder, groups, terms, tile_bytes, replies, flights, steps: 0 })
    }
}

fn fill<B: Backend>(
    backend: &mut B,
    groups: &Groups,
    plan: &RankPlan,
    assets: &Assets,
) -> Result<Loaded<B>, RuntimeError> {
    let (RankPlan { seat, shard, setup, .. }, dtype) = (plan, plan.setup.dtype);
    let (config, weights) = (assets.model.config(), assets.model.weights(dtype).adapted(&assets.adapters));
    let draft = match assets.draft.as_ref().filter(|_| (seat.stage, seat.shard) == (0, 0)) {
        Some(draft) => Some((draft.config(), draft.weights(dtype), draft_shard(draft.config(), config)?)),
        None => None,
    };

    let mut needed = shard.weight_bytes(config, &weights, dtype)? + encoder_bytes(config, &weights, dtype)?;
    let mut token_bytes = shard.geometry(config, dtype).kv_bytes_per_token();
    if let Some((config, weights, shard)) = &draft {
        needed += shard.weight_bytes(config, weights, dtype)?;
        token_bytes += shard.geometry(config, dtype).kv_bytes_per_token();
    }
    let spare = backend.spare_memory()?;
    if needed > spare {
        return Err(RuntimeError::OutOfMemory(format!(
            "the model is too large for memory: a rank needs {} for its weights in {dtype} and has {}; \
             spread it over more devices, or use a smaller model",
            HumanBytes(needed),
            HumanBytes(spare)
        )));
    }

    let decoder = Decoder::load(backend, config, &weights, shard)?;
    let encoder = Encoder::load(backend, config, &weights, dtype)?;
    let load_draft = |(config, weights, shard): (_, Arc<_>, Shard)| {
        // Rope is computed for any position, so past its own context a draft model only guesses worse.
        let mut backend = backend.sibling(shard.geometry(config, dtype), setup.limits)?;
        Ok::<_, RuntimeError>(Runner { decoder: Decoder::load(&mut backend, config, &weights, &shard)?, backend })
    };
    let mut draft = draft.map(load_draft).transpose()?;

    let mut pages = offer_pages(setup, backend.spare_memory()?, token_bytes, B::PAGE_TOKENS);
    groups.all.all_reduce(&mut pages, RedOp::Min)?;
    let [pages, cached_pages] = pages.map(|pages| pages as usize);
    let capacity = Capacity { pages, page_tokens: B::PAGE_TOKENS, cached_pages };
    let limits = fit(setup, pages * B::PAGE_TOKENS)?;
    if groups.all.rank() == 0 {
        warn_of_short_contexts(limits, setup, assets);
    }
    backend.allocate_pages(pages)?;
    draft.iter_mut().try_for_each(|draft| draft.backend.allocate_pages(pages))?;
    tracing::info!("loaded {shard:?} as {seat:?} in {dtype}: {} of weights, {capacity:?}", HumanBytes(needed));
    let [_, stages, _] = plan.plan.sizes();
    Ok((decoder, draft, encoder, Terms { limits, capacity, stages, steps_in_flight: stages.max(B::STEPS_IN_FLIGHT) }))
}

/// All of a draft model, but for padding that the target lacks, which it must never guess.
fn draft_shard(draft: &ModelConfig, target: &ModelConfig) -> Result<Shard, ModelError> {
    Ok(Shard { vocab: 0..draft.vocab.min(target.vocab), ..Shard::new(draft, 0, 1)? })
}

/// The pages that this rank can hold and has a use for, and how many of them may be kept for later requests.
fn offer_pages(setup: &Setup, spare: u64, token_bytes: usize, page_tokens: usize) -> [u64; 2] {
    let by_default = match setup.device() {
        DeviceKind::Cpu => MOST_CACHED_TOKENS.min(CPU_CACHE_BYTES / token_bytes),
        DeviceKind::Cuda => MOST_CACHED_TOKENS,
    };
    let cached = (setup.cached_tokens.unwrap_or(by_default) / page_tokens) as u64;
    let running = (setup.limits.max_seqs * setup.limits.max_len.div_ceil(page_tokens)) as u64;
    let wanted = (running + cached).min(setup.kv_tokens.div_ceil(page_tokens) as u64);
    let pages = (spare / (token_bytes * page_tokens) as u64).min(wanted);
    [pages, cached.min(pages)]
}

/// The limits that were asked for, given a KV cache of `tokens`.
fn fit(setup: &Setup, tokens: usize) -> Result<Limits, RuntimeError> {
    let wanted = setup.limits.max_len;
    if tokens < wanted && (!setup.flexible_len || tokens == 0) {
        return Err(RuntimeError::OutOfMemory(format!(
            "after the weights, memory holds a KV cache of {tokens} tokens, and one sequence may need {wanted}; \
             lower --max-model-len, or spread the model over more devices"
        )));
    }
    Ok(Limits { max_len: tokens.min(wanted), ..setup.limits })
}

fn warn_of_short_contexts(Limits { max_len, .. }: Limits, setup: &Setup, assets: &Assets) {
    if max_len < setup.limits.max_len {
        tracing::warn!("memory limits sequences to {max_len} of the model's {} tokens", setup.limits.max_len);
    }
    if let Some(context) = assets.draft.as_ref().map(|draft| draft.config().context_len).filter(|&len| len < max_len) {
        tracing::warn!("the draft model's context is {context} tokens, so longer sequences will gain little from it");
    }
}
