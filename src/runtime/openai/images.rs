//! Takes the images out of a chat's messages. They come in `data:` URLs: nothing is ever fetched or opened.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::{Value, json};

use crate::model::vision::MAX_IMAGE_BYTES;
use crate::runtime::RequestError;
use crate::runtime::error::invalid;

/// The files of the `image_url` parts, in order. Each such part becomes `{"type": "image"}`.
pub(super) fn extract(messages: &mut [Value]) -> Result<Vec<Arc<[u8]>>, RequestError> {
    let mut images = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
        for part in parts.filter(|part| part["type"] == "image_url" || part["type"] == "image") {
            images.push(file(&part["image_url"]).map_err(|reason| invalid(format!("messages[{index}]: {reason}")))?);
            *part = json!({"type": "image"});
        }
    }
    Ok(images)
}

fn file(image_url: &Value) -> Result<Arc<[u8]>, String> {
    let url = image_url.as_str().or(image_url["url"].as_str());
    let url = url.ok_or(r#"an image must be a part {"type": "image_url", "image_url": {"url": "data:..."}}"#)?;
    if !matches!(image_url["detail"].as_str(), None | Some("auto" | "high")) {
        return Err("an image's `detail` can only be \"auto\" or \"high\"".into());
    }
    let is_base64_data = |head: &[u8]| {
        head.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"data:"))
            && head.last_chunk::<7>().is_some_and(|encoding| encoding.eq_ignore_ascii_case(b";base64"))
    };
    let (_, text) = url
        .split_once(',')
        .filter(|(head, _)| is_base64_data(head.as_bytes()))
        .ok_or("images are never fetched or read from files; send one as \"data:image/png;base64,...\"")?;
    // Some tools wrap their lines, and some leave the padding out.
    let digits = || text.trim_end().trim_end_matches('=').bytes().filter(|byte| !byte.is_ascii_whitespace());
    if digits().count() > MAX_IMAGE_BYTES.div_ceil(3) * 4 {
        return Err(format!("an image is larger than {} MiB; scale it down", MAX_IMAGE_BYTES >> 20));
    }
    let bytes = STANDARD_NO_PAD.decode(digits().collect::<Vec<_>>());
    Ok(bytes.map_err(|error| format!("an image's URL is not valid base64: {error}"))?.into())
}
