//! How a model describes its weights and layers to a backend.

use std::ops::Range;

use crate::{Adapter, DType};

/// A borrowed row-major matrix, usually a window into a mapped file. Its bytes need no alignment.
#[derive(Clone, Copy)]
pub struct WeightView<'a> {
    bytes: &'a [u8],
    dtype: DType,
    rows: usize,
    columns: usize,
    row_stride: usize,
}

impl<'a> WeightView<'a> {
    /// A view whose rows start `row_stride` elements apart. Rows may overlap.
    ///
    /// # Panics
    /// If the view is empty or `bytes` is too short for it.
    pub fn new(bytes: &'a [u8], dtype: DType, [rows, columns]: [usize; 2], row_stride: usize) -> Self {
        assert!(rows > 0 && columns > 0 && ((rows - 1) * row_stride + columns) * dtype.size() <= bytes.len());
        Self { bytes, dtype, rows, columns, row_stride }
    }

    /// The stored type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of rows, which are a product's outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns, which are a product's inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// A part of the view.
    pub fn window(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = (rows.start * self.row_stride + columns.start) * self.dtype.size();
        Self::new(&self.bytes[start..], self.dtype, [rows.len(), columns.len()], self.row_stride)
    }

    /// The stored bytes of one row.
    pub fn row(&self, row: usize) -> &'a [u8] {
        assert!(row < self.rows);
        &self.bytes[row * self.row_stride * self.dtype.size()..][..self.columns * self.dtype.size()]
    }

    /// Writes one row to `out` as `dtype`.
    pub(crate) fn copy_row(&self, row: usize, dtype: DType, out: &mut [u8]) {
        if dtype == self.dtype {
            out.copy_from_slice(self.row(row));
        } else {
            let mut values = vec![0.0; self.columns];
            self.dtype.decode(self.row(row), &mut values);
            dtype.encode(&values, out);
        }
    }

    /// All the values, row by row.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, out) in values.chunks_mut(self.columns).enumerate() {
            self.dtype.decode(self.row(row), out);
        }
        values
    }
}

/// What follows a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// Nothing.
    Identity,
    /// silu(gate) × up, where the first half of the rows is the gate and the second half is up.
    GatedSilu,
    /// GELU, by its tanh approximation.
    GeluTanh,
}

/// What one adapter adds to one part of a product, before the activation: `scale` × input × downᵀ × upᵀ.
pub struct Delta<'a> {
    /// The adapter. Only the rows of slots admitted with it get the delta.
    pub adapter: Adapter,
    /// The index of the part.
    pub part: usize,
    /// [rank, the part's columns]. Ranks differ between deltas.
    pub down: WeightView<'a>,
    /// [the part's rows, rank].
    pub up: WeightView<'a>,
    /// The factor.
    pub scale: f32,
}

/// One product's weights, on the host.
pub struct LinearWeights<'a> {
    /// Matrices of one width, stacked in order: the queries, keys and values, say.
    pub parts: Vec<WeightView<'a>>,
    /// One value for each stacked row.
    pub bias: Option<Vec<f32>>,
    /// What follows the bias.
    pub activation: Activation,
    /// At most one for each adapter and part. Looking up embeddings ignores them.
    pub deltas: Vec<Delta<'a>>,
}

impl LinearWeights<'_> {
    /// The number of stacked rows.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(WeightView::rows).sum()
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.parts[0].columns
    }
}

/// An RMS norm, x / √(mean(x²) + `epsilon`) × `weight`, or a layer norm.
pub struct Norm<V> {
    /// One value for each element.
    pub weight: V,
    /// If set, this is a layer norm: the mean is subtracted from x first, and this is added last.
    pub bias: Option<V>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// One layer's attention.
pub struct Attention<V> {
    /// The layer among this rank's, which picks its part of the KV cache.
    pub layer: usize,
    /// Norms over each query head and over each key head, applied before the rotation.
    pub head_norms: Option<[Norm<V>; 2]>,
    /// If set, a query sees only this many positions, its own included.
    pub window: Option<usize>,
}

/// An encoder's input: whole tiles, with a row of pixels for each patch.
pub struct Patches<'a> {
    /// The rows. Byte `i` of a row is of channel `i % 3`.
    pub pixels: &'a [u8],
    /// The number of tiles.
    pub tiles: usize,
    /// For each channel, the value that each byte stands for.
    pub levels: &'a [[f32; 256]; 3],
}
