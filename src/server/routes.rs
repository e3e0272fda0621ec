//! The paths, and the answers that need no tokens.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::completions::complete;
use super::error::ApiError;
use super::order::Api;
use super::state::Shared;
use super::{metrics, tokens};
use crate::SessionId;

const HEALTH: &str = "/health";

type Name = Result<Path<String>, PathRejection>;

pub(super) fn all(shared: &Arc<Shared>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|State(shared), body| complete(Api::Chat, shared, body)))
        .route("/v1/completions", post(|State(shared), body| complete(Api::Text, shared, body)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/v1/sessions/{*name}", delete(kill_session))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(metrics::scrape))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route(HEALTH, get(health))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}; an OpenAI client's base URL ends in /v1", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(from_fn_with_state(shared.clone(), admit))
        .with_state(shared.clone())
}

async fn admit(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = match shared.guard.check(&method, request.headers()) {
        Err(refusal) if uri.path() != HEALTH => refusal.into_response(),
        _ => next.run(request).await,
    };
    tracing::debug!("{method} {:?}: {}", uri.path(), response.status());
    shared.meters.count_response(response.status());
    response
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Json<Value>, ApiError> {
    let waited = shared.ready()?.time_without_progress();
    if waited > shared.config.stall_timeout {
        let message = format!("the model has not finished a step for {waited:.0?}");
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "stalled", message));
    }
    Ok(Json(json!({"status": "ok"})))
}

fn models(shared: &Shared) -> Result<impl Iterator<Item = Value>, ApiError> {
    let runtime = shared.loaded()?;
    let bases = shared.config.model_names.iter().map(|name| (name, None));
    let adapters = runtime.adapters().iter().map(|name| (name, Some(shared.model_name())));
    Ok(bases.chain(adapters).map(|(name, parent)| {
        json!({
            "id": name, "object": "model", "created": shared.started, "owned_by": "rankwise", "parent": parent,
            "max_model_len": runtime.limits().max_len,
        })
    }))
}

async fn list_models(State(shared): State<Arc<Shared>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": models(&shared)?.collect::<Value>()})))
}

async fn show_model(State(shared): State<Arc<Shared>>, name: Name) -> Result<Json<Value>, ApiError> {
    let name = read_name(name)?;
    models(&shared)?.find(|model| model["id"] == name).map(Json).ok_or_else(|| ApiError::no_model(&name))
}

async fn kill_session(State(shared): State<Arc<Shared>>, name: Name) -> Result<Json<Value>, ApiError> {
    let session = SessionId(read_name(name)?);
    match shared.loaded()?.kill_session(&session) {
        true => Ok(Json(json!({"id": session.0, "object": "session", "deleted": true}))),
        false => Err(ApiError::new(StatusCode::NOT_FOUND, "session_not_found", "there is no such session")),
    }
}

fn read_name(name: Name) -> Result<String, ApiError> {
    name.map(|Path(name)| name).map_err(|rejection| ApiError::invalid(rejection.body_text()))
}
