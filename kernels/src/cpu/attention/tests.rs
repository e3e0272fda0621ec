//! Attention against a plain reference, and against itself under other batching.

use super::*;
use crate::DType;
use crate::cpu::testing::*;

/// Over two spans, ending inside a page.
const TOKENS: usize = 275;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);
const ROPE_SCALE: f32 = 1.25;
const EPSILON: f32 = 0.01;

struct Case {
    head_dim: usize,
    groups: &'static [usize],
    window: Option<usize>,
    norms: bool,
}

const CASES: [Case; 4] = [
    Case { head_dim: 64, groups: &[3], window: None, norms: false },
    Case { head_dim: 6, groups: &[2, 1, 13], window: Some(21), norms: true },
    Case { head_dim: 40, groups: &[1, 2], window: Some(150), norms: true },
    Case { head_dim: 16, groups: &[50], window: Some(1), norms: false },
];

impl Case {
    fn query_width(&self) -> usize {
        self.groups.iter().sum::<usize>() * self.head_dim
    }

    fn width(&self) -> usize {
        self.query_width() + 2 * self.groups.len() * self.head_dim
    }

    fn frequencies(&self) -> Vec<f32> {
        (0..self.head_dim / 2).map(|pair| 0.7_f32.powi(pair as i32)).collect()
    }

    fn norm_weights(&self) -> [Vec<f32>; 2] {
        [7, 8].map(|seed| random(seed, self.head_dim).iter().map(|weight| 2.0 * weight).collect())
    }

    fn sequence(&self, seed: u64) -> Vec<f32> {
        random(seed, TOKENS * self.width()).iter().map(|value| 2.0 * value).collect()
    }

    /// A cache for two sequences, with NaN in every page.
    fn cache(&self, cpu: &Cpu) -> PagedAttention {
        let heads = Heads {
            layers: 2,
            query_groups: self.groups.to_vec(),
            frequencies: self.frequencies(),
            rope_scale: ROPE_SCALE,
        };
        let mut attention = PagedAttention::new(cpu, heads, 2 * PAGES).unwrap();
        let nan = vec![f32::NAN; PAGES * PAGE_TOKENS * self.width()];
        self.step(cpu, &mut attention, &[(0, 0, &nan), (1, 0, &nan)], Rows::Sampled);
        attention
    }

    /// Feeds each (sequence, start, rows). Only sequence 0 samples.
    fn step(
        &self,
        cpu: &Cpu,
        attention: &mut PagedAttention,
        feeds: &[(usize, usize, &[f32])],
        rows: Rows,
    ) -> Vec<f32> {
        let tables = [0, 1].map(|sequence| (0..PAGES as u32).rev().map(|page| 2 * page + sequence).collect::<Vec<_>>());
        let mut chunks = feeds.iter().map(|&(sequence, start, qkv)| Chunk {
            start,
            tokens: qkv.len() / self.width(),
            pages: &tables[sequence],
            samples: sequence == 0,
        });
        attention.begin(cpu, &mut chunks);
        let weights = self.norm_weights();
        let head_norms = self.norms.then(|| weights.each_ref().map(|weight| RmsNorm { weight, epsilon: EPSILON }));
        let qkv: Vec<f32> = feeds.iter().flat_map(|feed| feed.2).copied().collect();
        let mut out = Operand::default();
        attention.attend(cpu, &Layer { index: 1, head_norms, window: self.window, rows }, &qkv, &mut out);
        unstage(&out)
    }

    /// Head `head` of every token, normed with `weight` and rotated.
    fn rotated(&self, qkv: &[f32], head: usize, weight: &[f32]) -> Vec<Vec<f64>> {
        let rotate = |(position, row): (usize, &[f32])| {
            let x = wide(&row[head * self.head_dim..][..self.head_dim]);
            let mut x = if self.norms { reference_norm(&x, weight, EPSILON) } else { x };
            for (low, frequency) in self.frequencies().into_iter().enumerate() {
                let (high, (sin, cos)) = (low + self.head_dim / 2, f64::from(position as f32 * frequency).sin_cos());
                (x[low], x[high]) = (x[low] * cos - x[high] * sin, x[high] * cos + x[low] * sin);
            }
            x.iter().map(|x| x * f64::from(ROPE_SCALE)).collect()
        };
        qkv.chunks(self.width()).enumerate().map(rotate).collect()
    }

