//! Top-k against a stable sort: one set of cases on the CPU and on every path of the GPU.

use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rankwise_kernels::cpu::{KernelSet, ThreadPool};
use rankwise_kernels::cuda::{Buffer, Device, Stream};
use rankwise_kernels::topk::{
    self, CpuCall, GpuCall, GpuTopK, Lengths, MAX_GPU_K, Path, Score, Selector, Shape, ShapeError,
};

/// What outputs hold before a call. Each has one slot more than the call may write.
const POISON: i32 = -7;

trait Float: Score {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
    /// The type's own bit pattern: a denormal for small `bits`.
    fn with_bits(bits: u32) -> Self {
        bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<Self>()])
    }
}

macro_rules! float {
    ($float:ty, $narrow:expr) => {
        impl Float for $float {
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
            fn widen(self) -> f32 {
                self.into()
            }
        }
    };
}

float!(f32, std::convert::identity);
float!(f16, f16::from_f32);
float!(bf16, bf16::from_f32);

#[derive(Clone, Copy, Debug)]
enum Fill {
    Bell,
    Clustered,
    Equal,
    FewValues,
    Ascending,
    Descending,
    AnyBits,
    Specials,
    Denormals,
    MostlyNan,
    Masked,
    /// High scores only where the GPU's samples look, so that its guesses are too strict.
    Misleading,
}

impl Fill {
    const ALL: [Self; 12] = [
        Self::Bell,
        Self::Clustered,
        Self::Equal,
        Self::FewValues,
        Self::Ascending,
        Self::Descending,
        Self::AnyBits,
        Self::Specials,
        Self::Denormals,
        Self::MostlyNan,
        Self::Masked,
        Self::Misleading,
    ];

    fn score<T: Float>(self, random: &mut StdRng, index: usize, columns: usize) -> T {
        let (uniform, place) = (random.random::<f32>(), index as f32 / columns as f32);
        let specials = [f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 0.0, -0.0, f32::NAN, -f32::NAN, -1.0];
        let sampled = || (index * 511).div_ceil(columns.max(2) - 1) * (columns.max(2) - 1) / 511 == index;
        T::narrow(match self {
            Self::Bell => 3.0 * (uniform - random.random::<f32>()),
            Self::Clustered => 1.0 + 0.2 * uniform,
            Self::Equal => -2.5,
            Self::FewValues => (uniform * uniform * -40.0).floor(),
            Self::Ascending => place - 0.9,
            Self::Descending => 0.1 - place,
            Self::AnyBits => return T::with_bits(random.random()),
            Self::Specials if uniform < 0.99 => specials[random.random_range(1..specials.len())],
            Self::Specials => specials[0],
            Self::Denormals => T::with_bits(random.random_range(0..60)).widen().copysign(0.02 - uniform),
            Self::MostlyNan if uniform > 0.001 => f32::NAN,
            Self::Masked if uniform > 0.001 => f32::NEG_INFINITY,
            Self::MostlyNan | Self::Masked => -uniform,
            Self::Misleading if index < 256 || sampled() => 10.0 + uniform,
            Self::Misleading => uniform,
        })
    }
}

struct Case<T> {
    shape: Shape,
    fills: Vec<Fill>,
    /// Scores before the first row, which misalign it.
    offset: usize,
    scores: Vec<T>,
    /// `seq_lens` and `next_n`.
    lengths: Option<(Vec<i32>, usize)>,
    row_k: Option<Vec<i32>>,
}

impl<T: Float> Case<T> {
    /// Rows take `fills` in turn. Whatever lies outside a row is +∞, and would win if it were read.
    fn new(random: &mut StdRng, shape: Shape, offset: usize, fills: &[Fill]) -> Self {
        let mut scores = vec![T::narrow(f32::INFINITY); offset + (shape.rows - 1) * shape.stride + shape.columns];
        for (row, fill) in (0..shape.rows).zip(fills.iter().cycle()) {
            for (index, score) in scores[offset + row * shape.stride..][..shape.columns].iter_mut().enumerate() {
                *score = fill.score(random, index, shape.columns);
            }
        }
        Self { shape, fills: fills.to_vec(), offset, scores, lengths: None, row_k: None }
    }

    fn random(random: &mut StdRng) -> Self {
        let mut log_uniform = |most: usize| (most as f64 + 1.0).powf(random.random::<f64>().sqrt()) as usize;
        let (rows, columns, k) = (log_uniform(4), log_uniform(70_000) - 1, log_uniform(MAX_GPU_K));
        let shape = Shape::new(rows, columns, k).stride(columns + random.random_range(0..9)).sorted(random.random());
        let fills: Vec<_> = Fill::ALL.choose_multiple(random, rows).copied().collect();
        let offset = random.random_range(0..8);
        let mut case = Self::new(random, shape, offset, &fills);
        let next_n = random.random_range(0..4);
        let mut around = |most: usize| (0..rows).map(|_| random.random_range(-2..=most as i32 * 5 / 4 + 2)).collect();
        case.lengths = (next_n > 1).then(|| (around(columns), next_n - 1));
        case.row_k = (next_n % 2 == 1).then(|| around(k));
        case
    }

