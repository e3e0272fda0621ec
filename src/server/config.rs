//! The options that a server is built with.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Who may use a server.
#[derive(Clone, Default)]
pub enum Access {
    /// The programs of this machine, but no web page. The address must be a loopback one.
    #[default]
    Local,
    /// Those who send this key as a bearer token.
    Key(String),
    /// Every program that can reach the address, but no web page of another site.
    Anyone,
}

/// How to serve a model.
#[derive(Clone)]
pub struct ServerConfig {
    /// What requests may call the base model. Answers use the first, unless the request has named another.
    pub model_names: Vec<String>,
    /// Who may use it.
    pub access: Access,
    /// How long a client may idle, take to send a request's head or its body, or leave an answer unread.
    pub client_timeout: Duration,
    /// How long a step may take before `/health` fails.
    pub stall_timeout: Duration,
    /// How long open requests get to finish when the server drains.
    pub drain_timeout: Duration,
}

impl ServerConfig {
    /// The defaults, for a model of this name.
    pub fn new(model_name: impl Into<String>) -> Self {
        Self {
            model_names: vec![model_name.into()],
            access: Access::Local,
            client_timeout: Duration::from_secs(60),
            stall_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(25),
        }
    }
}

/// Why a server could not start.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// The host has no address.
    #[error("cannot resolve the host to listen on")]
    Address(#[source] io::Error),
    /// The address is not a loopback one, and the access is [`Access::Local`].
    #[error(
        "other machines could reach {0}; set --api-key or RANKWISE_API_KEY, or pass --allow-unauthenticated if the \
         network is trusted"
    )]
    Exposed(IpAddr),
    /// No header could carry the key.
    #[error("the API key must be printable ASCII without spaces, and not empty")]
    BadKey,
    /// The address is taken, or is not this machine's.
    #[error("cannot listen on {0}; choose another --host or --port")]
    Listen(SocketAddr, #[source] io::Error),
    /// The system refused a thread.
    #[error("cannot start the server's threads")]
    Threads(#[source] io::Error),
}
