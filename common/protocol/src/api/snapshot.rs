//! The bodies of the snapshot routes.

use serde::{Deserialize, Serialize};

use super::{Checkpoint, Labels, Name, Persistence, SnapshotId, VmId};
use crate::cpu::CpuBaseline;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct SnapshotVm {
    pub name: Option<Name>,
    /// Sticky or persistent. Default: its VM's, or sticky if that is ephemeral.
    pub persistence: Option<Persistence>,
    /// On top of its VM's.
    #[cfg_attr(feature = "openapi", schema(value_type = std::collections::BTreeMap<String, String>))]
    pub labels: Labels,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub id: SnapshotId,
    /// The same as `id`, for Freestyle's clients.
    pub snapshot_id: SnapshotId,
    pub name: Option<Name>,
    /// It may have been deleted since.
    pub source_vm_id: VmId,
    /// False for a snapshot of a stopped VM, which boots instead of resuming.
    pub has_memory: bool,
    pub cpus: u32,
    #[serde(default)]
    pub cpu_baseline: CpuBaseline,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub image: String,
    #[serde(default)]
    pub persistence: Persistence,
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(value_type = std::collections::BTreeMap<String, String>))]
    pub labels: Labels,
    /// Whether it is a cached layer of a spec.
    #[serde(default)]
    pub is_layer: bool,
    /// Whether it is rebuilt on its next use after it is deleted or evicted.
    #[serde(default)]
    pub recreate: bool,
    /// Set if it is a checkpoint, which goes by its VM's rules and with its VM.
    pub checkpoint: Option<Checkpoint>,
    /// RFC 3339, in UTC.
    pub created_at: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ImportedSnapshot {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// What was dropped from its settings, or that it was here already. Each is one line.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SnapshotDetails {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// The layers and their sizes, as the snapshot format describes them.
    #[cfg_attr(feature = "openapi", schema(value_type = Object))]
    pub storage: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotList {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// The `cursor` of the next page. Null on the last.
    pub next_cursor: Option<String>,
    /// Of all snapshots but cached layers and checkpoints, whatever the filter.
    pub total_count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DeletedSnapshot {
    pub id: SnapshotId,
    /// The same as `id`, spelled as Freestyle's clients read it.
    pub snapshot_id: SnapshotId,
}