    fn lengths<A>(&self, array: A) -> Lengths<A> {
        match self.lengths {
            None => Lengths::Full,
            Some((_, 1)) => Lengths::PerRow(array),
            Some((_, next_n)) => Lengths::Indexer { seq_lens: array, next_n },
        }
    }

    fn row(&self, row: usize) -> &[T] {
        &self.scores[self.offset + row * self.shape.stride..][..self.shape.columns]
    }

    fn length(&self, row: usize) -> usize {
        let length = self.lengths.as_ref().map_or(i64::MAX, |(seq_lens, next_n)| {
            i64::from(seq_lens[row / next_n]) - *next_n as i64 + (row % next_n) as i64 + 1
        });
        length.clamp(0, self.shape.columns as i64) as usize
    }

    /// Each row's indices, best first, by a stable sort of the values.
    fn expected(&self) -> Vec<Vec<i32>> {
        let best = |row: usize| {
            let k = self.row_k.as_ref().map_or(usize::MAX, |row_k| row_k[row].max(0) as usize).min(self.shape.k);
            let scores = self.row(row).iter().map(|score| Some(score.widen()).filter(|score| !score.is_nan()));
            let mut order: Vec<_> = scores.zip(0..).take(self.length(row)).collect();
            order.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap());
            order.into_iter().map(|(_, index)| index).take(k).collect()
        };
        (0..self.shape.rows).map(best).collect()
    }

    fn outputs(&self) -> (Vec<i32>, Vec<T>) {
        let slots = self.shape.rows * self.shape.k + 1;
        (vec![POISON; slots], vec![T::narrow(POISON as f32); slots])
    }

    fn check(&self, how: &str, expected: &[Vec<i32>], indices: &[i32], values: Option<&[T]>) {
        let Self { shape, fills, offset, lengths, row_k, .. } = self;
        let name = format!("{how}, {}: {shape:?} {fills:?} +{offset} {lengths:?} {row_k:?}", T::DTYPE);
        assert_eq!(indices.last(), Some(&POISON), "{name}");
        for (row, (expected, indices)) in expected.iter().zip(indices.chunks(shape.k)).enumerate() {
            let (mut expected, mut got) = (expected.clone(), indices.to_vec());
            if !shape.sorted {
                got[..expected.len()].sort_unstable();
                expected.sort_unstable();
            }
            expected.resize(shape.k, -1);
            assert!(got == expected, "the indices of row {row} on {name}");
            let value =
                |&index: &i32| if index < 0 { T::narrow(f32::NEG_INFINITY) } else { self.row(row)[index as usize] };
            let expected: Vec<T> = indices.iter().map(value).collect();
            let got = values.map_or(&expected[..], |values| &values[row * shape.k..][..shape.k]);
            assert!(
                bytemuck::cast_slice::<T, u8>(got) == bytemuck::cast_slice(&expected),
                "the values of row {row} on {name}"
            );
        }
    }
}

/// A device under test.
trait Runner {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>);
}

struct Cpu;

impl Runner for Cpu {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>) {
        let pools = [ThreadPool::new(1), ThreadPool::new(3)];
        for case in cases {
            let expected = case.expected();
            for (set, row) in KernelSet::available().into_iter().zip((0..case.shape.rows).cycle()) {
                let scores = &case.row(row)[..case.length(row)];
                let got: Vec<_> =
                    Selector::new(set).select(scores, expected[row].len(), true).map(|index| index as i32).collect();
                assert!(got == expected[row], "{set} on row {row} of {:?} {:?}", case.shape, case.fills);
            }
            for pool in &pools {
                let (mut indices, mut values) = case.outputs();
                let call = CpuCall {
                    lengths: case.lengths(case.lengths.as_ref().map_or(&[][..], |(seq_lens, _)| seq_lens)),
                    row_k: case.row_k.as_deref(),
                    values: Some(&mut values),
                    ..CpuCall::new(case.shape, &case.scores[case.offset..], &mut indices)
                };
                topk::top_k(pool, call).unwrap();
                case.check(&format!("{} threads", pool.threads()), &expected, &indices, Some(&values));
            }
        }
    }
}

/// Runs the paths that `wanted` accepts, with and without the filter, from a graph, on every GPU of the process.
struct Gpu {
    wanted: fn(Option<Path>) -> bool,
}

