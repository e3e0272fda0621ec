//! Device collectives and the hand-off between stages over NCCL, loaded at run time.

use std::ffi::{CStr, c_char, c_int};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rankwise_kernels::cuda::{Buffer, CudaError, DevicePtr, Stream};

use super::DeviceCollectives;
use super::collectives::StageLink;
use crate::backend::{BackendError, Result};
use crate::comm::HostComm;

/// The name that NCCL installs under without its development files, which cudarc does not look for.
pub(super) const LIBRARY: &str = "libnccl.so.2";
/// `ncclUint8`, `ncclFloat32` and `ncclSum`.
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// How often the watcher looks for a failure.
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// A call that has not returned this long after a failure is waiting for the failed rank.
const CALL_PATIENCE: Duration = Duration::from_secs(1);

/// A pointer to one of NCCL's or CUDA's objects.
type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Handle) -> c_int,
    send: unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    recv: unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: libloading::Library,
}

static API: LazyLock<Option<Api>> = LazyLock::new(|| {
    // SAFETY: NCCL's initializers have no preconditions, and the signatures are those of `nccl.h`.
    unsafe {
        let library = libloading::Library::new(LIBRARY).ok()?;
        Some(Api {
            unique_id: *library.get("ncclGetUniqueId").ok()?,
            init_rank: *library.get("ncclCommInitRank").ok()?,
            abort: *library.get("ncclCommAbort").ok()?,
            async_error: *library.get("ncclCommGetAsyncError").ok()?,
            all_reduce: *library.get("ncclAllReduce").ok()?,
            all_gather: *library.get("ncclAllGather").ok()?,
            send: *library.get("ncclSend").ok()?,
            recv: *library.get("ncclRecv").ok()?,
            error_string: *library.get("ncclGetErrorString").ok()?,
            _library: library,
        })
    }
});

/// Whether NCCL can be loaded.
pub fn has_nccl() -> bool {
    API.is_some()
}

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(BackendError::Nccl(text.to_string_lossy().into_owned()))
    }
}

/// One rank's NCCL communicator.
///
/// A kernel or a call that waits for a dead peer ends only when the communicator is aborted, and the rank's own
/// thread may be blocked behind it. So a thread of its own watches the group, and does the aborting.
pub(super) struct Nccl {
    shared: Arc<Communicator>,
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Communicator {
    api: &'static Api,
    handle: Handle,
    /// Held during each call.
    calling: Mutex<()>,
    comm: HostComm,
}

impl Nccl {
    /// Joins the ranks of `comm`, each on its stream's device, for sums of up to `most_values`. *Collective.*
    pub fn join(comm: &HostComm, stream: &Stream, most_values: usize) -> Result<Self> {
        Self::start(comm, stream, most_values, Self::connect_all)
    }

    /// Joins the stages of `comm`, for hand-offs of up to `most_values`. *Collective.*
    pub fn join_stages(comm: &HostComm, stream: &Stream, most_values: usize) -> Result<Self> {
        Self::start(comm, stream, most_values, Self::connect_neighbours)
    }

    /// NCCL picks an algorithm by size, and allocates and connects for each on first use. `connect` has that happen
    /// before the KV cache is sized, and not while a graph is being captured.
    fn start(
        comm: &HostComm,
        stream: &Stream,
        most_values: usize,
        connect: fn(&Self, &Stream, &Buffer<f32>) -> Result<()>,
    ) -> Result<Self> {
        let api = API.as_ref().ok_or(CudaError::MissingLibraries(vec![LIBRARY]))?;
        let values = Buffer::<f32>::zeroed(stream, most_values.max(comm.n_ranks()))?;
        let mut id = UniqueId([0; 128]);
        if comm.rank() == 0 {
            // SAFETY: the call fills `id`.
            api.check(unsafe { (api.unique_id)(&mut id) })?;
        }
        comm.broadcast_slice(&mut id.0, 0)?;
        // NCCL waits without limit for a rank that is not coming, so all must be known to have come this far.
        comm.sync(true)?;
        let mut handle = 0;
        // SAFETY: the call fills `handle`, for the device that is current on this thread.
        api.check(unsafe { (api.init_rank)(&mut handle, comm.n_ranks() as c_int, id, comm.rank() as c_int) })?;

        let shared = Arc::new(Communicator { api, handle, calling: Mutex::new(()), comm: comm.clone() });
        let (watched, (open, closed)) = (shared.clone(), mpsc::channel());
        let nccl = Self { shared, watcher: Some((open, std::thread::spawn(move || watched.watch(&closed)))) };
        let connected = connect(&nccl, stream, &values).and_then(|()| Ok(stream.synchronize()?));
        connected.inspect_err(|error| _ = comm.abort(error))?;
        comm.check()?;
        Ok(nccl)
    }

