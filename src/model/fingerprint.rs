//! A quick identity for a checkpoint.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::error::{ModelError, Result};
use super::hub::{CONFIG, OPTIONAL, RARE, TOKENIZER};
use super::vision::{PROCESSOR_FILES, is_vision_model};

const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;

/// A digest of a folder's configs, tokenizer and template, and of 64 evenly spaced blocks of each safetensors file. It
/// tells fine-tunes apart without reading them whole, and is the same for a copy. Jobs store it, so it must not change.
pub fn fingerprint(folder: &Path) -> Result<String> {
    digest(folder, &[&[CONFIG, TOKENIZER][..], &OPTIONAL, &RARE].concat())
        .map_err(|cause| ModelError::io(folder, cause))
}

/// A [`fingerprint`] of only what every rank reads: the weights and the files that give their shape.
pub fn checkpoint_fingerprint(folder: &Path) -> Result<String> {
    digest(folder, &[CONFIG]).map_err(|cause| ModelError::io(folder, cause))
}

fn digest(folder: &Path, whole_files: &[&str]) -> std::io::Result<String> {
    let is_weights = |path: &Path| path.extension().is_some_and(|extension| extension == "safetensors");
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    let processor = if is_vision_model(folder) { &PROCESSOR_FILES[..] } else { &[] };
    paths.retain(|path| is_weights(path));
    paths.extend(whole_files.iter().chain(processor).map(|name| folder.join(name)).filter(|path| path.exists()));
    paths.sort();
    let mut digest = Sha256::new();
    for path in paths {
        let file = File::open(&path)?;
        let len = file.metadata()?.len();
        digest.update(len.to_le_bytes());
        let (blocks, bytes) = if is_weights(&path) { (SAMPLES, SAMPLE_BYTES) } else { (1, len) };
        for start in (0..blocks).map(|block| len / blocks * block) {
            let mut block = vec![0; bytes.min(len - start) as usize];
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
        std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
        for name in [super::CONFIG, super::TOKENIZER, "README.md"].into_iter().chain(super::OPTIONAL).chain(super::RARE)
        {
            std::fs::write(folder.path().join(name), name).unwrap();
        }
        let weights: Vec<u8> = (0..100_000).map(|i| (i % 251) as u8).collect();
        std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        assert_eq!(
            super::fingerprint(folder.path()).unwrap(),
            "91017ae993bc085bb8cf9b360a605a65e52e49e1148d1f51a38c2b708f504334"
        );
    }
}
