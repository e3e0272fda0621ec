//! Running cases on each device.

use std::collections::BTreeSet;

use rankwise_kernels::cpu::{KernelSet, ThreadPool};
use rankwise_kernels::cuda::{Buffer, Device, Stream};
use rankwise_kernels::topk::{self, CpuCall, GpuCall, GpuTopK, Path, Selector};

use crate::case::{Case, Float};

/// A device under test.
pub trait Runner {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>);
}

pub struct Cpu;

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

/// Runs the paths that `wanted` accepts, with and without the filter. The chosen path, `None`, runs from a graph. Cases
/// go to the process's GPUs in turn.
pub struct Gpu {
    pub wanted: fn(Option<Path>) -> bool,
}

impl Runner for Gpu {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>) {
        assert!(!self.paths_run(cases).is_empty(), "no path ran");
    }
}

impl Gpu {
    /// Runs the cases, and returns the names of the paths that were forced.
    fn paths_run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let open = |ordinal| {
            let stream = Stream::new(&Device::open(ordinal).unwrap()).unwrap();
            (GpuTopK::new(&stream, T::DTYPE).unwrap(), stream)
        };
        let devices: Vec<_> = (0..Device::count().unwrap().max(1)).map(open).collect();
        for (case, (selector, stream)) in cases.zip(devices.iter().cycle()) {
            stream.device().bind().unwrap();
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
                names.extend(path.map(|path| path.to_string()));
            }
        }
        names
    }
}

/// One block, every size of cluster, some sizes of the global path, and the chosen path.
pub const EVERY_PATH: Gpu = Gpu {
    wanted: |path| !matches!(path, Some(Path::Global(blocks)) if ![2, 3, 7, 16, 33, 108, 132].contains(&blocks)),
};

/// `RANKWISE_TEST_TOPK_PATHS=block,cluster-4` limits this to some paths, to split racecheck's work between processes.
pub struct Sanitized;

fn named_paths() -> Option<Vec<String>> {
    let names = std::env::var_os("RANKWISE_TEST_TOPK_PATHS")?;
    Some(names.to_string_lossy().split(',').map(|name| name.trim().to_owned()).collect())
}

impl Runner for Sanitized {
    fn run<T: Float>(&self, cases: impl Iterator<Item = Case<T>>) {
        let Some(names) = named_paths() else {
            return Gpu { wanted: |path| !matches!(path, Some(Path::Global(5..))) }.run(cases);
        };
        let named =
            Gpu { wanted: |path| path.zip(named_paths()).is_some_and(|(path, all)| all.contains(&path.to_string())) };
        let ran = named.paths_run(cases);
        for name in names {
            assert!(ran.contains(&name), "RANKWISE_TEST_TOPK_PATHS names {name:?}, which is not a path of this GPU");
        }
    }
}
