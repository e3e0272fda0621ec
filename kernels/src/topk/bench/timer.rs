//! Timing one cell on the GPU.

use half::{bf16, f16};

use super::{BenchError, Cell, Distribution};
use crate::DType;
use crate::cuda::{Buffer, Device, DevicePtr, Kernel, Launch, Module, Source, Stopwatch, Stream};
use crate::topk::{GpuCall, GpuTopK, Lengths, Path, Score, Shape, top_k_row};

const POOL_BYTES: usize = 1 << 30;
const REPLAYS: usize = 7;
/// About this many scores of a cell's last launch are selected from again on the CPU.
const CHECKED_SCORES: usize = 1 << 21;
/// In the order of `Dtype` in `pool.cu`.
const DTYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

/// The source of the benchmark's own kernels.
pub fn kernel_source() -> Source {
    Source::new("topk-bench", &[include_str!("pool.cu")])
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Fill {
    pool: DevicePtr<u8>,
    count: u64,
    length: u32,
    dtype: u32,
    distribution: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Evict {
    zeros: DevicePtr<u32>,
    count: u64,
}

/// Times cells: 16 to 100 launches in one graph, each on fresh rows from a pool of 1 GiB, after emptying L2. A cell's
/// time is the median of 7 replays, divided by the launches.
#[derive(Debug)]
pub(super) struct Timer {
    stream: Stream,
    selectors: Vec<GpuTopK>,
    fill: Kernel,
    evict: Kernel,
    pool: Buffer<u8>,
    zeros: Buffer<u32>,
}

impl Timer {
    /// Loads the kernels and allocates the pool.
    pub(super) fn new() -> Result<Self, BenchError> {
        if Device::count()? == 0 {
            return Err(BenchError::NoGpu);
        }
        let device = &Device::open(0)?;
        let stream = Stream::new(device)?;
        let module = Module::load(device, &kernel_source())?;
        Ok(Self {
            selectors: DTYPES.into_iter().map(|dtype| GpuTopK::new(&stream, dtype)).collect::<Result<_, _>>()?,
            fill: module.kernel("fill")?,
            evict: module.kernel("evict")?,
            pool: Buffer::uninitialized(device, POOL_BYTES)?,
            // Four times the size of L2.
            zeros: Buffer::zeroed(&stream, device.limits().l2_bytes)?,
            stream,
        })
    }

    pub(super) fn device_name(&self) -> Result<String, BenchError> {
        Ok(self.stream.device().name()?)
    }

    /// The kernels that run cells of this type.
    pub(super) fn selector(&self, dtype: DType) -> &GpuTopK {
        &self.selectors[position(dtype)]
    }

    /// The microseconds that one call takes, and the path that it took. Fails if a checked row is wrong.
    pub(super) fn time(&self, cell: &Cell) -> Result<(f64, Path), BenchError> {
        let (stream, selector) = (&self.stream, self.selector(cell.dtype));
        let shape = Shape::new(cell.batch, cell.length, cell.k);
        let input_bytes = cell.batch * cell.length * cell.dtype.size();
        assert!((1..=POOL_BYTES).contains(&input_bytes), "a cell must fit the pool");
        let inputs = POOL_BYTES / input_bytes;
        let launches = inputs.clamp(16, 100);
        let input = |launch: usize| launch % inputs * input_bytes;

        let lengths: Vec<_> = (0..cell.batch).map(|row| cell.row_length(row) as i32).collect();
        let lengths = Buffer::from_slice(stream, &lengths)?;
        let indices = Buffer::zeroed(stream, cell.batch * cell.k)?;
        let path = cell.path.unwrap_or_else(|| selector.choose(shape));
        let mut call = GpuCall::new(shape, self.pool.ptr(), indices.ptr());
        (call.path, call.filter) = (Some(path), cell.filter);
        if cell.distribution == Distribution::Ragged {
            call.lengths = Lengths::PerRow(lengths.ptr());
        }
        let graph = stream.capture(|| {
            (0..launches).try_for_each(|launch| {
                // SAFETY: the input lies in the pool, the other buffers fit the shape, and all outlive the graph.
                unsafe { selector.launch(stream, &GpuCall { scores: self.pool.ptr().at(input(launch)), ..call }) }
            })
        })?;

        let everywhere = Launch::new([8 * stream.device().limits().multiprocessors, 1, 1], 256);
        let fill = Fill {
            pool: self.pool.ptr(),
            count: (inputs.min(launches) * cell.batch * cell.length) as u64,
            length: cell.length as u32,
            dtype: position(cell.dtype) as u32,
            distribution: cell.distribution as u32,
        };
        let evict = Evict { zeros: self.zeros.ptr(), count: self.zeros.len() as u64 };
        let stopwatch = Stopwatch::new(stream)?;
        let mut times = [0.0; REPLAYS];
        // SAFETY: the structs mirror those of `pool.cu` and lie within their buffers, which outlive the last wait.
        unsafe {
            self.fill.launch(stream, everywhere, fill)?;
            graph.launch(stream)?;
            for time in &mut times {
                self.evict.launch(stream, everywhere, evict)?;
                *time = stopwatch.time(|| graph.launch(stream))?.as_secs_f64() * 1e6 / launches as f64;
            }
        }
        self.check(cell, input(launches - 1), &indices)?;
        times.sort_by(f64::total_cmp);
        Ok((times[REPLAYS / 2], path))
    }

    fn check(&self, cell: &Cell, input: usize, indices: &Buffer<i32>) -> Result<(), BenchError> {
        fn best<T: Score>(row: &[u8], k: usize) -> Vec<usize> {
            top_k_row(&bytemuck::pod_collect_to_vec::<u8, T>(row), k)
        }
        for row in checked_rows(cell) {
            let size = cell.dtype.size();
            let scores = self.pool.read(&self.stream, input + row * cell.length * size, cell.row_length(row) * size)?;
            let best = match cell.dtype {
                DType::Bf16 => best::<bf16>(&scores, cell.k),
                DType::F16 => best::<f16>(&scores, cell.k),
                DType::F32 => best::<f32>(&scores, cell.k),
            };
            let mut expected: Vec<_> = best.into_iter().map(|index| index as i32).collect();
            expected.resize(cell.k, -1);
            let mut got = indices.read(&self.stream, row * cell.k, cell.k)?;
            expected.sort_unstable();
            got.sort_unstable();
            if got != expected {
                return Err(BenchError::Wrong { cell: *cell, row });
            }
        }
        Ok(())
    }
}

/// Every row of a small cell. Of a large one, the first, the last, and others evenly between.
fn checked_rows(cell: &Cell) -> impl Iterator<Item = usize> {
    let count = (CHECKED_SCORES / cell.length).max(2).min(cell.batch);
    (0..count).map(move |turn| turn * (cell.batch - 1) / (count - 1).max(1))
}

fn position(dtype: DType) -> usize {
    DTYPES.iter().position(|&known| known == dtype).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_and_last_rows_are_always_checked() {
        let checked = |batch, length| checked_rows(&Cell::new(DType::F32, 1, batch, length)).collect::<Vec<_>>();
        assert_eq!(checked(1, 1 << 24), [0]);
        assert_eq!(checked(8, 1 << 24), [0, 7]);
        assert_eq!(checked(100, 1 << 19), [0, 33, 66, 99]);
        assert_eq!(checked(256, 8192), Vec::from_iter(0..256));
    }
}
