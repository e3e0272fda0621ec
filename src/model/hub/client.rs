//! The three requests we make of the hub: list a revision, describe a file, download it.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::header::{CONTENT_LENGTH, ETAG, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;

use super::cache::is_commit;
use super::{HubError, Repo, Settings};

const MAX_REDIRECTS: usize = 10;
/// The pauses before each new try of a request that failed without making progress.
const BACKOFF: [Duration; 3] = [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];
/// How long a model that can run from the cache waits for the hub.
const BRIEF: Duration = Duration::from_secs(2);

/// The files of one commit.
#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "sha")]
    pub(super) commit: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub(super) fn has(&self, name: &str) -> bool {
        self.siblings.iter().any(|file| file.rfilename == name)
    }
}

/// A file on the hub.
pub(super) struct RemoteFile {
    name: String,
    url: Url,
    size: u64,
    /// The name of its blob: for a large file, its SHA-256.
    pub(super) etag: String,
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    repo: &'a Repo,
    endpoint: Url,
    http: reqwest::Client,
    runtime: Runtime,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings, repo: &'a Repo) -> Result<Self, HubError> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| failed(repo, "HF_ENDPOINT is not an http or https URL"))?;
        let http = reqwest::Client::builder()
            .user_agent(concat!("rankwise/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .read_timeout(settings.timeout)
            .build()
            .map_err(|error| broken(repo, error))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self { settings, repo, endpoint, http, runtime: runtime.map_err(|error| failed(repo, error))? })
    }

    pub(super) fn repo(&self) -> &Repo {
        self.repo
    }

    pub(super) fn list(&self, revision: &str) -> Result<Listing, HubError> {
        retry(|| self.runtime.block_on(self.listing(revision)))
    }

    /// Like [`Self::list`], but gives up soon.
    pub(super) fn list_briefly(&self, revision: &str) -> Result<Listing, HubError> {
        let listing = self.runtime.block_on(async { tokio::time::timeout(BRIEF, self.listing(revision)).await });
        listing.map_err(|_| failed(self.repo, "no answer in time"))?
    }

    pub(super) fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, HubError> {
        let url = self.url(self.repo.id.split('/').chain(["resolve", commit]).chain(name.split('/')));
        let response = retry(|| self.runtime.block_on(self.send(Method::HEAD, url.clone(), 0)))?;
        // The hub redirects a large file to its storage, and describes it in the redirect.
        let etag = header(&response, "x-linked-etag").or(header(&response, ETAG.as_str()));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        let size = header(&response, "x-linked-size").or(header(&response, CONTENT_LENGTH.as_str()));
        match (etag, size.and_then(|size| size.parse().ok())) {
            (Some(etag), Some(size)) => Ok(RemoteFile { name: name.into(), url, size, etag: etag.into() }),
            _ => Err(failed(self.repo, format!("it gave no valid ETag and size for {name}"))),
        }
    }

    /// Appends to `partial` what it lacks of `remote`. On success it is whole, checked and on disk.
    pub(super) fn download(&self, remote: &RemoteFile, partial: &Path) -> Result<(), HubError> {
        let mut partial = Partial::open(partial, self.progress_bar(remote))?;
        let mut furthest = partial.len;
        while partial.len < remote.size {
            retry(|| {
                let result = self.runtime.block_on(self.stream(remote, &mut partial));
                match result {
                    Ok(()) | Err(HubError::Network { .. }) if partial.len > furthest => Ok(()),
                    Ok(()) => Err(failed(self.repo, format!("{} ended early", remote.name))),
                    Err(error) => Err(error),
                }
            })?;
            furthest = partial.len;
        }
        let hash: String = partial.hash.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        if partial.len != remote.size || remote.etag.len() == hash.len() && remote.etag != hash {
            partial.clear()?;
            return Err(failed(self.repo, format!("{} arrived damaged", remote.name)));
        }
        partial.file.sync_all().map_err(HubError::at(partial.path))
    }

    async fn listing(&self, revision: &str) -> Result<Listing, HubError> {
        let url = self.url(["api", "models"].into_iter().chain(self.repo.id.split('/')).chain(["revision", revision]));
        let body = self.send(Method::GET, url, 0).await?.bytes().await.map_err(|error| broken(self.repo, error))?;
        let listing = serde_json::from_slice::<Listing>(&body).ok().filter(|listing| is_commit(&listing.commit));
        listing.ok_or_else(|| failed(self.repo, "its answer is not a list of files"))
    }

