//! Products and norms against plain references, on every kernel set and type.

use super::testing::*;
use super::{Activation, Adapters, Cpu, Floats, Matrix, MatrixSource, Norm, Operand};
use crate::DType;

/// Outputs and depths: under, at and over the edges of a strip, a panel and a segment.
const SHAPES: [(usize, usize); 5] = [(1, 1), (15, 7), (32, 16), (49, 35), (100, 130)];

fn pack(
    cpu: &mut Cpu,
    stored: DType,
    weights: &[f32],
    columns: usize,
    bias: Option<&[f32]>,
    activation: Activation,
) -> Matrix {
    // One byte in, so that no row is aligned.
    let bytes = [vec![0], encoded(stored, weights)].concat();
    let rows: Vec<_> = bytes[1..].chunks(columns * stored.size()).map(|row| (stored, row)).collect();
    cpu.pack(&MatrixSource { rows: &rows, bias, activation }).unwrap()
}

fn stage(cpu: &Cpu, rows: &[f32], width: usize) -> Operand {
    let mut operand = Operand::default();
    // What the operand held before must not show through its padding.
    for (rows, width) in [(&vec![f32::NAN; rows.len() / width * (width + 32)][..], width + 32), (rows, width)] {
        cpu.stage([rows.len() / width, width], &mut operand, |row, out| {
            out.copy_from_slice(&rows[row * width..][..width])
        });
    }
    operand
}

fn multiply(cpu: &Cpu, rows: &[f32], width: usize, matrix: &Matrix) -> Vec<f32> {
    let mut out = Floats::default();
    cpu.multiply(&stage(cpu, rows, width), matrix, &mut Adapters::default(), &mut out);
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
            let matrix = pack(&mut cpu, stored, &weights, depth, Some(&bias), Activation::Identity);
            let weights = rounded(cpu.dtype, &rounded(stored, &weights));
            for rows in (0..=13).chain([29]) {
                let input = rounded(cpu.dtype, &random(3, rows * depth));
                let expected = reference(&input, &weights, &bias);
                assert_close(&cpu, &multiply(&cpu, &input, depth, &matrix), &expected, 2e-5);

                let mut sums = random(4, rows * outputs);
                let expected: Vec<f64> = wide(&sums).iter().zip(expected).map(|(old, new)| old + new).collect();
                cpu.multiply_add(&stage(&cpu, &input, depth), &matrix, &mut Adapters::default(), &mut sums);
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
            let matrix = pack(&mut cpu, DType::F32, &weights, depth, Some(&bias), Activation::GatedSilu);
            for rows in [1, 5, 27] {
                let input = rounded(cpu.dtype, &random(3, rows * depth));
                let both = reference(&input, &weights, &bias);
                let gate = |row: &[f64], at: usize| row[at] / (1.0 + (-row[at]).exp()) * row[outputs + at];
                let expected: Vec<f64> =
                    both.chunks(2 * outputs).flat_map(|row| (0..outputs).map(|at| gate(row, at))).collect();
                let mut out = Operand::default();
                cpu.multiply_activated(&stage(&cpu, &input, depth), &matrix, &mut Adapters::default(), &mut out);
                assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu).max(5e-4));
            }
        }
    }
}

#[test]
fn gelu_products_match_the_reference() {
    let gelu = |x: f64| x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    for mut cpu in cpus(2) {
        for (outputs, depth) in SHAPES {
            let (weights, mut bias) = (rounded(cpu.dtype, &random(1, outputs * depth)), random(2, outputs));
            (bias[0], bias[outputs / 2]) = (-200.0, 200.0);
            let matrix = pack(&mut cpu, DType::F32, &weights, depth, Some(&bias), Activation::GeluTanh);
            let (input, mut out) = (rounded(cpu.dtype, &random(3, 27 * depth)), Operand::default());
            let expected: Vec<f64> = reference(&input, &weights, &bias).into_iter().map(gelu).collect();
            cpu.multiply_activated(&stage(&cpu, &input, depth), &matrix, &mut Adapters::default(), &mut out);
            assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu));
        }
    }
}

