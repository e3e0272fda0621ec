//! Top-k on the GPU: loading the kernels, choosing a path, and launching. `select.cu` describes the algorithm.

use super::{Lengths, Shape};
use crate::DType;
use crate::cuda::{Buffer, CudaError, Device, DevicePtr, Kernel, Launch, Module, Result, Source, Stream};

/// The largest k on the GPU.
pub const MAX_GPU_K: usize = 8192;

const THREADS: usize = 512;
/// The bounds of a block's list of candidates, in entries of 8 bytes. The longest fits 99 KB of shared memory.
const MIN_CAPACITY: usize = 4096;
const MAX_CAPACITY: usize = 11264;
/// Bytes before the list, in shared memory and in the workspace: see `shared.cuh`.
const LIST_OFFSET: usize = 10_752;
const MAX_CLUSTER: usize = 16;
/// The sizes that keep at least three quarters of the leader's warps busy.
const TUNED_CLUSTERS: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
/// What one block loads at a time.
const TILE_BYTES: usize = 64 << 10;
const MAX_GRID_ROWS: usize = 65_535;
/// Rows in one launch of the global-memory path, each with a `Hub` and a list in the workspace.
const HUBS: usize = 64;
const HUB_BYTES: usize = LIST_OFFSET + MAX_CAPACITY * 8;

/// Which blocks share a row, and how they merge what they find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// One block.
    Block,
    /// A cluster of 2 to 16 blocks, through distributed shared memory. Hopper and later.
    Cluster(usize),
    /// Two or more blocks, up to one for each multiprocessor, through global memory.
    Global(usize),
}

impl Path {
    /// The blocks that share a row.
    pub fn blocks(self) -> usize {
        match self {
            Self::Block => 1,
            Self::Cluster(blocks) | Self::Global(blocks) => blocks,
        }
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Block => f.write_str("block"),
            Self::Cluster(blocks) => write!(f, "cluster-{blocks}"),
            Self::Global(blocks) => write!(f, "global-{blocks}"),
        }
    }
}

/// The source of the kernel that runs `path`, for any number of blocks.
pub fn kernel_source(dtype: DType, path: Path) -> Source {
    macro_rules! files {
        ($team:literal) => {
            &[
                include_str!("ptx.cuh"),
                include_str!("keys.cuh"),
                include_str!("shared.cuh"),
                include_str!("histogram.cuh"),
                include_str!("reader.cuh"),
                include_str!("team.cuh"),
                include_str!($team),
                include_str!("output.cuh"),
                include_str!("sample.cuh"),
                include_str!("select.cu"),
            ]
        };
    }
    let files: &[&str] = match path {
        Path::Block => files!("team_block.cuh"),
        Path::Cluster(_) => files!("team_cluster.cuh"),
        Path::Global(_) => files!("team_global.cuh"),
    };
    Source::new("topk", files)
        .define(&format!("SCORE_{}", dtype.name().to_uppercase()), 1)
        .define("TEAM_CLUSTER", u8::from(matches!(path, Path::Cluster(_))))
        .define("THREADS", THREADS)
        .define("LIST_OFFSET", LIST_OFFSET)
        .define("HUB_BYTES", HUB_BYTES)
}

/// The arguments of [`GpuTopK::launch`].
#[derive(Clone, Copy, Debug)]
pub struct GpuCall {
    /// The sizes.
    pub shape: Shape,
    /// The rows, aligned to one score.
    pub scores: DevicePtr<u8>,
    /// How many columns each row uses.
    pub lengths: Lengths<DevicePtr<i32>>,
    /// Each row's own k.
    pub row_k: Option<DevicePtr<i32>>,
    /// Receives `rows × k` indices.
    pub indices: DevicePtr<i32>,
    /// Receives the scores at those indices.
    pub values: Option<DevicePtr<u8>>,
    /// Whether the kernel may start while the one before it runs. It reads and writes nothing until that one ends.
    pub dependent: bool,
    /// Forces a path, in place of [`GpuTopK::choose`].
    pub path: Option<Path>,
    /// Whether the read-once filter runs in front of the radix select. The result is the same without it.
    pub filter: bool,
}

impl GpuCall {
    /// A call on full rows that writes indices only.
    pub fn new<T>(shape: Shape, scores: DevicePtr<T>, indices: DevicePtr<i32>) -> Self {
        let (scores, lengths) = (scores.cast(), Lengths::Full);
        Self { shape, scores, lengths, row_k: None, indices, values: None, dependent: false, path: None, filter: true }
    }

