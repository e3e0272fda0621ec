//! Decides from a request's head whether its sender may use the server.
//!
//! A browser lets any page post a form to loopback, and lets a page whose name is made to resolve to loopback do
//! anything. So without a key, a body must be declared as JSON, and a request must name this machine and no page.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::error::ApiError;
use super::{Access, ServerError};

pub(super) enum Guard {
    Local,
    /// The key's digest. Comparing digests hides the key's length too.
    Key([u8; 32]),
    Anyone,
}

impl Guard {
    pub fn new(access: &Access, address: IpAddr) -> Result<Self, ServerError> {
        match access {
            Access::Local if address.to_canonical().is_loopback() => Ok(Self::Local),
            Access::Local => Err(ServerError::Exposed(address)),
            Access::Anyone => Ok(Self::Anyone),
            // A key from a file may end in a line break.
            Access::Key(key) => match key.trim() {
                key if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => Err(ServerError::BadKey),
                key => Ok(Self::Key(Sha256::digest(key).into())),
            },
        }
    }

    pub fn check(&self, method: &Method, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        if let Self::Key(digest) = self {
            let bearer = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
            let key = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return match Sha256::digest(key.trim())[..].ct_eq(digest).into() {
                true => Ok(()),
                false => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)),
            };
        }
        let forbid = |message| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", message));
        let is_json = |kind: &str| kind.split(';').next().is_some_and(|it| it.trim().eq_ignore_ascii_case(JSON));
        if headers.contains_key(header::ORIGIN) {
            forbid("a server without --api-key refuses requests with an `Origin`, which web pages send")
        } else if matches!(self, Self::Local) && !text(header::HOST).is_none_or(is_local_name) {
            forbid("a server without --api-key must be called `localhost` or by its IP address")
        } else if method == Method::POST && !text(header::CONTENT_TYPE).is_some_and(is_json) {
            let message = format!("send the header `Content-Type: {JSON}`");
            Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message))
        } else {
            Ok(())
        }
    }
}

const JSON: &str = "application/json";

/// Whether `host` is a name that no one's DNS decides.
fn is_local_name(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
