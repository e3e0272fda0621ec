//! What the kernels' tests share.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{Cpu, KernelSet, Operand};
use crate::DType;

pub(super) const DTYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

/// Every kernel set with every type.
pub(super) fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    KernelSet::available().into_iter().flat_map(move |set| DTYPES.map(|dtype| Cpu::new(set, dtype, threads)))
}

/// Seeded values between −1 and 1.
pub(super) fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut generator = StdRng::seed_from_u64(seed);
    (0..len).map(|_| generator.random_range(-1.0..1.0)).collect()
}

pub(super) fn encoded(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(values, &mut bytes);
    bytes
}

pub(super) fn rounded(dtype: DType, values: &[f32]) -> Vec<f32> {
    let mut out = vec![0.0; values.len()];
    dtype.decode(&encoded(dtype, values), &mut out);
    out
}

/// An operand's values, row-major.
pub(super) fn unstage(operand: &Operand) -> Vec<f32> {
    let mut values = vec![0.0; operand.rows() * operand.depth()];
    values.chunks_mut(operand.depth()).enumerate().for_each(|(row, out)| operand.read_row(row, out));
    values
}

/// The relative error of a value that `cpu` has written to an operand.
pub(super) fn operand_error(cpu: &Cpu) -> f64 {
    if cpu.arithmetic.narrow { 4e-3 } else { 2e-5 }
}

/// Asserts agreement within `error`, relative for values above 1.
#[track_caller]
pub(super) fn assert_close(cpu: &Cpu, actual: &[f32], expected: &[f64], error: f64) {
    assert_eq!(actual.len(), expected.len());
    for (at, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let close = (f64::from(actual) - expected).abs() <= error * expected.abs().max(1.0);
        assert!(close, "{} {}: value {at} is {actual}, not {expected}", cpu.arithmetic.set, cpu.dtype);
    }
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

pub(super) fn reference_norm(x: &[f64], weight: &[f32], epsilon: f32) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + f64::from(epsilon)).sqrt();
    x.iter().zip(wide(weight)).map(|(x, weight)| x / root * weight).collect()
}