    /// Refuses a pointer that would fault on the device, or that the kernel would take for an absent array.
    fn check_pointers(&self, dtype: DType) -> Result<()> {
        let of_scores = |pointer: DevicePtr<u8>| (pointer.address(), dtype.size());
        let of_integers = |pointer: DevicePtr<i32>| (pointer.address(), size_of::<i32>());
        let arrays = [
            ("scores", (self.shape.columns > 0).then(|| of_scores(self.scores))),
            ("seq_lens", self.lengths.as_indexer().map(|(&seq_lens, _)| of_integers(seq_lens))),
            ("row_k", self.row_k.map(of_integers)),
            ("indices", Some(of_integers(self.indices))),
            ("values", self.values.map(of_scores)),
        ];
        for (name, array) in arrays {
            let fault = match array {
                Some((0, _)) => "null".into(),
                Some((address, size)) if !address.is_multiple_of(size as u64) => format!("not aligned to {size} bytes"),
                _ => continue,
            };
            return Err(CudaError::Unsupported(format!("top-k: the pointer to {name} is {fault}")));
        }
        Ok(())
    }
}

/// `Params` of `shared.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    scores: DevicePtr<u8>,
    stride: u64,
    seq_lens: DevicePtr<i32>,
    first_row: u32,
    columns: u32,
    team_size: u32,
    team_inverse: u32,
    k: u32,
    next_n: u32,
    row_k: DevicePtr<i32>,
    indices: DevicePtr<i32>,
    values: DevicePtr<u8>,
    hubs: DevicePtr<u8>,
    capacity: u32,
    share: u32,
    sorted: u32,
    filter: u32,
    prefetch: u32,
}

/// The top-k kernels for one type of score on one device, with their workspace.
///
/// Calls through one `GpuTopK` must not overlap on the device: use one for each stream.
#[derive(Debug)]
pub struct GpuTopK {
    device: Device,
    dtype: DType,
    block: Kernel,
    cluster: Option<Kernel>,
    global: Kernel,
    hubs: Buffer<u8>,
    multiprocessors: usize,
    /// Each cluster size that the device can run, with how many such clusters get multiprocessors of their own.
    clusters: Vec<(usize, usize)>,
}

impl GpuTopK {
    /// Compiles and loads the kernels and allocates the workspace. Not to be called while `stream` is capturing.
    pub fn new(stream: &Stream, dtype: DType) -> Result<Self> {
        let device = stream.device();
        let load = |path| Module::load(device, &kernel_source(dtype, path))?.kernel("top_k");
        let has_clusters = device.limits().target.is_hopper_or_later();
        let (block, cluster, global) = std::thread::scope(|scope| {
            let cluster = has_clusters.then(|| scope.spawn(|| load(Path::Cluster(2))));
            let global = scope.spawn(|| load(Path::Global(2)));
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            (load(Path::Block), cluster.map(join), join(global))
        });
        let (block, cluster, global) = (block?, cluster.transpose()?, global?);

        // A block that takes all the shared memory has its multiprocessor to itself.
        let count = |blocks: usize| {
            let launch = Launch::new([blocks, 1, 1], THREADS).shared(device.limits().shared_bytes).cluster(blocks);
            cluster.as_ref()?.resident(launch).ok().filter(|&count| count > 0).map(|count| (blocks, count))
        };
        let clusters = (2..=MAX_CLUSTER).map_while(count).collect();
        let hubs = Buffer::zeroed(stream, HUBS * HUB_BYTES)?;
        stream.synchronize()?;
        let multiprocessors = device.limits().multiprocessors;
        Ok(Self { device: device.clone(), dtype, block, cluster, global, hubs, multiprocessors, clusters })
    }

    /// Every path that this device can run.
    pub fn paths(&self) -> impl Iterator<Item = Path> {
        let clusters = self.clusters.iter().map(|&(blocks, _)| Path::Cluster(blocks));
        [Path::Block].into_iter().chain(clusters).chain((2..=self.multiprocessors).map(Path::Global))
    }

    /// The path that is fastest for `shape` on this device.
    pub fn choose(&self, shape: Shape) -> Path {
        let row_bytes = shape.columns.saturating_mul(self.dtype.size());
        if row_bytes <= TILE_BYTES {
            return Path::Block;
        }
        let suits = |&&(blocks, count): &&(usize, usize)| {
            TUNED_CLUSTERS.contains(&blocks) && count >= shape.rows && row_bytes / blocks >= TILE_BYTES / 4
        };
        let near = self.clusters.iter().rfind(suits).map_or(Path::Block, |&(blocks, _)| Path::Cluster(blocks));
        // Meeting in global memory costs as much as a block takes to read several tiles.
        let far = (self.multiprocessors / shape.rows.max(1)).min(row_bytes / TILE_BYTES);
        let pays = row_bytes / near.blocks() > 6 * TILE_BYTES && far >= 2 * near.blocks() && shape.rows <= HUBS;
        if pays { Path::Global(far) } else { near }
    }

