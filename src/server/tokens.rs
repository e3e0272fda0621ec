//! `/tokenize` and `/detokenize`, in vLLM's shapes.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::body;
use super::error::ApiError;
use super::logprobs::spelling;
use super::state::Shared;
use crate::Token;
use crate::runtime::{Fields, Prompt, Request};

/// The most tokens that `/tokenize` lists.
const MOST_LISTED: usize = 1 << 20;

/// Takes the fields that describe a request to `shared`'s model.
pub(super) fn read_request(
    shared: &Shared,
    fields: &mut Fields,
    max_tokens: Option<usize>,
) -> Result<Request, ApiError> {
    let adapter = shared.adapter(fields.0.get("model").and_then(|model| model.as_str()))?;
    let adds_special_tokens = fields.take("add_special_tokens")?;
    let mut request = fields.request(&Request { adapter, max_tokens, ..Request::new(Prompt::Tokens(Vec::new())) })?;
    match (&request.prompt, adds_special_tokens) {
        (Prompt::Text(text), Some(false)) => request.prompt = Prompt::Tokens(shared.tokenizer()?.encode_bare(text)?),
        (Prompt::Chat(_), Some(true)) => {
            return Err(ApiError::invalid("`add_special_tokens` must be false for a chat, whose template adds them"));
        }
        _ => {}
    }
    Ok(request)
}

pub(super) async fn tokenize(State(shared): State<Arc<Shared>>, body: Body) -> Result<Response, ApiError> {
    body::prepare(&shared, body, |shared, mut fields| {
        let (tokenizer, spells) = (shared.tokenizer()?, fields.take("return_token_strs")?.unwrap_or(false));
        let request = read_request(shared, &mut fields, None)?;
        fields.refuse_rest()?;
        let tokens = shared.loaded()?.prompt_token_ids(&request)?;
        if tokens.len() > MOST_LISTED {
            return Err(ApiError::too_large(format!("the prompt has {} tokens, too many to list", tokens.len())));
        }
        let spellings = spells.then(|| Vec::from_iter(tokens.iter().map(|&it| spelling(tokenizer.token_bytes(it)))));
        let max_len = shared.loaded()?.limits().max_len;
        let answer =
            json!({"count": tokens.len(), "max_model_len": max_len, "tokens": tokens, "token_strs": spellings});
        Ok(Json(answer).into_response())
    })
    .await
}

pub(super) async fn detokenize(State(shared): State<Arc<Shared>>, body: Body) -> Result<Response, ApiError> {
    body::prepare(&shared, body, |shared, mut fields| {
        shared.adapter(fields.take::<String>("model")?.as_deref())?;
        let tokens: Vec<Token> = fields.take("tokens")?.ok_or_else(|| ApiError::invalid("`tokens` is missing"))?;
        fields.refuse_rest()?;
        let vocab = shared.loaded()?.model_config().vocab;
        if let Some(Token(id)) = tokens.iter().find(|token| token.index() >= vocab) {
            return Err(ApiError::invalid(format!("`tokens` has {id}, but the model's ids end at {}", vocab - 1)));
        }
        Ok(Json(json!({"prompt": shared.tokenizer()?.decode_with_special_tokens(&tokens)})).into_response())
    })
    .await
}
