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
    sight: Sight,
    norms: bool,
}

const CASES: [Case; 4] = [
    Case { head_dim: 64, groups: &[3], sight: Sight::Causal, norms: false },
    Case { head_dim: 6, groups: &[2, 1, 13], sight: Sight::Window(21), norms: true },
    Case { head_dim: 40, groups: &[1, 2], sight: Sight::Window(150), norms: true },
    Case { head_dim: 16, groups: &[50], sight: Sight::Window(1), norms: false },
];

fn table(sequence: u32) -> Vec<u32> {
    (0..PAGES as u32).rev().map(|page| 2 * page + sequence).collect()
}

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
        let mut attention =
            PagedAttention::new(cpu, heads, Capacity { pages: 2 * PAGES, guesses: 40, chunk_guesses: 40 }).unwrap();
        let nan = vec![f32::NAN; PAGES * PAGE_TOKENS * self.width()];
        self.step(cpu, &mut attention, &[(0, 0, &nan), (1, 0, &nan)], Rows::Kept);
        attention
    }

    /// Feeds each (sequence, start, rows). Only sequence 0 keeps a row.
    fn step(
        &self,
        cpu: &Cpu,
        attention: &mut PagedAttention,
        feeds: &[(usize, usize, &[f32])],
        rows: Rows,
    ) -> Vec<f32> {
        let tables = [0, 1].map(table);
        let mut chunks = feeds.iter().map(|&(sequence, start, qkv)| Chunk {
            start,
            tokens: qkv.len() / self.width(),
            pages: &tables[sequence],
            kept: usize::from(sequence == 0),
            parents: &[],
        });
        let positions = chunks.clone().flat_map(|chunk| chunk.start as u32..(chunk.start + chunk.tokens) as u32);
        let positions: Vec<u32> = positions.collect();
        attention.begin(cpu, &mut chunks, &positions);
        self.attend(cpu, attention, &feeds.iter().flat_map(|feed| feed.2).copied().collect::<Vec<_>>(), rows)
    }

    fn attend(&self, cpu: &Cpu, attention: &mut PagedAttention, qkv: &[f32], rows: Rows) -> Vec<f32> {
        let weights = self.norm_weights();
        let head_norms =
            self.norms.then(|| weights.each_ref().map(|weight| Norm { weight, bias: None, epsilon: EPSILON }));
        let mut out = Operand::default();
        attention.attend(cpu, &Layer { index: 1, head_norms, sight: self.sight, rows }, qkv, &mut out);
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
                let seen = match self.sight {
                    Sight::Causal => 0..token + 1,
                    Sight::Window(window) => (token + 1).saturating_sub(window)..token + 1,
                    Sight::Whole => 0..TOKENS,
                };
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
    for case in CASES.into_iter().chain([Case { head_dim: 72, groups: &[1, 1], sight: Sight::Whole, norms: false }]) {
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
                    let actual = case.step(&many, &mut attention, &feeds, Rows::Kept);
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
fn each_path_of_a_tree_attends_as_a_sequence_and_can_be_moved_into_place() {
    // A chain, then forks from the root and from earlier guesses, one of them longer than a page.
    let forks = [None, Some(0), None, Some(2), Some(0), Some(4), Some(1), Some(3), Some(5)];
    let parents: Vec<Option<u32>> = forks.into_iter().chain((8..28).map(Some)).chain([Some(26), None]).collect();
    let path = |guess: usize| {
        let mut path: Vec<_> = std::iter::successors(Some(guess), |&it| Some(parents[it]? as usize)).collect();
        path.reverse();
        path
    };
    for (case, root) in CASES.iter().zip([126, 32, 239, 3]) {
        let (qkv, width, out_width, pages) = (case.sequence(1), case.width(), case.query_width(), table(0));
        let row = |place: usize| &qkv[place * width..][..width];
        for cpu in cpus(3) {
            let (mut tree, mut plain) = (case.cache(&cpu), case.cache(&cpu));
            case.step(&cpu, &mut tree, &[(0, 0, &qkv[..(root - 2) * width])], Rows::Kept);
            case.step(&cpu, &mut plain, &[(0, 0, &qkv[..root * width])], Rows::Kept);
            let mut last_of = |path: &[usize]| {
                let rows: Vec<f32> = path.iter().flat_map(|guess| row(root + guess)).copied().collect();
                case.step(&cpu, &mut plain, &[(0, root, &rows)], Rows::Kept)
            };

            let (start, tokens) = (root - 2, 2 + parents.len());
            let chunk = Chunk { start, tokens, pages: &pages, kept: parents.len(), parents: &parents };
            let guesses = (0..parents.len()).map(|guess| root + path(guess).len() - 1);
            let positions: Vec<_> = (start..root).chain(guesses).map(|position| position as u32).collect();
            tree.begin(&cpu, &mut [chunk].into_iter(), &positions);
            let actual = case.attend(&cpu, &mut tree, &qkv[start * width..][..tokens * width], Rows::Kept);
            assert_eq!(actual, (0..parents.len()).flat_map(|guess| last_of(&path(guess))).collect::<Vec<_>>());
            assert_eq!(actual.len(), parents.len() * out_width);

            let accepted = path(29);
            let moves: Vec<_> = (root..).zip(&accepted).map(|(to, guess)| ((root + guess) as u32, to as u32)).collect();
            tree.copy_places(&cpu, &pages, &moves);
            let next = case.step(&cpu, &mut tree, &[(0, root + accepted.len(), row(root + 2))], Rows::Kept);
            assert_eq!(next, last_of(&[&accepted[..], &[2]].concat()));
        }
    }
}

#[test]
fn a_value_that_overflows_reaches_only_the_queries_that_see_it() {
    let (case, tokens) = (&CASES[0], 5);
    let mut qkv = case.sequence(1)[..tokens * case.width()].to_vec();
    for cpu in cpus(1) {
        let (attention, before) = (&mut case.cache(&cpu), (tokens - 1) * case.query_width());
        let mut with_last = |value: f32| {
            *qkv.last_mut().unwrap() = value;
            case.step(&cpu, attention, &[(0, 0, &qkv)], Rows::All)
        };
        let (broken, sound) =
            (with_last(if cpu.dtype == DType::F32 { f32::INFINITY } else { f32::MAX }), with_last(1.0));
        assert_eq!(broken[..before], sound[..before]);
        assert!(broken[before..].iter().all(|value| value.is_nan()));
    }
}

#[test]
#[should_panic = "writes one KV page twice"]
fn two_chunks_cannot_write_one_page() {
    let (case, cpu) = (&CASES[0], cpus(1).next().unwrap());
    let row = vec![0.0; case.width()];
    case.step(&cpu, &mut case.cache(&cpu), &[(0, 0, &row), (0, 1, &row)], Rows::All);
}
