//! The CUDA backend: one stream, with short steps replayed from graphs while the host prepares the next.

mod adapters;
mod batch;
mod collectives;
mod encoder;
mod graphs;
mod group;
mod memory;
mod nccl;
mod pass;
mod peers;
mod resources;
mod sampler;
mod steps;
#[cfg(test)]
mod tests;
mod upload;
mod waiter;
mod watcher;

use std::sync::Arc;

use rankwise_kernels::cuda::{Buffer, Device, Stream};
use rankwise_kernels::decoder::PAGE_TOKENS;

use self::adapters::AdapterSizes;
#[doc(hidden)]
pub use self::collectives::{DeviceCollectives, HostStaged, Terms};
use self::encoder::Encoder;
use self::graphs::Launches;
#[doc(hidden)]
pub use self::group::{Connection, Messages, Route};
use self::memory::MemoryShare;
pub use self::nccl::configure_nccl;
#[doc(hidden)]
pub use self::nccl::{NCCL_LIBRARY, has_nccl};
pub use self::resources::{CudaResources, CudaStream, NcclCommunicator, Ownership};
#[doc(hidden)]
pub use self::sampler::{DeviceSampler, SampleRow, SamplerPlan};
use self::steps::Steps;
#[doc(hidden)]
pub use self::upload::CudaLinear;
use self::upload::Uploader;
use self::waiter::Waiter;
use super::{
    Attention, Backend, BackendError, Forward, Geometry, Groups, Limits, LinearWeights, Norm, Outcome, Patches, Result,
    Role, Step,
};
use crate::DType;
use crate::comm::HostComm;
use crate::sampling::Mask;

/// The device runs one step while the next waits in its stream.
const STEPS_IN_FLIGHT: usize = 2;

/// What a backend runs.
enum Engine {
    Decoder(Box<Steps>),
    Encoder(Box<Encoder>),
}

impl Engine {
    fn decoder(&mut self) -> Result<&mut Steps> {
        match self {
            Self::Decoder(steps) => Ok(steps),
            Self::Encoder(_) => Err(BackendError::Unsupported("an encoder cannot run steps".into())),
        }
    }

    fn encoder(&mut self) -> Result<&mut Encoder> {
        match self {
            Self::Encoder(encoder) => Ok(encoder),
            Self::Decoder(_) => Err(BackendError::Unsupported("a decoder cannot encode patches".into())),
        }
    }
}

/// One rank's GPU.
#[doc(hidden)]
pub struct CudaBackend {
    // Dropped first, since it can abort the kernels that freeing memory would wait for.
    all: HostComm,
    engine: Engine,
    /// Present until the weights are loaded.
    uploader: Option<Uploader>,
    adapter_sizes: AdapterSizes,
    dtype: DType,
    memory: MemoryShare,
    waiter: Waiter,
    stream: Arc<Stream>,
}

impl CudaBackend {
    /// Opens GPU `ordinal` for a shard, on this thread, taking at most `utilization` of its memory. Every rank of the
    /// job calls it together.
    pub fn new(geometry: Geometry, limits: Limits, groups: Groups, ordinal: usize, utilization: f64) -> Result<Self> {
        Self::with_resources(geometry, limits, groups, ordinal, utilization, &CudaResources::default())
    }

    /// Like [`Self::new`], with the caller's stream and NCCL communicators where it has them.
    pub fn with_resources(
        geometry: Geometry,
        limits: Limits,
        groups: Groups,
        ordinal: usize,
        utilization: f64,
        resources: &CudaResources,
    ) -> Result<Self> {
        let device = Device::open(ordinal)?;
        tracing::info!("GPU {ordinal}: {}", device.name()?);
        let memory = MemoryShare::new(&groups.all, &device, utilization)?;
        Self::on_stream(geometry, limits, groups, resources.stream_on(&device)?, memory, resources)
    }

    fn on_stream(
        geometry: Geometry,
        limits: Limits,
        groups: Groups,
        stream: Arc<Stream>,
        memory: MemoryShare,
        resources: &CudaResources,
    ) -> Result<Self> {
        let (all, dtype, waiter) = (groups.all.clone(), geometry.dtype, Waiter::new(&groups));
        let engine = match geometry.role {
            Role::Decoder => Engine::Decoder(Box::new(Steps::new(&stream, geometry, limits, groups, resources)?)),
            Role::Encoder => Engine::Encoder(Box::new(Encoder::new(&stream, &geometry, limits)?)),
        };
        Ok(Self { all, engine, uploader: None, adapter_sizes: AdapterSizes::default(), dtype, memory, waiter, stream })
    }

    /// Queues the forward pass and the sampling of a step whose words are on the device.
    fn launch(&mut self, launches: Launches, forward: &Forward<'_, Self>) -> Result<()> {
        self.engine.decoder()?.pass.shape = launches.shape;
        forward(self)?;
        self.engine.decoder()?.sample(launches.plan)
    }

    fn capture(&mut self, launches: Launches, forward: &Forward<'_, Self>) -> Result<()> {
        if !self.engine.decoder()?.graphs.captured.contains_key(&launches) {
            let graph = Arc::clone(&self.stream).capture(|| self.launch(launches, forward))?;
            self.engine.decoder()?.graphs.captured.insert(launches, graph);
        }
        Ok(())
    }
}

impl Backend for CudaBackend {
    type Linear = CudaLinear;
    type Vector = Buffer<f32>;

