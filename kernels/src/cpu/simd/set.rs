//! Choosing the instruction set at run time.

use std::fmt;

use super::Simd;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// The variable that forces a set.
const VARIABLE: &str = "RANKWISE_CPU_KERNELS";

/// The kernels for one instruction set, which this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSet(pub(crate) Isa);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

/// Evaluates `$body` compiled for the [`KernelSet`] `$set`, with `$simd` as its [`Simd`].
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512($simd) => with_simd!(@enter $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2($simd) => with_simd!(@enter $simd, $body),
            $crate::cpu::simd::Isa::Portable($simd) => with_simd!(@enter $simd, $body),
        }
    };
    (@enter $simd:ident, $body:expr) => {
        $crate::cpu::simd::Simd::enter($simd, #[inline(always)] || $body)
    };
}
pub(crate) use with_simd;

/// `RANKWISE_CPU_KERNELS` names no set that this CPU can run.
#[derive(Debug, thiserror::Error)]
#[error("{VARIABLE} is {name:?}, which this CPU cannot run; unset it, or use one of: {}", choices.join(", "))]
pub struct UnknownKernelSet {
    name: String,
    choices: Vec<&'static str>,
}

impl KernelSet {
    /// The sets that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Isa::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Isa::Avx2),
            Some(Isa::Portable(Portable)),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// The set that `RANKWISE_CPU_KERNELS` names, or else the fastest.
    pub fn from_env() -> Result<Self, UnknownKernelSet> {
        Self::named(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    fn named(name: &str) -> Result<Self, UnknownKernelSet> {
        let sets = Self::available();
        let found = sets.iter().find(|set| name.is_empty() || set.name().eq_ignore_ascii_case(name)).copied();
        found.ok_or_else(|| UnknownKernelSet { name: name.into(), choices: sets.into_iter().map(Self::name).collect() })
    }

    /// `avx512`, `avx2` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            Isa::Portable(_) => "portable",
        }
    }

    /// [`Simd::TILE_ROWS`], [`Simd::WIDE_TILE_ROWS`] and [`Simd::BF16_DOT`].
    pub(crate) fn traits(self) -> (usize, usize, bool) {
        fn of<S: Simd>(_: S) -> (usize, usize, bool) {
            (S::TILE_ROWS, S::WIDE_TILE_ROWS, S::BF16_DOT)
        }
        with_simd!(self, |s| of(s))
    }
}

impl fmt::Display for KernelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_forces_a_set_and_a_wrong_one_lists_the_choices() {
        assert_eq!(KernelSet::named("").unwrap(), KernelSet::available()[0]);
        assert_eq!(KernelSet::named("portable").unwrap().name(), "portable");
        let message = KernelSet::named("sse").unwrap_err().to_string();
        assert!(message.contains("\"sse\"") && message.ends_with("portable"), "{message}");
    }
}
