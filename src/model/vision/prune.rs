//! DART (arXiv 2502.11494) on input embeddings: it keeps the image tokens that least duplicate a few pivots.

/// The fewest tokens that an image is pruned to.
const FEWEST: usize = 16;

/// The pivots taken from the image, and those taken from the text.
const PIVOTS: usize = 4;

/// How many of an image's tokens are left when `ratio` of them are dropped.
pub(super) fn kept_tokens(tokens: usize, ratio: f64) -> usize {
    // 1 − 0.7 is a little over 0.3 in binary, which must not round 30 tokens up to 31.
    let kept = (tokens as f64 * (1.0 - ratio) - 1e-9).ceil() as usize;
    kept.max(FEWEST).min(tokens)
}

/// The rows of one image to keep, in ascending order. `text` holds the embeddings of the prompt's other tokens, and
/// all rows have this `width`.
pub fn prune(image: &[f32], text: &[f32], width: usize, ratio: f64) -> Vec<u32> {
    let [image, text] = [image, text].map(|values| values.chunks(width).collect::<Vec<_>>());
    let quota = kept_tokens(image.len(), ratio);
    if quota == image.len() {
        return (0..quota as u32).collect();
    }
    let (mut kept, mut left) = split_off_pivots(&image);
    let text_pivots = split_off_pivots(&text).0.into_iter().map(|row| text[row]);
    let pivots: Vec<&[f32]> = kept.iter().map(|&row| image[row]).chain(text_pivots).collect();
    let lengths: Vec<f64> = image.iter().map(|row| dot(row, row).sqrt().max(f64::MIN_POSITIVE)).collect();
    for (turn, pivot) in pivots.iter().enumerate() {
        let share = (quota - kept.len()).div_ceil(pivots.len() - turn);
        // The pivot's own length scales every cosine alike.
        let (least_alike, rest) = split_off_least(left, share, |row| dot(image[row], pivot) / lengths[row]);
        kept.extend(least_alike);
        left = rest;
    }
    kept.sort_unstable();
    kept.into_iter().map(|row| row as u32).collect()
}

/// The rows of largest L1 norm, from the largest down, and the others.
fn split_off_pivots(rows: &[&[f32]]) -> (Vec<usize>, Vec<usize>) {
    split_off_least(0..rows.len(), PIVOTS, |row| -sum(rows[row], rows[row], |value, _| value.abs()))
}

/// The `count` rows of least key in order, with ties to the lower index, and the others.
fn split_off_least(
    rows: impl IntoIterator<Item = usize>,
    count: usize,
    key: impl Fn(usize) -> f64,
) -> (Vec<usize>, Vec<usize>) {
    let mut keyed: Vec<(f64, usize)> = rows.into_iter().map(|row| (key(row), row)).collect();
    keyed.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    let mut rows = keyed.into_iter().map(|(_, row)| row);
    (rows.by_ref().take(count).collect(), rows.collect())
}

fn dot(first: &[f32], second: &[f32]) -> f64 {
    sum(first, second, |a, b| a * b)
}

/// The sum of `term` over two rows, in several lanes so that it vectorizes.
fn sum(first: &[f32], second: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    const LANES: usize = 8;
    let ((first, first_tail), (second, second_tail)) = (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    let mut add = |first: &[f32], second: &[f32]| {
        lanes.iter_mut().zip(first).zip(second).for_each(|((lane, &a), &b)| *lane += term(a.into(), b.into()));
    };
    first.iter().zip(second).for_each(|(first, second)| add(first, second));
    add(first_tail, second_tail);
    lanes.iter().sum()
}