#[test]
fn deltas_match_merged_weights_and_ignore_the_other_rows() {
    let (outputs, depth) = (49, 35);
    // Adapters 1 and 4 leave this matrix alone.
    let ranks = [Some(1), None, Some(40), Some(16)];
    let rows: Vec<_> = (0..150).map(|row: usize| (row * row / 23 % 6).checked_sub(1)).collect();
    for mut cpu in cpus(3) {
        let (weights, bias) = (rounded(cpu.dtype, &random(1, outputs * depth)), random(2, outputs));
        let mut matrix = pack(&mut cpu, DType::F32, &weights, depth, Some(&bias), Activation::Identity);
        let mut merged = vec![weights.clone(); 5];
        for (adapter, rank) in ranks.into_iter().enumerate().filter_map(|(adapter, rank)| Some((adapter, rank?))) {
            let factor = |seed, len| random(seed + adapter as u64, len).iter().map(|x| x / 2.0).collect::<Vec<_>>();
            let [down, up] = [factor(10, rank * depth), factor(20, outputs * rank)].map(|it| rounded(cpu.dtype, &it));
            for (at, weight) in merged[adapter].iter_mut().enumerate() {
                *weight += (0..rank).map(|k| up[at / depth * rank + k] * down[k * depth + at % depth]).sum::<f32>();
            }
            let down = pack(&mut cpu, DType::F32, &down, depth, None, Activation::Identity);
            matrix.adapt(adapter, down, pack(&mut cpu, DType::F32, &up, rank, None, Activation::Identity));
        }
        let multiply = |input: &[f32], rows: &[Option<usize>]| {
            let (mut adapters, mut out) = (Adapters::default(), Floats::default());
            adapters.rows = rows.to_vec();
            cpu.multiply(&stage(&cpu, input, depth), &matrix, &mut adapters, &mut out);
            out.to_vec()
        };
        let input = rounded(cpu.dtype, &random(3, rows.len() * depth));
        let together = multiply(&input, &rows);
        for ((input, &adapter), actual) in input.chunks(depth).zip(&rows).zip(together.chunks(outputs)) {
            let expected = reference(input, adapter.map_or(&weights, |adapter| &merged[adapter]), &bias);
            assert_close(&cpu, actual, &expected, 5.0 * operand_error(&cpu));
            assert_eq!(actual, multiply(input, &[adapter]));
        }
    }
}

#[test]
fn a_row_of_a_product_is_the_same_in_any_batch_on_any_threads() {
    let (outputs, depth) = (70, 90);
    let input = random(1, 700 * depth);
    for (mut alone, many) in cpus(1).zip(cpus(3)) {
        let matrix = pack(&mut alone, DType::Bf16, &random(2, outputs * depth), depth, None, Activation::Identity);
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
            let matrix = pack(&mut cpu, DType::F32, &weights, depth, None, Activation::Identity);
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
            cpu.norm(&input, Norm { weight: &weight, bias: None, epsilon }, &mut out);
            assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu));

            let (input, bias) = (input.iter().map(|x| x + 3.0).collect::<Vec<_>>(), random(3, width));
            let layer_norm = |x: &[f64]| {
                let centred: Vec<f64> = x.iter().map(|it| it - x.iter().sum::<f64>() / width as f64).collect();
                reference_norm(&centred, &weight, epsilon).into_iter().zip(wide(&bias)).map(|(x, bias)| x + bias)
            };
            let expected: Vec<f64> = wide(&input).chunks(width).flat_map(layer_norm).collect();
            cpu.norm(&input, Norm { weight: &weight, bias: Some(&bias), epsilon }, &mut out);
            assert_close(&cpu, &unstage(&out), &expected, operand_error(&cpu));
        }
    }
}
