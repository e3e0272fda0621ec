//! A decoder's steps, from their submission to their outcomes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rankwise_kernels::cuda::{Buffer, DevicePtr, Event, Pinned, Stream};

use super::batch::Batch;
use super::collectives::StageLink;
use super::graphs::{Graphs, Launches};
use super::pass::Pass;
use super::waiter::Waiter;
use super::{
    CudaLinear, CudaResources, DeviceCollectives, DeviceSampler, Messages, STEPS_IN_FLIGHT, SamplerPlan, group,
};
use crate::backend::{Embedded, Geometry, Groups, Input, Limits, Norm, Observation, Outcome, Result, Sample, Step};
use crate::sampling::{Mask, Pick};
use crate::{Adapter, Slot};

/// What one step holds from its submission until it is collected.
struct Flight {
    index: usize,
    words: Pinned<u32>,
    done: Event,
    /// Its entries among the sampler's outcomes.
    outcomes: Range<usize>,
    observations: Vec<Observation>,
}

/// A feed that observes.
struct Observer {
    slot: Slot,
    rows: Range<usize>,
    points: Vec<u32>,
}

/// One rank's decoder on one stream.
pub(super) struct Steps {
    // Fields drop in order. In a panic, the communicators tell the peers. Graphs hold the collectives' resources,
    // and freeing memory waits for any kernel that only the collectives can abort.
    groups: Groups,
    pub graphs: Graphs,
    pub collectives: Box<dyn DeviceCollectives + Send>,
    stages: Box<dyn StageLink + Send>,
    pub pass: Pass,
    /// Only the last stage has one.
    sampler: Option<DeviceSampler>,
    /// The first `submitted` are in flight, oldest first.
    flights: VecDeque<Flight>,
    submitted: usize,
    /// Each slot's adapter.
    adapters: Vec<Option<Adapter>>,
    /// What the forward pass of the current step exchanges with the host. Rows are those of the step.
    embedded: Vec<Embedded>,
    observers: Vec<Observer>,
    /// The picks of a step that waits for its masks, by row of logits.
    unmasked: Option<Vec<Option<(usize, Pick)>>>,
    stream: Arc<Stream>,
}

impl Steps {
    /// *Collective over the job.*
    pub fn new(
        stream: &Arc<Stream>,
        geometry: Geometry,
        limits: Limits,
        groups: Groups,
        resources: &CudaResources,
    ) -> Result<Self> {
        let device = stream.device();
        let messages = Messages { hidden: geometry.hidden, dtype: geometry.dtype, most_rows: limits.max_step_tokens };
        let sampler = groups.samples().then(|| {
            DeviceSampler::new(
                stream,
                geometry.vocab.clone(),
                groups.tensor.n_ranks(),
                limits.max_seqs,
                limits.max_picks,
            )
        });
        let sampler = sampler.transpose()?;
        let pass = Pass::new(stream, geometry, limits, groups.samples())?;
        let flights = (0..STEPS_IN_FLIGHT).map(|index| -> Result<_> {
            let (words, done) = (Pinned::zeroed(device, pass.words.len())?, Event::new(device)?);
            Ok(Flight { index, words, done, outcomes: 0..0, observations: Vec::new() })
        });
        let flights = flights.collect::<Result<_>>()?;
        let (collectives, stages) = group::connect(&groups, stream, messages, resources)?;
        Ok(Self {
            graphs: Graphs::default(),
            flights,
            submitted: 0,
            collectives,
            stages,
            pass,
            sampler,
            adapters: vec![None; limits.max_seqs],
            embedded: Vec::new(),
            observers: Vec::new(),
            unmasked: None,
            stream: stream.clone(),
            groups,
        })
    }

    fn can_capture(&self) -> bool {
        self.collectives.can_capture() && self.stages.can_capture()
    }

    /// The steps whose graphs are worth having before the first request.
    pub fn usual_launches(&self) -> Vec<Launches> {
        let (layout, plan) = (&self.pass.layout, self.sampler.as_ref().map(|_| SamplerPlan::default()));
        let mut all = Vec::new();
        for sequences in (1..=layout.limits.max_seqs).filter(|_| self.can_capture()) {
            let mut launches = Launches { shape: layout.decode_shape(sequences), plan };
            all.push(launches);
            launches.shape.adapted = true;
            all.extend(self.pass.has_adapters().then_some(launches));
        }
        all
    }

