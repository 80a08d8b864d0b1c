//! The bodies of the VM routes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    ChangeCheckpoints, Labels, Life, Name, Persistence, Policy, Port, SnapshotId, Traffic, VmId, nullable,
};
use crate::cpu::CpuBaseline;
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
    #[serde(default)]
    pub cpu_baseline: CpuBaseline,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub image: String,
    /// Given to every command.
    pub env: BTreeMap<String, String>,
    /// The names of the secrets that every command is given.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// Whom a command runs as unless it says. Null for root.
    pub user: Option<String>,
    /// Where a command runs unless it says. Null for its user's home.
    pub workdir: Option<String>,
    #[serde(flatten)]
    pub life: Life,
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, String>))]
    pub labels: Labels,
    /// Whether it is rebuilt on its next use after it is deleted or evicted.
    #[serde(default)]
    pub recreate: bool,
    /// When it will be woken if it is then suspended. RFC 3339, in UTC.
    pub wake_at: Option<String>,
    #[serde(default)]
    pub network: Policy,
    #[serde(default)]
    pub traffic: Traffic,
    /// Null if it has none.
    pub budget: Option<super::Budget>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// The VM that this one is a fork of. It may have been deleted since.
    pub parent_id: Option<VmId>,
    /// The snapshot that this VM was created from or last rolled back to.
    pub snapshot_id: Option<SnapshotId>,
    /// The name of the VM's folder in the data directory. A rollback gives it a new one.
    pub vm_instance_id: String,
    /// The guest's latest report.
    pub progress: Option<super::VmProgress>,
    /// The names of the signals that the guest waits for.
    #[serde(default)]
    pub waiting_for: Vec<String>,
    /// Only in the reply that took it over from a bucket: from whom, and what was dropped on the way in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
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
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub reason: ExitReason,
    /// What is known of a crash, or why Ramet suspended the VM.
    pub message: Option<String>,
}

/// How a VM's process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExitReason {
    Suspended,
    Stopped,
    Killed,
    Crashed,
    /// Only a wait for a VM ends with this.
    Deleted,
}

impl ExitReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Suspended => "suspended",
            Self::Stopped => "stopped",
            Self::Killed => "killed",
            Self::Crashed => "crashed",
            Self::Deleted => "deleted",
        }
    }
}

impl std::fmt::Display for ExitReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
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
    /// The VM's idle timeout from now on. Null for never.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>, minimum = 1))]
    pub idle_timeout_seconds: Option<Option<u64>>,
    pub activity_threshold_bytes: Option<u64>,
    /// Reply only once the guest has finished starting up.
    pub wait_for_ready_signal: bool,
    /// Default 120.
    pub ready_signal_timeout_seconds: Option<u64>,
}

/// What it does not name stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ChangeVm {
    /// Null for never.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>, minimum = 1))]
    pub idle_timeout_seconds: Option<Option<u64>>,
    pub activity_threshold_bytes: Option<u64>,
    pub persistence: Option<Persistence>,
    #[serde(skip_serializing_if = "ChangeCheckpoints::is_empty")]
    pub checkpoints: ChangeCheckpoints,
    /// Labels to add or replace.
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, String>))]
    pub labels: Labels,
    pub remove_labels: Vec<String>,
    /// When to wake it: a time in RFC 3339, `+` and a duration such as `+30m`, or `never`.
    pub wake_at: Option<String>,
}

/// A disk can only grow. Memory and vCPUs change only while the VM is stopped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ResizeVm {
    pub cpus: Option<u32>,
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SizeSchema>))]
    pub memory: Option<Size>,
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SizeSchema>))]
    pub disk: Option<Size>,
    /// Freestyle's name for `cpus`.
    pub vcpu_count: Option<u32>,
    /// Freestyle's name for `memory`, in GiB.
    pub mem_size_gb: Option<f64>,
    /// Freestyle's name for `disk`, in GiB.
    pub rootfs_size_gb: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct AwaitVm {
    /// Default: no limit.
    pub timeout_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ExitedVm {
    pub id: VmId,
    /// `stopped`, `killed`, `crashed` or `deleted`.
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub exit_status: ExitReason,
    /// What is known of a crash.
    pub message: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ForkVm {
    /// Default 1. All are made, or none.
    pub count: Option<u32>,
    /// One of the VM's checkpoints or snapshots, to fork in place of its present state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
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
    /// Whether the VM was ephemeral, and so is gone.
    #[serde(default)]
    pub deleted: bool,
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
    /// The `cursor` of the next page. Null on the last.
    #[serde(rename = "nextCursor")]
    pub next_cursor: Option<String>,
    /// Of all VMs, whatever the filter.
    #[serde(flatten)]
    pub counts: VmCounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct VmCounts {
    pub total_count: u64,
    pub running_count: u64,
    pub suspended_count: u64,
    pub stopped_count: u64,
    /// VMs that a create or a fork is still making. They are listed as running, and a request
    /// to one waits until it is.
    pub starting_count: u64,
}
