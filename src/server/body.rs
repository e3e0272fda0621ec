//! Reads a request's JSON within limits, and prepares it away from the threads that serve connections.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::error::ApiError;
use super::state::Shared;
use crate::runtime::{Fields, RequestError};

const MOST_BYTES: usize = 32 << 20;
/// Over all the bodies that are being read or prepared.
pub(super) const MOST_BYTES_AT_ONCE: usize = 512 << 20;
const MOST_DEPTH: usize = 64;
/// A parsed value takes far more memory than its text.
const MOST_VALUES: usize = 1 << 20;

/// Runs `work` on the fields of `body`.
pub(super) async fn prepare<T: Send + 'static>(
    shared: &Arc<Shared>,
    body: Body,
    work: impl FnOnce(&Arc<Shared>, Fields) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    shared.ready()?;
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive");
    let (bytes, permit) = timeout(shared.config.client_timeout, read(shared, body)).await.map_err(late)??;
    let shared = shared.clone();
    off_thread(move || {
        let _counted = permit;
        work(&shared, parse(&bytes)?)
    })
    .await?
}

/// Runs `work` on a thread that may block.
pub(super) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the server failed; see its log");
    tokio::task::spawn_blocking(work).await.map_err(failed)
}

async fn read(shared: &Shared, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
    let check = |length| match length > MOST_BYTES as u64 {
        true => Err(ApiError::too_large(format!("the body is larger than {} MiB", MOST_BYTES >> 20))),
        false => Ok(()),
    };
    let reserve = |bytes| shared.body_bytes.clone().try_acquire_many_owned(bytes).map_err(|_| RequestError::Overloaded);
    check(body.size_hint().lower())?;
    let (mut bytes, mut permit, mut chunks) = (Vec::new(), reserve(0)?, body.into_data_stream());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| ApiError::invalid(format!("cannot read the body: {error}")))?;
        check((bytes.len() + chunk.len()) as u64)?;
        permit.merge(reserve(chunk.len() as u32)?);
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, permit))
}

fn parse(bytes: &[u8]) -> Result<Fields, ApiError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    check_shape(bytes)?;
    let fields = serde_json::from_slice(bytes).map(Fields);
    fields.map_err(|error| ApiError::invalid(format!("the body is not a JSON object: {error}")))
}

/// Measures the nesting and counts the values, before any is built.
fn check_shape(json: &[u8]) -> Result<(), ApiError> {
    let (mut depth, mut values, mut bytes) = (0usize, 0, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MOST_DEPTH {
            return Err(ApiError::invalid(format!("the body is nested more than {MOST_DEPTH} deep")));
        } else if values > MOST_VALUES {
            return Err(ApiError::too_large(format!("the body has more than {MOST_VALUES} JSON values")));
        }
    }
    Ok(())
}
