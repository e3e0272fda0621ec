//! A small random decoder with adapters, for any backend and plan.

use std::ops::Range;

use rand::prelude::*;

use crate::backend::{
    Activation, Attention, Backend, Delta, Geometry, Groups, LinearWeights, Norm, Result, Role, Rope, WeightView,
};
use crate::{Adapter, DType};

/// So few that an outcome's alternatives are its whole distribution.
pub const VOCAB: usize = 50;
pub const LAYERS: usize = 2;

/// The same values in ±`scale` for the same seed.
pub fn random(seed: usize, len: usize, scale: f32) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed as u64);
    (0..len).map(|_| rng.random_range(-scale..scale)).collect()
}

/// A matrix whose products are about as large as their inputs.
pub struct RandomMatrix(Vec<f32>, [usize; 2]);

impl RandomMatrix {
    pub fn new(seed: usize, [rows, columns]: [usize; 2]) -> Self {
        Self(random(seed, rows * columns, (3.0 / columns as f32).sqrt()), [rows, columns])
    }

    pub fn view(&self) -> WeightView<'_> {
        WeightView::new(bytemuck::cast_slice(&self.0), DType::F32, self.1, self.1[1])
    }
}

pub fn norm<B: Backend>(backend: &mut B, seed: usize, len: usize, has_bias: bool) -> Norm<B::Vector> {
    let weight: Vec<_> = random(seed, len, 0.5).iter().map(|value| 1.0 + value).collect();
    let bias = has_bias.then(|| backend.load_vector(&random(seed + 1, len, 0.5)).unwrap());
    Norm { weight: backend.load_vector(&weight).unwrap(), bias, epsilon: 1e-5 }
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub dtype: DType,
    pub hidden: usize,
    pub head_dim: usize,
    pub query_groups: &'static [usize],
    pub mlp: usize,
    pub window: Option<usize>,
    /// Whether it has biases and head norms.
    pub has_extras: bool,
}

/// One side of a matrix: its whole size, and a rank's part of that.
#[derive(Clone)]
struct Side(usize, Range<usize>);

impl Side {
    /// An even share of `all`, in whole units.
    fn share(all: usize, unit: usize, groups: &Groups) -> Self {
        let bound = |rank| all / unit * rank / groups.tensor.n_ranks() * unit;
        Self(all, bound(groups.tensor.rank())..bound(groups.tensor.rank() + 1))
    }
}

impl Sizes {
    pub fn geometry(&self, groups: &Groups) -> Geometry {
        let frequencies = (0..self.head_dim / 2).map(|pair| 0.8f32.powi(pair as i32)).collect();
        Geometry {
            role: Role::Decoder,
            dtype: self.dtype,
            layers: LAYERS / groups.pipeline.n_ranks(),
            hidden: self.hidden,
            head_dim: self.head_dim,
            query_groups: self.query_groups[Side::share(self.query_groups.len(), 1, groups).1].to_vec(),
            mlp: Side::share(self.mlp, 8, groups).1.len(),
            vocab: Side::share(VOCAB, 1, groups).1,
            rope: Rope { frequencies, scale: 1.0 },
        }
    }
}

struct Layer<B: Backend> {
    point: u32,
    /// Queries, keys and values; the output; gate and up; down.
    linears: [B::Linear; 4],
    attention: Attention<B::Vector>,
    norms: [Norm<B::Vector>; 2],
}

/// One rank's shard. Adapter 0 has rank 16 everywhere, 1 has small ranks on some parts, 2 has a large one on others,
/// and 3 has no deltas.
pub struct Toy<B: Backend> {
    table: Option<B::Linear>,
    first_norm: Norm<B::Vector>,
    layers: Vec<Layer<B>>,
    head: Option<B::Linear>,
}

