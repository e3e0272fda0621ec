//! The top-k benchmark: its cells, and what it reports.

mod cpu;
mod timer;

use std::fmt;

pub use cpu::{CpuRow, time_cpu};
pub use timer::{Timer, kernel_source};

use super::{Path, Shape};
use crate::DType;
use crate::cuda::CudaError;

/// For each cell of the grid, on one H100: a plain read of the input, and the fastest of six other kernels.
const PEERS: &str = include_str!("peers-h100.csv");
const BATCHES: [usize; 5] = [1, 4, 16, 64, 256];

/// Why a benchmark stopped.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The GPU failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// The GPU selected other indices than the CPU.
    #[error("top-k gave a wrong result in row {row} of {cell:?}; please report it")]
    Wrong {
        /// The cell.
        cell: Cell,
        /// The first row that differed.
        row: usize,
    },
}

/// What the rows hold. In the order of `Distribution` in `pool.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// Standard normal.
    Normal,
    /// Uniform in (0, 1).
    Uniform,
    /// Normal, sorted with the best last.
    Ascending,
    /// Normal, sorted with the best first.
    Descending,
    /// Uniform in [1, 1.2).
    Clustered,
    /// One value.
    Equal,
    /// Normal, with row lengths spread from full down to nothing.
    Ragged,
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One thing to time: unsorted indices of `batch` rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    /// The type of the scores.
    pub dtype: DType,
    /// Indices in each row's result.
    pub k: usize,
    /// Rows.
    pub batch: usize,
    /// Scores in a row.
    pub length: usize,
    /// What the rows hold.
    pub distribution: Distribution,
    /// A forced path.
    pub path: Option<Path>,
    /// Whether the filter runs in front of the radix select.
    pub filter: bool,
}

impl Cell {
    /// Normal rows, on the path that top-k chooses.
    pub fn new(dtype: DType, k: usize, batch: usize, length: usize) -> Self {
        Self { dtype, k, batch, length, distribution: Distribution::Normal, path: None, filter: true }
    }

    fn row_length(&self, row: usize) -> usize {
        let cut = if self.distribution == Distribution::Ragged { (row as f64 * 0.618).fract() } else { 0.0 };
        self.length - (self.length as f64 * cut) as usize
    }

    /// The fastest peer's microseconds on an H100, for a cell of the grid.
    fn best_peer(&self) -> Option<f64> {
        let key = format!("{},{},{},{},", self.dtype, self.k, self.batch, self.length);
        let line = PEERS.lines().find(|line| line.starts_with(&key))?;
        (*self == Self::new(self.dtype, self.k, self.batch, self.length))
            .then_some(line.rsplit(',').next()?.parse().ok()?)
    }
}

/// A set of cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// The 80 cells that the peers were timed on.
    Grid,
    /// The grid in f16, shapes between its points, and rows of up to 16 million.
    Shapes,
    /// The grid's shapes with each other distribution.
    Distributions,
    /// The radix select in a cluster and through global memory, and the filter, at k = 2048.
    Paths,
}

impl Suite {
    /// The suite's cells, for the device of `timer`.
    pub fn cells(self, timer: &Timer<'_>) -> Vec<Cell> {
        use Distribution::{Ascending, Clustered, Descending, Equal, Ragged, Uniform};
        let grid = |dtypes: &[DType]| product(dtypes, &[50, 2048], &BATCHES, &[8192, 32_768, 131_072, 262_144]);
        let both = [DType::F32, DType::Bf16];
        match self {
            Self::Grid => grid(&both),
            Self::Shapes => [
                grid(&[DType::F16]),
                product(&both, &[1, 512, 4096], &[2, 32, 100], &[20_000, 50_257, 151_936]),
                product(&both, &[50, 2048], &[1, 8], &[900_001, 1 << 24]),
            ]
            .concat(),
            Self::Distributions => {
                let others = [Uniform, Ascending, Descending, Clustered, Equal, Ragged];
                grid(&both)
                    .into_iter()
                    .flat_map(|cell| others.map(|distribution| Cell { distribution, ..cell }))
                    .collect()
            }
            Self::Paths => {
                let selector = timer.selector(DType::F32);
                let paths = |cell: Cell| {
                    let chosen = selector.choose(Shape::new(cell.batch, cell.length, cell.k));
                    let blocks = chosen.blocks().max(2);
                    [(Path::Cluster(blocks), false), (Path::Global(blocks), false), (Path::Block, false)]
                        .into_iter()
                        .chain([(Path::Cluster(blocks), true), (Path::Global(blocks), true), (Path::Block, true)])
                        .filter(|(path, _)| selector.paths().any(|known| known == *path))
                        .map(move |(path, filter)| Cell { path: Some(path), filter, ..cell })
                };
                product(&[DType::F32], &[2048], &BATCHES, &[131_072]).into_iter().flat_map(paths).collect()
            }
        }
    }
}

