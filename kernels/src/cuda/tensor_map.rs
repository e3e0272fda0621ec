//! Descriptions of arrays for Hopper's copy engine.

use cudarc::driver::sys;

use super::{DevicePtr, Result};

/// How the copy engine finds boxes in a row-major array. It is passed to kernels by value.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// The columns in a box: one span of the 128-byte swizzle.
    pub const BOX_COLUMNS: usize = 64;

    /// Boxes of `box_rows` rows in an array of 16-bit values, whose rows are a multiple of 16 bytes long.
    pub fn new(array: DevicePtr<u16>, [rows, columns]: [usize; 2], box_rows: usize) -> Result<Self> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each list has an entry for each of the two dimensions, but for the innermost stride.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                array.address() as *mut _,
                [columns as u64, rows as u64].as_ptr(),
                [(columns * size_of::<u16>()) as u64].as_ptr(),
                [Self::BOX_COLUMNS as u32, box_rows as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(Self(map.opaque))
    }
}
