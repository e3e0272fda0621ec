//! What a top-k call selects from, whichever device runs it.

/// The longest row.
pub const MAX_COLUMNS: usize = 1 << 30;

/// The sizes of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The number of rows.
    pub rows: usize,
    /// The most scores in a row.
    pub columns: usize,
    /// Scores from the start of one row to the start of the next.
    pub stride: usize,
    /// Output slots in each row, and the most that a row selects.
    pub k: usize,
    /// Whether each row's output is ordered best first.
    pub sorted: bool,
}

impl Shape {
    /// Contiguous rows and unsorted output.
    pub fn new(rows: usize, columns: usize, k: usize) -> Self {
        Self { rows, columns, stride: columns, k, sorted: false }
    }

    /// Spaces the rows `stride` scores apart.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Asks for output ordered best first.
    pub fn sorted(self, sorted: bool) -> Self {
        Self { sorted, ..self }
    }

    pub(super) fn check<A>(&self, lengths: &Lengths<A>, max_k: usize) -> Result<(), ShapeError> {
        let most = i32::MAX as usize;
        let next_n = lengths.as_indexer().map_or(1, |(_, next_n)| next_n);
        [
            ("rows", self.rows, 0, most),
            ("columns", self.columns, 0, MAX_COLUMNS),
            ("stride", self.stride, 0, isize::MAX as usize / 4 / self.rows.max(1)),
            ("k", self.k, 0, max_k),
            ("next_n", next_n, 1, most),
        ]
        .into_iter()
        .find(|&(_, value, least, most)| value < least || value > most)
        .map_or(Ok(()), |(name, value, least, most)| Err(ShapeError::OutOfRange { name, value, least, most }))
    }
}

/// How many of its columns each row uses. `A` is an array of `i32`: a slice on the CPU, a pointer on the GPU.
#[derive(Clone, Copy, Debug)]
pub enum Lengths<A> {
    /// All of them.
    Full,
    /// Row `r` uses its first `lengths[r]`.
    PerRow(A),
    /// The indexer of sparse attention in decode, with `next_n` rows for each sequence: row `r` uses its first
    /// `seq_lens[r / next_n] - next_n + r % next_n + 1`.
    Indexer {
        /// Each sequence's length, with its `next_n` new tokens.
        seq_lens: A,
        /// Rows in each sequence.
        next_n: usize,
    },
}

impl<A> Lengths<A> {
    /// The array and `next_n`: a length for each row is the indexer form with one row in each sequence.
    pub(super) fn as_indexer(&self) -> Option<(&A, usize)> {
        match self {
            Self::Full => None,
            Self::PerRow(lengths) => Some((lengths, 1)),
            Self::Indexer { seq_lens, next_n } => Some((seq_lens, *next_n)),
        }
    }
}

/// Arguments that describe no top-k.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShapeError {
    /// A size is past its limits.
    #[error("top-k: {name} is {value}, and must be from {least} to {most}")]
    OutOfRange {
        /// The size's name.
        name: &'static str,
        /// What was asked for.
        value: usize,
        /// The least that is supported.
        least: usize,
        /// The most that is supported.
        most: usize,
    },
    /// A slice is too short for the shape.
    #[error("top-k: {name} has {len} elements, and the shape needs {needed}")]
    TooShort {
        /// The slice's name.
        name: &'static str,
        /// Its length.
        len: usize,
        /// The least length that would do.
        needed: usize,
    },
}