impl Runner for Gpu {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>) {
        let open = |ordinal| {
            let stream = Stream::new(&Device::open(ordinal).unwrap()).unwrap();
            (GpuTopK::new(&stream, T::DTYPE).unwrap(), stream)
        };
        let devices: Vec<_> = (0..Device::count().unwrap().max(1)).map(open).collect();
        for (case, (selector, stream)) in cases.zip(devices.iter().cycle()) {
            let (expected, (poison, poison_values)) = (case.expected(), case.outputs());
            let upload = |values: &[i32]| Buffer::from_slice(stream, values).unwrap();
            let scores = Buffer::from_slice(stream, &case.scores).unwrap();
            let lengths = upload(case.lengths.as_ref().map_or(&[0], |(seq_lens, _)| seq_lens));
            let row_k = case.row_k.as_deref().map(upload);
            let (indices, values) = (upload(&poison), Buffer::from_slice(stream, &poison_values).unwrap());
            let paths = selector.paths().map(Some).chain([None]).filter(|&path| (self.wanted)(path));
            for (turn, (path, filter)) in paths.flat_map(|path| [(path, true), (path, false)]).enumerate() {
                let call = GpuCall {
                    lengths: case.lengths(lengths.ptr()),
                    row_k: row_k.as_ref().map(Buffer::ptr),
                    values: (turn % 3 != 2).then(|| values.ptr().cast()),
                    dependent: turn % 5 < 2,
                    path,
                    filter,
                    ..GpuCall::new(case.shape, scores.ptr().at(case.offset), indices.ptr())
                };
                let how = format!("{path:?}, filter {filter}");
                println!("{how}: {:?} of {}", case.shape, T::DTYPE);
                indices.write(stream, 0, &poison).unwrap();
                values.write(stream, 0, &poison_values).unwrap();
                // SAFETY: the buffers have the case's sizes, and reading them back waits for the call.
                unsafe {
                    if path.is_some() {
                        selector.launch(stream, &call).unwrap();
                    } else {
                        let twice = || selector.launch(stream, &call).and_then(|()| selector.launch(stream, &call));
                        stream.capture(twice).unwrap().launch(stream).unwrap();
                    }
                }
                let values = call.values.map(|_| values.to_vec(stream).unwrap());
                case.check(&how, &expected, &indices.to_vec(stream).unwrap(), values.as_deref());
            }
        }
    }
}

const EVERY_CLUSTER: Gpu = Gpu {
    wanted: |path| !matches!(path, Some(Path::Global(blocks)) if ![2, 3, 7, 16, 33, 108, 132].contains(&blocks)),
};

macro_rules! each_type {
    ($cases:ident, $runner:expr $(, $argument:expr)*) => {{
        $runner.run($cases::<f32>($($argument),*));
        $runner.run($cases::<f16>($($argument),*));
        $runner.run($cases::<bf16>($($argument),*));
    }};
}

fn random_cases<T: Float>(count: u64) -> impl Iterator<Item = Case<T>> {
    (0..count).map(|seed| Case::random(&mut StdRng::seed_from_u64(seed + 1000 * T::DTYPE as u64)))
}

/// Inputs that have broken other top-k kernels.
fn hard_cases<T: Float>() -> impl Iterator<Item = Case<T>> {
    let random = &mut StdRng::seed_from_u64(1);
    let mut case = |shape, offset, fills: &[Fill]| Case::new(random, shape, offset, fills);
    [
        case(Shape::new(40, 20_000, 2048), 0, &[Fill::Clustered, Fill::Equal]),
        case(Shape::new(12, 33_000, 50).sorted(true), 0, &Fill::ALL),
        case(Shape::new(12, 66_000, 4096), 0, &Fill::ALL),
        case(Shape::new(12, 8190, 2048), 1, &Fill::ALL),
        case(Shape::new(1, 200_000, 1), 0, &[Fill::FewValues]),
        case(Shape::new(2, 900_001, 2048).stride(900_004), 1, &[Fill::Bell, Fill::Clustered]),
        Case {
            lengths: Some((vec![0, -5, 1, 99, 100, 101, i32::MIN, i32::MAX], 1)),
            ..case(Shape::new(8, 300, 100), 3, &[Fill::Bell])
        },
        Case {
            lengths: Some((vec![2, 2049, 9000, i32::MIN], 3)),
            ..case(Shape::new(11, 9000, 2048), 0, &[Fill::Bell])
        },
        Case {
            row_k: Some(vec![0, -1, 1, 299, 301, i32::MAX]),
            ..case(Shape::new(6, 300, 512), 0, &[Fill::FewValues])
        },
    ]
    .into_iter()
}

