//! Adapters in every product of a one-layer model, against the same model with merged weights.

use rand::prelude::*;

use super::*;
use crate::Adapter;
use crate::backend::{Activation, Attention, Delta, LinearWeights, Role, Rope, WeightView};

/// The width of the residual stream, of the one head and of every matrix.
const WIDTH: usize = 24;
/// The parts of the queries, keys and values; the output; the gate and up; the down; and the head.
const PARTS: [usize; 5] = [3, 1, 2, 1, 1];

fn random(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed as u64);
    (0..len).map(|_| rng.random_range(-0.3..0.3)).collect()
}

fn view(values: &[f32], rows: usize) -> WeightView<'_> {
    let columns = values.len() / rows;
    WeightView::new(bytemuck::cast_slice(values), DType::F32, [rows, columns], columns)
}

/// Two adapters of differing ranks, each of which leaves some parts alone; or one of them merged.
fn load(backend: &mut CpuBackend, product: usize, merged: Option<usize>) -> kernels::Matrix {
    let mut parts: Vec<_> = (0..PARTS[product]).map(|part| random(3 * product + part, WIDTH * WIDTH)).collect();
    let mut factors = Vec::new();
    for (adapter, part) in (0..2).flat_map(|adapter| (0..PARTS[product]).map(move |part| (adapter, part))) {
        let (seed, rank) = (100 + 100 * adapter + 3 * product + part, [3, 0, 19, 8][(product + part + adapter) % 4]);
        let (down, up, scale) = (random(seed, rank * WIDTH), random(seed + 50, WIDTH * rank), 0.5 + part as f32);
        if merged == Some(adapter) {
            for (at, weight) in parts[part].iter_mut().enumerate() {
                *weight +=
                    scale * (0..rank).map(|k| up[at / WIDTH * rank + k] * down[k * WIDTH + at % WIDTH]).sum::<f32>();
            }
        }
        factors.extend((rank > 0).then_some((Adapter(adapter as u32), part, rank, down, up, scale)));
    }
    let deltas = factors.iter().map(|&(adapter, part, rank, ref down, ref up, scale)| Delta {
        adapter,
        part,
        down: view(down, rank),
        up: view(up, WIDTH),
        scale,
    });
    let weights = LinearWeights {
        parts: parts.iter().map(|part| view(part, WIDTH)).collect(),
        bias: None,
        activation: if product == 2 { Activation::GatedSilu } else { Activation::Identity },
        deltas: deltas.collect(),
    };
    backend.load_linear(&weights).unwrap()
}

/// The logits of prompts under `adapters`: for the first token of each, and its last.
fn logits(dtype: DType, merged: Option<usize>, adapters: &[Option<usize>]) -> Vec<f32> {
    let rope = Rope { frequencies: random(0, WIDTH / 2), scale: 1.0 };
    let geometry = Geometry {
        role: Role::Decoder,
        dtype,
        layers: 1,
        hidden: WIDTH,
        head_dim: WIDTH,
        query_groups: vec![1],
        mlp: WIDTH,
        vocab: 0..WIDTH,
        rope,
    };
    let mut backend = CpuBackend::new(geometry, LIMITS, Groups::alone(), Some(2)).unwrap();
    let table = load(&mut backend, 4, None);
    let [qkv, output, gate_up, down, head] = std::array::from_fn(|product| load(&mut backend, product, merged));
    backend.allocate_pages(LIMITS.max_seqs * PAGES_EACH as usize).unwrap();

    let input = Input::Given((1..8).map(Token).collect());
    let feed = |slot| Feed { scored: vec![Token(2)], ..Feed::new(Slot(slot), 0, input.clone(), Sample::Next) };
    let mut step = admitting((0..adapters.len() as u32).map(feed).collect());
    for (admission, adapter) in step.admitted.iter_mut().zip(adapters) {
        admission.adapter = adapter.map(|adapter| Adapter(adapter as u32));
    }
    let norm = Norm { weight: vec![1.0; WIDTH], bias: None, epsilon: 1e-5 };
    let forward = |backend: &mut CpuBackend| {
        backend.embed(&table, &norm)?;
        backend.project_in(&qkv)?;
        backend.attend(&Attention { layer: 0, head_norms: None, window: None })?;
        backend.project_out(&output, &norm)?;
        backend.project_in(&gate_up)?;
        backend.project_out(&down, &norm)?;
        backend.project_logits(&head)
    };
    backend.submit(&step, &forward).unwrap();
    backend.logits.to_vec()
}

const MIXED: [Option<usize>; 3] = [Some(1), None, Some(0)];

#[test]
fn adapters_match_merged_weights() {
    let expected = MIXED.map(|adapter| logits(DType::F32, adapter, &[None])).concat();
    let actual = logits(DType::F32, None, &MIXED);
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4));
}

#[test]
fn an_adapter_gives_the_same_bits_in_any_batch() {
    for dtype in DTYPES {
        assert_eq!(logits(dtype, None, &MIXED), MIXED.map(|adapter| logits(dtype, None, &[adapter])).concat());
    }
}
