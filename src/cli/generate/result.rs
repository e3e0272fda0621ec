//! The line of JSON that reports one request.

use rankwise::Token;
use rankwise::runtime::Response;
use serde_json::{Value, json};

/// One request's result, with its newline.
pub fn line(index: usize, custom_id: Option<Value>, outcome: Result<Response, String>) -> String {
    let mut line = json!({"index": index});
    if let Some(custom_id) = custom_id {
        line["custom_id"] = custom_id;
    }
    match outcome {
        Err(error) => line["error"] = json!(error),
        Ok(response) => {
            line["text"] = json!(response.text);
            line["token_ids"] = json!(response.token_ids);
            line["prompt_tokens"] = json!(response.prompt_tokens);
            // Every prompt is computed in full.
            line["cached_tokens"] = json!(0);
            line["finish_reason"] = json!(response.finish_reason);
            if !response.logprobs.is_empty() {
                line["logprobs"] = logprobs(&response);
            }
        }
    }
    format!("{line}\n")
}

fn logprobs(response: &Response) -> Value {
    let entry = |&(token, logprob): &(Token, f32)| json!({"token_id": token, "logprob": logprob});
    let positions = response.token_ids.iter().zip(&response.logprobs).map(|(&token, at)| {
        let mut position = entry(&(token, at.logprob));
        position["top"] = at.top.iter().map(entry).collect();
        position
    });
    positions.collect()
}