impl<B: Backend> Toy<B> {
    pub fn load(backend: &mut B, sizes: Sizes, groups: &Groups) -> Self {
        let Sizes { hidden, head_dim, query_groups, has_extras, .. } = sizes;
        let kv = Side::share(query_groups.len() * head_dim, head_dim, groups);
        let queries_before = |end: usize| query_groups[..end / head_dim].iter().sum::<usize>() * head_dim;
        let query = Side(queries_before(kv.0), queries_before(kv.1.start)..queries_before(kv.1.end));
        let (whole, mlp, vocab) =
            (Side(hidden, 0..hidden), Side::share(sizes.mlp, 8, groups), Side::share(VOCAB, 1, groups));
        let (stage, each) = (groups.pipeline.rank(), LAYERS / groups.pipeline.n_ranks());

        let layers = (stage * each..(stage + 1) * each).map(|layer| {
            let seed = 1000 * (layer + 1);
            // Of the ranks that divide a product's columns, only the first adds the bias.
            let (biases_in, biases_out) = (has_extras, has_extras && groups.tensor.rank() == 0);
            let (plain, gated) = (Activation::Identity, Activation::GatedSilu);
            let linears = [
                linear(
                    backend,
                    seed,
                    &[(&query, [16, 3, 0]), (&kv, [16, 0, 0]), (&kv, [16, 21, 0])],
                    &whole,
                    biases_in,
                    plain,
                ),
                linear(backend, seed + 100, &[(&whole, [16, 0, 80])], &query, biases_out, plain),
                linear(backend, seed + 200, &[(&mlp, [16, 0, 80]), (&mlp, [16, 1, 0])], &whole, biases_in, gated),
                linear(backend, seed + 300, &[(&whole, [16, 8 * layer, 0])], &mlp, biases_out, plain),
            ];
            let head_norms = has_extras.then(|| [400, 410].map(|it| norm(backend, seed + it, head_dim, false)));
            Layer {
                point: layer as u32 + 1,
                linears,
                attention: Attention { layer: layer % each, head_norms, window: sizes.window },
                norms: [seed + 500, seed + 1999].map(|seed| norm(backend, seed, hidden, false)),
            }
        });
        let layers = layers.collect();
        let mut vocabulary = |seed| linear(backend, seed, &[(&vocab, [0, 4, 0])], &whole, false, Activation::Identity);
        let (table, head) = ((stage == 0).then(|| vocabulary(0)), groups.samples().then(|| vocabulary(100)));
        Self { table, head, first_norm: norm(backend, 1000 * stage * each + 1999, hidden, false), layers }
    }

    pub fn forward(&self, backend: &mut B) -> Result<()> {
        match &self.table {
            Some(table) => backend.embed(table, &self.first_norm).and_then(|()| backend.observe(0))?,
            None => backend.receive(&self.first_norm)?,
        }
        for Layer { point, linears: [qkv, output, gate_up, down], attention, norms } in &self.layers {
            backend.project_in(qkv)?;
            backend.attend(attention)?;
            backend.project_out(output, &norms[0])?;
            backend.project_in(gate_up)?;
            backend.project_out(down, &norms[1])?;
            backend.observe(*point)?;
        }
        match &self.head {
            Some(head) => backend.project_logits(head),
            None => backend.send(),
        }
    }
}

/// Each part comes with the rank of each adapter's delta, or 0.
fn linear<B: Backend>(
    backend: &mut B,
    seed: usize,
    parts: &[(&Side, [usize; 3])],
    columns: &Side,
    has_bias: bool,
    activation: Activation,
) -> B::Linear {
    let (mut matrices, mut factors, mut bias) = (Vec::new(), Vec::new(), Vec::new());
    for (part, (rows, ranks)) in parts.iter().enumerate() {
        let seed = seed + 10 * part;
        matrices.push((RandomMatrix::new(seed, [rows.0, columns.0]), &rows.1));
        bias.extend_from_slice(&random(seed + 1, rows.0, 0.5)[rows.1.clone()]);
        for (adapter, &rank) in ranks.iter().enumerate().filter(|(_, rank)| **rank > 0) {
            let (down, up) = (
                RandomMatrix::new(seed + 2 + adapter, [rank, columns.0]),
                RandomMatrix::new(seed + 5 + adapter, [rows.0, rank]),
            );
            factors.push((Adapter(adapter as u32), part, rank, down, up));
        }
    }
    let deltas = factors.iter().map(|(adapter, part, rank, down, up)| Delta {
        adapter: *adapter,
        part: *part,
        down: down.view().window(0..*rank, columns.1.clone()),
        up: up.view().window(parts[*part].0.1.clone(), 0..*rank),
        scale: 0.6,
    });
    let parts =
        matrices.iter().map(|(matrix, rows)| matrix.view().window((*rows).clone(), columns.1.clone())).collect();
    backend
        .load_linear(&LinearWeights { parts, bias: has_bias.then_some(bias), activation, deltas: deltas.collect() })
        .unwrap()
}
