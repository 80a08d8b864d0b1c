//! The saved state of a VM, apart from its memory and disk. A field may be added with a default;
//! none may change or go, since old snapshots must stay readable.

use kvm_bindings::kvm_cpuid_entry2;
use ramet_devices::balloon::BalloonState;
use ramet_devices::block::BlockState;
use ramet_devices::entropy::EntropyState;
use ramet_devices::net::NetState;
use ramet_devices::serial::SerialState;
use ramet_devices::virtio::MmioState;
use ramet_devices::vsock::VsockState;
use serde::{Deserialize, Serialize};

use crate::x86::chipset::ChipsetState;
use crate::x86::cpu::CpuState;
use crate::x86::raw::Raw;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmState {
    pub devices: DevicesState,
    pub vcpus: Vec<VcpuState>,
    pub chipset: ChipsetState,
    /// The rate that the guest measured at boot.
    pub tsc_khz: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VcpuState {
    pub cpuid: Vec<Raw<kvm_cpuid_entry2>>,
    pub cpu: CpuState,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DevicesState {
    pub serial: SerialState,
    pub block: Option<MmioState<BlockState>>,
    pub vsock: MmioState<VsockState>,
    pub entropy: MmioState<EntropyState>,
    pub balloon: MmioState<BalloonState>,
    #[serde(default)]
    pub net: Option<MmioState<NetState>>,
}
