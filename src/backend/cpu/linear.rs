//! Packing a product's weights and its adapters' deltas.

use std::collections::BTreeMap;
use std::io;

use rankwise_kernels::cpu::{self as kernels, Cpu, Matrix, MatrixSource};

use crate::DType;
use crate::backend::{Activation, Delta, LinearWeights, WeightView};

pub(super) fn pack(cpu: &mut Cpu, weights: &LinearWeights<'_>) -> io::Result<Matrix> {
    let activation = match weights.activation {
        Activation::Identity => kernels::Activation::Identity,
        Activation::GatedSilu => kernels::Activation::GatedSilu,
        Activation::GeluTanh => kernels::Activation::GeluTanh,
    };
    let mut matrix = pack_parts(cpu, &weights.parts, weights.bias.as_deref(), activation)?;

    let mut adapters = BTreeMap::<_, Vec<_>>::new();
    for delta in &weights.deltas {
        adapters.entry(delta.adapter.index()).or_default().push(delta);
    }
    for (adapter, deltas) in adapters {
        let downs: Vec<_> = deltas.iter().map(|delta| delta.down).collect();
        let down = pack_parts(cpu, &downs, None, kernels::Activation::Identity)?;
        let (rank, up) = (down.outputs(), joined_ups(weights, &deltas, down.outputs()));
        let up = WeightView::new(bytemuck::cast_slice(&up), DType::F32, [weights.rows(), rank], rank);
        matrix.adapt(adapter, down, pack_parts(cpu, &[up], None, activation)?);
    }
    Ok(matrix)
}

fn pack_parts(
    cpu: &mut Cpu,
    parts: &[WeightView<'_>],
    bias: Option<&[f32]>,
    activation: kernels::Activation,
) -> io::Result<Matrix> {
    let rows: Vec<_> =
        parts.iter().flat_map(|part| (0..part.rows()).map(|row| (part.dtype(), part.row(row)))).collect();
    cpu.pack(&MatrixSource { rows: &rows, bias, activation })
}

/// The scaled `up` matrices of one adapter as blocks of one matrix, whose `rank` columns match the stacked `down`s.
fn joined_ups(weights: &LinearWeights<'_>, deltas: &[&Delta<'_>], rank: usize) -> Vec<f32> {
    let (mut joined, mut column) = (vec![0.0; weights.rows() * rank], 0);
    for delta in deltas {
        let first_row: usize = weights.parts[..delta.part].iter().map(WeightView::rows).sum();
        for (out, row) in joined.chunks_mut(rank).skip(first_row).zip(delta.up.to_f32().chunks(delta.up.columns())) {
            out[column..].iter_mut().zip(row).for_each(|(out, value)| *out = value * delta.scale);
        }
        column += delta.up.columns();
    }
    joined
}
