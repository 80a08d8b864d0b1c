//! Ramet and its peers, behind one trait.

mod agent;
pub mod daemon;
pub mod daemon_vm;
pub mod firecracker;
pub mod http;
pub mod product;
pub mod qemu;
mod qmp;
pub mod ramet;
pub mod vm;

use std::path::Path;

use anyhow::Result;
use ramet_protocol::size::Size;
use serde_json::json;

use self::daemon_vm::DaemonVm;
use self::product::Product;
use self::vm::AnyVm;
use crate::lab::Lab;

impl Product {
    /// Makes a VM's files in a new directory under `parent`, and starts nothing. The daemon's
    /// VMs are in its data directory instead.
    pub fn prepare<'a>(self, lab: &'a Lab, memory: Size, parent: &Path) -> Result<AnyVm<'a>> {
        Ok(match self {
            Self::Ramet => Box::new(ramet::Ramet::prepare(lab, memory, parent)?),
            Self::Daemon(interface) => {
                Box::new(DaemonVm::kept_awake(lab.daemon()?, json!({"memory": memory}), interface))
            }
            Self::Firecracker(mode) => {
                Box::new(firecracker::Firecracker::prepare(lab, memory, parent, mode)?)
            }
            Self::Qemu(ram) => Box::new(qemu::Qemu::prepare(lab, memory, parent, ram)?),
        })
    }
}
