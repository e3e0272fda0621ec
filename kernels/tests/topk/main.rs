//! Top-k against a stable sort: one set of cases on the CPU and on every path of the GPU.

mod case;
mod runner;

use case::{Case, Fill, Float};
use half::{bf16, f16};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rankwise_kernels::cpu::ThreadPool;
use rankwise_kernels::cuda::{Buffer, Device, Stream};
use rankwise_kernels::topk::{self, CpuCall, GpuCall, GpuTopK, Lengths, MAX_GPU_K, Path, Score, Shape, ShapeError};
use runner::{Cpu, EVERY_PATH, Gpu, Runner, Sanitized};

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

/// Scores outside the GPU's usual first guess, of both signs, and at the ends of the range of f32 and of f16.
const SCALES: [Fill; 12] = [
    Fill::Scaled(-12.0, 8.0),
    Fill::Scaled(0.0, 0.03),
    Fill::Scaled(100.0, 60.0),
    Fill::Scaled(-0.01, 0.01),
    Fill::Scaled(2e38, 1.5e38),
    Fill::Scaled(-2e38, 1.5e38),
    Fill::Scaled(0.0, 2e-38),
    Fill::Scaled(-2e-38, 2e-38),
    Fill::Scaled(4e4, 3e4),
    Fill::Scaled(-4e4, 3e4),
    Fill::Scaled(0.0, 1e-4),
    Fill::Scaled(-1e-4, 1e-4),
];

/// Inputs that have broken other top-k kernels, the largest k, and unusual scales.
fn hard_cases<T: Float>() -> impl Iterator<Item = Case<T>> {
    let random = &mut StdRng::seed_from_u64(1);
    let mut case = |shape, offset, fills: &[Fill]| Case::new(random, shape, offset, fills);
    [
        case(Shape::new(40, 20_000, 2048), 0, &[Fill::Clustered, Fill::Equal]),
        case(Shape::new(12, 33_000, 50).sorted(true), 0, &Fill::ALL),
        case(Shape::new(12, 66_000, 4096), 0, &Fill::ALL),
        case(Shape::new(12, 8190, 2048), 1, &Fill::ALL),
        case(Shape::new(12, 40_000, MAX_GPU_K).sorted(true), 1, &Fill::ALL),
        case(Shape::new(2, MAX_GPU_K + 1, MAX_GPU_K), 0, &[Fill::Bell, Fill::Equal]),
        case(Shape::new(SCALES.len(), 4099, 600), 1, &SCALES),
        case(Shape::new(SCALES.len(), 33_000, 50), 0, &SCALES),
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
    each_type!(random_cases, EVERY_PATH, 150);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_hard_cases() {
    each_type!(hard_cases, EVERY_PATH);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_small_cases() {
    each_type!(small_cases, Sanitized);
}

/// One row that the filter settles and one that defeats it, for racecheck, which takes seconds over a large cluster.
#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_two_rows() {
    let (random, shape) = (&mut StdRng::seed_from_u64(5), Shape::new(2, 20_001, 300));
    Sanitized.run([Case::<bf16>::new(random, shape, 1, &[Fill::Bell, Fill::Equal])].into_iter());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_a_sort_on_rows_of_16_million() {
    let random = &mut StdRng::seed_from_u64(3);
    let shape = Shape::new(1, (1 << 24) + 5, 4096);
    EVERY_PATH.run([Case::<f32>::new(random, shape, 1, &[Fill::Bell])].into_iter());
    EVERY_PATH.run([Case::<bf16>::new(random, shape.sorted(true), 1, &[Fill::Clustered])].into_iter());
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
