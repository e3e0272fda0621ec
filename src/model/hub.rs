//! Turns the name of a model, a folder or a Hugging Face id, into a local folder.

mod cache;
mod client;
mod error;
mod settings;

#[cfg(test)]
mod mock;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

use super::adapters::{OPTIONS_FILE, TENSORS_FILE};
use super::checkpoint::{INDEX, SINGLE, list_files};
use super::vision::{PROCESSOR_FILES, has_processor, is_vision_model};
use cache::Cache;
use client::{Client, Listing};
pub use error::HubError;
use settings::Settings;

pub(super) const CONFIG: &str = "config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
/// Files that a model may lack. transformers asks for each, and notes in the cache those that don't exist.
pub(super) const OPTIONAL: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
/// Files that a model may lack, and whose absence transformers doesn't note.
pub(super) const RARE: [&str; 2] = ["chat_template.json", "additional_chat_templates/tool_use.jinja"];

/// Which of a model's files the caller needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// `config.json` and any image processor's options, for random weights.
    Config,
    /// The configs, the tokenizer, the chat template and the weights.
    All,
    /// A LoRA adapter's options and tensors.
    Adapter,
}

/// The local folder of `model`, which is a folder or a hub id such as `owner/name` or `owner/name@revision`.
///
/// What the cache lacks is downloaded, once however many processes ask. `check` gets the folder as soon as it holds
/// the configs, and can refuse the model before anything large is fetched. This blocks, so it must not be called
/// from async code.
pub fn resolve<E: From<HubError>>(
    model: &str,
    files: Files,
    check: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<PathBuf, E> {
    resolve_with(&Settings::new(|name| std::env::var(name).ok()), model, files, check)
}

fn resolve_with<E: From<HubError>>(
    settings: &Settings,
    model: &str,
    files: Files,
    check: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<PathBuf, E> {
    let path = Path::new(model);
    if path.is_dir() {
        return check(path).map(|()| path.into());
    }
    if path.exists() {
        return Err(HubError::NotAFolder(path.into()).into());
    }
    let repo = Repo::parse(model).ok_or_else(|| HubError::NoFolder(path.into()))?;
    let cache = Cache::new(settings.cache.as_deref().ok_or(HubError::NoCache)?, &repo);

    let (client, listing) = match plan(settings, &repo, &cache, files)? {
        Plan::Use(folder) => return check(&folder).map(|()| folder),
        Plan::Fetch(client, listing) => (client, listing),
    };
    let folder = cache.snapshot(&listing.commit);
    fetch(&client, &cache, &listing, if files == Files::Adapter { OPTIONS_FILE } else { CONFIG })?;
    if is_vision_model(&folder) {
        fetch_optional(&client, &cache, &listing, PROCESSOR_FILES)?;
    }
    check(&folder)?;
    match files {
        Files::Config => {}
        Files::All => fetch_rest(&client, &cache, &listing)?,
        Files::Adapter => fetch(&client, &cache, &listing, TENSORS_FILE)?,
    }
    cache.set_revision(&repo.revision, &listing.commit)?;
    Ok(folder)
}

enum Plan<'a> {
    Use(PathBuf),
    Fetch(Box<Client<'a>>, Listing),
}

/// Decides between the cache and the hub. The network is touched only if the cache may lack something.
fn plan<'a>(settings: &'a Settings, repo: &'a Repo, cache: &Cache, files: Files) -> Result<Plan<'a>, HubError> {
    let Some(commit) = cache.commit(&repo.revision).filter(|commit| can_run(&cache.snapshot(commit), files)) else {
        if settings.offline {
            return Err(HubError::Offline { model: repo.to_string(), cache: cache.folder().into() });
        }
        let client = Client::new(settings, repo)?;
        return client.list(&repo.revision).map(|listing| Plan::Fetch(client.into(), listing));
    };
    let folder = cache.snapshot(&commit);
    let settled = |name: &&str| folder.join(name).exists() || cache.is_absent(&commit, name);
    if files != Files::All || settings.offline || OPTIONAL.iter().all(settled) {
        return Ok(Plan::Use(folder));
    }
    // Another program filled this snapshot, and may have left out the end tokens or the template.
    let client = Client::new(settings, repo)?;
    match client.list_briefly(&commit) {
        Ok(listing) => Ok(Plan::Fetch(client.into(), listing)),
        Err(error) => {
            tracing::warn!("using {repo} as it is cached, without checking for missing files: {error}");
            Ok(Plan::Use(folder))
        }
    }
}

/// Whether a snapshot holds every file that no model can do without.
fn can_run(folder: &Path, files: Files) -> bool {
    let has = |name: &str| folder.join(name).exists();
    let has_weights = || list_files(folder).is_ok_and(|(_, shards)| shards.iter().all(|shard| shard.exists()));
    let has_configs = || has(CONFIG) && (!is_vision_model(folder) || has_processor(folder));
    match files {
        Files::Config => has_configs(),
        Files::All => has_configs() && has(TOKENIZER) && has_weights(),
        Files::Adapter => has(OPTIONS_FILE) && has(TENSORS_FILE),
    }
}

/// Fetches all that follows `config.json`. The weights come last, so a snapshot that has them has everything.
fn fetch_rest(client: &Client, cache: &Cache, listing: &Listing) -> Result<(), HubError> {
    let no_safetensors = || HubError::NoSafetensors(client.repo().to_string());
    if !listing.has(SINGLE) && !listing.has(INDEX) {
        return Err(no_safetensors());
    }
    fetch(client, cache, listing, TOKENIZER)?;
    fetch_optional(client, cache, listing, OPTIONAL.into_iter().chain(RARE))?;
    if listing.has(SINGLE) {
        return fetch(client, cache, listing, SINGLE);
    }
    fetch(client, cache, listing, INDEX)?;
    let folder = cache.snapshot(&listing.commit);
    for shard in list_files(&folder)?.1 {
        let name =
            shard.strip_prefix(&folder).ok().and_then(Path::to_str).filter(|name| name.ends_with(".safetensors"));
        fetch(client, cache, listing, name.ok_or_else(no_safetensors)?)?;
    }
    Ok(())
}

/// Fetches those of the files that exist, and notes the absence of the others.
fn fetch_optional<'a>(
    client: &Client,
    cache: &Cache,
    listing: &Listing,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<(), HubError> {
    for name in names {
        if listing.has(name) {
            fetch(client, cache, listing, name)?;
        } else {
            cache.set_absent(&listing.commit, name);
        }
    }
    Ok(())
}

/// Puts one file in the snapshot, unless it is there or another process gets to it first.
fn fetch(client: &Client, cache: &Cache, listing: &Listing, name: &str) -> Result<(), HubError> {
    if cache.snapshot(&listing.commit).join(name).exists() {
        return Ok(());
    }
    if !listing.has(name) {
        return Err(HubError::MissingFile { model: client.repo().to_string(), file: name.into() });
    }
    let remote = client.describe(&listing.commit, name)?;
    cache.store(&listing.commit, name, &remote.etag, |partial| client.download(&remote, partial))
}

/// A model on the hub, at a branch, tag or commit.
struct Repo {
    id: String,
    revision: String,
}

impl Repo {
    /// `None` for what can only be a path.
    fn parse(model: &str) -> Option<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        // The cache writes `/` as `--`, which is why the hub allows no such id.
        let valid_id = id.splitn(2, '/').all(is_name) && !id.contains("--");
        // A revision becomes a path in the cache.
        let valid_revision = revision.split('/').all(|part| !matches!(part, "" | "." | ".."));
        (valid_id && valid_revision).then(|| Self { id: id.into(), revision: revision.into() })
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            "main" => f.write_str(&self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}
