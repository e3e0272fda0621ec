//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::runtime::RequestError;
use crate::text::TextError;

/// The most of a message to send back. It may quote a field of any size.
const MOST_MESSAGE_BYTES: usize = 2000;

#[derive(Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MOST_MESSAGE_BYTES));
        Self { status, code, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub fn no_model(name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "model_not_found", format!("there is no model {name:?}; see /v1/models"))
    }

    pub fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let (status, code) = match &error {
            RequestError::PromptTooLong { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            RequestError::UnknownAdapter(name) => return Self::no_model(name),
            RequestError::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            // Clients retry a 409 or a 5xx, which would bring a killed session back.
            RequestError::Cancelled => (StatusCode::GONE, "cancelled"),
            RequestError::Stopped | RequestError::NotLeader => (StatusCode::SERVICE_UNAVAILABLE, "stopped"),
            _ => return Self::invalid(error.to_string()),
        };
        Self::new(status, code, error.to_string())
    }
}

impl From<TextError> for ApiError {
    fn from(error: TextError) -> Self {
        RequestError::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let headers = response.headers_mut();
        match self.status {
            StatusCode::UNAUTHORIZED => headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            StatusCode::TOO_MANY_REQUESTS => headers.insert(header::RETRY_AFTER, HeaderValue::from(1)),
            _ => None,
        };
        response
    }
}