    /// Queues the selection on `stream`. It allocates nothing and does not wait, so a graph can capture it. It
    /// makes this device current on the calling thread.
    ///
    /// # Safety
    /// The stream must be this device's. The pointers must be its memory, as large as the shape says, and live until
    /// the call has run, as must `self`. No other call through `self` may run on the device meanwhile.
    pub unsafe fn launch(&self, stream: &Stream, call: &GpuCall) -> Result<()> {
        let shape = call.shape;
        shape.check(&call.lengths, MAX_GPU_K).map_err(|error| CudaError::Unsupported(error.to_string()))?;
        if let Some(path) = call.path.filter(|&path| !self.paths().any(|known| known == path)) {
            return Err(CudaError::Unsupported(format!("top-k: this GPU cannot run the path {path}")));
        }
        let path = call.path.unwrap_or_else(|| self.choose(shape));
        if shape.k == 0 || shape.rows == 0 {
            return Ok(());
        }
        call.check_pointers(self.dtype)?;
        self.device.bind()?;
        let (seq_lens, next_n) = call.lengths.as_indexer().unwrap_or((&DevicePtr::NULL, 1));
        let (blocks, capacity) = (path.blocks(), capacity(shape));
        let params = Params {
            scores: call.scores,
            stride: shape.stride as u64,
            seq_lens: *seq_lens,
            row_k: call.row_k.unwrap_or(DevicePtr::NULL),
            indices: call.indices,
            values: call.values.unwrap_or(DevicePtr::NULL),
            hubs: self.hubs.ptr(),
            first_row: 0,
            columns: shape.columns as u32,
            k: shape.k as u32,
            next_n: next_n as u32,
            team_size: blocks as u32,
            team_inverse: (1u64 << 32).div_ceil(blocks as u64) as u32,
            share: (capacity / blocks / 2 * 2) as u32,
            prefetch: (shape.rows * blocks <= self.multiprocessors).into(),
            capacity: capacity as u32,
            sorted: shape.sorted.into(),
            filter: call.filter.into(),
        };
        // Blocks that wait for each other in global memory must all be resident, which one per multiprocessor is.
        let (kernel, rows_at_once) = match (path, &self.cluster) {
            (Path::Global(_), _) => (&self.global, HUBS.min(self.multiprocessors / blocks)),
            (Path::Cluster(_), Some(cluster)) => (cluster, MAX_GRID_ROWS),
            _ => (&self.block, MAX_GRID_ROWS),
        };
        for first_row in (0..shape.rows).step_by(rows_at_once) {
            let rows = rows_at_once.min(shape.rows - first_row);
            let launch = Launch::new([blocks, rows, 1], THREADS).shared(LIST_OFFSET + capacity * 8);
            let launch = match path {
                Path::Global(_) => launch.cooperative(),
                _ => launch.cluster(blocks).dependent(call.dependent),
            };
            // SAFETY: `Params` mirrors the kernel's, the caller vouches for its memory, and the hubs are ours.
            unsafe { kernel.launch(stream, launch, Params { first_row: first_row as u32, ..params }) }?;
        }
        Ok(())
    }
}

/// The entries in a block's list. A longer list takes L1 cache from the loads, but the filter's bar is looser for a
/// long row, of which it samples a smaller part.
fn capacity(shape: Shape) -> usize {
    let wanted = 3 * shape.k + shape.columns.saturating_sub(1 << 18) / 192;
    wanted.next_multiple_of(512).clamp(MIN_CAPACITY, MAX_CAPACITY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_and_misaligned_pointers_are_refused_by_name() {
        let good = GpuCall::new(Shape::new(1, 8, 2), DevicePtr::<u8>::new(258), DevicePtr::new(260));
        assert!(good.check_pointers(DType::F16).is_ok());
        for (address, fault) in [(0, "null"), (258, "not aligned to 4 bytes")] {
            let (good, bad) = (GpuCall { scores: DevicePtr::new(256), ..good }, DevicePtr::new(address));
            for (name, call) in [
                ("scores", GpuCall { scores: bad.cast(), ..good }),
                ("seq_lens", GpuCall { lengths: Lengths::PerRow(bad), ..good }),
                ("seq_lens", GpuCall { lengths: Lengths::Indexer { seq_lens: bad, next_n: 2 }, ..good }),
                ("row_k", GpuCall { row_k: Some(bad), ..good }),
                ("indices", GpuCall { indices: bad, ..good }),
                ("values", GpuCall { values: Some(bad.cast()), ..good }),
            ] {
                let message = call.check_pointers(DType::F32).unwrap_err().to_string();
                assert_eq!(message, format!("top-k: the pointer to {name} is {fault}"));
            }
        }
    }
}