    async fn stream(&self, remote: &RemoteFile, partial: &mut Partial<'_>) -> Result<(), HubError> {
        let mut response = self.send(Method::GET, remote.url.clone(), partial.len).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.clear()?;
        }
        while partial.len <= remote.size
            && let Some(chunk) = response.chunk().await.map_err(|error| broken(self.repo, error))?
        {
            partial.append(&chunk)?;
        }
        Ok(())
    }

    /// Requests `url` from byte `offset` on. The token goes to the hub alone, never to where it redirects.
    async fn send(&self, method: Method, mut url: Url, offset: u64) -> Result<Response, HubError> {
        let is_hub = |url: &Url| url.origin() == self.endpoint.origin();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().await.map_err(|error| broken(self.repo, error))?;
            if response.status().is_success() {
                return Ok(response);
            }
            let location = header(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection());
            url = location.and_then(|location| url.join(location).ok()).ok_or_else(|| self.refusal(&response))?;
            if method == Method::HEAD && header(&response, "x-linked-size").is_some() {
                return Ok(response);
            }
        }
        Err(failed(self.repo, "too many redirects"))
    }

    fn refusal(&self, response: &Response) -> HubError {
        let Repo { id, revision } = self.repo;
        let is_listing = response.url().path().contains("/api/models/");
        match (header(response, "x-error-code"), response.status().as_u16()) {
            (Some("GatedRepo"), _) => HubError::Gated(id.clone()),
            (Some("RevisionNotFound"), _) => HubError::UnknownRevision { id: id.clone(), revision: revision.clone() },
            // The hub doesn't tell a private model from one that doesn't exist.
            (_, 401 | 403 | 404) if is_listing => HubError::UnknownModel(self.repo.to_string()),
            _ => failed(self.repo, format!("it answered {}", response.status())),
        }
    }

    fn url<'s>(&self, segments: impl Iterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// A bar on a terminal; elsewhere it draws nothing, and the log has a line instead.
    fn progress_bar(&self, remote: &RemoteFile) -> ProgressBar {
        let bar = if self.settings.progress { ProgressBar::new(remote.size) } else { ProgressBar::hidden() };
        if bar.is_hidden() {
            tracing::info!("downloading {} of {} ({})", remote.name, self.repo, indicatif::HumanBytes(remote.size));
        }
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        bar.with_style(style.expect("a valid template"))
            .with_message(remote.name.clone())
            .with_finish(ProgressFinish::AndClear)
    }
}

/// A download in progress, with the length and hash of what has arrived.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    len: u64,
    hash: Sha256,
    bar: ProgressBar,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, bar: ProgressBar) -> Result<Self, HubError> {
        let file = File::options().read(true).append(true).open(path).map_err(HubError::at(path))?;
        let mut partial = Self { path, file, len: 0, hash: Sha256::new(), bar };
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = partial.file.read(&mut buffer).map_err(HubError::at(path))? {
            partial.count(&buffer[..count]);
        }
        partial.bar.reset_eta();
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), HubError> {
        self.file.write_all(bytes).map(|()| self.count(bytes)).map_err(HubError::at(self.path))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
        self.bar.set_position(self.len);
    }

    fn clear(&mut self) -> Result<(), HubError> {
        (self.len, self.hash) = (0, Sha256::new());
        self.file.set_len(0).map_err(HubError::at(self.path))
    }
}

/// Calls `attempt` until the network doesn't fail it, or the tries run out.
fn retry<T>(mut attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
    for pause in BACKOFF {
        match attempt() {
            Err(HubError::Network { .. }) => std::thread::sleep(pause),
            result => return result,
        }
    }
    attempt()
}

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn failed(repo: &Repo, reason: impl ToString) -> HubError {
    HubError::Network { model: repo.to_string(), reason: reason.to_string() }
}

/// Reports the root cause, and no URL: one may hold credentials.
fn broken(repo: &Repo, error: reqwest::Error) -> HubError {
    let error = error.without_url();
    let mut cause: &dyn Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    failed(repo, cause)
}
