//! The host's vector instructions, chosen at run time.

mod halves;

use std::fmt;
use std::str::FromStr;

use pulp::{Simd, WithSimd};

use crate::Error;

/// The vector instructions that kernels use on the host. Results do not depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Sixteen lanes, on x86-64.
    Avx512,
    /// Eight lanes, on x86-64.
    Avx2,
    /// Four lanes, on AArch64.
    Neon,
    /// Plain arithmetic, on any host.
    Portable,
}

impl InstructionSet {
    /// Widest first.
    const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// Those that this host has, widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.is_available())
    }

    /// Whether this host has it.
    #[inline]
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => pulp::x86::V4::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => pulp::aarch64::Neon::is_available(),
            other => other == Self::Portable,
        }
    }

    /// Runs `work` as compiled for these instructions, so that its plain loops are vectorised.
    ///
    /// The closure, and all that it calls in those loops, must be `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        self.dispatch(work)
    }

    /// Runs a kernel that has explicit vectors with these instructions, or with the portable ones if the host lacks them.
    #[inline(always)]
    pub fn dispatch<K: WithSimd>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if let Some(simd) = pulp::x86::V4::try_new() => Simd::vectorize(simd, kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if let Some(simd) = pulp::x86::V3::try_new() => Simd::vectorize(simd, kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon if let Some(simd) = pulp::aarch64::Neon::try_new() => Simd::vectorize(simd, kernel),
            _ => Simd::vectorize(pulp::Scalar, kernel),
        }
    }

    /// The floats in a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Avx512 => 16,
            Self::Avx2 => 8,
            Self::Neon => 4,
            Self::Portable => 1,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}

/// The widest that this host has.
impl Default for InstructionSet {
    fn default() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for InstructionSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let unknown = || {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("instruction set `{name}`"), format!("is not one of {known}"))
        };
        Self::ALL.into_iter().find(|set| set.name() == name).ok_or_else(unknown)
    }
}

/// Asks the host to bring `values[at]`, which need not exist, into its second-level cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T], at: usize) {
    let address = values.as_ptr().wrapping_add(at);
    #[cfg(target_arch = "x86_64")]
    if let Some(sse) = pulp::core_arch::x86::Sse::try_new() {
        sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}
