//! The `tojson` filter of transformers, which is Python's `json.dumps`. Models were trained on its exact spacing.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::template::invalid;

pub(super) fn tojson(value: &Value, ensure_ascii: Option<Value>, kwargs: Kwargs) -> Result<String, Error> {
    let argument = |name| kwargs.get::<Option<Value>>(name);
    let indent = match argument("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
        None => None,
    };
    let (comma, colon) = match argument("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(argument("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = argument("sort_keys")?.is_some_and(|flag| flag.is_true());
    kwargs.assert_all_used()?;
    Style { indent, comma, colon, ensure_ascii, sort_keys }.dump(value, 0)
}

/// Deeper than any JSON that a request can hold; only a value that contains itself gets there.
const MAX_DEPTH: usize = 200;

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        Ok(match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("tojson got a value that is nested too deeply")),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(value.clone().try_into()?),
            ValueKind::String => self.string(value)?,
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let items = keys
                    .iter()
                    .map(|key| Ok(self.string(key)? + &self.colon + &self.dump(&value.get_item(key)?, depth + 1)?));
                format!("{{{}}}", self.join(items.collect::<Result<_, Error>>()?, depth))
            }
            kind => return Err(invalid(format!("tojson can't write a value that is {kind}"))),
        })
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line = format!("\n{}", indent.repeat(depth + 1));
                format!("{line}{}\n{}", items.join(&format!("{}{line}", self.comma)), indent.repeat(depth))
            }
            _ => items.join(&self.comma),
        }
    }

    fn string(&self, value: &Value) -> Result<String, Error> {
        let quoted = serde_json::to_string(&value.to_string()).map_err(invalid)?;
        if !self.ensure_ascii {
            return Ok(quoted);
        }
        let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        Ok(quoted.encode_utf16().map(escape).collect())
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
