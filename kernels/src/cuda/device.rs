//! Finding GPUs, and reading each device's limits.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::library::{driver_version, nvrtc_lacks};
use super::{CudaError, Library, Result, Target};

/// Set to `compute_80` to run the Ampere paths, as PTX, on a later GPU.
const TARGET_VARIABLE: &str = "RANKWISE_CUDA_TARGET";
/// The least shared memory per block among Ampere and later GPUs.
const PORTABLE_SHARED_BYTES: usize = 99 * 1024;

/// What kernels may assume of one device.
#[derive(Clone, Debug)]
pub struct DeviceLimits {
    /// The architecture that kernels are compiled for.
    pub target: Target,
    /// Streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block may ask for, in bytes.
    pub shared_bytes: usize,
    /// The size of the L2 cache, in bytes.
    pub l2_bytes: usize,
    /// Whether a kernel can start before the last has ended, in a graph too, which needs a CUDA 12.3 driver.
    pub dependent_launch: bool,
}

/// One GPU's primary context. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Device(Arc<Context>);

#[derive(Debug)]
struct Context {
    ordinal: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    limits: DeviceLimits,
    allocated: AtomicUsize,
}

// SAFETY: a CUDA context may be made current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above; the handles are never changed.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `open` retained the context once, and everything made in it holds a `Device`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

impl Device {
    /// Whether NVIDIA's kernel driver offers a GPU here, with or without the libraries to use it.
    pub fn is_installed() -> bool {
        std::path::Path::new("/dev/nvidiactl").exists()
    }

    /// How many GPUs this process can see: 0 without a driver or a device.
    pub fn count() -> Result<usize> {
        if !Library::Driver.is_present() {
            return Ok(0);
        }
        match result::init() {
            Ok(()) => Ok(result::device::get_count()? as usize),
            Err(error) if matches!(error.0, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY) => {
                Ok(0)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Opens the GPU with this ordinal and makes it current on this thread.
    pub fn open(ordinal: usize) -> Result<Self> {
        Library::require(&[Library::Driver])?;
        result::init()?;
        let device = result::device::get(ordinal as i32)?;
        let limits = read_limits(device)?;
        // SAFETY: `device` came from the driver.
        let context = unsafe { result::primary_ctx::retain(device) }?;
        let opened = Self(Arc::new(Context { ordinal, device, context, limits, allocated: AtomicUsize::new(0) }));
        opened.bind()?;
        Ok(opened)
    }

    /// Makes this GPU current on the calling thread.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        Ok(unsafe { result::ctx::set_current(self.0.context) }?)
    }

    /// Makes this GPU current, and waits for the work on all of its streams.
    pub fn synchronize(&self) -> Result<()> {
        self.bind()?;
        Ok(result::ctx::synchronize()?)
    }

    /// Runs `work`, which may open or bind devices, then gives the thread back the context that it had.
    pub fn keeping_current<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        static READY: OnceLock<()> = OnceLock::new();
        if READY.get().is_none() {
            Library::require(&[Library::Driver])?;
            result::init()?;
            READY.get_or_init(|| ());
        }
        let before = result::ctx::get_current()?.unwrap_or(std::ptr::null_mut());
        let outcome = work();
        // SAFETY: the context, if there was one, is the caller's and was current a moment ago.
        unsafe { result::ctx::set_current(before) }?;
        outcome
    }

    /// Runs a destructor in this GPU's context, whichever context the thread has.
    pub(crate) fn release<T>(&self, destroy: impl FnOnce() -> T) {
        // SAFETY: the context is retained for as long as `self` lives, and is popped only if it was pushed.
        unsafe {
            if sys::cuCtxPushCurrent_v2(self.0.context) == CUresult::CUDA_SUCCESS {
                destroy();
                sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
            }
        }
    }

    pub(super) fn handle(&self) -> sys::CUdevice {
        self.0.device
    }

    pub(super) fn context(&self) -> sys::CUcontext {
        self.0.context
    }

    /// What kernels may assume of this GPU.
    pub fn limits(&self) -> &DeviceLimits {
        &self.0.limits
    }

    /// The GPU's place among those that this process can see.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The product's name, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> Result<String> {
        Ok(result::device::get_name(self.0.device)?)
    }

    /// An id that is the same in every process that sees this GPU.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        Ok(bytemuck::cast(result::device::get_uuid(self.0.device)?.bytes))
    }

    /// The bytes in buffers that were made through this handle or its clones.
    pub fn allocated(&self) -> usize {
        self.0.allocated.load(Ordering::Relaxed)
    }

    pub(super) fn count_bytes(&self, bytes: isize) {
        self.0.allocated.fetch_add(bytes as usize, Ordering::Relaxed);
    }

    /// The bytes a second that the memory's clock and bus allow. A plain read gets a little less.
    pub fn peak_bandwidth(&self) -> Result<f64> {
        // SAFETY: the device came from the driver.
        let read = |attribute| unsafe { result::device::get_attribute(self.0.device, attribute) }.map(f64::from);
        let kilohertz = read(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        // Data moves on both edges of the clock.
        Ok(2e3 * kilohertz * read(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0)
    }

    /// Free and total memory, in bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.bind()?;
        Ok(result::mem_get_info()?)
    }
}

fn read_limits(device: sys::CUdevice) -> Result<DeviceLimits> {
    // SAFETY: `device` came from the driver.
    let read = |attribute| unsafe { result::device::get_attribute(device, attribute) }.map(|value| value as usize);
    let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    if major < 8 {
        let name = result::device::get_name(device)?;
        return Err(CudaError::Unsupported(format!(
            "{name} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere) or later"
        )));
    }
    let capability = (major * 10 + minor) as u32;
    let (target, shared_bytes) = match std::env::var_os(TARGET_VARIABLE) {
        None if nvrtc_lacks(capability) => {
            tracing::warn!("NVRTC is too old for compute capability {major}.{minor}, so Ampere's kernels run instead");
            (Target::Portable, PORTABLE_SHARED_BYTES)
        }
        None => (Target::Native(capability), read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?),
        Some(name) if name == "compute_80" => (Target::Portable, PORTABLE_SHARED_BYTES),
        Some(name) => {
            return Err(CudaError::Unsupported(format!("{TARGET_VARIABLE} is {name:?}; unset it or use compute_80")));
        }
    };
    Ok(DeviceLimits {
        target,
        multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes,
        l2_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        dependent_launch: target.is_hopper_or_later() && driver_version()? >= (12, 3),
    })
}