    fn connect_all(&self, stream: &Stream, values: &Buffer<f32>) -> Result<()> {
        // SAFETY: the buffer has a value for each rank, and outlives the communicator if the wait is not reached.
        unsafe {
            sizes_up_to(values.len()).try_for_each(|len| self.sum(stream, values.ptr(), len))?;
            self.all_gather(stream, values.ptr().cast(), size_of::<f32>())
        }
    }

    fn connect_neighbours(&self, stream: &Stream, values: &Buffer<f32>) -> Result<()> {
        for len in sizes_up_to(values.len()) {
            // SAFETY: the buffer is that long, and outlives the communicator if the wait is not reached.
            unsafe {
                if self.rank() > 0 {
                    self.receive(stream, values.ptr(), len)?;
                }
                if self.rank() + 1 < self.n_ranks() {
                    self.send(stream, values.ptr(), len)?;
                }
            }
        }
        Ok(())
    }
}

fn sizes_up_to(most: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(most), |len| (*len > 256).then_some(len / 4))
}

impl Communicator {
    fn call(&self, call: impl FnOnce(&Api, Handle) -> c_int) -> Result<()> {
        let _calling = self.calling.lock();
        // The handle is aborted only after the group has failed, or when no more calls can come.
        self.comm.check()?;
        self.api.check(call(self.api, self.handle))
    }

    /// Aborts the communicator when the group or NCCL fails, or when `closed` does.
    fn watch(&self, closed: &Receiver<()>) {
        while closed.recv_timeout(WATCH_PERIOD) == Err(RecvTimeoutError::Timeout) && self.comm.check().is_ok() {
            let mut status = 0;
            // SAFETY: only this thread aborts the handle, and NCCL allows this query during other calls.
            unsafe { (self.api.async_error)(self.handle, &mut status) };
            if let Err(error) = self.api.check(status) {
                // If a peer's death is the cause, the group names it first.
                std::thread::sleep(WATCH_PERIOD);
                self.comm.abort(error);
            }
        }
        let failed = Instant::now();
        while self.calling.try_lock().is_err() && failed.elapsed() < CALL_PATIENCE {
            std::thread::sleep(WATCH_PERIOD);
        }
        // SAFETY: no later call uses the handle, and aborting is NCCL's way to end one that is stuck.
        unsafe { (self.api.abort)(self.handle) };
    }
}

impl DeviceCollectives for Nccl {
    fn rank(&self) -> usize {
        self.shared.comm.rank()
    }

    fn n_ranks(&self) -> usize {
        self.shared.comm.n_ranks()
    }

    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()> {
        let (mine, all, stream) = (all.at(self.rank() * bytes).address(), all.address(), stream.raw() as Handle);
        // SAFETY: the caller vouches for the size, and this is NCCL's in-place form.
        self.shared.call(|api, handle| unsafe { (api.all_gather)(mine, all, bytes, UINT8, handle, stream) })
    }

    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, stream) = (values.address(), stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.all_reduce)(at, at, len, FLOAT32, SUM, handle, stream) })
    }

    fn can_capture(&self) -> bool {
        true
    }
}

impl StageLink for Nccl {
    unsafe fn send(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, to, stream) = (values.address(), self.rank() as c_int + 1, stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.send)(at, len, FLOAT32, to, handle, stream) })
    }

    unsafe fn receive(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let (at, from, stream) = (values.address(), self.rank() as c_int - 1, stream.raw() as Handle);
        // SAFETY: the caller vouches for the size.
        self.shared.call(|api, handle| unsafe { (api.recv)(at, len, FLOAT32, from, handle, stream) })
    }

    fn can_capture(&self) -> bool {
        true
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if let Some((open, watcher)) = self.watcher.take() {
            drop(open);
            let _ = watcher.join();
        }
    }
}
