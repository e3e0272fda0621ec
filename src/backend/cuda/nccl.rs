//! Device collectives over NCCL, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use rankwise_kernels::cuda::{Buffer, CudaError, DevicePtr, Stream};

use super::DeviceCollectives;
use crate::backend::{BackendError, Result};
use crate::comm::HostComm;

/// The name that NCCL installs under without its development files, which cudarc does not look for.
pub(super) const LIBRARY: &str = "libnccl.so.2";
/// `ncclUint8`, `ncclFloat32` and `ncclSum`.
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Handle) -> c_int,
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
            all_reduce: *library.get("ncclAllReduce").ok()?,
            all_gather: *library.get("ncclAllGather").ok()?,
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
pub(super) struct Nccl {
    api: &'static Api,
    handle: Handle,
    rank: usize,
    n_ranks: usize,
}

// SAFETY: a communicator may be used from any one thread at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    /// Joins the ranks of `comm`, each on its stream's device. *Collective.*
    pub fn join(comm: &HostComm, stream: &Stream) -> Result<Self> {
        let api = API.as_ref().ok_or(CudaError::MissingLibraries(vec![LIBRARY]))?;
        let mut id = UniqueId([0; 128]);
        if comm.rank() == 0 {
            // SAFETY: the call fills `id`.
            api.check(unsafe { (api.unique_id)(&mut id) })?;
        }
        comm.broadcast_slice(&mut id.0, 0)?;
        // NCCL waits without limit for a rank that is not coming, so all must be known to have come this far.
        comm.sync(true)?;

        let (rank, n_ranks) = (comm.rank(), comm.n_ranks());
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call fills `handle`, for the device that is current on this thread.
        api.check(unsafe { (api.init_rank)(&mut handle, n_ranks as c_int, id, rank as c_int) })?;
        let nccl = Self { api, handle, rank, n_ranks };

        // NCCL connects on first use, which should not happen while a graph is being captured.
        let values = Buffer::<f32>::zeroed(stream, n_ranks)?;
        // SAFETY: the buffer has a value for each rank, and outlives the wait.
        unsafe {
            nccl.sum(stream, values.ptr(), n_ranks)?;
            nccl.all_gather(stream, values.ptr().cast(), size_of::<f32>())?;
        }
        stream.synchronize()?;
        Ok(nccl)
    }
}

impl DeviceCollectives for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn n_ranks(&self) -> usize {
        self.n_ranks
    }

    unsafe fn all_gather(&self, stream: &Stream, all: DevicePtr<u8>, bytes: usize) -> Result<()> {
        let (mine, all) = (all.at(self.rank * bytes).address(), all.address());
        // SAFETY: the caller vouches for the size, and this is NCCL's in-place form.
        self.api.check(unsafe { (self.api.all_gather)(mine, all, bytes, UINT8, self.handle, stream.raw().cast()) })
    }

    unsafe fn sum(&self, stream: &Stream, values: DevicePtr<f32>, len: usize) -> Result<()> {
        let at = values.address();
        // SAFETY: the caller vouches for the size.
        self.api.check(unsafe { (self.api.all_reduce)(at, at, len, FLOAT32, SUM, self.handle, stream.raw().cast()) })
    }

    fn can_capture(&self) -> bool {
        true
    }
}

impl Drop for Nccl {
    /// Aborts rather than destroys: that also ends a kernel that waits for a dead peer.
    fn drop(&mut self) {
        // SAFETY: the communicator is ours.
        unsafe { (self.api.abort)(self.handle) };
    }
}
