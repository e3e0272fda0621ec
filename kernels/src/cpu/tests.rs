//! Products and norms against plain references, on every kernel set and type.

use super::simd::with_simd;
use super::testing::*;
use super::{Cpu, Floats, Matrix, MatrixSource, Operand, RmsNorm};
use crate::DType;

/// Outputs and depths: under, at and over the edges of a strip, a panel and a segment.
const SHAPES: [(usize, usize); 5] = [(1, 1), (15, 7), (32, 16), (49, 35), (100, 130)];

fn pack(cpu: &mut Cpu, stored: DType, weights: &[f32], columns: usize, bias: Option<&[f32]>, gated: bool) -> Matrix {
    // One byte in, so that no row is aligned.
    let bytes = [vec![0], encoded(stored, weights)].concat();
    let rows: Vec<_> = bytes[1..].chunks(columns * stored.size()).map(|row| (stored, row)).collect();
    cpu.pack(&MatrixSource { rows: &rows, bias, gated }).unwrap()
}

fn stage(cpu: &Cpu, rows: &[f32], width: usize) -> Operand {
    let mut operand = Operand::default();
    // What the operand held before must not show through its padding.
    for (rows, width) in [(&vec![f32::NAN; rows.len() / width * (width + 32)][..], width + 32), (rows, width)] {
        let writer = operand.rewrite(cpu.arithmetic, rows.len() / width, width);
        for (row, values) in rows.chunks(width).enumerate() {
            // SAFETY: there is only this thread.
            with_simd!(cpu.arithmetic.set, |s| unsafe { writer.store_scaled(s, row, 0, values, 1.0) });
        }
    }
    operand
}

fn multiply(cpu: &Cpu, rows: &[f32], width: usize, matrix: &Matrix) -> Vec<f32> {
    let mut out = Floats::default();
    cpu.multiply(&stage(cpu, rows, width), matrix, &mut out);
    out.to_vec()
}

fn reference(input: &[f32], weights: &[f32], bias: &[f32]) -> Vec<f64> {
    let (depth, input, weights) = (weights.len() / bias.len(), wide(input), wide(weights));
    let row = |x| weights.chunks(depth).zip(bias).map(move |(w, &bias)| dot(x, w) + f64::from(bias));
    input.chunks(depth).flat_map(row).collect()
}

#[test]
fn products_match_the_reference() {
    for mut cpu in cpus(2) {
        for ((outputs, depth), stored) in SHAPES.into_iter().flat_map(|shape| DTYPES.map(|stored| (shape, stored))) {
            let (weights, bias) = (random(1, outputs * depth), random(2, outputs));
            let matrix = pack(&mut cpu, stored, &weights, depth, Some(&bias), false);
            let weights = rounded(cpu.dtype, &rounded(stored, &weights));
            for rows in (0..=13).chain([29]) {
                let input = rounded(cpu.dtype, &random(3, rows * depth));
                let expected = reference(&input, &weights, &bias);
                assert_close(&cpu, &multiply(&cpu, &input, depth, &matrix), &expected, 2e-5);

                let mut sums = random(4, rows * outputs);
                let expected: Vec<f64> = wide(&sums).iter().zip(expected).map(|(old, new)| old + new).collect();
                cpu.multiply_add(&stage(&cpu, &input, depth), &matrix, &mut sums);
                assert_close(&cpu, &sums, &expected, 2e-5);
            }
        }
    }
}

#[test]
fn gated_products_match_the_reference() {
    for mut cpu in cpus(2) {
        for (outputs, depth) in SHAPES {
            let weights = rounded(cpu.dtype, &random(1, 2 * outputs * depth));
            let mut bias = random(2, 2 * outputs);
            (bias[0], bias[outputs / 2]) = (-200.0, 200.0);
            let matrix = pack(&mut cpu, DType::F32, &weights, depth, Some(&bias), true);
            for rows in [1, 5, 27] {
                let input = rounded(cpu.dtype, &random(3, rows * depth));
                let both = reference(&input, &weights, &bias);
                let gate = |row: &[f64], at: usize| row[at] / (1.0 + (-row[at]).exp()) * row[outputs + at];
                let expected: Vec<f64> =
                    both.chunks(2 * outputs).flat_map(|row| (0..outputs).map(|at| gate(row, at))).collect();
                let mut out = Operand::default();
                cpu.multiply_gated(&stage(&cpu, &input, depth), &matrix, &mut out);
                assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu).max(5e-4));
            }
        }
    }
}

#[test]
fn a_row_of_a_product_is_the_same_in_any_batch_on_any_threads() {
    let (outputs, depth) = (70, 90);
    let input = random(1, 700 * depth);
    for (mut alone, many) in cpus(1).zip(cpus(3)) {
        let matrix = pack(&mut alone, DType::Bf16, &random(2, outputs * depth), depth, None, false);
        let expected: Vec<f32> = input.chunks(depth).flat_map(|row| multiply(&alone, row, depth, &matrix)).collect();
        for rows in (1..=25).chain([700]) {
            assert_eq!(multiply(&many, &input[..rows * depth], depth, &matrix), expected[..rows * outputs]);
        }
    }
}

#[test]
fn a_packed_matrix_gives_its_rows_back() {
    for mut cpu in cpus(2) {
        for (outputs, depth) in SHAPES {
            let weights = random(1, outputs * depth);
            let matrix = pack(&mut cpu, DType::F32, &weights, depth, None, false);
            let mut rows = vec![f32::NAN; weights.len()];
            rows.chunks_mut(depth).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
            assert_eq!(rows, rounded(cpu.dtype, &weights));
        }
    }
}

#[test]
fn norms_match_the_reference() {
    for cpu in cpus(2) {
        for (rows, width) in SHAPES {
            let (input, weight, epsilon) = (random(1, rows * width), random(2, width), 0.05);
            let expected: Vec<f64> =
                wide(&input).chunks(width).flat_map(|x| reference_norm(x, &weight, epsilon)).collect();
            let mut out = Operand::default();
            cpu.norm(&input, RmsNorm { weight: &weight, epsilon }, &mut out);
            assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu));
        }
    }
}
