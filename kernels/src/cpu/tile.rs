//! The one inner loop behind every product: a tile of up to 12 rows times two strips of 16 columns.
//!
//! The sums stay in registers for the whole depth. Each is one chain of multiply-adds in depth order, whatever the
//! tile's height, which is why a row's result never depends on the rows beside it.

use super::block;
use super::operand::{Tile, segment_words};
use super::simd::{Isa, KernelSet, LANES, Lanes, Simd, prefetch};
use crate::DType;

/// The most rows in a tile of any kernel set.
const MAX_ROWS: usize = 12;

/// The sums of one tile and two strips.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Sums(pub(crate) [[Lanes; 2]; MAX_ROWS]);

/// The right side of a product: two strips of blocks.
pub(crate) struct Strips<'a> {
    pub(crate) words: &'a [f32],
    pub(crate) dtype: DType,
    /// The block of strip i for segment j starts at `starts[i] + stride × j`, or `stride × order[j]` with an order.
    pub(crate) starts: [usize; 2],
    pub(crate) stride: usize,
    pub(crate) order: Option<&'a [u32]>,
    pub(crate) ahead: Ahead<'a>,
}

/// What to prefetch while multiplying, in words from the start of the strips' memory, and possibly past its end.
///
/// Spread through the loop, prefetches overlap with the arithmetic. In a burst they would hold it up.
#[derive(Clone, Copy)]
pub(crate) struct Ahead<'a> {
    /// Where each segment's prefetches start. A segment without an entry carries on from the one before.
    pub(crate) starts: &'a [usize],
    /// The words to advance for each cache line of the strips that is read.
    pub(crate) pace: usize,
}

impl Ahead<'_> {
    /// For a lone tile that reads both strips at once, and so streams through memory: 8 KB ahead of its loads.
    pub(crate) const STREAM: Self = Self { starts: &[2048], pace: LANES };
}

/// How a product's two sides are stored. These are constants because an enum cannot be a const parameter.
mod format {
    /// bf16 on both sides.
    pub(super) const NARROW: u8 = 0;
    pub(super) const BF16: u8 = 1;
    pub(super) const F16: u8 = 2;
    pub(super) const F32: u8 = 3;
}

/// Writes row r of `tile` × `strips` to `out[r × stride]` and the vector after it.
#[inline(never)]
pub(crate) fn multiply(set: KernelSet, tile: &Tile<'_>, strips: &Strips<'_>, out: &mut [Lanes], stride: usize) {
    let product = Product { tile, strips, out, stride };
    match set.0 {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(s) => product.pick_format(s),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(s) => product.pick_format(s),
        Isa::Portable(s) => product.pick_format(s),
    }
}

struct Product<'a> {
    tile: &'a Tile<'a>,
    strips: &'a Strips<'a>,
    out: &'a mut [Lanes],
    stride: usize,
}

impl Product<'_> {
    fn pick_format<S: Simd>(self, s: S) {
        match (self.strips.dtype, self.tile.narrow) {
            (DType::Bf16, true) if const { S::BF16_DOT } => self.pick_height::<S, { format::NARROW }>(s),
            (DType::Bf16, false) => self.pick_height::<S, { format::BF16 }>(s),
            (DType::F16, false) => self.pick_height::<S, { format::F16 }>(s),
            (DType::F32, false) => self.pick_height::<S, { format::F32 }>(s),
            (dtype, true) => unreachable!("narrow rows cannot multiply {dtype} on this kernel set"),
        }
    }

    fn pick_height<S: Simd, const FORMAT: u8>(mut self, s: S) {
        macro_rules! heights {
            ($($rows:literal)*) => {
                match self.tile.rows.len() {
                    $($rows if const { $rows <= S::TILE_ROWS } => s.enter(#[inline(always)] || {
                        if const { $rows <= S::WIDE_TILE_ROWS } {
                            self.sum::<S, FORMAT, $rows, 2>(s, 0);
                        } else {
                            for strip in 0..2 {
                                self.sum::<S, FORMAT, $rows, 1>(s, strip);
                            }
                        }
                    }),)*
                    rows => unreachable!("a tile of {rows} rows does not fit this kernel set"),
                }
            };
        }
        heights!(1 2 3 4 5 6 7 8 9 10 11 12);
    }

    /// Multiplies by `WIDTH` strips, from strip `first` on.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the sums in registers")]
    fn sum<S: Simd, const FORMAT: u8, const ROWS: usize, const WIDTH: usize>(&mut self, s: S, first: usize) {
        let (tile, strips) = (self.tile, self.strips);
        let row_words = segment_words(FORMAT == format::NARROW);
        let lines = block::words(if FORMAT == format::F32 { DType::F32 } else { DType::Bf16 }) / LANES;
        // A line holds two depths in the 16-bit types, which only the dot-product instruction takes at once.
        let passes = row_words / lines;
        let Ahead { starts, pace } = strips.ahead;
        let mut ahead = strips.words.as_ptr();

        let mut sums = [[s.splat(0.0); WIDTH]; ROWS];
        for segment in 0..tile.segments {
            let inputs = &tile.words[segment * tile.stride..][..ROWS * row_words];
            let offset = strips.order.map_or(segment, |order| order[segment] as usize) * strips.stride;
            let mut blocks: [&[Lanes]; WIDTH] = [&[]; WIDTH];
            for strip in 0..WIDTH {
                blocks[strip] = strips.words[strips.starts[first + strip] + offset..][..lines * LANES].as_chunks().0;
            }
            if let Some(start) = starts.get(segment) {
                ahead = strips.words.as_ptr().wrapping_add(*start);
            }
            for line in 0..lines {
                for strip in first..first + WIDTH {
                    prefetch(ahead.wrapping_add(strip * pace));
                }
                ahead = ahead.wrapping_add(2 * pace);
                for pass in 0..passes {
                    let mut weights = [s.splat(0.0); WIDTH];
                    for strip in 0..WIDTH {
                        let words = &blocks[strip][line];
                        weights[strip] = match (FORMAT, pass) {
                            (format::BF16, 0) => s.shift_left(s.load(words), 16),
                            (format::BF16, _) => s.high_half(s.load(words)),
                            (format::F16, _) => s.load_f16(&words.as_chunks().0[pass]),
                            _ => s.load(words),
                        };
                    }
                    for row in 0..ROWS {
                        let input = s.splat(inputs[row * row_words + line * passes + pass]);
                        for strip in 0..WIDTH {
                            let sum = &mut sums[row][strip];
                            *sum = match FORMAT {
                                format::NARROW => s.dot_bf16(weights[strip], input, *sum),
                                _ => s.mul_add(weights[strip], input, *sum),
                            };
                        }
                    }
                }
            }
        }
        let out = &mut self.out[first..][..(ROWS - 1) * self.stride + WIDTH];
        for row in 0..ROWS {
            for strip in 0..WIDTH {
                out[row * self.stride + strip] = s.lanes(sums[row][strip]);
            }
        }
    }
}
