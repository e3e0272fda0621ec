//! One rank: its shard on its device, and how it carries out its leader's commands.

mod command;
mod load;

use std::collections::VecDeque;

pub(super) use self::command::{Command, Reply, Tiles, reporting_stages};
use super::{RuntimeError, activity};
use crate::backend::{self, Backend, Groups, Outcome, Step};
use crate::comm::HostComm;
use crate::model::Decoder;
use crate::model::vision::Encoder;
use crate::scheduler::{Model, Terms};

/// Runs steps on one shard. It holds no policy: all ranks apply the same commands, and reach the same tokens.
pub(super) struct LlmRankRuntime<B: Backend> {
    // Dropped first: its backend can abort device work that freeing anything else would wait for.
    target: Runner<B>,
    /// On a replica's first rank, if a model drafts.
    draft: Option<Runner<B>>,
    encoder: Option<Encoder<B>>,
    pub groups: Groups,
    pub terms: Terms,
    /// The bytes of one tile of an image.
    pub tile_bytes: usize,
    /// What the head of a stage has yet to tell its leader.
    pub replies: VecDeque<Reply>,
    /// The steps on the device, of either model, oldest first.
    flights: VecDeque<Flight>,
    steps: u64,
}

/// A model on its backend.
struct Runner<B: Backend> {
    backend: B,
    decoder: Decoder<B>,
}

struct Flight {
    number: u64,
    model: Model,
    /// Whether the leader expects its outcome from this rank.
    is_reported: bool,
}

impl<B: Backend> LlmRankRuntime<B> {
    /// On all but rank 0: carries out the leader's commands until it stops.
    pub fn follow(&mut self) -> Result<(), RuntimeError> {
        let line = self.groups.all.buffered();
        // Dropping the line waits for its messages, which only a failed world gives up on.
        self.follow_on(&line).inspect_err(|error| _ = line.abort(error))
    }

    fn follow_on(&mut self, line: &HostComm) -> Result<(), RuntimeError> {
        loop {
            let mut command = if self.is_head() { line.recv(0)? } else { Command::Stop };
            self.announce(&mut command)?;
            // The next step could not start before this anyway, so the leader need not ask.
            if self.flights.len() == B::STEPS_IN_FLIGHT && !command.awaits_masks() {
                let _on_device = line.on_device();
                self.finish_oldest()?;
            }
            self.replies.drain(..).try_for_each(|reply| line.send(&reply, 0))?;
            if matches!(command, Command::Stop) {
                return Ok(());
            }
        }
    }

    /// Has the tensor group carry out its head's `command`, which replaces that of the other ranks.
    pub fn announce(&mut self, command: &mut Command) -> Result<(), RuntimeError> {
        if command.is_for_group() {
            self.groups.tensor.broadcast(command, 0)?;
        }
        let all = self.groups.all.clone();
        let _on_device = all.on_device();
        match command {
            Command::Step { number, model, step } => self.submit(*number, *model, step)?,
            Command::Constrain(masks) => self.target.backend.constrain(masks)?,
            Command::Collect(number) => self.finish_up_to(*number)?,
            Command::Encode(pixels) => self.encode(pixels)?,
            Command::WarmUp => {
                std::iter::once(&mut self.target).chain(&mut self.draft).try_for_each(Runner::warm_up)?
            }
            Command::Stop => self.finish_up_to(u64::MAX)?,
        }
        Ok(())
    }

    /// Returns once all ranks have stopped, so that none leaves while another still needs it. *Collective.*
    pub fn leave(&mut self) -> Result<(), RuntimeError> {
        self.target.backend.disconnect();
        Ok(self.groups.all.sync(true)?)
    }

    fn is_head(&self) -> bool {
        self.groups.tensor.rank() == 0
    }

    fn runner(&mut self, model: Model) -> &mut Runner<B> {
        match model {
            Model::Target => &mut self.target,
            Model::Draft => self.draft.as_mut().expect("only a replica's first rank drafts"),
        }
    }

    fn submit(&mut self, number: u64, model: Model, step: &mut Step) -> Result<(), RuntimeError> {
        if self.flights.len() == B::STEPS_IN_FLIGHT {
            self.finish_oldest()?;
        }
        if model == Model::Target {
            self.steps += 1;
            activity::note_steps(self.steps);
        }
        step.masked &= self.groups.samples();
        let reporting = reporting_stages(model, step, self.terms.stages);
        let is_reported = self.is_head() && reporting.contains(&self.groups.pipeline.rank());
        self.runner(model).submit(step)?;
        self.flights.push_back(Flight { number, model, is_reported });
        Ok(())
    }

    fn finish_up_to(&mut self, number: u64) -> Result<(), RuntimeError> {
        while self.flights.front().is_some_and(|flight| flight.number <= number) {
            self.finish_oldest()?;
        }
        Ok(())
    }

    fn finish_oldest(&mut self) -> Result<(), RuntimeError> {
        let Flight { model, is_reported, .. } = self.flights.pop_front().expect("a step is in flight");
        let outcome = self.runner(model).collect()?;
        self.replies.extend(is_reported.then_some(Reply::Outcome(outcome)));
        Ok(())
    }

    /// Encodes this rank's share of the tiles, and gathers all shares at the head.
    fn encode(&mut self, pixels: &[u8]) -> Result<(), RuntimeError> {
        let (group, tiles) = (&self.groups.tensor, Tiles { pixels, tile_bytes: self.tile_bytes });
        let share = |rank| Some(tiles.share(rank, group.n_ranks())).filter(|share| !share.is_empty());
        let encoder = self.encoder.as_mut().expect("images are refused unless the model has an encoder");
        let Some(mut values) = share(group.rank()).map(|share| encoder.encode(share)).transpose()? else {
            return Ok(());
        };
        if group.rank() > 0 {
            return Ok(group.send(&values, 0)?);
        }
        for rank in (1..group.n_ranks()).filter(|&rank| share(rank).is_some()) {
            values.extend(group.recv::<Vec<f32>>(rank)?);
        }
        self.replies.push_back(Reply::Embeddings(values));
        Ok(())
    }
}

impl<B: Backend> Runner<B> {
    fn submit(&mut self, step: &Step) -> backend::Result<()> {
        self.backend.submit(step, &|backend| self.decoder.forward(backend))
    }

    fn collect(&mut self) -> backend::Result<Outcome> {
        let mut outcome = self.backend.collect()?;
        self.decoder.norm_last_point(&mut outcome);
        Ok(outcome)
    }

    fn warm_up(&mut self) -> backend::Result<()> {
        self.backend.warm_up(&|backend| self.decoder.forward(backend))
    }
}
