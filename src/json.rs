//! Reading JSON as people's tools write it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// `value` as a `T`. Where `T` wants whole numbers, it takes them with a point too, as in `20.0`.
pub(crate) fn read<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    T::deserialize(value).or_else(|_| T::deserialize(without_points(value)))
}

/// Takes a field from an object. A null is the same as an absent field, and an error names it.
pub(crate) fn take<T: DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> Result<Option<T>, String> {
    read(&fields.remove(name).unwrap_or_default()).map_err(|error| format!("`{name}`: {error}"))
}

fn without_points(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(without_points).collect(),
        (_, Some(number)) if value.is_f64() && number as i64 as f64 == number => (number as i64).into(),
        _ => value.clone(),
    }
}
