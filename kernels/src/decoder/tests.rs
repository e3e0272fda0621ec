//! Each kernel against a plain reference.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::cuda::{Buffer, Device, DevicePtr, Stream};

struct Bench {
    stream: Stream,
    dtype: DType,
    random: StdRng,
}

impl Bench {
    fn new(dtype: DType) -> Self {
        Self { stream: Stream::new(&Device::open(0).unwrap()).unwrap(), dtype, random: StdRng::seed_from_u64(1) }
    }

    fn bits(&self, values: &[f32]) -> Vec<u16> {
        let mut bits = vec![0; values.len()];
        self.dtype.encode(values, bytemuck::cast_slice_mut(&mut bits));
        bits
    }

    fn widen(&self, bits: &[u16]) -> Vec<f32> {
        let mut values = vec![0.0; bits.len()];
        self.dtype.decode(bytemuck::cast_slice(bits), &mut values);
        values
    }

    /// Values that the type holds exactly.
    fn values(&mut self, len: usize, scale: f32) -> Vec<f32> {
        let values: Vec<f32> = (0..len).map(|_| self.random.random_range(-scale..scale)).collect();
        self.widen(&self.bits(&values))
    }

    fn upload<T: Pod>(&self, values: &[T]) -> Buffer<T> {
        Buffer::from_slice(&self.stream, values).unwrap()
    }

    fn poisoned<T: Pod>(&self, len: usize) -> Buffer<T> {
        let buffer = Buffer::uninitialized(self.stream.device(), len).unwrap();
        buffer.fill_bytes(&self.stream, 0xff).unwrap();
        buffer
    }

    fn read(&self, buffer: &Buffer<u16>) -> Vec<f32> {
        self.widen(&buffer.to_vec(&self.stream).unwrap())
    }
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32, case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let typical = (dot(want, want) / want.len() as f32).sqrt();
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance * (typical + want.abs()), "{case}: [{at}] is {got}, not {want}");
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn normed(row: &[f32], weight: &[f32]) -> Vec<f32> {
    let scale = (dot(row, row) / row.len() as f32 + 1e-5).sqrt().recip();
    row.iter().zip(weight).map(|(x, w)| x * scale * w).collect()
}

