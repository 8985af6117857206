//! The names of devices.

use std::fmt;
use std::str::FromStr;

use flatmul_core::{Error, Result, error};

/// Names a device: `auto`, `cpu`, `cuda`, `cuda:N` or `wgpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The first usable CUDA GPU, or else a Metal or Vulkan GPU that passes a short self-check, or else the CPU.
    #[default]
    Auto,
    /// The host's processor.
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
    /// The best Metal or Vulkan adapter, which may be a software one. It needs the crate's `wgpu` feature, which is on
    /// by default.
    Wgpu,
}

impl DeviceId {
    /// The CPU, each GPU that the CUDA driver reports, and `wgpu`. Where there is no GPU it still names `cuda:0` and
    /// `wgpu`, so that opening them tells why.
    pub fn candidates() -> Vec<Self> {
        let gpus = (0..flatmul_cuda::device_count().unwrap_or(0).max(1)).map(Self::Cuda);
        std::iter::once(Self::Cpu).chain(gpus).chain([Self::Wgpu]).collect()
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Wgpu => f.pad("wgpu"),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "wgpu" => Ok(Self::Wgpu),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| {
                    error!(Argument, "unknown device `{text}`; expected auto, cpu, cuda, cuda:N or wgpu")
                }),
        }
    }
}
