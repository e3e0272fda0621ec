//! Passing the group's id in a private file, for starters that have no channel of their own.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

use super::Starter;
use crate::comm::error::{CommError, OrSystem, Result};
use crate::comm::net::Machine;

/// The file of one attempt of one job. It holds the attempt's key, then the id.
pub struct GroupFile {
    pub path: PathBuf,
    key: String,
}

impl GroupFile {
    pub fn new(starter: &Starter, chosen: Option<&Path>) -> Result<Self> {
        let machine = if starter.is_local { Machine::this()?.boot_id } else { String::new() };
        let key = hex::encode(&Sha256::digest(format!("{} {machine} {}", starter.attempt, geteuid()))[..16]);
        let name = format!("rankwise-{key}.group");
        let homeless = || CommError::Invalid("there is no home folder; name a shared path with --group-file".into());
        let path = match chosen {
            Some(path) => std::path::absolute(path).or_system("find the group file")?,
            None if starter.is_local => std::env::temp_dir().join(name),
            None => dirs::state_dir().ok_or_else(homeless)?.join("rankwise/groups").join(name),
        };
        Ok(Self { path, key })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// Publishes the id, all at once, until the guard is dropped.
    pub fn write(&self, id: &str) -> Result<Published<'_>> {
        if fs::exists(&self.path).unwrap_or(false) && !self.contents()?.is_none_or(|text| text.contains("\nrankwise-"))
        {
            return Err(CommError::Invalid(format!("{} exists and is not a group file", self.path.display())));
        }
        let draft = self.path.with_added_extension(format!("{:x}", rand::random::<u64>()));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(self.folder())?;
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            file.write_all(format!("{}\n{id}\n", self.key).as_bytes())?;
            drop(file);
            fs::rename(&draft, &self.path)
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        written.or_system(format_args!("write {} (choose another path with --group-file)", self.path.display()))?;
        Ok(Published(&self.path))
    }

    /// The id, once rank 0 of this attempt has published it.
    pub fn read(&self) -> Result<Option<String>> {
        // Opening the folder makes NFS forget that the file was missing.
        drop(fs::read_dir(self.folder()));
        Ok(self.contents()?.and_then(|text| Some(text.strip_prefix(&self.key)?.trim().to_owned())))
    }

    fn contents(&self) -> Result<Option<String>> {
        let read = || {
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&self.path)?;
            let status = file.metadata()?;
            if !status.is_file() || status.uid() != geteuid().as_raw() || status.mode() & 0o077 != 0 {
                return Err(io::Error::other("it is not a private file of this user"));
            }
            io::read_to_string(file.take(4096))
        };
        match read() {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle) => {
                Ok(None)
            }
            other => other.map(Some).or_system(format_args!("use {} as the group file", self.path.display())),
        }
    }
}

/// Removes the file when dropped.
pub struct Published<'a>(&'a Path);

impl Drop for Published<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_file_is_private_keyed_and_short_lived() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/group");
        let [ours, other] = ["ours", "other"].map(|key| GroupFile { path: path.clone(), key: key.into() });
        assert_eq!(ours.read(), Ok(None));
        std::mem::forget(other.write("rankwise-stale").unwrap());
        assert_eq!(ours.read(), Ok(None));

        let published = ours.write("rankwise-id").unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(ours.read(), Ok(Some("rankwise-id".into())));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        assert!(ours.read().unwrap_err().to_string().contains("not a private file"));
        drop(published);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 0);
    }

    #[test]
    fn a_users_own_file_is_never_overwritten() {
        let notes = tempfile::NamedTempFile::new().unwrap();
        fs::write(&notes, "notes").unwrap();
        assert!(GroupFile { path: notes.path().into(), key: "key".into() }.write("rankwise-id").is_err());
        assert_eq!(fs::read_to_string(&notes).unwrap(), "notes");
    }
}
