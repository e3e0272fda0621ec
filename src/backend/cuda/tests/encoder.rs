//! An encoder, as a decoder's sibling.

use super::toy::{LAYERS, RandomMatrix, norm, random};
use super::*;
use crate::backend::{Activation, Rope};

const JOINED: usize = 4;
const FEATURES: usize = 50;

fn linear<B: Backend>(backend: &mut B, seed: usize, size: [usize; 2], activation: Activation) -> B::Linear {
    let (matrix, bias) = (RandomMatrix::new(seed, size), Some(random(seed + 1, size[0], 0.5)));
    backend.load_linear(&LinearWeights { parts: vec![matrix.view()], bias, activation, deltas: vec![] }).unwrap()
}

/// The features of three tiles, which take two passes, and then those of the first alone.
fn encode<B: Backend>(parent: &B, geometry: &Geometry, tile_rows: usize, patch_bytes: usize) -> Vec<f32> {
    let limits = Limits { max_seqs: 2, max_step_tokens: 2 * tile_rows, max_picks: 2, max_len: tile_rows };
    let backend = &mut parent.sibling(geometry.clone(), limits).unwrap();
    let (hidden, mlp, plain) = (geometry.hidden, geometry.mlp, Activation::Identity);
    let embedding = linear(backend, 0, [hidden, patch_bytes], plain);
    let positions = backend.load_vector(&random(2, tile_rows * hidden, 1.0)).unwrap();
    let first_norm = norm(backend, 4, hidden, true);
    let connector = linear(backend, 6, [FEATURES, JOINED * hidden], plain);
    let layers: [_; LAYERS] = std::array::from_fn(|layer| {
        let seed = 100 * (layer + 1);
        let linears = [
            linear(backend, seed, [geometry.qkv_width(), hidden], plain),
            linear(backend, seed + 10, [hidden, geometry.query_heads() * geometry.head_dim], plain),
            linear(backend, seed + 20, [mlp, hidden], Activation::GeluTanh),
            linear(backend, seed + 30, [hidden, mlp], plain),
        ];
        (linears, [40, 50].map(|it| norm(backend, seed + it, hidden, true)))
    });
    let forward = |backend: &mut B| {
        backend.embed_patches(&embedding, &positions, &first_norm)?;
        for (layer, ([qkv, output, up, down], norms)) in layers.iter().enumerate() {
            backend.project_in(qkv)?;
            backend.attend(&Attention { layer, head_norms: None, window: None })?;
            backend.project_out(output, &norms[0])?;
            backend.project_in(up)?;
            backend.project_out(down, &norms[1])?;
        }
        backend.project_features(&connector)
    };

    let levels = [0.5, 1.0, 2.0].map(|scale| std::array::from_fn(|byte| scale * (byte as f32 / 128.0 - 1.0)));
    let pixels: Vec<_> = random(8, 3 * tile_rows * patch_bytes, 128.0).iter().map(|it| (it + 128.0) as u8).collect();
    let features = [3, 1].map(|tiles| {
        let pixels = &pixels[..tiles * tile_rows * patch_bytes];
        backend.encode(&Patches { pixels, tiles, levels: &levels }, &forward).unwrap()
    });
    features.concat()
}

#[test]
#[ignore = "needs a GPU"]
fn an_encoder_matches_the_cpu() {
    let alone = Groups::alone();
    let decoder = SIZES[2].geometry(&alone);
    let gpu = CudaBackend::new(decoder.clone(), LIMITS, alone.clone(), 0, 0.5).unwrap();
    let cpu = CpuBackend::new(decoder, LIMITS, alone, Some(1)).unwrap();
    // On Hopper, heads of 64 take keys two pages at a time, and 144 rows leave a lone page that is not full.
    for (dtype, head_dim, mlp, tile_rows, patch_bytes) in [
        (DType::Bf16, 64, 256, 256, 768),
        (DType::F16, 64, 136, 144, 48),
        (DType::F16, 72, 100, 36, 588),
        (DType::F16, 24, 64, 4, 27),
    ] {
        let geometry = Geometry {
            role: Role::Encoder,
            dtype,
            layers: LAYERS,
            hidden: 2 * head_dim,
            head_dim,
            query_groups: vec![1; 2],
            mlp,
            vocab: 0..0,
            rope: Rope { frequencies: vec![], scale: 1.0 },
        };
        let want = encode(&cpu, &geometry, tile_rows, patch_bytes);
        assert_eq!(want.len(), 4 * tile_rows / JOINED * FEATURES);
        let case = format!("{dtype}, heads of {head_dim}, {tile_rows} rows");
        assert_close(&encode(&gpu, &geometry, tile_rows, patch_bytes), &want, tolerance(dtype) / 2.0, &case);
    }
}
