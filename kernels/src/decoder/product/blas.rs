//! cuBLASLt products, with the algorithm chosen once for each shape.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;

use cudarc::cublaslt::sys::{
    cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType,
};
use cudarc::cublaslt::{result, sys};

use crate::DType;
use crate::cuda::{Buffer, Device, DevicePtr, Library, Result, Stream};

/// What NVIDIA recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;
/// `CUBLAS_OP_T`.
const TRANSPOSE: u32 = 1;

/// [`tokens`, `columns`] × [`rows`, `columns`]ᵀ, into f32 if `wide`, and then through GELU if `gelu`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct BlasShape {
    pub tokens: usize,
    pub rows: usize,
    pub columns: usize,
    pub wide: bool,
    pub gelu: bool,
}

/// A cuBLASLt object with its destructor.
struct Owned<H: Copy>(H, unsafe fn(H) -> std::result::Result<(), result::CublasError>);

// SAFETY: cuBLASLt objects may be used from any one thread at a time.
unsafe impl<H: Copy> Send for Owned<H> {}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and queued products do not need it.
        let _ = unsafe { self.1(self.0) };
    }
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    /// Weights, input and output.
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub(super) struct Blas {
    /// By shape, and by whether there is a bias.
    plans: HashMap<(BlasShape, bool), Plan>,
    handle: Owned<sys::cublasLtHandle_t>,
    workspace: Buffer<u8>,
    narrow: cudaDataType,
}

impl Blas {
    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        Library::require(&[Library::CublasLt])?;
        Ok(Self {
            plans: HashMap::new(),
            workspace: Buffer::uninitialized(device, WORKSPACE_BYTES)?,
            handle: Owned(result::create_handle()?, result::destroy_handle),
            narrow: if dtype == DType::F16 { cudaDataType::CUDA_R_16F } else { cudaDataType::CUDA_R_16BF },
        })
    }

    /// Queues output = input × weightsᵀ + bias, plus the old output if `add`. The bias has the output's type.
    ///
    /// # Safety
    /// The arrays must be aligned to 256 bytes, and have the sizes of `shape` until the product has run.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        shape: BlasShape,
        [weights, input]: [DevicePtr<u16>; 2],
        bias: Option<DevicePtr<u8>>,
        output: DevicePtr<u8>,
        add: bool,
    ) -> Result<()> {
        let plan = match self.plans.entry((shape, bias.is_some())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Plan::new(self.handle.0, self.narrow, shape, bias)?),
        };
        if let Some(bias) = bias {
            set(&plan.operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let (alpha, beta) = (1f32, f32::from(add));
        // SAFETY: the plan describes these arrays, for which the caller vouches.
        unsafe {
            result::matmul(
                self.handle.0,
                plan.operation.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                weights.address() as *const c_void,
                plan.layouts[0].0,
                input.address() as *const c_void,
                plan.layouts[1].0,
                output.address() as *const c_void,
                plan.layouts[2].0,
                output.address() as *mut c_void,
                plan.layouts[2].0,
                &plan.algorithm,
                self.workspace.ptr().address() as *mut c_void,
                WORKSPACE_BYTES,
                stream.raw().cast(),
            )
        }?;
        Ok(())
    }
}

impl Plan {
    /// cuBLASLt is column-major, so it sees outputᵀ = weights × inputᵀ with each row-major array transposed.
    fn new(
        handle: sys::cublasLtHandle_t,
        narrow: cudaDataType,
        shape: BlasShape,
        bias: Option<DevicePtr<u8>>,
    ) -> Result<Self> {
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F)?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        set(&operation, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
        // The library's GELU is the tanh approximation.
        let epilogue = match (shape.gelu, bias) {
            (false, None) => None,
            (false, Some(_)) => Some(sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS),
            (true, None) => Some(sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU),
            (true, Some(_)) => Some(sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_BIAS),
        };
        if let Some(epilogue) = epilogue {
            set(&operation, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        }
        if let Some(bias) = bias {
            set(&operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let layout = |dtype, width: usize, count: usize| -> Result<_> {
            let layout = result::create_matrix_layout(dtype, width as u64, count as u64, width as i64)?;
            Ok(Owned(layout, result::destroy_matrix_layout))
        };
        let layouts = [
            layout(narrow, shape.columns, shape.rows)?,
            layout(narrow, shape.columns, shape.tokens)?,
            layout(if shape.wide { cudaDataType::CUDA_R_32F } else { narrow }, shape.rows, shape.tokens)?,
        ];
        let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
        let [weights, input, output] = layouts.each_ref().map(|layout| layout.0);
        let workspace = WORKSPACE_BYTES as u64;
        // SAFETY: all the objects are live, and the attribute is a 64-bit size.
        let choice = unsafe {
            let attribute = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            result::set_matmul_pref_attribute(preference.0, attribute, (&raw const workspace).cast(), 8)?;
            result::get_matmul_algo_heuristic(handle, operation.0, weights, input, output, output, preference.0)
        }?;
        Ok(Self { operation, layouts, algorithm: choice.algo })
    }
}

fn set<V>(operation: &Owned<sys::cublasLtMatmulDesc_t>, attribute: Attribute, value: V) -> Result<()> {
    // SAFETY: the descriptor is live, and cuBLASLt checks the size against the attribute's.
    Ok(unsafe { result::set_matmul_desc_attribute(operation.0, attribute, (&raw const value).cast(), size_of::<V>()) }?)
}
