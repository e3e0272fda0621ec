//! Products of tokens with a matrix: our fused kernels while reading the matrix dominates, cuBLASLt beyond.

mod adapters;
mod blas;
mod deltas;
mod division;
mod hopper;

pub(super) use self::adapters::source as adapter_source;
pub use self::adapters::{AdapterKernels, AdapterTile, AdapterTiles};
use self::blas::{Blas, BlasShape};
pub use self::deltas::{Deltas, LowRank};
use self::hopper::HopperProducts;
use super::{Specialization, TILES, WARPGROUP, has_warpgroups};
use crate::cuda::{Buffer, DeviceLimits, DevicePtr, Kernel, Launch, Module, Result, Source, Stream, Target};

/// A gated matrix alternates this many gate rows with as many up rows.
pub const GATE_GROUP: usize = 8;

const WARPS: usize = 8;
const TILE_ROWS: usize = 16;
const CHUNK_COLUMNS: usize = 64;
const MOST_STAGES: usize = 8;

/// The most tokens that the fused kernel of every GPU takes, and that Hopper's does.
const FEW_TOKENS: usize = 16;
const HOPPER_TOKENS: usize = 128;
/// The rows that share a sum of squares in a [`FoldedNorm`].
const SQUARED_ROWS: usize = 16;

const FINISH: &str = include_str!("finish.cuh");

pub(super) fn source(spec: Specialization, target: Target) -> Source {
    const FILES: [&str; 7] = [
        TILES,
        FINISH,
        include_str!("few.cu"),
        WARPGROUP,
        include_str!("boxes.cuh"),
        include_str!("split.cu"),
        include_str!("gated.cu"),
    ];
    spec.source("product", if has_warpgroups(target) { &FILES } else { &FILES[..3] }).define("HIDDEN", spec.hidden)
}

/// A row-major matrix on the device. Both of its sizes are multiples of 8.
pub struct Matrix {
    /// The 16-bit values.
    pub weights: Buffer<u16>,
    /// The width of a row.
    pub columns: usize,
    /// A value for each row, both in f32 and in the matrix's type, as cuBLASLt wants it in the output's.
    pub bias: Option<(Buffer<f32>, Buffer<u16>)>,
}

impl Matrix {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.weights.len() / self.columns
    }
}

/// The rows to multiply.
#[derive(Clone, Copy)]
pub struct Input {
    /// `tokens` rows as wide as the matrix's.
    pub rows: DevicePtr<u16>,
    /// How many there are.
    pub tokens: usize,
    /// The norm's epsilon, if the rows come from a [`FoldedNorm`] and still lack its scale.
    pub folded_epsilon: Option<f32>,
}

/// An RMS norm that one product starts and the next finishes, for at most [`Products::fused_tokens`] tokens.
#[derive(Clone, Copy)]
pub struct FoldedNorm {
    /// The norm's weight.
    pub weight: DevicePtr<f32>,
    /// Gets the sums times the weight.
    pub normed: DevicePtr<u16>,
}

