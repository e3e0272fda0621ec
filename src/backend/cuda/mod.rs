//! The CUDA backend: one stream, with short steps replayed from graphs while the host prepares the next.

mod batch;
mod collectives;
mod group;
mod nccl;
mod pass;
mod sampler;
mod upload;

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rankwise_kernels::cuda::{Buffer, Device, Event, Graph, Pinned, Stream};
use rankwise_kernels::decoder::PAGE_TOKENS;

use self::batch::Shape;
pub use self::collectives::{DeviceCollectives, HostStaged};
use self::group::MemoryShare;
pub use self::nccl::has_nccl;
pub use self::pass::CudaLinear;
use self::pass::Pass;
pub use self::sampler::{DeviceSampler, SampleRow, SamplerPlan};
use self::upload::Uploader;
use super::{
    Attention, Backend, BackendError, Forward, Geometry, Groups, Limits, LinearWeights, Norm, Outcome, Result, Sample,
    Step,
};
use crate::comm::HostComm;

/// The device runs one step while the next waits in its stream.
const STEPS_IN_FLIGHT: usize = 2;

/// A step with more tokens than this takes the device longer to run than the host to launch.
const GRAPH_TOKENS: usize = 512;
/// The most shapes of steps with prompt tokens to remember.
const MOST_PREFILL_SHAPES: usize = 256;

/// What one step holds from its submission until it is collected.
struct Flight {
    words: Pinned<u32>,
    done: Event,
    /// Its entries among the sampler's outcomes.
    outcomes: Range<usize>,
}

/// One rank's GPU.
pub struct CudaBackend {
    // Fields drop in order. In a panic, the communicator tells the peers. Graphs hold the collectives' resources,
    // and freeing memory waits for any kernel that only the collectives can abort.
    comm: HostComm,
    graphs: HashMap<(Shape, SamplerPlan), Graph>,
    /// Short steps with prompt tokens that have run. Capturing pays only for a shape that recurs.
    seen: HashSet<(Shape, SamplerPlan)>,
    collectives: Box<dyn DeviceCollectives + Send>,
    pass: Pass,
    sampler: DeviceSampler,
    /// The first `submitted` are in flight, oldest first.
    flights: VecDeque<Flight>,
    submitted: usize,
    /// Present until the weights are loaded.
    uploader: Option<Uploader>,
    memory: MemoryShare,
    stream: Arc<Stream>,
}

impl CudaBackend {
    /// Opens GPU `ordinal` for a shard, on this thread, taking at most `utilization` of its memory. *Collective.*
    pub fn new(geometry: Geometry, limits: Limits, groups: Groups, ordinal: usize, utilization: f64) -> Result<Self> {
        let comm = groups.tensor;
        let device = Device::open(ordinal)?;
        tracing::info!("GPU {ordinal}: {}", device.name()?);
        let memory = MemoryShare::new(&comm, &device, utilization)?;
        let stream = Stream::new(&device)?;
        let sampler = DeviceSampler::new(&stream, geometry.vocab.clone(), comm.n_ranks(), limits.max_seqs)?;
        let pass = Pass::new(&stream, geometry, limits)?;
        let flights = (0..STEPS_IN_FLIGHT).map(|index| -> Result<_> {
            let first = index * limits.max_seqs;
            Ok(Flight {
                words: Pinned::zeroed(&device, pass.words.len())?,
                done: Event::new(&device)?,
                outcomes: first..first,
            })
        });
        Ok(Self {
            graphs: HashMap::new(),
            seen: HashSet::new(),
            flights: flights.collect::<Result<_>>()?,
            submitted: 0,
            uploader: None,
            collectives: group::connect(&comm, &stream, limits.max_step_tokens * pass.geometry.hidden)?,
            pass,
            sampler,
            memory,
            stream: Arc::new(stream),
            comm,
        })
    }

    /// Queues the forward pass and the sampling of a step whose words are on the device.
    fn launch(&mut self, shape: Shape, plan: SamplerPlan, forward: &Forward<'_, Self>) -> Result<()> {
        self.pass.shape = shape;
        forward(self)?;
        if shape.samples == 0 {
            return Ok(());
        }
        let (rows, logits) = (self.pass.arrays().samples, self.pass.logits.ptr());
        let stride = Pass::logits_stride(&self.pass.geometry);
        // SAFETY: the pass has a row of logits for each sample, and lives as long as the sampler.
        unsafe { self.sampler.enqueue(&self.stream, plan, rows, shape.samples, logits, stride, &*self.collectives) }
    }

    fn recurs(&mut self, shape: Shape, plan: SamplerPlan) -> bool {
        let recurs = self.seen.contains(&(shape, plan));
        if shape.tokens <= GRAPH_TOKENS && self.seen.len() < MOST_PREFILL_SHAPES {
            self.seen.insert((shape, plan));
        }
        recurs
    }

    fn capture(&mut self, shape: Shape, plan: SamplerPlan, forward: &Forward<'_, Self>) -> Result<()> {
        if !self.graphs.contains_key(&(shape, plan)) {
            let graph = Arc::clone(&self.stream).capture(|| self.launch(shape, plan, forward))?;
            self.graphs.insert((shape, plan), graph);
        }
        Ok(())
    }
}

impl Backend for CudaBackend {
    type Linear = CudaLinear;
    type Vector = Buffer<f32>;

