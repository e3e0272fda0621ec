//! One model's part of the cache, laid out and locked as Python's `huggingface_hub` does it.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock          held while that blob is written
//! models--OWNER--NAME/blobs/ETAG                a whole file
//!                     snapshots/COMMIT/FILE     a link to its blob
//!                     .no_exist/COMMIT/FILE     empty: the commit has no such file
//!                     refs/REVISION             the commit of a branch or tag
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::{HubError, Repo};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether `text` is a full Git commit hash.
pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    pub(super) fn new(root: &Path, repo: &Repo) -> Self {
        let name = format!("models--{}", repo.id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` stood for when it was last fetched.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let saved = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(saved.trim()).then(|| saved.trim().into())
    }

    pub(super) fn set_revision(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let _lock = self.lock("refs", "the cache's refs")?;
        let (draft, path) = (self.folder.join("ref.incomplete"), self.folder.join("refs").join(revision));
        fs::write(&draft, commit).map_err(HubError::at(&draft))?;
        create(&path, |path| fs::rename(&draft, path))
    }

    pub(super) fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// Notes that the commit has no such file. A read-only cache goes without, at the cost of asking the hub again.
    pub(super) fn set_absent(&self, commit: &str, name: &str) {
        if let Err(error) = create(&self.absence(commit, name), File::create) {
            tracing::debug!("{error}");
        }
    }

    /// Links `name` into a snapshot. If its blob is missing, `download` completes the partial file at the path it gets.
    pub(super) fn store(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<(), HubError>,
    ) -> Result<(), HubError> {
        let _lock = self.lock(etag, name)?;
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            // Not Python's name: its partial files may be written out of order, so we can't resume them.
            let partial = blob.with_added_extension("rankwise.incomplete");
            create(&partial, |path| File::options().create(true).append(true).open(path))?;
            download(&partial)?;
            fs::rename(&partial, &blob).map_err(HubError::at(&blob))?;
        }
        let link = self.snapshot(commit).join(name);
        if link.exists() {
            return Ok(());
        }
        if link.is_symlink() {
            fs::remove_file(&link).map_err(HubError::at(&link))?;
        }
        let target = format!("{}../blobs/{etag}", "../".repeat(name.split('/').count()));
        create(&link, |link| std::os::unix::fs::symlink(target, link))
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Waits for the lock called `key`, which guards `what`. The kernel releases it if its holder dies.
    fn lock(&self, key: &str, what: &str) -> Result<File, HubError> {
        create(&self.locks.join(format!("{key}.lock")), |path| {
            let file = File::options().create(true).append(true).open(path)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                tracing::info!("waiting for another process that is writing {what}");
            }
            file.lock().map(|()| file)
        })
    }
}

/// Makes the folder that `path` lies in, then calls `make`.
fn create<'a, T>(path: &'a Path, make: impl FnOnce(&'a Path) -> io::Result<T>) -> Result<T, HubError> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(HubError::at(path))
}