    const PAGE_TOKENS: usize = PAGE_TOKENS;
    const STEPS_IN_FLIGHT: usize = STEPS_IN_FLIGHT;

    fn sibling(&self, geometry: Geometry, limits: Limits) -> Result<Self> {
        let resources = CudaResources::default();
        let alone = Self::on_stream(geometry, limits, Groups::alone(), self.stream.clone(), self.memory, &resources)?;
        Ok(Self { waiter: self.waiter.clone(), ..alone })
    }

    fn spare_memory(&mut self) -> Result<u64> {
        self.memory.spare(&self.all, self.stream.device())
    }

    fn load_linear(&mut self, weights: &LinearWeights<'_>) -> Result<CudaLinear> {
        let uploader = match &mut self.uploader {
            Some(uploader) => uploader,
            none => none.insert(Uploader::new(&self.stream, self.dtype)?),
        };
        let linear = uploader.upload(&self.stream, weights)?;
        linear.deltas.iter().for_each(|deltas| self.adapter_sizes.include(deltas));
        Ok(linear)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Buffer<f32>> {
        Ok(Buffer::from_slice(&self.stream, values)?)
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.stream.synchronize()?;
        self.uploader = None;
        match &mut self.engine {
            Engine::Decoder(steps) => steps.pass.allocate(&self.stream, pages, self.adapter_sizes),
            Engine::Encoder(_) => Ok(()),
        }
    }

    fn warm_up(&mut self, forward: &Forward<'_, Self>) -> Result<()> {
        let Engine::Decoder(steps) = &self.engine else { return Ok(()) };
        steps.usual_launches().into_iter().try_for_each(|launches| self.capture(launches, forward))
    }

    fn submit(&mut self, step: &Step, forward: &Forward<'_, Self>) -> Result<()> {
        let (launches, is_graph) = self.engine.decoder()?.begin(step, &self.waiter)?;
        if is_graph {
            self.capture(launches, forward)?;
            let steps = self.engine.decoder()?;
            steps.pass.shape = launches.shape;
            // SAFETY: the graph uses the backend's memory and the weights, which live as long as `forward`.
            unsafe { steps.graphs.captured[&launches].launch(&self.stream) }?;
        } else {
            self.launch(launches, forward)?;
        }
        self.engine.decoder()?.end()
    }

    fn constrain(&mut self, masks: &[Mask]) -> Result<()> {
        self.engine.decoder()?.constrain(masks)
    }

    fn collect(&mut self) -> Result<Outcome> {
        self.engine.decoder()?.collect(&self.waiter)
    }

    fn disconnect(&mut self) {
        if let Engine::Decoder(steps) = &mut self.engine {
            steps.collectives.disconnect();
        }
    }

    fn encode(&mut self, patches: &Patches<'_>, forward: &Forward<'_, Self>) -> Result<Vec<f32>> {
        let mut features = Vec::new();
        let Some(tile_bytes) = patches.pixels.len().checked_div(patches.tiles) else { return Ok(features) };
        self.waiter.drain(&self.stream)?;
        self.uploader = None;
        for pixels in patches.pixels.chunks(self.engine.encoder()?.limits.max_seqs * tile_bytes) {
            self.engine.encoder()?.begin(&self.stream, pixels.len() / tile_bytes, pixels, patches.levels)?;
            forward(self)?;
            self.engine.encoder()?.read_features(&self.stream, &mut features)?;
        }
        Ok(features)
    }

    fn embed(&mut self, table: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.engine.decoder()?.embed(table, norm)
    }

    fn receive(&mut self, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.engine.decoder()?.receive(norm)
    }

    fn embed_patches(&mut self, linear: &CudaLinear, positions: &Buffer<f32>, norm: &Norm<Buffer<f32>>) -> Result<()> {
        self.engine.encoder()?.embed_patches(&self.stream, linear, positions, norm)
    }

    fn observe(&mut self, point: u32) -> Result<()> {
        self.engine.decoder()?.observe(point, &self.waiter)
    }

    fn project_in(&mut self, linear: &CudaLinear) -> Result<()> {
        match &mut self.engine {
            Engine::Decoder(steps) => steps.pass.project_in(&self.stream, linear),
            Engine::Encoder(encoder) => encoder.project_in(&self.stream, linear),
        }
    }

    fn attend(&mut self, attention: &Attention<Buffer<f32>>) -> Result<()> {
        match &mut self.engine {
            Engine::Decoder(steps) => steps.pass.attend(&self.stream, attention),
            Engine::Encoder(encoder) => encoder.attend(&self.stream),
        }
    }

    fn project_out(&mut self, linear: &CudaLinear, norm: &Norm<Buffer<f32>>) -> Result<()> {
        match &mut self.engine {
            Engine::Decoder(steps) => steps.pass.project_out(&self.stream, &*steps.collectives, linear, norm),
            Engine::Encoder(encoder) => encoder.project_out(&self.stream, linear, norm),
        }
    }

    fn project_logits(&mut self, head: &CudaLinear) -> Result<()> {
        self.engine.decoder()?.pass.project_logits(&self.stream, head)
    }

    fn send(&mut self) -> Result<()> {
        self.engine.decoder()?.send()
    }

    fn project_features(&mut self, linear: &CudaLinear) -> Result<()> {
        self.engine.encoder()?.project_features(&self.stream, linear)
    }
}
