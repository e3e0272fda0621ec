//! The rotary frequencies of each rope type.
//!
//! An angle is a frequency times a position, so the last bit of a frequency shows in a long context. Each step here
//! therefore rounds where transformers rounds: scalars are f64, and whatever varies by frequency is f32.

use std::f64::consts::TAU;

use super::error::Result;
use super::settings::Settings;
use crate::backend::Rope;

/// The longest context: beyond it, f32 cannot tell neighbouring positions apart.
pub(super) const MAX_CONTEXT: usize = 1 << 24;

/// Reads the rope in either spelling. Also returns the context length, which scaling may stretch past `positions`.
pub(super) fn read(config: &Settings, head_dim: usize, positions: usize) -> Result<(Rope, usize)> {
    let scaling = config.object("rope_scaling")?;
    let json = if scaling.is_empty() { config.object("rope_parameters")? } else { scaling };
    if json.keys().any(|key| key.ends_with("_attention")) {
        return Err(json.invalid("a rope for each layer type is not supported"));
    }
    let inner_or_outer = |key| Ok::<_, super::ModelError>(json.positive(key)?.or(config.positive(key)?));
    if inner_or_outer("partial_rotary_factor")?.is_some_and(|part| part != 1.0) {
        return Err(json.invalid("a `partial_rotary_factor` other than 1 is not supported"));
    }
    let theta = inner_or_outer("rope_theta")?.unwrap_or(10_000.0);
    let trained = |json: &Settings| json.size("original_max_position_embeddings", MAX_CONTEXT);
    let trained = trained(config)?.or(trained(&json)?).unwrap_or(positions) as f64;

    // Positions per radian, for each pair.
    let periods: Vec<f32> = (0..head_dim / 2)
        .map(|pair| f64::from(theta as f32).powf(f64::from((2 * pair) as f32 / head_dim as f32)) as f32)
        .collect();
    let plain = periods.iter().map(|period| period.recip());
    let unscaled = |frequencies| Rope { frequencies, scale: 1.0 };

    let (rope, reach) = match json.get::<String>("rope_type")?.or(json.get("type")?).as_deref() {
        None | Some("default") => (unscaled(plain.collect()), 0.0),
        Some("linear") => {
            let factor = json.require("factor", Settings::positive)?;
            (unscaled(plain.map(|frequency| frequency / factor as f32).collect()), positions as f64 * factor)
        }
        Some("llama3") => (unscaled(llama3(&json, plain, trained)?), 0.0),
        Some("yarn") => {
            let factor = json.positive("factor")?.unwrap_or(positions as f64 / trained);
            let frequencies = yarn(&json, &periods, theta, factor, trained)?;
            (Rope { frequencies, scale: yarn_scale(&json, factor)? as f32 }, trained * factor)
        }
        Some(other) => {
            let problem = format!("the rope type {other:?} is not supported; default, linear, llama3 and yarn are");
            return Err(json.invalid(problem));
        }
    };
    if !rope.frequencies.iter().chain([&rope.scale]).all(|value| value.is_finite() && *value > 0.0) {
        return Err(json.invalid("the rope's parameters are out of range; check `rope_theta` and the factors"));
    }
    Ok((rope, (reach as usize).clamp(positions, MAX_CONTEXT)))
}

/// Slows the long waves by `factor`, keeps the short ones, and blends between.
fn llama3(json: &Settings, plain: impl Iterator<Item = f32>, trained: f64) -> Result<Vec<f32>> {
    let factor = json.require("factor", Settings::positive)? as f32;
    let low = json.require("low_freq_factor", Settings::positive)?;
    let high = json.require("high_freq_factor", Settings::positive)?;
    let scale = |frequency: f32| {
        let wavelength = frequency.recip() * TAU as f32;
        if wavelength > (trained / low) as f32 {
            frequency / factor
        } else if wavelength < (trained / high) as f32 {
            frequency
        } else {
            let kept = (wavelength.recip() * trained as f32 - low as f32) / (high - low) as f32;
            (1.0 - kept) * frequency / factor + kept * frequency
        }
    };
    Ok(plain.map(scale).collect())
}

/// Keeps the pairs that turn over `beta_fast` times in the trained context, slows those that turn under `beta_slow`
/// times by `factor`, and blends between.
fn yarn(json: &Settings, periods: &[f32], theta: f64, factor: f64, trained: f64) -> Result<Vec<f32>> {
    let head_dim = 2.0 * periods.len() as f64;
    let pair_turning = |turns: f64| head_dim * (trained / (turns * TAU)).ln() / (2.0 * theta.ln());
    let mut first = pair_turning(non_zero(json, "beta_fast")?.unwrap_or(32.0));
    let mut last = pair_turning(non_zero(json, "beta_slow")?.unwrap_or(1.0));
    if !json.has("truncate") || json.flag("truncate")? {
        (first, last) = (first.floor(), last.ceil());
    }
    (first, last) = (first.max(0.0), last.min(head_dim - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    let blend = |(pair, period): (usize, &f32)| {
        let kept = 1.0 - ((pair as f32 - first as f32) / span as f32).clamp(0.0, 1.0);
        (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
    };
    Ok(periods.iter().enumerate().map(blend).collect())
}

/// YaRN sharpens attention to make up for the longer context.
fn yarn_scale(json: &Settings, factor: f64) -> Result<f64> {
    let scale = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
    Ok(match (json.positive("attention_factor")?, non_zero(json, "mscale")?, non_zero(json, "mscale_all_dim")?) {
        (Some(given), _, _) => given,
        (None, Some(above), Some(below)) => scale(above) / scale(below),
        _ => scale(1.0),
    })
}

/// An option for which 0 means unset.
fn non_zero(json: &Settings, key: &str) -> Result<Option<f64>> {
    if json.get(key)? == Some(0.0) { Ok(None) } else { json.positive(key) }
}
