//! How much of the host's CPU a guest is shown.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// All that the host's CPU has, or only one level of the x86-64 psABI. The saved memory of a VM at a
/// level resumes on any CPU of that level and maker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum CpuBaseline {
    #[serde(rename = "x86-64-v2")]
    V2,
    #[serde(rename = "x86-64-v3")]
    V3,
    #[serde(rename = "x86-64-v4")]
    V4,
    #[default]
    #[serde(rename = "host")]
    Host,
}

/// EAX, EBX, ECX and EDX of a CPUID leaf, on the CPU that this runs on.
// `__cpuid_count` is a safe function in newer versions of Rust.
#[allow(unsafe_code, unused_unsafe)]
pub fn host_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let found = unsafe { std::arch::x86_64::__cpuid_count(leaf, subleaf) };
    [found.eax, found.ebx, found.ecx, found.edx]
}

impl CpuBaseline {
    pub fn is_host(&self) -> bool {
        *self == Self::Host
    }
}

impl fmt::Display for CpuBaseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for CpuBaseline {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found =
            [Self::V2, Self::V3, Self::V4, Self::Host].into_iter().find(|known| known.to_string() == text);
        found
            .ok_or_else(|| format!("a CPU baseline is x86-64-v2, x86-64-v3, x86-64-v4 or host, not {text:?}"))
    }
}