    /// Applies a step's changes and queues its words. Returns its launches, and whether they are to be a graph.
    pub fn begin(&mut self, step: &Step, waiter: &Waiter) -> Result<(Launches, bool)> {
        self.groups.tensor.check()?;
        let is_staged = self.groups.pipeline.n_ranks() > 1;
        assert!(self.unmasked.is_none(), "the last step still waits for its masks");
        assert!(!is_staged || step.feeds.iter().all(|feed| feed.input != Input::LastSampled));
        self.load_kernels(step, waiter)?;
        self.apply_changes(step)?;

        let flight = &mut self.flights[self.submitted];
        let outcomes = self.sampler.as_ref().map(|sampler| sampler.outcomes(flight.index, step.picks().count()));
        flight.outcomes = outcomes.unwrap_or(0..0);
        let mut batch = self.pass.layout.encode(step, flight.outcomes.start);
        batch.shape.adapted = step.feeds.iter().any(|feed| self.adapters[feed.slot.index()].is_some());
        flight.words[..batch.words.len()].copy_from_slice(&batch.words);
        self.pass.words.write(&self.stream, 0, &flight.words[..batch.words.len()])?;
        self.pass.write_adapters(&self.stream, &batch, &self.adapters)?;
        let involves_host = self.note_host_rows(step, &batch);
        if !self.embedded.is_empty() {
            waiter.drain(&self.stream)?;
        }

        let mut launches = Launches { shape: batch.shape, plan: None };
        if step.masked {
            self.unmasked = Some(batch.picks);
        } else if let Some(sampler) = &mut self.sampler {
            launches.plan = Some(sampler.prepare(&self.stream, &batch.picks, &[])?);
        }
        // NCCL needs all ranks to agree on whether a call is in a graph, and only the last stage knows the plan.
        let agreed = Launches { plan: launches.plan.filter(|_| !is_staged), ..launches };
        Ok((launches, self.can_capture() && !involves_host && self.graphs.suits(agreed)))
    }

    /// Loads the kernels that `step` is the first to need.
    fn load_kernels(&mut self, step: &Step, waiter: &Waiter) -> Result<()> {
        let tries = step.feeds.iter().any(|feed| matches!(feed.sample, Sample::Trials(_))) || !step.accepted.is_empty();
        let picks = tries || step.masked || step.feeds.iter().any(|feed| !feed.scored.is_empty());
        let needs_trees = tries && !self.pass.has_trees();
        let sampler = self.sampler.as_mut().filter(|sampler| picks && !sampler.has_picks());
        if !needs_trees && sampler.is_none() {
            return Ok(());
        }
        waiter.drain(&self.stream)?;
        let busy = self.groups.all.busy();
        if needs_trees {
            self.pass.load_trees(&self.stream)?;
        }
        sampler.map_or(Ok(()), |sampler| sampler.load_picks(&self.stream))?;
        drop(busy);
        // Loading waits for the device, which must not be running a peer's kernel that waits for this rank.
        Ok(self.groups.tensor.sync(true)?)
    }

    fn apply_changes(&mut self, step: &Step) -> Result<()> {
        self.pass.move_keys(&self.stream, &step.accepted)?;
        if let Some(sampler) = &self.sampler {
            sampler.accept(&self.stream, step.accepted.iter().map(|it| (it.slot, &it.tokens[..])))?;
        }
        for admission in &step.admitted {
            self.adapters[admission.slot.index()] = admission.adapter;
            if let Some(sampler) = &mut self.sampler {
                sampler.admit(&self.stream, admission.slot, &admission.sampling)?;
            }
        }
        Ok(())
    }

