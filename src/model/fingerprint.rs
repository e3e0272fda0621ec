//! A quick identity for a checkpoint.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::error::{ModelError, Result};

const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;

/// A digest of a folder's `config.json`, and of the size and 64 evenly spaced blocks of each safetensors file. It
/// tells fine-tunes apart without reading them whole, and is the same for a copy. Jobs store it, so it must not change.
pub fn fingerprint(folder: &Path) -> Result<String> {
    digest(folder).map_err(|cause| ModelError::io(folder, cause))
}

fn digest(folder: &Path) -> std::io::Result<String> {
    let mut digest = Sha256::new_with_prefix(std::fs::read(folder.join("config.json"))?);
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    paths.sort();
    for path in paths {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        digest.update(len.to_le_bytes());
        for start in (0..SAMPLES).map(|sample| len / SAMPLES * sample) {
            let mut block = vec![0; SAMPLE_BYTES.min(len - start) as usize];
            file.read_exact_at(&mut block, start)?;
            digest.update(block);
        }
    }
    Ok(hex::encode(digest.finalize()))
}

#[cfg(test)]
mod tests {
    /// The expected digest is from Python's hashlib.
    #[test]
    fn stored_fingerprints_stay_valid() {
        let folder = tempfile::tempdir().unwrap();
        let weights: Vec<u8> = (0..100_000).map(|i| (i % 251) as u8).collect();
        for (name, bytes) in [("config.json", &b"{}"[..]), ("model.safetensors", &weights), ("README.md", b"ignored")] {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        assert_eq!(
            super::fingerprint(folder.path()).unwrap(),
            "9b2d75a646ed8f20bb3283ca00ef685137736d67d2cb526d749ab128f850891a"
        );
    }
}
