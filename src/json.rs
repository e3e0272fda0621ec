//! Reading JSON as people's tools write it.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// `value` as a `T`. Where `T` wants whole numbers, it takes them with a point too, as in `20.0`.
pub(crate) fn read<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    T::deserialize(value).or_else(|_| T::deserialize(without_points(value)))
}

fn without_points(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(without_points).collect(),
        (_, Some(number)) if value.is_f64() && number as i64 as f64 == number => (number as i64).into(),
        _ => value.clone(),
    }
}
