//! How a serde value travels: by postcard between processes, by clone within one.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{CommError, Result};
use crate::sync::lock;

/// A value that ranks can exchange. Every type with these bounds is one.
pub trait Value: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Value for T {}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| CommError::Codec(error.to_string()))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(CommError::Codec(format!("{} bytes were left over", rest.len()))),
        Err(error) => Err(CommError::Codec(error.to_string())),
    }
}

/// Holds the values that threads pass, while a ticket travels in place of each.
#[derive(Default)]
pub(super) struct Cloakroom(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    next_ticket: u64,
    /// Each value, with the number of ranks that have yet to collect it.
    values: HashMap<u64, (Arc<dyn Any + Send + Sync>, usize)>,
}

impl Cloakroom {
    pub fn deposit<T: Value>(&self, value: &T, receivers: usize) -> Result<Vec<u8>> {
        let value = Arc::new(value.clone());
        let mut shelves = lock(&self.0);
        shelves.next_ticket += 1;
        let ticket = shelves.next_ticket;
        shelves.values.insert(ticket, (value, receivers));
        encode(&ticket)
    }

    pub fn collect<T: Value>(&self, ticket: &[u8]) -> Result<T> {
        let value = self.take(decode(ticket)?).and_then(|value| value.downcast().ok());
        value.map(Arc::unwrap_or_clone).ok_or_else(|| CommError::Codec("the ranks passed different types".into()))
    }

    fn take(&self, ticket: u64) -> Option<Arc<dyn Any + Send + Sync>> {
        let mut shelves = lock(&self.0);
        let (value, receivers) = shelves.values.get_mut(&ticket)?;
        *receivers -= 1;
        if *receivers > 0 { Some(value.clone()) } else { shelves.values.remove(&ticket).map(|(value, _)| value) }
    }
}