/// Where a product goes: a row for each token, with a value for each row of the matrix.
#[derive(Clone, Copy)]
pub enum Output {
    /// 16-bit values.
    Values(DevicePtr<u16>),
    /// silu(gate) × up, in rows half as wide.
    Gated {
        /// The results.
        values: DevicePtr<u16>,
        /// Room for the whole product.
        scratch: DevicePtr<u16>,
    },
    /// f32 values.
    Sums {
        /// The results.
        sums: DevicePtr<f32>,
        /// Whether to add to what `sums` holds.
        add: bool,
        /// A norm to start on the results.
        fold: Option<FoldedNorm>,
    },
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum OutputKind {
    Values,
    Gated,
    Sums,
    AddedSums,
}

impl OutputKind {
    /// Whether the product ends a branch. Its matrix has few rows, so it matters where their blocks run.
    fn is_sums(self) -> bool {
        matches!(self, Self::Sums | Self::AddedSums)
    }
}

/// How two kernels that read the same input run side by side: see `finish.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Order {
    Alone,
    Leads,
    Follows,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    weights: DevicePtr<u16>,
    bias: DevicePtr<f32>,
    input: DevicePtr<u16>,
    input_squares: DevicePtr<f32>,
    output: DevicePtr<u8>,
    norm_weight: DevicePtr<f32>,
    normed: DevicePtr<u16>,
    squares: DevicePtr<f32>,
    input_epsilon: f32,
    tokens: u32,
    rows: u32,
    columns: u32,
    stages: u32,
    kind: OutputKind,
    order: Order,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct GateParameters {
    input: DevicePtr<u16>,
    output: DevicePtr<u16>,
    count: u64,
}

/// Runs products on one stream at a time.
pub struct Products {
    up_to_8: Kernel,
    up_to_16: Kernel,
    gate: Kernel,
    hopper: Option<HopperProducts>,
    /// The most tokens that go to the first two.
    few_tokens: usize,
    squares: Buffer<f32>,
    blas: Blas,
    limits: DeviceLimits,
}

impl Products {
    /// Compiles and loads the kernels, and starts cuBLASLt.
    pub fn new(stream: &Stream, spec: Specialization) -> Result<Self> {
        let (device, limits) = (stream.device(), stream.device().limits().clone());
        let module = Module::load(device, &source(spec, limits.target))?;
        let hopper =
            has_warpgroups(limits.target).then(|| HopperProducts::new(&module, limits.multiprocessors)).transpose()?;
        let blocks = spec.hidden.div_ceil(TILE_ROWS);
        Ok(Self {
            up_to_8: module.kernel("few_8")?.favour_shared()?,
            up_to_16: module.kernel("few_16")?.favour_shared()?,
            gate: module.kernel("gate")?,
            // Where blocks share a multiprocessor, the input of 16 tokens takes half of their rings.
            few_tokens: if hopper.is_some() && blocks > limits.multiprocessors { FEW_TOKENS / 2 } else { FEW_TOKENS },
            hopper,
            squares: Buffer::zeroed(stream, HOPPER_TOKENS * spec.hidden.div_ceil(SQUARED_ROWS).next_multiple_of(4))?,
            blas: Blas::new(device, spec.dtype)?,
            limits,
        })
    }

    /// The most tokens whose product is one kernel, which can take part in a [`FoldedNorm`].
    pub fn fused_tokens(&self) -> usize {
        if self.hopper.is_some() { HOPPER_TOKENS } else { FEW_TOKENS }
    }

    /// Queues output = input × matrixᵀ + bias.
    ///
    /// # Safety
    /// The arrays must have the documented sizes, and live with the matrix until the product has run.
    pub unsafe fn run(&mut self, stream: &Stream, matrix: &Matrix, input: Input, output: Output) -> Result<()> {
        // SAFETY: the caller vouches for the arrays.
        unsafe { self.run_in_order(stream, matrix, input, output, Order::Alone) }
    }

    /// Past the [fused](Self::fused_tokens) tokens, the product always runs alone.
    unsafe fn run_in_order(
        &mut self,
        stream: &Stream,
        matrix: &Matrix,
        input: Input,
        output: Output,
        order: Order,
    ) -> Result<()> {
        if input.tokens == 0 {
            return Ok(());
        }
        let fuses = input.tokens <= self.fused_tokens();
        assert!(fuses || (input.folded_epsilon.is_none() && !matches!(output, Output::Sums { fold: Some(_), .. })));
        let product = self.parameters(matrix, input, output, order);
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            match (&self.hopper, output) {
                _ if input.tokens <= self.few_tokens => self.run_few(stream, product),
                (Some(hopper), _) if fuses => hopper.split(stream, product),
                (Some(hopper), Output::Gated { values, .. }) if hopper.suits_gated(matrix, input.tokens) => {
                    hopper.gated(stream, matrix, input, values)
                }
                _ => self.run_in_library(stream, matrix, input, output, false),
            }
        }
    }

