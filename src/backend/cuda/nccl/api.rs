//! NCCL's functions, loaded at run time, and the life of a communicator.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rankwise_kernels::cuda::CudaError;

use super::settings;
use crate::backend::{BackendError, Result};

/// The name that NCCL installs under without its development files, which cudarc does not look for.
pub const NCCL_LIBRARY: &str = "libnccl.so.2";

/// A pointer to one of NCCL's or CUDA's objects.
pub(super) type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

type Query = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;

#[derive(Debug)]
pub(super) struct Api {
    pub unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    pub all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    pub all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Handle) -> c_int,
    pub send: unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    pub recv: unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    pub async_error: Query,
    /// The rank, the number of ranks and the GPU.
    pub place: [Query; 3],
    abort: unsafe extern "C" fn(Handle) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: libloading::Library,
}

static API: LazyLock<Option<Api>> = LazyLock::new(|| {
    // SAFETY: NCCL's initializers have no preconditions, and the signatures are those of `nccl.h`.
    unsafe {
        let library = libloading::Library::new(NCCL_LIBRARY).ok()?;
        let query = |name: &str| library.get::<Query>(name).ok().map(|query| *query);
        Some(Api {
            unique_id: *library.get("ncclGetUniqueId").ok()?,
            init_rank: *library.get("ncclCommInitRank").ok()?,
            all_reduce: *library.get("ncclAllReduce").ok()?,
            all_gather: *library.get("ncclAllGather").ok()?,
            send: *library.get("ncclSend").ok()?,
            recv: *library.get("ncclRecv").ok()?,
            async_error: query("ncclCommGetAsyncError")?,
            place: [query("ncclCommUserRank")?, query("ncclCommCount")?, query("ncclCommCuDevice")?],
            abort: *library.get("ncclCommAbort").ok()?,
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
    pub fn get() -> Result<&'static Self> {
        Ok(API.as_ref().ok_or(CudaError::MissingLibraries(vec![NCCL_LIBRARY]))?)
    }

    pub fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        let cause = settings::last_warning(&settings::log()).map(|cause| format!(", after \"{cause}\""));
        Err(BackendError::Nccl(format!("{}{}", text.to_string_lossy(), cause.unwrap_or_default())))
    }
}

/// An `ncclComm_t`.
#[derive(Debug)]
pub(in crate::backend::cuda) struct Communicator {
    pub(super) api: &'static Api,
    pub(super) handle: Handle,
    pub(super) is_owned: bool,
    is_ended: AtomicBool,
}

impl Communicator {
    /// # Safety
    /// `handle` must be a live communicator, which nothing else ends while the result lives.
    pub unsafe fn new(handle: Handle, is_owned: bool) -> Result<Self> {
        Ok(Self { api: Api::get()?, handle, is_owned, is_ended: AtomicBool::new(false) })
    }

    pub fn is_ended(&self) -> bool {
        self.is_ended.load(Ordering::SeqCst)
    }

    /// Ends whatever waits in the communicator, and frees it. Unlike destroying it, this needs no peer.
    pub(super) fn end(&self) {
        if !self.is_ended.swap(true, Ordering::SeqCst) {
            // SAFETY: no later call uses the handle, and aborting is NCCL's way to end one that is stuck.
            unsafe { (self.api.abort)(self.handle) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_owned {
            self.end();
        }
    }
}
