//! One rank: its shard on its device, and the commands that the leader broadcasts to it.

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::plan::RankPlan;
use super::replica::Replica;
use super::{ModelArtifacts, RuntimeError, activity};
use crate::backend::{Backend, Limits, Outcome, Step};
use crate::comm::{HostComm, RedOp};
use crate::model::Decoder;
use crate::sampling::Mask;
use crate::scheduler::{Capacity, Model, Terms};

/// What the leader tells every rank, itself included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Step(Step),
    Constrain(Vec<Mask>),
    WarmUp,
    Stop,
}

/// Runs steps on one shard. It holds no policy: all ranks apply the same commands, and reach the same tokens.
pub(super) struct LlmRankRuntime<B: Backend> {
    // Dropped before the weights: it can abort device work that freeing them would wait for.
    backend: B,
    decoder: Decoder<B>,
    pub comm: HostComm,
    pub limits: Limits,
    pub capacity: Capacity,
    in_flight: usize,
    steps: u64,
}

impl<B: Backend> LlmRankRuntime<B> {
    /// Loads the shard, and agrees with the other ranks on the size of the KV cache. *Collective.*
    pub fn load(mut backend: B, plan: &RankPlan, artifacts: &ModelArtifacts) -> Result<Self, RuntimeError> {
        // Dropping a backend may wait for its peers, so they must hear of a failure first.
        let (decoder, limits, capacity) =
            Self::fill(&mut backend, plan, artifacts).inspect_err(|error| _ = plan.comm.abort(error))?;
        Ok(Self { backend, decoder, comm: plan.comm.clone(), limits, capacity, in_flight: 0, steps: 0 })
    }

    fn fill(
        backend: &mut B,
        plan: &RankPlan,
        artifacts: &ModelArtifacts,
    ) -> Result<(Decoder<B>, Limits, Capacity), RuntimeError> {
        let RankPlan { comm, shard, dtype, .. } = plan;
        activity::note_placement(plan.placement);
        let (config, weights) = (artifacts.config(), artifacts.weights(*dtype));
        let (needed, spare) = (shard.weight_bytes(config, &weights, *dtype)?, backend.spare_memory()?);
        if needed > spare {
            return Err(RuntimeError::OutOfMemory(format!(
                "the model is too large for memory: a rank needs {} for its weights in {dtype} and has {}; \
                 spread it over more devices, or use a smaller model",
                HumanBytes(needed),
                HumanBytes(spare)
            )));
        }
        let decoder = Decoder::load(backend, config, &weights, shard)?;

        let page_bytes = shard.geometry(config, *dtype).kv_bytes_per_token() * B::PAGE_TOKENS;
        let useful = plan.limits.max_seqs * plan.limits.max_len.div_ceil(B::PAGE_TOKENS);
        let mut pages = [(backend.spare_memory()? / page_bytes as u64).min(useful as u64)];
        comm.all_reduce(&mut pages, RedOp::Min)?;
        let capacity =
            Capacity { pages: pages[0] as usize, page_tokens: B::PAGE_TOKENS, cached_pages: pages[0] as usize };
        let limits = fit(plan, capacity.pages * capacity.page_tokens)?;
        backend.allocate_pages(capacity.pages)?;
        tracing::info!("loaded {shard:?} in {dtype}: {} of weights, {capacity:?}", HumanBytes(needed));
        activity::note_steps(0);
        Ok((decoder, limits, capacity))
    }

    /// On the leader: has every rank carry out `command`.
    pub fn announce(&mut self, mut command: Command) -> Result<(), RuntimeError> {
        self.comm.broadcast(&mut command, 0)?;
        self.execute(&command)
    }

    /// On the other ranks: carries out the leader's commands until it stops.
    pub fn follow(&mut self) -> Result<(), RuntimeError> {
        loop {
            let mut command = Command::Stop;
            self.comm.broadcast(&mut command, 0)?;
            self.execute(&command)?;
            match command {
                Command::Stop => return Ok(()),
                Command::Step(Step { masked: true, .. }) => {}
                _ if self.is_full() => drop(self.collect()?),
                _ => {}
            }
        }
    }

    /// Whether a step must be collected before another is submitted.
    pub fn is_full(&self) -> bool {
        self.in_flight == B::STEPS_IN_FLIGHT
    }

    fn execute(&mut self, command: &Command) -> Result<(), RuntimeError> {
        let forward = |backend: &mut B| self.decoder.forward(backend);
        match command {
            Command::Step(step) => {
                self.steps += 1;
                activity::note_steps(self.steps);
                self.backend.submit(step, &forward)?;
                self.in_flight += 1;
            }
            Command::Constrain(masks) => self.backend.constrain(masks)?,
            Command::WarmUp => self.backend.warm_up(&forward)?,
            Command::Stop => {
                while self.in_flight > 0 {
                    self.collect()?;
                }
                // No rank leaves while another still needs it.
                self.comm.sync(true)?;
            }
        }
        Ok(())
    }
}

impl<B: Backend> Replica for LlmRankRuntime<B> {
    fn terms(&self) -> Terms {
        Terms { limits: self.limits, capacity: self.capacity, stages: 1, steps_in_flight: B::STEPS_IN_FLIGHT }
    }
    fn comm(&self) -> &HostComm {
        &self.comm
    }
    fn submit(&mut self, _: Model, step: Step) -> Result<(), RuntimeError> {
        self.announce(Command::Step(step))
    }
    fn constrain(&mut self, masks: Vec<Mask>) -> Result<(), RuntimeError> {
        self.announce(Command::Constrain(masks))
    }
    fn collect(&mut self) -> Result<Outcome, RuntimeError> {
        self.in_flight -= 1;
        Ok(self.backend.collect()?)
    }
    fn encode(&mut self, _: &[u8]) -> Result<Vec<f32>, RuntimeError> {
        todo!()
    }
    fn warm_up(&mut self) -> Result<(), RuntimeError> {
        self.announce(Command::WarmUp)
    }
    fn stop(&mut self) -> Result<(), RuntimeError> {
        self.announce(Command::Stop)
    }
}

/// The plan's limits, for a KV cache of `tokens`.
fn fit(plan: &RankPlan, tokens: usize) -> Result<Limits, RuntimeError> {
    let wanted = plan.limits.max_len;
    if tokens >= wanted {
        return Ok(plan.limits);
    }
    if !plan.flexible_len || tokens == 0 {
        return Err(RuntimeError::OutOfMemory(format!(
            "after the weights, memory holds a KV cache of {tokens} tokens, and one sequence may need {wanted}; \
             lower --max-model-len, or spread the model over more devices"
        )));
    }
    if plan.comm.rank() == 0 {
        tracing::warn!("memory limits sequences to {tokens} of the model's {wanted} tokens");
    }
    Ok(Limits { max_len: tokens, ..plan.limits })
}
