//! Loads `tokenizer.json`.
//!
//! The library reads only its current format, and upgrades a file as a tree of JSON values. The vocabulary and the
//! merges, which are nearly all of a file, go around that tree as text.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokenizers::{Result, Tokenizer};

use super::files::TokenizerConfig;

/// Tables are as long as the highest id. The largest real vocabularies have an eighth of this.
const MOST_IDS: u64 = 1 << 21;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// The tokenizer that `json` describes, with the added tokens of `config`.
pub(super) fn load(json: &str, config: &TokenizerConfig) -> Result<Tokenizer> {
    let mut fields: Fields = serde_json::from_str(json)?;
    let mut model: Fields = serde_json::from_str(fields.remove("model").ok_or("it has no `model`")?.get())?;
    // These are left over from training, and would silently change a prompt.
    fields.retain(|name, _| name != "truncation" && name != "padding");
    let mut spec = tree(fields)?;
    if let Value::Array(added) = spec.entry("added_tokens").or_insert(json!([])) {
        config.complete_added_tokens(added);
        added.iter().try_for_each(|token| check_id(token["id"].as_u64().unwrap_or(0)))?;
    }

    let vocab = model.get("vocab").copied().filter(|vocab| vocab.get().starts_with('{'));
    if let Some(vocab) = vocab {
        check_id(vocab.deserialize_map(HighestId)?)?;
    }
    let merges = model.get("merges").and_then(|merges| as_pairs(merges));
    // Upgrading a split at digits looks at the vocabulary.
    let vocab = vocab.filter(|_| !spec.get("pre_tokenizer").is_some_and(|it| it.to_string().contains("Digits")));
    let around = [("vocab", vocab.map(RawValue::get), json!({})), ("merges", merges.as_deref(), json!([]))];
    let around: Vec<_> = around.into_iter().filter_map(|(name, text, empty)| Some((name, text?, empty))).collect();
    model.retain(|name, _| around.iter().all(|(other, ..)| name != other));
    let mut model = tree(model)?;
    model.extend(around.iter().map(|(name, _, empty)| (name.to_string(), empty.clone())));
    spec.insert("model".into(), model.into());

    let mut spec = Value::Object(spec);
    tokenizers::canonicalize_value(&mut spec)?;
    let model = object(&spec["model"], around.into_iter().map(|(name, text, _)| (name, text)));
    tokenizers::from_json(&object(&spec, [("model", &*model)]))
}

fn tree(fields: Fields) -> serde_json::Result<Map<String, Value>> {
    fields.into_iter().map(|(name, value)| Ok((name, serde_json::from_str(value.get())?))).collect()
}

/// The JSON of an object, with other JSON for some of its fields.
fn object<'a>(value: &Value, replaced: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let replaced = BTreeMap::from_iter(replaced);
    let mut json = String::from("{");
    for (name, value) in value.as_object().into_iter().flatten() {
        let separator = if json.len() > 1 { "," } else { "" };
        json.extend([separator, &json!(name).to_string(), ":"]);
        match replaced.get(name.as_str()) {
            Some(text) => json += text,
            None => json += &value.to_string(),
        }
    }
    json + "}"
}

/// Merges as a list of pairs, which older files write as `"left right"`. Anything unusual is left to the library.
fn as_pairs(merges: &RawValue) -> Option<String> {
    let merges: Vec<&RawValue> = serde_json::from_str(merges.get()).ok()?;
    let mut pairs = String::from("[");
    for merge in merges.iter().map(|merge| merge.get()) {
        pairs += if pairs.len() > 1 { "," } else { "" };
        if merge.starts_with('[') {
            pairs += merge;
        } else {
            let halves = merge.split_once(' ').filter(|(left, right)| *left != "\"#version:" && !right.contains(' '));
            pairs.extend(halves.map(|(left, right)| ["[", left, "\",\"", right, "]"])?);
        }
    }
    Some(pairs + "]")
}

fn check_id(id: u64) -> std::result::Result<(), String> {
    if id < MOST_IDS { Ok(()) } else { Err(format!("it has the token id {id}, and ids must be below {MOST_IDS}")) }
}

struct HighestId;

impl<'de> Visitor<'de> for HighestId {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut vocab: A) -> std::result::Result<u64, A::Error> {
        let mut highest = 0;
        while let Some((IgnoredAny, id)) = vocab.next_entry()? {
            highest = highest.max(id);
        }
        Ok(highest)
    }
}