    const PAGE_TOKENS: usize = PAGE_TOKENS;
    const STEPS_IN_FLIGHT: usize = STEPS_IN_FLIGHT;

    fn sibling(&self, _: Geometry, _: Limits) -> Result<Self> {
        todo!()
    }
    fn constrain(&mut self, _: &[crate::sampling::Mask]) -> Result<()> {
        todo!()
    }
    fn encode(&mut self, _: &super::Patches<'_>, _: &Forward<'_, Self>) -> Result<Vec<f32>> {
        todo!()
    }
    fn receive(&mut self, _: &Norm<Buffer<f32>>) -> Result<()> {
        todo!()
    }
    fn embed_patches(&mut self, _: &CudaLinear, _: &Buffer<f32>, _: &Norm<Buffer<f32>>) -> Result<()> {
        todo!()
    }
    fn observe(&mut self, _: u32) -> Result<()> {
        Ok(())
    }
    fn send(&mut self) -> Result<()> {
        todo!()
    }
    fn project_features(&mut self, _: &CudaLinear) -> Result<()> {
        todo!()
    }

    fn spare_memory(&mut self) -> Result<u64> {
        self.memory.spare(&self.comm, self.stream.device())
    }

    fn load_linear(&mut self, weights: &LinearWeights<'_>) -> Result<CudaLinear> {
        let uploader = match &mut self.uploader {
            Some(uploader) => uploader,
            none => none.insert(Uploader::new(&self.stream, self.pass.geometry.dtype)?),
        };
        Ok(CudaLinear { matrix: uploader.upload(&self.stream, weights)?, activation: weights.activation })
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Buffer<f32>> {
        Ok(Buffer::from_slice(&self.stream, values)?)
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.stream.synchronize()?;
        self.uploader = None;
        let geometry = &self.pass.geometry;
        let values = pages * PAGE_TOKENS * 2 * geometry.kv_heads() * geometry.head_dim;
        let layers = (0..geometry.layers).map(|_| Ok(Buffer::uninitialized(self.stream.device(), values)?));
        self.pass.cache = layers.collect::<Result<_>>()?;
        Ok(())
    }

    fn warm_up(&mut self, forward: &Forward<'_, Self>) -> Result<()> {
        if self.collectives.can_capture() {
            for sequences in 1..=self.pass.layout.limits.max_seqs {
                self.capture(self.pass.layout.decode_shape(sequences), SamplerPlan::default(), forward)?;
            }
        }
        Ok(())
    }

    fn submit(&mut self, step: &Step, forward: &Forward<'_, Self>) -> Result<()> {
        self.comm.check()?;
        for super::Admission { slot, sampling, .. } in &step.admitted {
            self.sampler.admit(&self.stream, *slot, sampling)?;
        }
        let sampling = || step.feeds.iter().filter(|feed| feed.sample == Sample::Next).map(|feed| feed.slot);
        let plan = self.sampler.plan(sampling());

        let flight = &mut self.flights[self.submitted];
        flight.outcomes.end = flight.outcomes.start + sampling().count();
        let (shape, words) = self.pass.layout.encode(step, flight.outcomes.start);
        assert!(shape.tokens <= self.pass.layout.limits.max_step_tokens, "a step with too many tokens");
        flight.words[..words.len()].copy_from_slice(&words);
        self.pass.words.write(&self.stream, 0, &flight.words[..words.len()])?;

        if self.collectives.can_capture() && (shape.is_decode() || self.recurs(shape, plan)) {
            self.capture(shape, plan, forward)?;
            // SAFETY: the graph uses the backend's memory and the weights, which live as long as `forward`.
            unsafe { self.graphs[&(shape, plan)].launch(&self.stream) }?;
        } else {
            self.launch(shape, plan, forward)?;
        }
        self.flights[self.submitted].done.record(&self.stream)?;
        self.submitted += 1;
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome> {
        let flight = &self.flights[0];
        let started = Instant::now();
        while !flight.done.is_reached()? {
            self.comm.check()?;
            if self.comm.n_ranks() > 1 && started.elapsed() > self.comm.timeout() {
                return Err(BackendError::Stalled(self.comm.timeout()));
            }
            std::thread::yield_now();
        }
        // A step whose collectives were aborted ends too, with garbage.
        self.comm.check()?;
        let sampled = flight.outcomes.clone().map(|index| self.sampler.outcome(index)).collect();
        self.flights.rotate_left(1);
        self.submitted -= 1;
        Ok(Outcome { sampled, observations: Vec::new() })
    }

    fn embed(&mut self, table: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.pass.embed(&self.stream, table, self.sampler.last_tokens())?;
        // Not dependent: later kernels read the page tables and rotations before they wait.
        self.pass.reduce_and_norm(&self.stream, &*self.collectives, norm, false)
    }

    fn project_in(&mut self, linear: &CudaLinear) -> Result<()> {
        self.pass.project_in(&self.stream, linear)
    }

    fn attend(&mut self, attention: &Attention<Buffer<f32>>) -> Result<()> {
        self.pass.attend(&self.stream, attention)
    }

    fn project_out(&mut self, linear: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.pass.project_out(&self.stream, &*self.collectives, linear, norm)
    }

    fn project_logits(&mut self, head: &CudaLinear) -> Result<()> {
        self.pass.project_logits(&self.stream, head)
    }
}