    /// Notes the rows that come from the host or go to it, and returns whether any rank has some.
    fn note_host_rows(&mut self, step: &Step, batch: &Batch) -> bool {
        self.embedded.clear();
        self.observers.clear();
        for (feed, &first) in step.feeds.iter().zip(&batch.first_rows).filter(|_| self.groups.tensor.rank() == 0) {
            if self.groups.pipeline.rank() == 0 {
                let placed = |rows: &Embedded| Embedded { row: first as u32 + rows.row, values: rows.values.clone() };
                self.embedded.extend(feed.embedded.iter().map(placed));
            }
            if !feed.observed.is_empty() {
                let rows = first..first + feed.input_len();
                self.observers.push(Observer { slot: feed.slot, rows, points: feed.observed.clone() });
            }
        }
        step.feeds.iter().any(|feed| !feed.embedded.is_empty() || !feed.observed.is_empty())
    }

    /// Queues the sampling of the current step.
    pub fn sample(&self, plan: Option<SamplerPlan>) -> Result<()> {
        let (Some(sampler), Some(plan)) = (&self.sampler, plan) else { return Ok(()) };
        let (rows, count, logits) = (self.pass.arrays().samples, self.pass.shape.samples, self.pass.logits.ptr());
        let stride = Pass::logits_stride(&self.pass.geometry);
        // SAFETY: the pass has a row of logits for each sample, and lives as long as the sampler.
        unsafe { sampler.enqueue(&self.stream, plan, rows, count, logits, stride, &*self.collectives) }
    }

    /// Puts the current step in flight, unless it waits for masks.
    pub fn end(&mut self) -> Result<()> {
        self.embedded.clear();
        self.observers.clear();
        if self.unmasked.is_none() {
            self.flights[self.submitted].done.record(&self.stream)?;
            self.submitted += 1;
        }
        Ok(())
    }

    pub fn constrain(&mut self, masks: &[Mask]) -> Result<()> {
        let picks = self.unmasked.take().expect("no step waits for masks");
        let plan = self.sampler.as_mut().map(|sampler| sampler.prepare(&self.stream, &picks, masks)).transpose()?;
        self.sample(plan.map(SamplerPlan::after_copy))?;
        self.end()
    }

    pub fn collect(&mut self, waiter: &Waiter) -> Result<Outcome> {
        assert!(self.submitted > 0, "no step is in flight");
        waiter.wait(&self.flights[0].done)?;
        let flight = &mut self.flights[0];
        let sampled = self.sampler.iter().flat_map(|sampler| flight.outcomes.clone().map(|at| sampler.outcome(at)));
        let outcome = Outcome { sampled: sampled.collect(), observations: std::mem::take(&mut flight.observations) };
        self.flights.rotate_left(1);
        self.submitted -= 1;
        Ok(outcome)
    }

    pub fn embed(&mut self, table: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        let last_tokens = self.sampler.as_ref().map_or(DevicePtr::NULL, DeviceSampler::last_tokens);
        self.pass.begin(&self.stream, Some(table), last_tokens)?;
        // These rows are zeros on the other ranks, so the sum spreads them.
        for Embedded { row, values } in &self.embedded {
            self.pass.residual.write(&self.stream, *row as usize * self.pass.geometry.hidden, values)?;
        }
        // Not dependent: later kernels read the page tables and rotations before they wait.
        self.pass.reduce_and_norm(&self.stream, &*self.collectives, norm, false)
    }

    pub fn receive(&mut self, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.pass.begin(&self.stream, None, DevicePtr::NULL)?;
        // SAFETY: the residual has a row for each token.
        unsafe { self.stages.receive(&self.stream, self.pass.residual.ptr(), self.residual_len()) }?;
        self.pass.norm(&self.stream, norm, false)
    }

    pub fn send(&self) -> Result<()> {
        // SAFETY: the residual has a row for each token.
        unsafe { self.stages.send(&self.stream, self.pass.residual.ptr(), self.residual_len()) }
    }

    fn residual_len(&self) -> usize {
        self.pass.shape.tokens * self.pass.geometry.hidden
    }

    pub fn observe(&mut self, point: u32, waiter: &Waiter) -> Result<()> {
        let hidden = self.pass.geometry.hidden;
        for Observer { slot, rows, .. } in self.observers.iter().filter(|it| it.points.contains(&point)) {
            waiter.drain(&self.stream)?;
            let values = self.pass.residual.read(&self.stream, rows.start * hidden, rows.len() * hidden)?;
            self.flights[self.submitted].observations.push(Observation { slot: *slot, point, values });
        }
        Ok(())
    }
}