    fn reference(&self, qkv: &[f32]) -> Vec<f64> {
        let (dim, heads, [query_norm, key_norm]) =
            (self.head_dim, self.query_width() / self.head_dim, self.norm_weights());
        let mut out = vec![0.0; TOKENS * heads * dim];
        let kv_heads = self.groups.iter().enumerate().flat_map(|(kv_head, &count)| vec![kv_head; count]);
        for (head, kv_head) in kv_heads.enumerate() {
            let keys = self.rotated(qkv, heads + kv_head, &key_norm);
            for (token, query) in self.rotated(qkv, head, &query_norm).iter().enumerate() {
                let seen = (token + 1).saturating_sub(self.window.unwrap_or(TOKENS))..=token;
                let weight = |key: usize| (dot(query, &keys[key]) / (dim as f64).sqrt()).exp();
                let total: f64 = seen.clone().map(weight).sum();
                for (key, weight) in seen.map(|key| (key, weight(key) / total)) {
                    let value = &qkv[key * self.width() + (heads + self.groups.len() + kv_head) * dim..][..dim];
                    out[(token * heads + head) * dim..]
                        .iter_mut()
                        .zip(value)
                        .for_each(|(out, &v)| *out += weight * f64::from(v));
                }
            }
        }
        out
    }
}

#[test]
fn attention_matches_the_reference() {
    for case in CASES {
        let qkv = case.sequence(1);
        let expected = case.reference(&qkv);
        for cpu in cpus(2) {
            let actual = case.step(&cpu, &mut case.cache(&cpu), &[(0, 0, &qkv)], Rows::All);
            let error = match cpu.dtype {
                DType::Bf16 => 5e-2,
                DType::F16 => 5e-3,
                DType::F32 => 2e-5,
            };
            assert_close(&cpu, &actual, &expected, error);
        }
    }
}

#[test]
fn attention_is_the_same_in_any_chunks_and_batch_on_any_threads() {
    for case in CASES {
        let (qkv, other, width, out_width) = (case.sequence(1), case.sequence(2), case.width(), case.query_width());
        for (alone, many) in cpus(1).zip(cpus(3)) {
            let expected = case.step(&alone, &mut case.cache(&alone), &[(0, 0, &qkv)], Rows::All);
            let (mut attention, mut start) = (case.cache(&many), 0);
            for (step, tokens) in [1, 1, 13, 1, 1, 110, 1, 1, 1, 37, 90, 1, 5, 1, 11].into_iter().enumerate() {
                let end = start + tokens;
                let feeds = [(1, step, &other[step * width..][..width]), (0, start, &qkv[start * width..end * width])];
                if step % 3 == 2 {
                    let actual = case.step(&many, &mut attention, &feeds, Rows::Sampled);
                    assert_eq!(actual, expected[(end - 1) * out_width..end * out_width]);
                } else {
                    let actual = case.step(&many, &mut attention, &feeds, Rows::All);
                    assert_eq!(actual[out_width..], expected[start * out_width..end * out_width]);
                }
                start = end;
            }
            assert_eq!(start, TOKENS);
        }
    }
}

#[test]
#[should_panic = "writes one KV page twice"]
fn two_chunks_cannot_write_one_page() {
    let (case, cpu) = (&CASES[0], cpus(1).next().unwrap());
    let row = vec![0.0; case.width()];
    case.step(&cpu, &mut case.cache(&cpu), &[(0, 0, &row), (0, 1, &row)], Rows::All);
}
