//! Streams, events and graphs.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{result, sys};

use super::{CudaError, Device, Result};

/// An ordered queue of work on one device.
#[derive(Debug)]
pub struct Stream {
    stream: sys::CUstream,
    owned: bool,
    /// The stream that this one is a view of.
    _origin: Option<Arc<Stream>>,
    device: Device,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above; the driver serializes calls on one stream.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream that does not wait for the default one.
    pub fn new(device: &Device) -> Result<Self> {
        device.bind()?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Self { stream, owned: true, _origin: None, device: device.clone() })
    }

    /// Borrows the caller's stream.
    ///
    /// # Safety
    /// `stream` must be null or a stream of `device`'s primary context that outlives the result.
    pub unsafe fn borrowed(device: &Device, stream: *mut std::ffi::c_void) -> Self {
        Self { stream: stream.cast(), owned: false, _origin: None, device: device.clone() }
    }

    /// Takes the caller's stream, and destroys it at the end if it is `owned`. Fails, leaving it to the caller, if it
    /// is a default stream, which graphs cannot capture, or of another context than `device`'s primary one.
    ///
    /// # Safety
    /// `stream` must be null or a stream that outlives the result.
    pub unsafe fn checked(device: &Device, stream: *mut std::ffi::c_void, owned: bool) -> Result<Self> {
        let refuse = |reason: &str| Err(CudaError::Unsupported(reason.into()));
        // Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
        if stream.addr() <= 2 {
            return refuse("a rank cannot run on a default stream; give it one from cudaStreamCreate");
        }
        let mut context = std::ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the call writes one handle.
        unsafe { sys::cuStreamGetCtx(stream.cast(), &mut context) }.result()?;
        if context != device.context() {
            return refuse("the stream is not of that GPU's primary context; create it after cudaSetDevice");
        }
        Ok(Self { stream: stream.cast(), owned, _origin: None, device: device.clone() })
    }

    /// The same stream under another handle of its GPU, which then counts what is allocated for the stream.
    pub fn on(self: &Arc<Self>, device: &Device) -> Self {
        assert_eq!(device.context(), self.device.context());
        Self { stream: self.stream, owned: false, _origin: Some(self.clone()), device: device.clone() }
    }

    /// The driver's handle.
    pub fn raw(&self) -> sys::CUstream {
        self.stream
    }

    /// The stream's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for everything queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.stream) }?)
    }

    /// Records what `queue` puts on this stream as a graph, without running it.
    pub fn capture<E: From<CudaError>>(
        &self,
        queue: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Graph, E> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { result::stream::begin_capture(self.stream, mode) }.map_err(CudaError::from)?;
        let queued = queue();
        let graph = self.end_capture();
        queued?;
        Ok(graph?)
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut executable = std::ptr::null_mut();
        // SAFETY: the stream is capturing, and an executable graph does not need its template.
        unsafe {
            let template = result::stream::end_capture(self.stream)?;
            let made = sys::cuGraphInstantiateWithFlags(&mut executable, template, 0);
            result::graph::destroy(template)?;
            made.result()?;
        }
        Ok(Graph { executable, device: self.device.clone() })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours; the driver lets queued work finish.
            self.device.release(|| unsafe { result::stream::destroy(self.stream) });
        }
    }
}

/// Captured work that replays in one launch.
#[derive(Debug)]
pub struct Graph {
    executable: sys::CUgraphExec,
    device: Device,
}

// SAFETY: driver handles may be used from any one thread at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Queues a replay on `stream`.
    ///
    /// # Safety
    /// All the memory that the captured work uses must be live until the replay has run.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { result::graph::launch(self.executable, stream.stream) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; the driver lets replays in flight finish.
        self.device.release(|| unsafe { result::graph::exec_destroy(self.executable) });
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    event: sys::CUevent,
    device: Device,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    /// An event to wait on.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_flags(device, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(device: &Device, flags: sys::CUevent_flags) -> Result<Self> {
        device.bind()?;
        Ok(Self { event: result::event::create(flags)?, device: device.clone() })
    }

    /// Moves the event to the present end of `stream`.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        Ok(unsafe { result::event::record(self.event, stream.stream) }?)
    }

    /// Whether the stream has passed the event.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { result::event::query(self.event) } {
            Ok(()) => Ok(true),
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits until the stream has passed the event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { result::event::synchronize(self.event) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.device.release(|| unsafe { result::event::destroy(self.event) });
    }
}

/// Times work on the device. It is made beforehand, so that timing can start while earlier work still runs.
#[derive(Debug)]
pub struct Stopwatch<'a> {
    stream: &'a Stream,
    start: Event,
    end: Event,
}

impl<'a> Stopwatch<'a> {
    /// A stopwatch for work on `stream`.
    pub fn new(stream: &'a Stream) -> Result<Self> {
        let event = || Event::with_flags(stream.device(), sys::CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self { stream, start: event()?, end: event()? })
    }

    /// Waits for the work that `queue` adds to the stream, and returns the device's time for it.
    pub fn time<E: From<CudaError>>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Duration, E> {
        self.start.record(self.stream)?;
        queue()?;
        self.end.record(self.stream)?;
        self.end.synchronize()?;
        Ok(self.elapsed()?)
    }

    fn elapsed(&self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut milliseconds = 0f32;
        // SAFETY: the signature is that of `cuda.h`, and both events are live.
        unsafe {
            // cudarc calls a second version of this function, which drivers before CUDA 12.8 lack.
            let elapsed = sys::culib().get::<Elapsed>("cuEventElapsedTime");
            let elapsed = elapsed.map_err(|error| CudaError::Unsupported(error.to_string()))?;
            elapsed(&mut milliseconds, self.start.event, self.end.event).result()?;
        }
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
