//! What the benchmark times.

use std::fmt;
use std::str::FromStr;

use super::BenchError;
use crate::DType;
use crate::topk::{GpuTopK, Path, Shape};

/// For each cell of the grid, on one H100: a plain read of the input, and the fastest of six other kernels.
const PEERS: &str = include_str!("peers-h100.csv");
const BATCHES: [usize; 5] = [1, 4, 16, 64, 256];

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
    /// Normal, with row lengths spread between nothing and full. The first row has 38%.
    Ragged,
    /// The log-softmax of normal rows.
    Logprobs,
    /// The softmax of normal rows.
    Softmax,
    /// Normal, with deviation 0.01.
    Tiny,
    /// Normal, with mean 100.
    Offset,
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

    pub(super) fn row_length(&self, row: usize) -> usize {
        let cut = if self.distribution == Distribution::Ragged { ((row + 1) as f64 * 0.618).fract() } else { 0.0 };
        self.length - (self.length as f64 * cut) as usize
    }

    /// The fastest peer's microseconds on an H100, for a cell of the grid.
    pub(super) fn best_peer(&self) -> Option<f64> {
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
    /// The grid, and some shapes between its points, with uniform, sorted, clustered, all-equal and ragged rows.
    Distributions,
    /// Those rows with k of 1, 512 and 4096, and at lengths of up to 16 million.
    Extremes,
    /// The grid with scores of other magnitudes and signs.
    Scales,
    /// The radix select in a cluster and through global memory, and the filter, at k = 2048.
    Paths,
    /// One thread of the CPU against `select_nth_unstable`.
    Cpu,
}

impl FromStr for Suite {
    type Err = BenchError;

    fn from_str(name: &str) -> Result<Self, BenchError> {
        Self::ALL.into_iter().find(|suite| suite.name() == name).ok_or_else(|| BenchError::UnknownSuite(name.into()))
    }
}

impl Suite {
    /// Every suite.
    pub const ALL: [Self; 7] =
        [Self::Grid, Self::Shapes, Self::Distributions, Self::Extremes, Self::Scales, Self::Paths, Self::Cpu];

    /// The suite's name on the command line.
    pub fn name(self) -> &'static str {
        ["grid", "shapes", "distributions", "extremes", "scales", "paths", "cpu"][self as usize]
    }

    /// The suite's cells on the GPU, given its kernels for f32.
    pub(super) fn cells(self, selector: &GpuTopK) -> Vec<Cell> {
        use Distribution::{Ascending, Clustered, Descending, Equal, Logprobs, Offset, Ragged, Softmax, Tiny, Uniform};
        let grid = |dtypes: &[DType]| product(dtypes, &[50, 2048], &BATCHES, &[8192, 32_768, 131_072, 262_144]);
        let both = [DType::F32, DType::Bf16];
        let extremes = [
            product(&both, &[1, 512, 4096], &[2, 32, 100], &[20_000, 50_257, 151_936]),
            product(&both, &[50, 2048], &[1, 8], &[900_001, 1 << 24]),
        ]
        .concat();
        let others = [Uniform, Ascending, Descending, Clustered, Equal, Ragged];
        match self {
            Self::Cpu => Vec::new(),
            Self::Grid => grid(&both),
            Self::Shapes => [grid(&[DType::F16]), extremes].concat(),
            Self::Distributions => {
                let between = product(&[DType::F16], &[50, 2048], &[2, 100], &[20_000, 151_936]);
                with_each(&[grid(&both), between].concat(), &others)
            }
            Self::Extremes => with_each(&extremes, &others),
            Self::Scales => with_each(&grid(&both), &[Logprobs, Softmax, Tiny, Offset]),
            Self::Paths => {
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

fn with_each(cells: &[Cell], distributions: &[Distribution]) -> Vec<Cell> {
    cells
        .iter()
        .flat_map(|&cell| distributions.iter().map(move |&distribution| Cell { distribution, ..cell }))
        .collect()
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

    #[test]
    fn a_ragged_batch_of_one_is_short() {
        let cell = Cell::new(DType::F32, 50, 1, 1000);
        assert_eq!(cell.row_length(0), 1000);
        assert_eq!(Cell { distribution: Distribution::Ragged, ..cell }.row_length(0), 382);
    }
}