fn product(input: &[f32], weights: &[f32], bias: &[f32]) -> Vec<f32> {
    let columns = weights.len() / bias.len();
    input.chunks(columns).flat_map(|x| weights.chunks(columns).zip(bias).map(|(w, b)| dot(x, w) + b)).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn products_and_norms_match_the_reference() {
    for (dtype, hidden, inner, wide, has_bias) in [
        (DType::Bf16, 72, 40, 400, false),
        (DType::Bf16, 72, 136, 30_000, false),
        (DType::Bf16, 200, 5000, 400, true),
        (DType::F16, 1096, 712, 400, false),
        (DType::Bf16, 6408, 136, 48, true),
    ] {
        let mut b = Bench::new(dtype);
        let spec = Specialization::new(dtype, hidden, 64).unwrap();
        let mut products = Products::new(&b.stream, spec).unwrap();
        let rows = RowKernels::new(b.stream.device(), spec).unwrap();
        let [(down, down_bias, down_matrix), (up, up_bias, up_matrix)] =
            [(hidden, inner), (wide, hidden)].map(|(rows, columns)| {
                let (weights, bias) = (b.values(rows * columns, 0.1), b.values(rows, 1.0));
                let uploaded = has_bias.then(|| (b.upload(&bias), b.upload(&b.bits(&bias))));
                let bias = if has_bias { bias } else { vec![0.0; rows] };
                let matrix = Matrix { weights: b.upload(&b.bits(&weights)), columns, bias: uploaded };
                (weights, bias, matrix)
            });

        for (tokens, folds) in [
            (1, true),
            (3, false),
            (8, true),
            (9, true),
            (16, true),
            (17, true),
            (37, false),
            (64, true),
            (100, true),
            (128, true),
            (200, false),
            (600, false),
            (9000, false),
        ] {
            // Enough tiles for Hopper's gated kernel, on the shape whose reference is cheap.
            if tokens == 9000 && inner > 100 {
                continue;
            }
            let folds = folds && tokens <= products.fused_tokens();
            let case = format!("{dtype}, {hidden} x {inner}, {tokens} tokens");
            let (x, start, weight) =
                (b.values(tokens * inner, 1.0), b.values(tokens * hidden, 1.0), b.values(hidden, 2.0));
            let (x_buffer, residual, weight_buffer) = (b.upload(&b.bits(&x)), b.upload(&start), b.upload(&weight));
            let (middle, values, scratch) =
                (b.poisoned(tokens * hidden), b.poisoned(tokens * wide), b.poisoned(tokens * wide));
            let (gated, sums) = (b.poisoned(tokens * wide / 2), b.poisoned(tokens * wide));
            // SAFETY: every array has the documented size, and is read back before it is dropped.
            unsafe {
                let fold = folds.then_some(FoldedNorm { weight: weight_buffer.ptr(), normed: middle.ptr() });
                let input = Input { rows: x_buffer.ptr(), tokens, folded_epsilon: None };
                products
                    .run(&b.stream, &down_matrix, input, Output::Sums { sums: residual.ptr(), add: true, fold })
                    .unwrap();
                if !folds {
                    let (residual, weight, normed) = (residual.ptr(), weight_buffer.ptr(), middle.ptr());
                    let norm = RmsNorm { residual, weight, normed, epsilon: 1e-5 };
                    rows.rms_norm(&b.stream, tokens, true, norm).unwrap();
                }
                for output in [
                    Output::Values(values.ptr()),
                    Output::Gated { values: gated.ptr(), scratch: scratch.ptr() },
                    Output::Sums { sums: sums.ptr(), add: false, fold: None },
                ] {
                    let input = Input { rows: middle.ptr(), tokens, folded_epsilon: folds.then_some(1e-5) };
                    products.run(&b.stream, &up_matrix, input, output).unwrap();
                }
            }

            let stream: Vec<f32> = product(&x, &down, &down_bias).iter().zip(&start).map(|(a, b)| a + b).collect();
            assert_close(&residual.to_vec(&b.stream).unwrap(), &stream, 1e-4, &case);
            let input: Vec<f32> = stream.chunks(hidden).flat_map(|row| normed(row, &weight)).collect();
            let want = product(&input, &up, &up_bias);
            assert_close(&b.read(&values), &want, 0.015, &case);
            assert_close(&sums.to_vec(&b.stream).unwrap(), &want, 0.015, &case);
            let silu = |rows: &[f32], i: usize| rows[i] / (1.0 + (-rows[i]).exp()) * rows[8 + i];
            let want: Vec<f32> = want.chunks(16).flat_map(|rows| (0..8).map(move |i| silu(rows, i))).collect();
            assert_close(&b.read(&gated), &want, 0.04, &case);
        }
    }
}

fn rotated(head: &[f32], position: usize, frequencies: &[f32]) -> Vec<f32> {
    let (low, high) = head.split_at(frequencies.len());
    let turn = |i: usize| (position as f32 * frequencies[i]).sin_cos();
    let first = (0..low.len()).map(|i| low[i] * turn(i).1 - high[i] * turn(i).0);
    first.chain((0..low.len()).map(|i| high[i] * turn(i).1 + low[i] * turn(i).0)).collect()
}

fn attended(query: &[f32], seen: &[[Vec<f32>; 2]]) -> Vec<f32> {
    let weights: Vec<f32> = seen.iter().map(|[key, _]| (dot(query, key) / (query.len() as f32).sqrt()).exp()).collect();
    let total: f32 = weights.iter().sum();
    (0..query.len()).map(|i| seen.iter().zip(&weights).map(|([_, value], w)| value[i] * w / total).sum()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn attention_matches_the_reference() {
    const TABLE: usize = 12;
    // How many tokens each of three sequences is fed, step by step.
    let steps = [[1, 63, 300], [1, 1, 340], [130, 1, 1], [1, 1, 1], [1, 2, 1]];
    for (dtype, head_dim, groups, window, has_norms) in [
        (DType::Bf16, 128, &[2, 1][..], None, true),
        (DType::Bf16, 64, &[4], Some(400), false),
        (DType::F16, 16, &[18, 3], Some(24), true),
        (DType::F16, 208, &[1], None, false),
    ] {
        let mut b = Bench::new(dtype);
        let spec = Specialization::new(dtype, 8, head_dim).unwrap();
        let attention = PagedAttention::new(&b.stream, spec, groups, 3).unwrap();
        let row_kernels = RowKernels::new(b.stream.device(), spec).unwrap();
        let kv_head_of: Vec<usize> = groups.iter().enumerate().flat_map(|(head, &n)| vec![head; n]).collect();
        let (queries, kv_heads) = (kv_head_of.len(), groups.len());
        let width = (queries + 2 * kv_heads) * head_dim;
        let frequencies: Vec<f32> = (0..head_dim / 2).map(|i| 0.8f32.powi(i as i32)).collect();
        let norms = [b.values(head_dim, 2.0), b.values(head_dim, 2.0)];
        let (frequency_buffer, norm_buffers) = (b.upload(&frequencies), norms.each_ref().map(|norm| b.upload(norm)));
        let cache = b.poisoned(3 * TABLE * kv_heads * 2 * PAGE_TOKENS * head_dim);
        let entries = 3 * TABLE as u32;
        let grants: Vec<u32> = [entries].into_iter().chain((0..entries).flat_map(|i| [i, i * 7 % entries])).collect();
        let (grants, page_tables) = (b.upload(&grants), b.poisoned(3 * TABLE));
        let mut history = vec![vec![Vec::<[Vec<f32>; 2]>::new(); kv_heads]; 3];

        for counts in steps {
            let mut slots = [0, 1, 2];
            slots.sort_by_key(|&slot| counts[slot] > 1);
            let (mut rows, mut feeds) = (Vec::new(), Vec::new());
            for slot in slots {
                let (count, start) = (counts[slot], history[slot][0].len());
                let (slot, positions) = (slot as u32, start as u32..(start + count) as u32);
                if count > 1 {
                    feeds.push((rows.len(), slot, positions.clone()));
                }
                rows.extend(positions.map(|position| TokenRow { token: 0, slot, position }));
            }
            let (parts, tiles) = (
                attention.work().parts(&rows[..3 - feeds.len()], attention.work().part_count(3)),
                attention.work().tiles(feeds),
            );
            let part_buffer = b.upload(&parts);
            let (tokens, qkv) = (rows.len(), b.values(rows.len() * width, 2.0));
            let (row_buffer, tile_buffer, qkv_buffer) = (b.upload(&rows), b.upload(&tiles), b.upload(&b.bits(&qkv)));
            let (rotations, residual) = (b.poisoned(tokens * head_dim / 2), b.poisoned(tokens * 8));
            let output = b.poisoned(tokens * queries * head_dim);
            let begin = BeginStep {
                rows: row_buffer.ptr(),
                last_tokens: DevicePtr::NULL,
                table: DevicePtr::NULL,
                residual: residual.ptr(),
                frequencies: frequency_buffer.ptr(),
                rotations: rotations.ptr(),
                grants: grants.ptr(),
                page_tables: page_tables.ptr(),
                rope_scale: 1.0,
                pairs: frequencies.len() as u32,
                vocab_start: 0,
                vocab_len: 0,
            };
            let step = AttentionStep {
                parts: part_buffer.ptr(),
                part_count: parts.len(),
                tiles: tile_buffer.ptr(),
                tile_count: tiles.len(),
                page_tables: page_tables.ptr(),
                table_len: TABLE,
                rotations: rotations.ptr(),
                qkv: qkv_buffer.ptr(),
                output: output.ptr(),
            };
            let head_norms = has_norms.then_some((norm_buffers.each_ref().map(Buffer::ptr), 1e-5));
            // SAFETY: every array has the documented size, and the output is read back before any is dropped.
            unsafe {
                row_kernels.begin_step(&b.stream, tokens, begin).unwrap();
                b.stream.synchronize().unwrap();
                attention
                    .run(
                        &b.stream,
                        step,
                        AttentionLayer { cache: cache.ptr(), head_norms, window, only_last_tokens: false },
                    )
                    .unwrap();
            }

            let mut want = Vec::new();
            for (row, qkv) in rows.iter().zip(qkv.chunks(width)) {
                let heads: Vec<&[f32]> = qkv.chunks(head_dim).collect();
                let prepared = |head: usize, norm: &[f32]| {
                    let head = if has_norms { normed(heads[head], norm) } else { heads[head].to_vec() };
                    rotated(&head, row.position as usize, &frequencies)
                };
                let sequence = &mut history[row.slot as usize];
                for (head, past) in sequence.iter_mut().enumerate() {
                    past.push([prepared(queries + head, &norms[1]), heads[queries + kv_heads + head].to_vec()]);
                }
                for (query, &head) in kv_head_of.iter().enumerate() {
                    let first = sequence[head].len().saturating_sub(window.unwrap_or(usize::MAX));
                    want.extend(attended(&prepared(query, &norms[0]), &sequence[head][first..]));
                }
            }
            let tolerance = if dtype == DType::F16 { 0.01 } else { 0.06 };
            assert_close(
                &b.read(&output),
                &want,
                tolerance,
                &format!("{dtype}, head size {head_dim}, step {counts:?}"),
            );
        }
    }
}