    /// Queues values = GELU(input × matrixᵀ + bias), by the tanh approximation, for an input that has its scale.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_gelu(
        &mut self,
        stream: &Stream,
        matrix: &Matrix,
        input: Input,
        values: DevicePtr<u16>,
    ) -> Result<()> {
        assert!(input.folded_epsilon.is_none());
        // SAFETY: the caller vouches for the arrays.
        unsafe { self.run_in_library(stream, matrix, input, Output::Values(values), true) }
    }

    fn parameters(&self, matrix: &Matrix, input: Input, output: Output, order: Order) -> Parameters {
        let (kind, output, fold) = match output {
            Output::Values(values) => (OutputKind::Values, values.cast(), None),
            Output::Gated { values, .. } => (OutputKind::Gated, values.cast(), None),
            Output::Sums { sums, add: false, fold } => (OutputKind::Sums, sums.cast(), fold),
            Output::Sums { sums, add: true, fold } => (OutputKind::AddedSums, sums.cast(), fold),
        };
        Parameters {
            weights: matrix.weights.ptr(),
            bias: matrix.bias.as_ref().map_or(DevicePtr::NULL, |(wide, _)| wide.ptr()),
            input: input.rows,
            input_squares: input.folded_epsilon.map_or(DevicePtr::NULL, |_| self.squares.ptr()),
            output,
            norm_weight: fold.map_or(DevicePtr::NULL, |fold| fold.weight),
            normed: fold.map_or(DevicePtr::NULL, |fold| fold.normed),
            squares: self.squares.ptr(),
            input_epsilon: input.folded_epsilon.unwrap_or(0.0),
            tokens: input.tokens as u32,
            rows: matrix.rows() as u32,
            columns: matrix.columns as u32,
            stages: 0,
            kind,
            order,
        }
    }

    unsafe fn run_few(&self, stream: &Stream, product: Parameters) -> Result<()> {
        let blocks = (product.rows as usize).div_ceil(TILE_ROWS);
        let stage_bytes = WARPS * (TILE_ROWS + product.tokens as usize) * CHUNK_COLUMNS * 2;
        let stages = (self.ring_bytes(blocks, &product) / stage_bytes)
            .min((product.columns as usize).div_ceil(WARPS * CHUNK_COLUMNS))
            .clamp(1, MOST_STAGES);
        let parameters = Parameters { stages: stages as u32, ..product };
        let kernel = if product.tokens <= 8 { &self.up_to_8 } else { &self.up_to_16 };
        let launch = Launch::new([blocks, 1, 1], WARPS * 32).shared(stages * stage_bytes).dependent(true);
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe { kernel.launch(stream, launch, parameters) }
    }

    /// The shared memory that a block may fill with weights. It leaves room for the next kernel's blocks to start.
    fn ring_bytes(&self, blocks: usize, product: &Parameters) -> usize {
        let is_long_and_gated = matches!(product.kind, OutputKind::Gated) && product.columns >= 4096;
        let kib = match blocks.div_ceil(self.limits.multiprocessors) {
            1 => 140,
            // On Hopper this leaves no room for a third block, which spreads them evenly.
            2 if self.hopper.is_some() && product.kind.is_sums() && product.order == Order::Alone => 104,
            2 => 72,
            // Long rows gain from a deep ring, and short ones from more blocks at once.
            _ if self.hopper.is_some() && is_long_and_gated && product.tokens <= 4 => 104,
            _ => 54,
        };
        (kib * 1024).min(self.limits.shared_bytes)
    }

    unsafe fn run_in_library(
        &mut self,
        stream: &Stream,
        matrix: &Matrix,
        input: Input,
        output: Output,
        gelu: bool,
    ) -> Result<()> {
        let (target, wide, add) = match output {
            Output::Values(values) | Output::Gated { scratch: values, .. } => (values.cast(), false, false),
            Output::Sums { sums, add, .. } => (sums.cast(), true, add),
        };
        let bias =
            matrix.bias.as_ref().map(|(f32s, halves)| if wide { f32s.ptr().cast() } else { halves.ptr().cast() });
        let shape = BlasShape { tokens: input.tokens, rows: matrix.rows(), columns: matrix.columns, wide, gelu };
        // SAFETY: the caller vouches for the arrays.
        unsafe { self.blas.multiply(stream, shape, [matrix.weights.ptr(), input.rows], bias, target, add) }?;

        let Output::Gated { values, scratch } = output else { return Ok(()) };
        let count = input.tokens * matrix.rows() / (2 * GATE_GROUP);
        let launch = Launch::new([count.div_ceil(256), 1, 1], 256).dependent(true);
        // SAFETY: the struct mirrors the kernel's, and the caller vouches for the arrays.
        unsafe {
            self.gate.launch(stream, launch, GateParameters { input: scratch, output: values, count: count as u64 })
        }
    }
}
