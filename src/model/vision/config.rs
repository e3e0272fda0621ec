//! What a vision-language model's files say about its images.

use std::path::Path;

use super::siglip::Shape;
use super::tiling::Tiling;
use crate::Token;
use crate::model::error::Result;
use crate::model::settings::Settings;

/// Where the image processor's options are: nested in the first file, or else the whole of the second.
pub(in crate::model) const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

/// How a model reads images.
#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    /// The token that stands in a prompt for each row of the encoder's output.
    pub image_token: Token,
    pub(super) shape: Shape,
    pub(super) tiling: Tiling,
    /// For each channel, the value that each byte stands for.
    pub(super) levels: Box<[[f32; 256]; 3]>,
}

/// Whether the folder's `config.json` is that of a model that reads images.
pub(in crate::model) fn is_vision_model(folder: &Path) -> bool {
    Settings::read(&folder.join("config.json")).is_ok_and(|json| VisionConfig::is_in(&json))
}

/// Whether the folder has an image processor's options.
pub(in crate::model) fn has_processor(folder: &Path) -> bool {
    read_processor(folder).is_ok()
}

/// The options of the whole processor, if there are any, and those of its image processor.
fn read_processor(folder: &Path) -> Result<(Option<Settings>, Settings)> {
    let [outer, inner] = PROCESSOR_FILES.map(|name| folder.join(name));
    let outer = Settings::read_optional(&outer)?;
    let inner = match &outer {
        Some(outer) if outer.has("image_processor") => outer.object("image_processor")?,
        _ => Settings::read(&inner)?,
    };
    Ok((outer, inner))
}

impl VisionConfig {
    pub(in crate::model) fn is_in(json: &Settings) -> bool {
        matches!(json.get::<String>("model_type").ok().flatten().as_deref(), Some("idefics3" | "smolvlm"))
    }

    /// Reads the rest of `config.json`, and the processor's files.
    pub(in crate::model) fn read(folder: &Path, json: &Settings, vocab: usize) -> Result<Self> {
        let image_token = json.get::<u32>("image_token_id")?.unwrap_or(128_257);
        if image_token as usize >= vocab {
            return Err(json.invalid(format!("`image_token_id` is {image_token}, but there are {vocab} tokens")));
        }
        let (outer, processor) = read_processor(folder)?;
        let tiling = Tiling::read(&processor)?;
        let shape = Shape::read(json, tiling.tile)?;
        if let Some(outer) = &outer
            && let Some(tokens) = outer.get::<usize>("image_seq_len")?.filter(|&tokens| tokens != shape.tokens())
        {
            let problem = format!("`image_seq_len` is {tokens}, but the encoder makes {} tokens", shape.tokens());
            return Err(outer.invalid(problem));
        }
        Ok(Self { image_token: Token(image_token), shape, tiling, levels: read_levels(&processor)?.into() })
    }

    /// The bytes of one tile, as the encoder takes it.
    pub(crate) fn tile_bytes(&self) -> usize {
        self.shape.patches() * self.shape.patch_bytes()
    }

    /// The image tokens that one tile becomes.
    pub(crate) fn tile_tokens(&self) -> usize {
        self.shape.tokens()
    }

    /// No tensor of the encoder has more rows and columns together than this and the decoder's width.
    pub(in crate::model) fn tensor_span(&self) -> usize {
        self.shape.tensor_span()
    }
}

fn read_levels(json: &Settings) -> Result<[[f32; 256]; 3]> {
    let is_on = |key| json.get(key).map(|switch| switch.unwrap_or(true));
    let per_channel = |key| match json.get::<f64>(key) {
        Ok(value) => Ok([value.unwrap_or(0.5); 3]),
        Err(_) => json.require(key, Settings::get::<[f64; 3]>),
    };
    let factor = if is_on("do_rescale")? { json.positive("rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
    let (mean, deviation) = match is_on("do_normalize")? {
        true => (per_channel("image_mean")?, per_channel("image_std")?),
        false => ([0.0; 3], [1.0; 3]),
    };
    if deviation.contains(&0.0) {
        return Err(json.invalid("`image_std` must not be 0"));
    }
    let level = |channel: usize, byte: usize| ((byte as f64 * factor - mean[channel]) / deviation[channel]) as f32;
    Ok(std::array::from_fn(|channel| std::array::from_fn(|byte| level(channel, byte))))
}
