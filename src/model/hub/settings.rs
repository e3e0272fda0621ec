//! The environment variables of Python's `huggingface_hub`, with its defaults.

use std::path::PathBuf;
use std::time::Duration;

/// Not `Debug`, so that the token can't reach a log.
pub(super) struct Settings {
    pub(super) endpoint: String,
    pub(super) cache: Option<PathBuf>,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) progress: bool,
    /// How long the hub may stay silent.
    pub(super) timeout: Duration,
}

impl Settings {
    /// Reads the settings through `lookup`, which gives the value of an environment variable.
    pub(super) fn new(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let var = |name| lookup(name).filter(|value| !value.trim().is_empty());
        let flag = |name| var(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let user_home = var("HOME").map(PathBuf::from).or_else(dirs::home_dir);
        let path = |name| {
            var(name).map(PathBuf::from).map(|path| match (path.strip_prefix("~"), &user_home) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = var("HF_TOKEN").or_else(|| var("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        Self {
            endpoint: var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            timeout: Duration::from_secs(var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|s| s.parse().ok()).unwrap_or(30)),
        }
    }
}
