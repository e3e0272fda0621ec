//! The top-k benchmark: running its suites, and what it reports.

mod cells;
mod cpu;
mod timer;

use std::fmt;

pub use cells::{Cell, Distribution, Suite};
pub use cpu::CpuRow;
use timer::Timer;
pub use timer::kernel_source;

use super::Path;
use crate::DType;
use crate::cpu::{KernelSet, UnknownKernelSet};
use crate::cuda::CudaError;

/// Why a benchmark stopped.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The GPU failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// `RANKWISE_CPU_KERNELS` is wrong.
    #[error(transparent)]
    Kernels(#[from] UnknownKernelSet),
    /// A suite for the GPU was asked for without one.
    #[error("no GPU was found; the suite that needs none is `cpu`")]
    NoGpu,
    /// No suite has this name.
    #[error("there is no suite named {0:?}; the suites are {names}", names = Suite::ALL.map(Suite::name).join(", "))]
    UnknownSuite(String),
    /// The GPU selected other indices than the CPU.
    #[error("top-k gave a wrong result in row {row} of {cell:?}; please report it")]
    Wrong {
        /// The cell.
        cell: Cell,
        /// The first row that differed.
        row: usize,
    },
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

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cell { dtype, k, batch, length, distribution, filter, .. } = self.cell;
        let (dtype, path, filter) = (dtype.name(), self.path.to_string(), if filter { "on" } else { "off" });
        write!(f, "{dtype:5} {k:5} {batch:5} {length:8} {distribution:12} {path:11} {filter:6} {:8.2}", self.us)?;
        self.baseline_us.map_or(Ok(()), |baseline| write!(f, " {baseline:8.2} {:6.2}", self.us / baseline))
    }
}

/// A line of the benchmark's output.
#[derive(Clone, Debug)]
pub enum Report {
    /// A suite starts on the GPU of this name.
    Start(String),
    /// A cell was timed.
    Gpu(Row),
    /// The means of one distribution, at the end of a suite on the GPU.
    Summary(String),
    /// The CPU was timed.
    Cpu(CpuRow),
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start(device) => {
                write!(
                    f,
                    "{device}\ndtype     k batch   length distribution path        filter       µs baseline  ratio"
                )
            }
            Self::Gpu(row) => row.fmt(f),
            Self::Summary(summary) => f.write_str(summary),
            Self::Cpu(row) => row.fmt(f),
        }
    }
}

/// Runs `suites`, on the first GPU, and hands each line to `report` as it is measured.
pub fn run<E: From<BenchError>>(suites: &[Suite], mut report: impl FnMut(&Report) -> Result<(), E>) -> Result<(), E> {
    let mut timer = None;
    for &suite in suites {
        if suite == Suite::Cpu {
            let kernels = KernelSet::from_env().map_err(BenchError::from)?;
            [50, 2048].into_iter().try_for_each(|k| report(&Report::Cpu(cpu::time(kernels, k, 131_072))))?;
            continue;
        }
        let timer = match &mut timer {
            Some(timer) => timer,
            none => none.insert(Timer::new()?),
        };
        report(&Report::Start(timer.device_name()?))?;
        let rows = time_cells(timer, &suite.cells(timer.selector(DType::F32)), &mut report)?;
        for (index, first) in rows.iter().enumerate() {
            let is_alike = |row: &&Row| row.cell.distribution == first.cell.distribution;
            if !rows[..index].iter().any(|row| is_alike(&row)) {
                let summary = summarize(&rows.iter().filter(is_alike).collect::<Vec<_>>());
                report(&Report::Summary(format!("{}, {}: {summary}", suite.name(), first.cell.distribution)))?;
            }
        }
    }
    Ok(())
}

fn summarize(rows: &[&Row]) -> String {
    let mean = |values: &[f64]| (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp();
    let times: Vec<_> = rows.iter().map(|row| row.us).collect();
    let ratios: Vec<_> = rows.iter().filter_map(|row| Some(row.us / row.baseline_us?)).collect();
    let against = |worst| format!(", {:.2} times the baseline and at most {worst:.2}", mean(&ratios));
    let against = ratios.iter().copied().reduce(f64::max).map_or(String::new(), against);
    format!("geometric mean {:.2} µs over {} cells{against}", mean(&times), rows.len())
}

fn time_cells<E: From<BenchError>>(
    timer: &Timer,
    cells: &[Cell],
    mut report: impl FnMut(&Report) -> Result<(), E>,
) -> Result<Vec<Row>, E> {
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
        report(&Report::Gpu(row))?;
        rows.push(row);
    }
    Ok(rows)
}