fn product(dtypes: &[DType], ks: &[usize], batches: &[usize], lengths: &[usize]) -> Vec<Cell> {
    let mut cells = Vec::new();
    for (&dtype, &k) in dtypes.iter().flat_map(|dtype| ks.iter().map(move |k| (dtype, k))) {
        for &batch in batches {
            cells.extend(lengths.iter().map(|&length| Cell::new(dtype, k, batch, length)));
        }
    }
    cells
}

/// A timed cell.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// What was timed.
    pub cell: Cell,
    /// The path that it took.
    pub path: Path,
    /// Microseconds for one call.
    pub us: f64,
    /// What `us` is compared with: the fastest peer on an H100 for the grid, normal rows for other distributions.
    pub baseline_us: Option<f64>,
}

impl Row {
    /// The column names for rows as they display.
    pub const HEADER: &str = "dtype     k batch   length distribution path        filter       µs baseline  ratio";

    fn ratio(&self) -> Option<f64> {
        self.baseline_us.map(|baseline| self.us / baseline)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cell { dtype, k, batch, length, distribution, filter, .. } = self.cell;
        let (dtype, path, filter) = (dtype.name(), self.path.to_string(), if filter { "on" } else { "off" });
        write!(f, "{dtype:5} {k:5} {batch:5} {length:8} {distribution:12} {path:11} {filter:6} {:8.2}", self.us)?;
        self.baseline_us.map_or(Ok(()), |baseline| write!(f, " {baseline:8.2} {:6.2}", self.us / baseline))
    }
}

/// Times `cells`, hands each row to `report` as it is measured, and returns a line that sums them up.
pub fn run<E: From<BenchError>>(
    timer: &Timer<'_>,
    cells: &[Cell],
    mut report: impl FnMut(&Row) -> Result<(), E>,
) -> Result<String, E> {
    let mut rows = Vec::new();
    let mut normal: Option<(Cell, f64)> = None;
    for &cell in cells {
        let plain = Cell { distribution: Distribution::Normal, ..cell };
        if cell != plain && normal.is_none_or(|(timed, _)| timed != plain) {
            normal = Some((plain, timer.time(&plain)?.0));
        }
        let baseline_us = if cell == plain { cell.best_peer() } else { normal.map(|(_, us)| us) };
        let (us, path) = timer.time(&cell)?;
        let row = Row { cell, path, us, baseline_us };
        report(&row)?;
        rows.push(row);
    }
    let mean = (rows.iter().map(|row| row.us.ln()).sum::<f64>() / rows.len() as f64).exp();
    let worst = rows.iter().filter_map(Row::ratio).reduce(f64::max);
    let worst = worst.map_or(String::new(), |ratio| format!(", at most {ratio:.2} times the baseline"));
    Ok(format!("{} cells: geometric mean {mean:.2} µs{worst}", rows.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_cover_the_grid_and_average_11_us() {
        let cells = product(&[DType::F32, DType::Bf16], &[50, 2048], &BATCHES, &[8192, 32_768, 131_072, 262_144]);
        let mean = (cells.iter().map(|cell| cell.best_peer().unwrap().ln()).sum::<f64>() / 80.0).exp();
        assert!((mean - 11.0).abs() < 0.05, "{mean}");
        assert_eq!(Cell { filter: false, ..cells[0] }.best_peer(), None);
    }
}