/// Each fill once, in rows that are quick under compute-sanitizer yet too long for the list.
fn small_cases<T: Float>() -> impl Iterator<Item = Case<T>> {
    let random = &mut StdRng::seed_from_u64(2);
    let shapes = [Shape::new(4, 9001, 50).sorted(true), Shape::new(4, 6001, 700), Shape::new(4, 17_001, 1300)];
    let mut fills = Fill::ALL;
    fills.rotate_left(4 * T::DTYPE as usize);
    let cases: Vec<_> =
        shapes.into_iter().zip(fills.chunks(4)).map(|(shape, fills)| Case::new(random, shape, 1, fills)).collect();
    cases.into_iter()
}

#[test]
fn cpu_matches_a_sort_on_random_cases() {
    each_type!(random_cases, Cpu, 150);
}

#[test]
fn cpu_matches_a_sort_on_hard_cases() {
    each_type!(hard_cases, Cpu);
}

#[test]
fn cpu_refuses_arguments_that_describe_no_top_k() {
    let (pool, scores) = (ThreadPool::new(1), [0f32; 10]);
    let run = |shape, lengths| topk::top_k(&pool, CpuCall { lengths, ..CpuCall::new(shape, &scores, &mut [0; 4]) });
    let short = |name, len, needed| Err(ShapeError::TooShort { name, len, needed });
    assert_eq!(run(Shape::new(2, 5, 2), Lengths::Full), Ok(()));
    assert_eq!(run(Shape::new(2, 5, 2).stride(6), Lengths::Full), short("scores", 10, 11));
    assert_eq!(run(Shape::new(2, 5, 3), Lengths::Full), short("indices", 4, 6));
    assert_eq!(run(Shape::new(2, 5, 2), Lengths::PerRow(&[1])), short("lengths", 1, 2));
    let error = run(Shape::new(2, 5, 2), Lengths::Indexer { seq_lens: &[1], next_n: 0 }).unwrap_err();
    assert_eq!(error.to_string(), "top-k: next_n is 0, and must be from 1 to 2147483647");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_random_cases() {
    each_type!(random_cases, EVERY_CLUSTER, 150);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_hard_cases() {
    each_type!(hard_cases, EVERY_CLUSTER);
}

/// `RANKWISE_TEST_TOPK_PATHS=block,cluster-4` limits this to some paths, to split racecheck's work between processes.
#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_small_cases() {
    let wanted = |path: Option<Path>| match std::env::var("RANKWISE_TEST_TOPK_PATHS") {
        Ok(names) => path.is_some_and(|path| names.split(',').any(|name| name == path.to_string())),
        Err(_) => !matches!(path, Some(Path::Global(5..))),
    };
    each_type!(small_cases, Gpu { wanted });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_rows_of_16_million() {
    let random = &mut StdRng::seed_from_u64(3);
    let shape = Shape::new(1, (1 << 24) + 5, 4096);
    EVERY_CLUSTER.run([Case::<f32>::new(random, shape, 1, &[Fill::Bell])].into_iter());
    EVERY_CLUSTER.run([Case::<bf16>::new(random, shape.sorted(true), 1, &[Fill::Clustered])].into_iter());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_takes_more_rows_than_one_grid() {
    let case = Case::<f16>::new(&mut StdRng::seed_from_u64(4), Shape::new(70_000, 3, 2), 0, &[Fill::FewValues]);
    Gpu { wanted: |path| path.is_none_or(|path| path.blocks() <= 2) }.run([case].into_iter());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_refuses_what_it_cannot_run() {
    let stream = Stream::new(&Device::open(0).unwrap()).unwrap();
    let selector = GpuTopK::new(&stream, f32::DTYPE).unwrap();
    let (scores, indices) =
        (Buffer::<f32>::zeroed(&stream, 8).unwrap(), Buffer::zeroed(&stream, MAX_GPU_K + 1).unwrap());
    let refusal = |k, path| {
        let call = GpuCall { path, ..GpuCall::new(Shape::new(1, 8, k), scores.ptr(), indices.ptr()) };
        // SAFETY: the buffers are large enough, and freeing them waits for the device.
        unsafe { selector.launch(&stream, &call) }.unwrap_err().to_string()
    };
    assert_eq!(refusal(MAX_GPU_K + 1, None), "top-k: k is 8193, and must be from 0 to 8192");
    let odd = GpuCall::new(Shape::new(1, 4, 1), scores.ptr().cast::<u8>().at(1), indices.ptr());
    // SAFETY: as above.
    assert!(unsafe { selector.launch(&stream, &odd) }.unwrap_err().to_string().contains("not aligned"));
    assert_eq!(refusal(1, Some(Path::Cluster(17))), "top-k: this GPU cannot run the path cluster-17");
}
