//! Loaded modules and kernel launches.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID as AttributeId};

use super::{CudaError, Device, Result, Source, Stream};

/// A compiled [`Source`], loaded on a device. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    module: sys::CUmodule,
    device: Device,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: as above; the fields are never changed.
unsafe impl Sync for Loaded {}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: every `Kernel` of the module holds it, so none is left.
        self.device.release(|| unsafe { result::module::unload(self.module) });
    }
}

impl Module {
    /// Compiles `source` for `device`, or takes it from the cache on disk, and loads it.
    pub fn load(device: &Device, source: &Source) -> Result<Self> {
        device.bind()?;
        let image = source.compile_cached(device.limits().target)?;
        // SAFETY: the image is a whole cubin, or PTX with its closing NUL.
        let module = unsafe { result::module::load_data(image.as_ptr().cast()) }?;
        Ok(Self(Arc::new(Loaded { module, device: device.clone() })))
    }

    /// The `extern "C"` kernel of this name, allowed all the shared memory and cluster sizes of the device.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let limits = self.0.device.limits();
        let name = CString::new(name).map_err(|error| CudaError::Unsupported(error.to_string()))?;
        // SAFETY: the module is loaded, and `function` belongs to it.
        let function = unsafe {
            let function = result::module::get_function(self.0.module, name)?;
            let set = |attribute, value| result::function::set_function_attribute(function, attribute, value);
            let fixed =
                result::function::get_function_attribute(function, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            set(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limits.shared_bytes as i32 - fixed)?;
            if limits.target.is_hopper_or_later() {
                set(Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
            }
            function
        };
        Ok(Kernel { function, module: self.clone() })
    }
}

/// The shape of one launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    cluster: usize,
    dependent: bool,
    cooperative: bool,
}

impl Launch {
    /// `grid` blocks of `threads` threads.
    pub fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid, threads, shared_bytes: 0, cluster: 1, dependent: false, cooperative: false }
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Groups blocks along x into clusters of this size.
    pub fn cluster(self, cluster: usize) -> Self {
        Self { cluster, ..self }
    }

    /// Lets the kernel start while the one before it still runs, where the device can. The kernel must call
    /// `wait_for_inputs()` before it touches anything that earlier kernels write, or writes anything.
    pub fn dependent(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Starts the kernel only when all its blocks can be resident at once, so that they may wait for each other.
    pub fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }
}

/// A kernel that takes its parameters as one struct.
#[derive(Clone, Debug)]
pub struct Kernel {
    function: sys::CUfunction,
    module: Module,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above; the fields are never changed.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Asks for the largest shared-memory share of the L1 cache. Kernels overlap on a multiprocessor only if they
    /// agree on that split.
    pub fn favour_shared(self) -> Result<Self> {
        let attribute = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function is loaded.
        unsafe { result::function::set_function_attribute(self.function, attribute, 100) }?;
        Ok(self)
    }

    /// Queues the kernel on `stream`. An empty grid does nothing.
    ///
    /// # Safety
    /// `P` must have the layout of the kernel's one parameter, and the memory that it points to must be large
    /// enough for this launch and live until the launch has run.
    pub unsafe fn launch<P: Copy>(&self, stream: &Stream, launch: Launch, mut parameters: P) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let mut pointers = [(&raw mut parameters).cast()];
        self.with_config(launch, stream.raw(), |config| {
            // SAFETY: the caller vouches for the parameters.
            unsafe { sys::cuLaunchKernelEx(config, self.function, pointers.as_mut_ptr(), std::ptr::null_mut()) }
        })
    }

    /// How many clusters of `launch` (blocks, if it has no clusters) can be on the device at once.
    pub fn resident(&self, launch: Launch) -> Result<usize> {
        if launch.cluster == 1 {
            // SAFETY: the function is loaded.
            let blocks = unsafe {
                result::occupancy::max_active_block_per_multiprocessor(
                    self.function,
                    launch.threads as i32,
                    launch.shared_bytes,
                )
            }?;
            return Ok(blocks as usize * self.module.0.device.limits().multiprocessors);
        }
        let mut clusters = 0;
        self.with_config(launch.dependent(false), std::ptr::null_mut(), |config| {
            // SAFETY: the function is loaded, and the call writes one integer.
            unsafe { sys::cuOccupancyMaxActiveClusters(&mut clusters, self.function, config) }
        })?;
        Ok(clusters as usize)
    }

    fn with_config(
        &self,
        launch: Launch,
        stream: sys::CUstream,
        call: impl FnOnce(&sys::CUlaunchConfig) -> sys::CUresult,
    ) -> Result<()> {
        // SAFETY: zero bytes are an attribute that the driver ignores.
        let mut attributes: [sys::CUlaunchAttribute; 3] = unsafe { std::mem::zeroed() };
        if launch.cluster > 1 {
            attributes[0].id = AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[0].value.clusterDim =
                sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: launch.cluster as u32, y: 1, z: 1 };
        }
        if launch.dependent && self.module.0.device.limits().dependent_launch {
            attributes[1].id = AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[1].value.programmaticStreamSerializationAllowed = 1;
        }
        if launch.cooperative {
            attributes[2].id = AttributeId::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attributes[2].value.cooperative = 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        Ok(call(&config).result()?)
    }
}
