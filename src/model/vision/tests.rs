//! The processor against Pillow and transformers, whose results `scripts/make_vision_fixtures.py` saved.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;

use image::{ImageFormat, RgbImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::prune::kept_tokens;
use super::*;
use crate::model::tests::{assert_refused, copy_of_folder, in_repository, patch};
use crate::model::{ModelConfig, Shard, Weights, fingerprint};
use crate::{DType, Token};

fn fixture(path: &str) -> PathBuf {
    in_repository("tests/fixtures/vision").join(path)
}

fn file(path: &str) -> Arc<[u8]> {
    std::fs::read(fixture(path)).unwrap().into()
}

fn plain_png(path: &str) -> RgbImage {
    image::load_from_memory_with_format(&file(path), ImageFormat::Png).unwrap().into_rgb8()
}

fn tiny() -> VisionConfig {
    ModelConfig::from_folder(&fixture("model")).unwrap().vision.unwrap()
}

fn smolvlm() -> ModelConfig {
    ModelConfig::from_folder(&in_repository("benchmarks/shapes/smolvlm-256m")).unwrap()
}

/// The largest and the mean difference.
fn distance(ours: &[u8], theirs: &[u8]) -> (u8, f64) {
    assert_eq!(ours.len(), theirs.len());
    let gaps = ours.iter().zip(theirs).map(|(ours, &theirs)| ours.abs_diff(theirs));
    (gaps.clone().max().unwrap(), gaps.map(f64::from).sum::<f64>() / ours.len() as f64)
}

fn black(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    RgbImage::new(width, height).write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Why the second of two images is refused, and whether its header was enough.
fn refusal(bytes: &[u8]) -> (String, bool) {
    match tiny().inspect(&[file("pictures/tiny.png"), bytes.into()]) {
        Ok(images) => (tiny().pixels(&images[1]).map(|_| ()).unwrap_err().to_string(), false),
        Err(error) => (error.to_string(), true),
    }
}

#[test]
fn every_kind_of_file_decodes_as_a_browser_shows_it() {
    let names = std::fs::read_dir(fixture("formats")).unwrap().map(|entry| entry.unwrap().file_name());
    let names: Vec<_> = names.filter_map(|name| Some(name.to_str()?.strip_suffix(".shown")?.to_owned())).collect();
    assert_eq!(names.len(), 22);
    for name in names {
        let (bytes, shown) = (file(&format!("formats/{name}")), plain_png(&format!("formats/{name}.shown")));
        let decoded = picture::decode(&bytes).unwrap();
        assert_eq!(picture::measure(&bytes).unwrap(), [shown.width(), shown.height()], "{name}");
        assert_eq!(decoded.dimensions(), shown.dimensions(), "{name}");
        let (largest, mean) = distance(&decoded, &shown);
        // JPEG leaves some rounding to the decoder.
        assert!(if name.ends_with(".jpg") { mean < 1.0 } else { largest == 0 }, "{name}: {largest}, {mean}");
    }
}

#[test]
fn tiles_are_those_of_torchvision_and_within_rounding_of_pillow() {
    let pictures = [("wide", "png"), ("tiny", "png"), ("tall", "webp")];
    for (filter, resample, tolerance, pictures) in [("bicubic", 3, 0, &pictures[..]), ("lanczos", 1, 2, &pictures[..2])]
    {
        let folder = copy_of_folder(&fixture("model"));
        patch(&folder.path().join("preprocessor_config.json"), json!({"resample": resample}));
        let tiling = ModelConfig::from_folder(folder.path()).unwrap().vision.unwrap().tiling;
        for (name, extension) in pictures {
            let picture = picture::decode(&file(&format!("pictures/{name}.{extension}"))).unwrap();
            let (layout, mut tiles) = (tiling.layout(picture.dimensions().into()), Vec::new());
            tiling.cut(picture, layout, |picture, [x, y]| {
                tiles.extend(image::imageops::crop_imm(picture, x, y, tiling.tile, tiling.tile).to_image().into_raw());
            });
            let (largest, mean) = distance(&tiles, &plain_png(&format!("tiles/{name}-{filter}.png")));
            assert!(largest <= tolerance && mean < 0.05, "{name}, {filter}: {largest}, {mean}");
        }
    }
}

#[test]
fn pictures_of_any_shape_get_the_text_that_transformers_gives_them() {
    let vision = smolvlm().vision.unwrap();
    for line in std::fs::read_to_string(fixture("smolvlm/layouts.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let layout = vision.tiling.layout(serde_json::from_value(case["size"].clone()).unwrap());
        let text = layout.text(vision.tile_tokens()).replace(&"<image>".repeat(64), "*");
        assert_eq!(text, case["text"], "{}", case["size"]);
        assert_eq!(layout.tiles(), text.matches('*').count());
    }
}

#[test]
fn the_narrowest_pictures_make_whole_tiles() {
    let vision = tiny();
    for (width, height, tiles) in [(1, 1, 10), (5000, 1, 4), (1, 5000, 4)] {
        let images = vision.inspect(&[black(width, height, ImageFormat::Png).into()]).unwrap();
        assert_eq!(images[0].tiles(), tiles);
        assert_eq!(vision.pixels(&images[0]).unwrap(), vec![0; tiles * vision.tile_bytes()]);
    }
}

#[test]
fn without_splitting_a_picture_is_one_tile() {
    let folder = copy_of_folder(&fixture("model"));
    let before = fingerprint(folder.path()).unwrap();
    // As transformers 5 saves a processor.
    let options = json!({"do_image_splitting": false, "max_image_size": {"longest_edge": 34}});
    patch(&folder.path().join("processor_config.json"), json!({"image_processor": options}));
    assert_ne!(fingerprint(folder.path()).unwrap(), before);
    let vision = ModelConfig::from_folder(folder.path()).unwrap().vision.unwrap();
    let images = vision.inspect(&[file("pictures/tiny.png")]).unwrap();
    let text = format!("a<fake_token_around_image><global-img>{}<fake_token_around_image>b", "<image>".repeat(16));
    assert_eq!(vision.expand("a<image>b", &images).unwrap(), text);
}

#[test]
fn limits_and_other_formats_are_refused_from_the_header() {
    let mut huge = black(8, 8, ImageFormat::Jpeg);
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..][..4].copy_from_slice(&[0x23, 0x28, 0x23, 0x28]);
    let mut long = black(8, 8, ImageFormat::Png);
    long.resize(MAX_IMAGE_BYTES + 1, 0);
    let cases: [(&[u8], &str); 5] = [
        (&huge, "9000 × 9000 pixels, over the limit"),
        (&black(70_000, 1, ImageFormat::Png), "65,535 on a side"),
        (&long, "over the limit of 32.00 MiB"),
        (b"GIF89a", "not a PNG, JPEG or WebP"),
        (b"", "not a PNG, JPEG or WebP"),
    ];
    for (bytes, words) in cases {
        let (message, early) = refusal(bytes);
        assert!(early && message.starts_with("image 2 ") && message.contains(words), "{message}");
    }
    let many = vec![file("pictures/tiny.png"); processor::MAX_IMAGES + 1];
    assert_eq!(tiny().inspect(&many).err(), Some(ImageError::TooMany(33)));
    assert!(tiny().inspect(&many[1..]).is_ok());
}

#[test]
fn a_truncated_file_is_refused_and_one_with_a_trailer_is_not() {
    for name in ["palette.png", "turned.jpg", "progressive.jpg", "lossy.webp", "alpha.webp"] {
        let whole = file(&format!("formats/{name}"));
        for len in [16, whole.len() / 2, whole.len() - 40] {
            let (message, _) = refusal(&whole[..len]);
            assert!(message.starts_with("image 2 cannot be decoded"), "{name}: {message}");
        }
        assert_eq!(picture::decode(&[&whole, &b"a phone's video"[..]].concat()), picture::decode(&whole));
    }
}

#[test]
fn each_image_needs_its_place_in_the_prompt() {
    let vision = tiny();
    let images = vision.inspect(&[file("pictures/wide.png"), file("pictures/tiny.png")]).unwrap();
    for (prompt, marks) in [("<image>", 1), ("<image><image><image>", 3)] {
        assert_eq!(vision.expand(prompt, &images), Err(ImageError::Marks { images: 2, marks }));
    }
    let tokens = [Token(9), vision.image_token].repeat(112 + 160);
    let odd = |places: std::ops::Range<u32>| places.map(|place| 2 * place + 1).collect::<Vec<_>>();
    assert_eq!(vision.places(&tokens, &images).unwrap(), [odd(0..112), odd(112..272)]);
    assert_eq!(vision.places(&tokens[2..], &images), Err(ImageError::Tokens { needed: 272, found: 271 }));
}

#[test]
fn a_model_that_would_be_misread_is_refused() {
    let cases = [
        ("config.json", json!({"scale_factor": 3}), "whole blocks"),
        ("config.json", json!({"image_token_id": 283}), "283 tokens"),
        ("config.json", json!({"vision_config": {"hidden_act": "quick_gelu"}}), "quick_gelu"),
        ("config.json", json!({"text_config": {"model_type": "gemma"}}), "gemma"),
        ("config.json", json!({"quantization_config": {"bits": 4}}), "quantized"),
        ("processor_config.json", json!({"image_seq_len": 64}), "makes 16 tokens"),
        ("preprocessor_config.json", json!({"resample": 0}), "`resample` is 0"),
        ("preprocessor_config.json", json!({"size": {"height": 9, "width": 9}}), "longest_edge"),
    ];
    for (name, fields, words) in cases {
        let folder = copy_of_folder(&fixture("model"));
        patch(&folder.path().join(name), fields);
        assert_refused(ModelConfig::from_folder(folder.path()), &[name, words]);
    }
    let folder = copy_of_folder(&fixture("model"));
    assert_refused(Weights::open(folder.path(), &smolvlm()), &["embed_tokens"]);
    std::fs::remove_file(folder.path().join("preprocessor_config.json")).unwrap();
    assert_refused(ModelConfig::from_folder(folder.path()), &["preprocessor_config.json is missing"]);
}

#[test]
fn the_benchmark_shape_has_the_published_parameter_count() {
    let config = smolvlm();
    let weights = Weights::random(&config, DType::Bf16);
    let decoder = Shard::new(&config, 0, 1).unwrap().weight_bytes(&config, &weights, DType::F32).unwrap();
    assert_eq!(decoder + encoder_bytes(&config, &weights, DType::F32).unwrap(), 4 * 256_484_928);
}

/// DART, one token at a time.
fn plain_dart(image: &[Vec<f32>], text: &[Vec<f32>], percent: usize) -> Vec<u32> {
    let quota = (image.len() * (100 - percent)).div_ceil(100).max(16).min(image.len());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let take_least = |taken: &mut Vec<usize>, rows: &[Vec<f32>], key: &dyn Fn(&[f32]) -> f64| {
        let free = (0..rows.len()).filter(|row| !taken.contains(row));
        let least = free.reduce(|best, row| if key(&rows[row]) < key(&rows[best]) - 1e-12 { row } else { best });
        taken.extend(least);
    };
    let [mut kept, words] = [image, text].map(|rows| {
        let mut pivots = Vec::new();
        (0..4)
            .for_each(|_| take_least(&mut pivots, rows, &|row| -row.iter().map(|&x| f64::from(x.abs())).sum::<f64>()));
        pivots
    });
    let pivots: Vec<_> = kept.iter().map(|&row| &image[row]).chain(words.iter().map(|&row| &text[row])).collect();
    let shared = quota - kept.len();
    for (turn, pivot) in pivots.iter().enumerate() {
        for _ in 0..shared / pivots.len() + usize::from(turn < shared % pivots.len()) {
            take_least(&mut kept, image, &|row| {
                dot(row, pivot) / (dot(row, row) * dot(pivot, pivot)).sqrt().max(1e-30)
            });
        }
    }
    (0..image.len() as u32).filter(|&row| kept.contains(&(row as usize))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default()
    })]

    /// Rows are drawn from a few, one of them zero, so there are many ties.
    #[test]
    fn pruning_matches_a_plain_reference(
        mut rows in prop::collection::vec(prop::collection::vec(-1.0..1.0_f32, 11), 1..60),
        image in prop::collection::vec(any::<prop::sample::Index>(), 1..90),
        text in prop::collection::vec(any::<prop::sample::Index>(), 0..9),
        percent in 0..100_usize,
    ) {
        rows.push(vec![0.0; 11]);
        let [image, text] = [image, text].map(|picks| Vec::from_iter(picks.iter().map(|pick| pick.get(&rows).clone())));
        let kept = prune(&image.concat(), &text.concat(), 11, percent as f64 / 100.0);
        prop_assert_eq!(kept, plain_dart(&image, &text, percent));
    }
}

#[test]
fn the_count_kept_is_rounded_up_from_the_decimal_ratio() {
    let cases = [(100, 0.7, 30), (101, 0.5, 51), (1088, 0.25, 816), (64, 0.99, 16), (9, 0.5, 9), (64, 0.0, 64)];
    for (tokens, ratio, kept) in cases {
        assert_eq!(kept_tokens(tokens, ratio), kept);
    }
}
