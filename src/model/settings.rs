//! A JSON object from a model's folder, read key by key so that every error names its file and key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ModelError, Result};

/// A JSON object and the file it came from.
pub(super) struct Settings {
    path: PathBuf,
    values: Map<String, Value>,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|cause| ModelError::io(path, cause))?;
        let values = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
            ModelError::invalid(path, format!("not a JSON object ({cause}); repair it or download it again"))
        })?;
        Ok(Self { path: path.into(), values })
    }

    /// Reads a file that a model need not have.
    pub fn read_optional(path: &Path) -> Result<Option<Self>> {
        match Self::read(path) {
            Err(ModelError::Missing { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Fills the keys that are absent. A `null` stays, as it often means "off" where absence means "the default".
    pub fn add_defaults(&mut self, defaults: &[(&str, usize)]) {
        for &(key, value) in defaults {
            self.values.entry(key).or_insert(value.into());
        }
    }

    pub fn invalid(&self, problem: impl Into<String>) -> ModelError {
        ModelError::invalid(&self.path, problem)
    }

    /// Whether the key is there, even as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// The key's value, unless it is absent or `null`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        crate::json::read(value).map_err(|cause| self.invalid(format!("`{key}`: {cause}")))
    }

    /// Turns the absence of an optional value into an error.
    pub fn require<T>(&self, key: &str, read: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.invalid(format!("`{key}` needs a value")))
    }

    /// A switch that is off unless set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A whole number from 1 to `max`.
    pub fn size(&self, key: &str, max: usize) -> Result<Option<usize>> {
        match self.get::<f64>(key)? {
            Some(size) if size.fract() != 0.0 || !(1.0..=max as f64).contains(&size) => {
                Err(self.invalid(format!("`{key}` is {size}, but must be a whole number from 1 to {max}")))
            }
            size => Ok(size.map(|size| size as usize)),
        }
    }

    /// A number above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(number) if number <= 0.0 => Err(self.invalid(format!("`{key}` is {number}, but must be above 0"))),
            number => Ok(number),
        }
    }

    /// A nested object, which is empty if the key is absent or `null`.
    pub fn object(&self, key: &str) -> Result<Self> {
        Ok(Self { path: self.path.clone(), values: self.get(key)?.unwrap_or_default() })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }
}
