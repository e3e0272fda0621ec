//! How Idefics3 and SmolVLM cut a picture into square tiles, and the text that introduces each.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use crate::model::error::Result;
use crate::model::settings::Settings;

/// The text of the image token. In a prompt that is not yet expanded, it stands for a whole image.
pub(super) const IMAGE_TEXT: &str = "<image>";
const BORDER_TEXT: &str = "<fake_token_around_image>";

/// transformers scales no picture beyond this.
const MAX_EDGE: usize = 4096;

/// A width and a height.
pub(super) type Size = [u32; 2];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tiling {
    /// The side of a tile.
    pub tile: u32,
    /// What a picture's longer side is first scaled to.
    longest_edge: u32,
    /// If not, the only tile is the whole picture.
    splits: bool,
    filter: FilterType,
}

/// What becomes of a picture of some size. It is scaled, then stretched to whole tiles. These are its tiles, row by
/// row, and if there are several, a last one shows all of it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    scaled: Size,
    /// The columns and rows.
    grid: Size,
}

impl Tiling {
    pub fn read(json: &Settings) -> Result<Self> {
        if json.get("do_resize")? == Some(false) {
            return Err(json.invalid("`do_resize` is off, which is not supported; set `size` instead"));
        }
        let edge = |key, default, max| match json.object(key)? {
            size if size.is_empty() => Ok(default),
            size => size.require("longest_edge", |size, key| size.size(key, max)).map(|edge| edge as u32),
        };
        let filter = match json.get("resample")?.unwrap_or(1) {
            1 => FilterType::Lanczos3,
            2 => FilterType::Bilinear,
            3 => FilterType::CatmullRom,
            other => {
                let problem = format!("`resample` is {other}; use 1 (Lanczos), 2 (bilinear) or 3 (bicubic)");
                return Err(json.invalid(problem));
            }
        };
        Ok(Self {
            tile: edge("max_image_size", 364, MAX_EDGE)?,
            longest_edge: edge("size", 4 * 364, 16 * MAX_EDGE)?,
            splits: json.get("do_image_splitting")?.unwrap_or(true),
            filter,
        })
    }

    pub fn layout(&self, size: Size) -> Layout {
        let mut scaled = scale(size, self.longest_edge, |short| short.next_multiple_of(2).max(1));
        if scaled[0].max(scaled[1]) > MAX_EDGE as u32 {
            scaled = scale(scaled, MAX_EDGE as u32, |short| short.max(1));
        }
        let whole_tiles = |side: u32| side.next_multiple_of(self.tile).max(self.tile);
        let stretched = scale(scaled, whole_tiles(scaled[0].max(scaled[1])), whole_tiles);
        Layout { scaled, grid: if self.splits { stretched.map(|side| side / self.tile) } else { [1, 1] } }
    }

    /// The tiles of a square picture, which has the most.
    pub fn most_tiles(&self) -> usize {
        self.layout([1, 1]).tiles()
    }

    /// Calls `visit` for each tile in order, with a picture and the tile's top left corner in it.
    pub fn cut(&self, picture: RgbImage, layout: Layout, mut visit: impl FnMut(&RgbImage, Size)) {
        let mut resizer = Resizer::new();
        let mut resize = |picture, size| resize(&mut resizer, picture, size, self.filter);
        let scaled = resize(picture, layout.scaled);
        let stretched = resize(scaled, layout.grid.map(|tiles| tiles * self.tile));
        layout.cells().for_each(|cell| visit(&stretched, cell.map(|index| index * self.tile)));
        visit(&resize(stretched, [self.tile; 2]), [0, 0]);
    }
}

impl Layout {
    pub fn tiles(&self) -> usize {
        self.cells().count() + 1
    }

    /// The column and row of each tile before the last.
    fn cells(&self) -> impl Iterator<Item = Size> {
        let [columns, rows] = if self.grid == [1, 1] { [0, 0] } else { self.grid };
        (0..rows).flat_map(move |row| (0..columns).map(move |column| [column, row]))
    }

    /// What stands for the picture in a prompt.
    pub fn text(&self, tile_tokens: usize) -> String {
        let (tokens, mut text) = (IMAGE_TEXT.repeat(tile_tokens), String::new());
        for [column, row] in self.cells().map(|cell| cell.map(|index| index + 1)) {
            let ending = if column == self.grid[0] { "\n" } else { "" };
            text += &format!("{BORDER_TEXT}<row_{row}_col_{column}>{tokens}{ending}");
        }
        let gap = if text.is_empty() { "" } else { "\n" };
        format!("{text}{gap}{BORDER_TEXT}<global-img>{tokens}{BORDER_TEXT}")
    }
}

/// The size of the same shape whose longer side is `long`, with `round` applied to the other. The order of the
/// operations is that of transformers, as it decides which way an exact quotient is truncated.
fn scale([width, height]: Size, long: u32, round: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    match width >= height {
        true => [long, round((f64::from(long) / aspect) as u32)],
        false => [round((f64::from(long) * aspect) as u32), long],
    }
}

/// Resizes across and then down, rounding to bytes in between, as torchvision does.
fn resize(resizer: &mut Resizer, picture: RgbImage, [width, height]: Size, filter: FilterType) -> RgbImage {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    [(width, picture.height()), (width, height)].into_iter().fold(picture, |from, (width, height)| {
        if from.dimensions() == (width, height) {
            return from;
        }
        let mut to = RgbImage::new(width, height);
        let source = TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from).expect("it is whole");
        let mut target = TypedImage::from_buffer(width, height, &mut to).expect("it is whole");
        resizer.resize_typed(&source, &mut target, &options).expect("nothing is cropped");
        to
    })
}
