//! How rank 0 drives the replicas. A leader speaks to the *head* of each stage, the first rank of its tensor group.
//!
//! No send waits, so a busy stage holds up neither the leader nor another stage, and no size of message can deadlock.
//! What is on its way is bounded by the steps in flight.

use std::collections::VecDeque;
use std::ops::Range;

use super::threads::first_failure;
use crate::backend::{Backend, Outcome, Step};
use crate::comm::HostComm;
use crate::runtime::desk::Desk;
use crate::runtime::leader::lead;
use crate::runtime::rank::{Command, LlmRankRuntime, Reply, Tiles, reporting_stages};
use crate::runtime::replica::Replica;
use crate::runtime::{ParallelPlan, RuntimeError};
use crate::sampling::Mask;
use crate::scheduler::{Model, Terms};

/// Runs each replica's leader until its queue closes: the first on this thread, which is rank 0's, and each other on a
/// thread of its own.
pub(super) fn lead_all<B: Backend>(
    rank: &mut LlmRankRuntime<B>,
    plan: &ParallelPlan,
    desks: Vec<Desk>,
) -> Result<(), RuntimeError> {
    let (all, terms, tile_bytes) = (rank.groups.all.clone(), rank.terms, rank.tile_bytes);
    let run = |replica, own: Option<&mut LlmRankRuntime<B>>, desk| {
        let line = if own.is_some() { all.buffered() } else { all.aside().buffered() };
        let heads = (0..terms.stages).map(|stage| (plan.tensor_group(replica, stage)[0], VecDeque::new())).collect();
        let mut driver = Driver { own, line, heads, terms, tile_bytes, flights: VecDeque::new(), submitted: 0 };
        lead(&mut driver, desk).inspect_err(|error| _ = all.abort(error))
    };
    std::thread::scope(|scope| {
        let mut desks = desks.into_iter().enumerate();
        let (_, first) = desks.next().expect("a plan has a replica");
        let start = |(replica, desk)| {
            let thread = std::thread::Builder::new().name(format!("leader-{replica}"));
            let thread = thread.spawn_scoped(scope, move || run(replica, None, desk));
            thread.map_err(|_| RuntimeError::Thread(0)).inspect_err(|error| _ = all.abort(error))
        };
        let others: Vec<_> = desks.map(start).collect();
        let ended = run(0, Some(rank), first);
        // The other leaders may still have a step to collect.
        let _waiting = all.busy();
        let others = others.into_iter().map(|thread| thread?.join().unwrap_or(Err(RuntimeError::Thread(0))));
        first_failure(std::iter::once(ended).chain(others))
    })
}

/// One replica, as its leader sees it.
struct Driver<'a, B: Backend> {
    /// The head of the first stage, if that is this thread's rank.
    own: Option<&'a mut LlmRankRuntime<B>>,
    /// All ranks.
    line: HostComm,
    /// Each stage's head, and the outcomes that came from it ahead of an encoder's answer.
    heads: Vec<(usize, VecDeque<Outcome>)>,
    terms: Terms,
    tile_bytes: usize,
    /// The stages that will report on each step in flight, oldest first.
    flights: VecDeque<Range<usize>>,
    submitted: u64,
}

impl<B: Backend> Driver<'_, B> {
    /// Gives `command` to these stages. This thread's own comes last, as it may take long.
    fn order(&mut self, stages: Range<usize>, mut command: Command) -> Result<(), RuntimeError> {
        for stage in stages.clone().filter(|&stage| stage > 0 || self.own.is_none()) {
            self.line.send(&command, self.heads[stage].0)?;
        }
        self.own.as_mut().filter(|_| stages.contains(&0)).map_or(Ok(()), |own| own.announce(&mut command))
    }

    /// The next thing that a stage has to say.
    fn reply(&mut self, stage: usize) -> Result<Reply, RuntimeError> {
        match self.own.as_mut().filter(|_| stage == 0) {
            Some(own) => Ok(own.replies.pop_front().expect("a rank answers before it returns")),
            None => Ok(self.line.recv(self.heads[stage].0)?),
        }
    }

    fn outcome(&mut self, stage: usize) -> Result<Outcome, RuntimeError> {
        match self.heads[stage].1.pop_front().map_or_else(|| self.reply(stage), |early| Ok(Reply::Outcome(early)))? {
            Reply::Outcome(outcome) => Ok(outcome),
            Reply::Embeddings(_) => unreachable!("embeddings are awaited as soon as they are asked for"),
        }
    }

    fn embeddings(&mut self, stage: usize) -> Result<Vec<f32>, RuntimeError> {
        loop {
            match self.reply(stage)? {
                Reply::Outcome(early) => self.heads[stage].1.push_back(early),
                Reply::Embeddings(values) => return Ok(values),
            }
        }
    }
}

impl<B: Backend> Replica for Driver<'_, B> {
    fn terms(&self) -> Terms {
        self.terms
    }

    fn comm(&self) -> &HostComm {
        &self.line
    }

    fn submit(&mut self, model: Model, step: Step) -> Result<(), RuntimeError> {
        let stages = self.terms.stages;
        self.flights.push_back(reporting_stages(model, &step, stages));
        self.submitted += 1;
        let command = Command::Step { number: self.submitted, model, step };
        self.order(if model == Model::Draft { 0..1 } else { 0..stages }, command)
    }

    fn constrain(&mut self, masks: Vec<Mask>) -> Result<(), RuntimeError> {
        self.order(self.terms.stages - 1..self.terms.stages, Command::Constrain(masks))
    }

    fn collect(&mut self) -> Result<Outcome, RuntimeError> {
        let stages = self.flights.pop_front().expect("a step is submitted before it is collected");
        // Another rank whose device does not run ahead reports without being asked.
        let asked = if B::STEPS_IN_FLIGHT > 1 { stages.end } else { usize::from(self.own.is_some()) };
        self.order(stages.start..asked, Command::Collect(self.submitted - self.flights.len() as u64))?;
        let mut whole = Outcome::default();
        for stage in stages {
            let Outcome { sampled, observations } = self.outcome(stage)?;
            whole.sampled = sampled;
            whole.observations.extend(observations);
        }
        Ok(whole)
    }

    fn encode(&mut self, pixels: &[u8]) -> Result<Vec<f32>, RuntimeError> {
        let (stages, tiles) = (self.terms.stages, Tiles { pixels, tile_bytes: self.tile_bytes });
        let busy: Vec<_> = (0..stages).filter(|&stage| !tiles.share(stage, stages).is_empty()).collect();
        for &stage in busy.iter().rev() {
            self.order(stage..stage + 1, Command::Encode(tiles.share(stage, stages).into()))?;
        }
        Ok(busy.into_iter().map(|stage| self.embeddings(stage)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn warm_up(&mut self) -> Result<(), RuntimeError> {
        self.order(0..self.terms.stages, Command::WarmUp)
    }

    fn stop(&mut self) -> Result<(), RuntimeError> {
        while !self.flights.is_empty() {
            self.collect()?;
        }
        self.order(0..self.terms.stages, Command::Stop)
    }
}
