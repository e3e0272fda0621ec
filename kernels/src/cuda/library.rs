//! The CUDA libraries that are loaded at run time, and their versions.

use std::sync::OnceLock;

use cudarc::{cublaslt, driver, nvrtc};

use super::{CudaError, Result};

/// A CUDA library that is loaded at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// The driver.
    Driver,
    /// The run-time compiler.
    Nvrtc,
    /// The matrix library.
    CublasLt,
}

impl Library {
    /// The name of the library's file.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Driver => "libcuda.so",
            Self::Nvrtc => "libnvrtc.so",
            Self::CublasLt => "libcublasLt.so",
        }
    }

    /// Whether the library can be loaded.
    pub fn is_present(self) -> bool {
        static KNOWN: [OnceLock<bool>; 3] = [const { OnceLock::new() }; 3];
        // SAFETY: these only open NVIDIA's libraries, whose initializers have no preconditions.
        *KNOWN[self as usize].get_or_init(|| unsafe {
            match self {
                Self::Driver => driver::sys::is_culib_present(),
                Self::Nvrtc => nvrtc::sys::is_culib_present(),
                Self::CublasLt => cublaslt::sys::is_culib_present(),
            }
        })
    }

    /// Fails, naming each of `libraries` that cannot be loaded.
    pub fn require(libraries: &[Self]) -> Result<()> {
        let missing: Vec<_> = libraries.iter().filter(|it| !it.is_present()).map(|it| it.file_name()).collect();
        if missing.is_empty() { Ok(()) } else { Err(CudaError::MissingLibraries(missing)) }
    }
}

/// The newest CUDA that the driver supports, as major and minor.
pub(super) fn driver_version() -> Result<(i32, i32)> {
    Library::require(&[Library::Driver])?;
    let mut version = 0;
    // SAFETY: the call writes one integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok((version / 1000, version % 1000 / 10))
}

/// NVRTC's version, as major and minor.
pub(super) fn nvrtc_version() -> Result<(i32, i32)> {
    Library::require(&[Library::Nvrtc])?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers, and fails only for null pointers.
    unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    Ok((major, minor))
}

/// Whether NVRTC is there but too old for the kernels of this compute capability, such as 120.
pub(super) fn nvrtc_lacks(capability: u32) -> bool {
    let Ok(version) = nvrtc_version() else { return false };
    // 12.0 knows Hopper, but not the `st.async` and `red.async` of top-k's clusters.
    if capability >= 90 && version < (12, 1) {
        return true;
    }
    let mut count = 0;
    // SAFETY: the first call writes one integer, and the second that many.
    unsafe {
        nvrtc::sys::nvrtcGetNumSupportedArchs(&mut count);
        let mut known = vec![0; count as usize];
        nvrtc::sys::nvrtcGetSupportedArchs(known.as_mut_ptr());
        !known.contains(&(capability as i32))
    }
}
