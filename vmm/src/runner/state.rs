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
    pub net: Option<MmioState<NetState>>,
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use ramet_snapshot::{Folder, cbor};

    use super::*;

    #[test]
    fn the_state_that_each_release_has_saved_decodes() {
        let entries =
            |path: &Path| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
        let releases = entries(&Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("tests/releases"));
        let kinds =
            releases.flat_map(|release| ["home/vms", "home/snapshots"].map(|kind| release.join(kind)));
        let folders = kinds.flat_map(|kind| Vec::from_iter(entries(&kind)));
        let saved = folders.filter_map(|folder| Folder::open(&folder).unwrap().manifest().unwrap().memory);
        let states = Vec::from_iter(saved.map(|saved| cbor::decode::<VmState>(&saved.state).unwrap()));
        assert!(states.len() >= 3);
        assert!(states.iter().all(|state| state.vcpus.len() == 1 && state.devices.net.is_some()));
    }
}
