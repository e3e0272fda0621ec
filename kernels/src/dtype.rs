//! The floating-point formats that weights, activations and scores are stored in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A floating-point storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl DType {
    /// Bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The lower-case name: `bf16`, `f16` or `f32`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        }
    }

    /// Reads values of this format from `bytes`, which need no alignment.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), values.len() * self.size());
        match self {
            Self::Bf16 => bytemuck::pod_collect_to_vec::<u8, bf16>(bytes).convert_to_f32_slice(values),
            Self::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(values),
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        }
    }

    /// Rounds `values` to this format, to nearest even, into `bytes`, which need no alignment.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), values.len() * self.size());
        let pairs = bytes.as_chunks_mut::<2>().0.iter_mut().zip(values);
        match self {
            Self::Bf16 => pairs.for_each(|(out, &value)| *out = bf16::from_f32(value).to_le_bytes()),
            Self::F16 => pairs.for_each(|(out, &value)| *out = f16::from_f32(value).to_le_bytes()),
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
