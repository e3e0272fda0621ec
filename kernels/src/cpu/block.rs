//! The 16 × 16 block that weights, keys and values are all stored in.
//!
//! A block holds 16 *columns* (a product's outputs, one to a lane) at 16 *depths* (the index that is summed over). It
//! is depth-major, so one load gives every column's value at a depth. In bf16, the values at depths 2i and 2i + 1 share
//! a lane's 32-bit word, as the dot-product instruction wants. A *strip* is the blocks of 16 columns at all depths.

use half::{bf16, f16};

use super::simd::LANES;
use crate::DType;

/// The 32-bit words in a block.
pub(crate) const fn words(dtype: DType) -> usize {
    LANES * LANES * dtype.size() / size_of::<f32>()
}

/// Writes `values`, stored as `dtype`, down one column of a strip whose blocks start `stride` words apart.
pub(crate) fn put_column(dtype: DType, strip: &mut [f32], stride: usize, column: usize, values: &[u8]) {
    #[inline(always)]
    fn scatter<const CELL: usize>(strip: &mut [u8], stride: usize, cells: usize, column: usize, values: &[u8]) {
        for (index, values) in values.chunks(cells * CELL).enumerate() {
            let block = strip[index * stride..][..cells * LANES * CELL].as_chunks_mut::<CELL>().0;
            let lines = block.as_chunks_mut::<LANES>().0;
            let (whole, rest) = values.as_chunks::<CELL>();
            lines.iter_mut().zip(whole).for_each(|(line, value)| line[column] = *value);
            if !rest.is_empty() {
                lines[whole.len()][column][..rest.len()].copy_from_slice(rest);
            }
        }
    }
    assert!(column < LANES);
    let (strip, stride) = (bytemuck::cast_slice_mut(strip), stride * size_of::<f32>());
    match dtype {
        DType::Bf16 => scatter::<4>(strip, stride, LANES / 2, column, values),
        DType::F16 => scatter::<2>(strip, stride, LANES, column, values),
        DType::F32 => scatter::<4>(strip, stride, LANES, column, values),
    }
}

/// Reads what [`put_column`] wrote.
pub(crate) fn get_column(dtype: DType, strip: &[f32], stride: usize, column: usize, out: &mut [f32]) {
    for (index, out) in out.chunks_mut(LANES).enumerate() {
        let block = &strip[index * stride..][..words(dtype)];
        for (depth, out) in out.iter_mut().enumerate() {
            *out = match dtype {
                DType::Bf16 => bytemuck::cast::<f32, [bf16; 2]>(block[depth / 2 * LANES + column])[depth % 2].to_f32(),
                DType::F16 => bytemuck::cast_slice::<f32, f16>(block)[depth * LANES + column].to_f32(),
                DType::F32 => block[depth * LANES + column],
            };
        }
    }
}

/// Copies the stored bytes of the value at each (block, column, depth) of adjacent blocks to `out`.
#[inline(always)]
pub(crate) fn gather(dtype: DType, blocks: &[f32], at: impl Fn(usize) -> [usize; 3], out: &mut [u8]) {
    #[inline(always)]
    fn copy<const SIZE: usize>(blocks: &[f32], index: impl Fn(usize) -> usize, out: &mut [u8]) {
        let values = bytemuck::cast_slice::<f32, u8>(blocks).as_chunks::<SIZE>().0;
        out.as_chunks_mut().0.iter_mut().enumerate().for_each(|(i, out)| *out = values[index(i)]);
    }
    let plain = |[block, column, depth]: [usize; 3]| (block * LANES + depth) * LANES + column;
    let paired = |[block, column, depth]: [usize; 3]| (block * LANES + (depth & !1)) * LANES + 2 * column + depth % 2;
    match dtype {
        DType::Bf16 => copy::<2>(blocks, |i| paired(at(i)), out),
        DType::F16 => copy::<2>(blocks, |i| plain(at(i)), out),
        DType::F32 => copy::<4>(blocks, |i| plain(at(i)), out),
    }
}

/// Writes `values`, stored as `dtype`, across the columns of adjacent blocks at one depth.
pub(crate) fn put_depth(dtype: DType, blocks: &mut [f32], depth: usize, values: &[u8]) {
    let width = LANES * dtype.size();
    for (block, values) in blocks.chunks_exact_mut(words(dtype)).zip(values.chunks(width)) {
        if dtype == DType::Bf16 {
            let line: &mut [[[u8; 2]; 2]] = bytemuck::cast_slice_mut(&mut block[depth / 2 * LANES..][..LANES]);
            line.iter_mut().zip(values.as_chunks().0).for_each(|(pair, value)| pair[depth % 2] = *value);
        } else {
            bytemuck::cast_slice_mut(block)[depth * width..][..values.len()].copy_from_slice(values);
        }
    }
}
