//! The C interface to the GPU top-k. `include/rankwise_topk.h` documents it.

use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CString, c_char, c_void};

use rankwise_kernels::DType;
use rankwise_kernels::cuda::{Device, DevicePtr, Stream};
use rankwise_kernels::topk::{GpuCall, GpuTopK, Lengths, Shape};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The types, in the order of the header's codes.
const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The header's `rankwise_topk`.
#[derive(Debug)]
pub struct Handle {
    device: Device,
    selector: GpuTopK,
}

/// Keeps a failure's message for [`rankwise_topk_last_error`].
fn noting_failure<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    call().map_err(|error| LAST_ERROR.set(CString::new(error.to_string()).unwrap_or_default())).ok()
}

fn size(name: &str, value: i64) -> Result<usize> {
    Ok(usize::try_from(value).map_err(|_| format!("top-k: {name} is {value}, and must not be negative"))?)
}

fn optional<T, U>(pointer: *const T) -> Option<DevicePtr<U>> {
    (!pointer.is_null()).then(|| DevicePtr::new(pointer as u64))
}

/// Makes a handle, or returns null.
#[unsafe(no_mangle)]
pub extern "C" fn rankwise_topk_create(device: i32, dtype: i32) -> Option<Box<Handle>> {
    noting_failure(|| {
        let known = usize::try_from(dtype).ok().and_then(|code| DTYPES.get(code).copied());
        let dtype = known.ok_or_else(|| format!("top-k: dtype is {dtype}; use RANKWISE_TOPK_F32, _F16 or _BF16"))?;
        let ordinal = size("device", device.into())?;
        Ok(Device::keeping_current(|| {
            let device = Device::open(ordinal)?;
            Ok(Box::new(Handle { selector: GpuTopK::new(&Stream::new(&device)?, dtype)?, device }))
        })?)
    })
}

/// Queues a selection, and returns 0 or −1.
///
/// # Safety
/// The arguments must be as the header says, and the arrays must live until the call has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwise_topk_run(
    handle: Option<&Handle>,
    scores: *const c_void,
    rows: i64,
    columns: i64,
    stride: i64,
    k: i64,
    seq_lens: *const i32,
    next_n: i64,
    row_k: *const i32,
    sorted: i32,
    indices: *mut i32,
    values: *mut c_void,
    stream: *mut c_void,
) -> i32 {
    let queued = noting_failure(|| {
        let shape = Shape::new(size("rows", rows)?, size("columns", columns)?, size("k", k)?);
        let shape = shape.stride(size("stride", stride)?).sorted(sorted != 0);
        let lengths = match optional(seq_lens) {
            Some(seq_lens) => Lengths::Indexer { seq_lens, next_n: size("next_n", next_n)? },
            None => Lengths::Full,
        };
        let call = GpuCall::new(shape, DevicePtr::<u8>::new(scores as u64), DevicePtr::new(indices as u64));
        let call = GpuCall { lengths, row_k: optional(row_k), values: optional(values), ..call };
        let Handle { device, selector } = handle.ok_or("top-k: the handle is NULL; check rankwise_topk_create")?;
        Ok(Device::keeping_current(|| {
            // SAFETY: the caller vouches for the stream and the arrays.
            unsafe { selector.launch(&Stream::borrowed(device, stream), &call) }
        })?)
    });
    queued.map_or(-1, |()| 0)
}

/// Waits for the device, and frees a handle.
#[unsafe(no_mangle)]
pub extern "C" fn rankwise_topk_destroy(handle: Option<Box<Handle>>) {
    if let Some(handle) = handle {
        // A device that has failed runs nothing more, so the handle can go either way.
        let _ = Device::keeping_current(|| handle.device.synchronize());
    }
}

/// The message of this thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankwise_topk_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

#[cfg(test)]
mod tests;
