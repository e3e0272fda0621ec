//! Compiling embedded CUDA sources with NVRTC, through a cache on disk.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};

use super::library::{driver_version, nvrtc_version};
use super::{CudaError, Library, Result};

const PRELUDE: &str = include_str!("prelude.cuh");

/// The architecture that a source is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code for this compute capability, such as 90.
    Native(u32),
    /// `compute_80` PTX, which the driver translates for any later GPU.
    Portable,
}

impl Target {
    /// The architectures that every kernel must compile for.
    pub const SUPPORTED: [Self; 5] =
        [Self::Native(80), Self::Native(89), Self::Native(90), Self::Native(100), Self::Native(120)];

    /// Whether kernels have thread-block clusters and programmatic dependent launch.
    pub fn is_hopper_or_later(self) -> bool {
        matches!(self, Self::Native(90..))
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Native(90) => f.write_str("sm_90a"),
            Self::Native(capability) => write!(f, "sm_{capability}"),
            Self::Portable => f.write_str("compute_80"),
        }
    }
}

/// One translation unit: the prelude, then `files` in order, specialized by macros.
#[derive(Clone, Debug)]
pub struct Source {
    name: &'static str,
    files: &'static [&'static str],
    defines: Vec<String>,
}

impl Source {
    /// A unit made of the texts in `files`.
    pub fn new(name: &'static str, files: &'static [&'static str]) -> Self {
        Self { name, files, defines: Vec::new() }
    }

    /// Defines a macro.
    pub fn define(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.defines.push(format!("-D{name}={value}"));
        self
    }

    /// Compiles the unit to an image that the driver can load. Needs NVRTC but no GPU.
    pub fn compile(&self, target: Target) -> Result<Vec<u8>> {
        Library::require(&[Library::Nvrtc])?;
        let failure = |log: String| CudaError::Compile { name: self.name, target: target.to_string(), log };
        let text = CString::new(self.text()).map_err(|error| failure(error.to_string()))?;
        let program = result::create_program(&text, None).map_err(|error| failure(error.to_string()))?;
        // SAFETY: `program` is live until the last call, and `text` outlives it.
        unsafe {
            let image = result::compile_program(program, &self.options(target))
                .and_then(|()| read_image(program, target))
                .map_err(|error| failure(read_log(program).unwrap_or_else(|| error.to_string())));
            let _ = result::destroy_program(program);
            image
        }
    }

    /// As [`compile`](Self::compile), through the user's cache folder.
    pub(super) fn compile_cached(&self, target: Target) -> Result<Vec<u8>> {
        let (nvrtc, driver) = (nvrtc_version()?, driver_version()?);
        if nvrtc.0 > driver.0 {
            let (new, old) = (nvrtc.0, driver.0);
            return Err(CudaError::Unsupported(format!(
                "the driver supports CUDA {old}, but the NVRTC found is CUDA {new}'s; update the driver, \
                 or put the libraries of CUDA {old} on LD_LIBRARY_PATH in its place"
            )));
        }
        let Some(path) = self.cache_path(target, nvrtc) else { return self.compile(target) };
        if let Some(image) = read_entry(&path) {
            return Ok(image);
        }
        let image = self.compile(target)?;
        if let Err(error) = write_entry(&path, &image) {
            tracing::debug!("cannot cache {}: {error}", path.display());
        }
        Ok(image)
    }

    fn text(&self) -> String {
        [&[PRELUDE], self.files].concat().join("\n#line 1\n")
    }

    fn options(&self, target: Target) -> Vec<String> {
        [&[format!("--gpu-architecture={target}"), "--std=c++17".into(), "-default-device".into()], &self.defines[..]]
            .concat()
    }

    fn cache_path(&self, target: Target, nvrtc: (i32, i32)) -> Option<PathBuf> {
        let key = Sha256::digest(format!("{nvrtc:?} {:?} {}", self.options(target), self.text()));
        let key = u128::from_le_bytes(*key.first_chunk()?);
        Some(dirs::cache_dir()?.join(format!("rankwise/kernels/{}-{target}-{key:032x}", self.name)))
    }
}

/// # Safety
/// `program` must be live and compiled.
unsafe fn read_image(program: sys::nvrtcProgram, target: Target) -> std::result::Result<Vec<u8>, result::NvrtcError> {
    // SAFETY: the caller vouches for `program`, and the buffer has the size that NVRTC asked for.
    unsafe {
        if target == Target::Portable {
            return result::get_ptx(program).map(bytemuck::cast_vec);
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program, &mut size).result()?;
        let mut image = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result()?;
        Ok(image)
    }
}

/// # Safety
/// `program` must be live.
unsafe fn read_log(program: sys::nvrtcProgram) -> Option<String> {
    // SAFETY: the caller vouches for `program`.
    let log: Vec<c_char> = unsafe { result::get_program_log(program) }.ok()?;
    Some(CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).ok()?.to_string_lossy().into_owned())
}

/// An entry is an image followed by its digest, so a damaged one reads as missing.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let digest = image.split_off(image.len().checked_sub(Sha256::output_size())?);
    (Sha256::digest(&image)[..] == digest).then_some(image)
}

/// Renames the entry into place, so ranks may write it at once.
fn write_entry(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().ok_or(std::io::ErrorKind::InvalidInput)?;
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &Sha256::digest(image)].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_reads_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/entry");
        write_entry(&path, b"an image").unwrap();
        assert_eq!(read_entry(&path).unwrap(), b"an image");

        let whole = std::fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[3] ^= 1;
        for damaged in [&flipped[..], &whole[..whole.len() - 1], &[]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_entry(&path), None);
        }
    }
}
