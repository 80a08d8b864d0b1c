//! The bodies of the VM routes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{ChangePolicy, Name, Policy, Port, Publish, SnapshotId, Traffic, VmId};
use crate::size::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum VmState {
    Running,
    /// Memory and disk are stored; no process runs.
    Suspended,
    /// Only the disk is stored.
    Stopped,
}

impl fmt::Display for VmState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Stopped => "stopped",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Vm {
    pub id: VmId,
    pub name: Option<Name>,
    pub state: VmState,
    pub ports: Vec<Port>,
    /// The host names that lead to this VM.
    pub domains: Vec<String>,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub image: String,
    /// Given to every command.
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub network: Policy,
    #[serde(default)]
    pub traffic: Traffic,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// The VM that this one is a fork of. It may have been deleted since.
    pub parent_id: Option<VmId>,
    /// The snapshot that this VM was created from or last rolled back to.
    pub snapshot_id: Option<SnapshotId>,
    /// The name of the VM's folder in the data directory. A rollback gives it a new one.
    pub vm_instance_id: String,
    /// The VM's `ramet-vmm` process, on the host that runs it.
    pub pid: Option<u32>,
    /// Why the VM is not running.
    pub last_exit: Option<LastExit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct LastExit {
    /// `suspended`, `stopped`, `killed` or `crashed`.
    pub reason: String,
    /// What is known of a crash.
    pub message: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct CreateVm {
    pub name: Option<Name>,
    /// Default 1.
    pub cpus: Option<u32>,
    /// Default 512 MiB.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SizeSchema>))]
    pub memory: Option<Size>,
    /// Default 8 GiB.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SizeSchema>))]
    pub disk: Option<Size>,
    /// The absolute path of a vmlinux or bzImage on the daemon's host.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub kernel: Option<PathBuf>,
    /// Default `default`.
    pub image: Option<String>,
    /// The id or name of a snapshot, which then decides the image, kernel and sizes.
    pub snapshot_id: Option<String>,
    /// Given to every command, on top of the snapshot's.
    pub env: BTreeMap<String, String>,
    pub publish: Vec<Publish>,
    /// Laid over the snapshot's policy, or else over `internet` with no rules or limits.
    pub network: ChangePolicy,
}

/// A number of bytes, or a size like `512M` or `2GiB`.
#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(untagged)]
#[schema(as = Size)]
pub enum SizeSchema {
    Bytes(u64),
    Text(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct StartVm {
    /// Boot a suspended VM from its disk, and drop its saved memory.
    pub discard_memory: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ForkVm {
    /// Default 1. All are made, or none.
    pub count: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RollbackVm {
    /// The id or name of any snapshot.
    pub snapshot_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Forks {
    /// The parent.
    pub vm_id: VmId,
    pub forks: Vec<Vm>,
    /// How long the parent stood still. Null if it was not running.
    pub pause_micros: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct StoppedVm {
    #[serde(flatten)]
    pub vm: Vm,
    /// The same as `id`, for Freestyle's clients.
    pub vm_id: VmId,
    /// Whether the guest failed to shut down in time, so that its power was cut.
    pub forced: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SuspendedVm {
    #[serde(flatten)]
    pub vm: Vm,
    /// The same as `vmInstanceId`, for Freestyle's clients.
    pub snapshot_layer_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DeletedVm {
    pub id: VmId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct VmLogs {
    /// The serial console. Bytes that are not UTF-8 are replaced.
    pub console: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct VmList {
    /// Oldest first.
    pub vms: Vec<Vm>,
    #[serde(flatten)]
    pub counts: VmCounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct VmCounts {
    /// The VMs that are listed.
    pub total_count: u64,
    pub running_count: u64,
    pub suspended_count: u64,
    pub stopped_count: u64,
    /// VMs that a create or a fork is still making. They are listed as running, and a request
    /// to one waits until it is.
    pub starting_count: u64,
}
