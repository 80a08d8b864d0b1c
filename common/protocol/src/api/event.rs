//! What has happened to VMs and snapshots.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{SnapshotId, VmId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Event {
    /// Each event's is higher than the one before.
    pub id: u64,
    /// RFC 3339, in UTC.
    pub time: String,
    pub kind: EventKind,
    /// The id of a VM or a snapshot.
    pub subject: String,
    /// Why, in one line.
    pub message: Option<String>,
    /// Who asked: `operator`, the id of an identity, `guest`, or `ramet` for what nobody asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(flatten)]
    pub details: EventDetails,
}

/// What only some kinds of event have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct EventDetails {
    /// The snapshot or checkpoint that the event made or used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<SnapshotId>,
    /// A checkpoint's label, or the name of a signal or a budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// Of the work that the guest reports on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent: Option<u8>,
    /// What the guest has spent, as a decimal number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub amount: Option<crate::amount::Money>,
    /// Only in a history: whether that snapshot or checkpoint is still there to be forked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_exists: Option<bool>,
    /// Of `forked`: the new VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork_id: Option<VmId>,
    /// Of a fork's `created`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<VmId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command_id: Option<String>,
    /// The start of its text, with `***` for each value of the VM's secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The guest's user that runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<CommandMode>,
    /// A command that was lost has none, and the message says why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timed_out: Option<bool>,
}

/// How a command was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum CommandMode {
    Background,
    Terminal,
    /// As by SSH: it ends with its connection.
    Session,
    /// A client waits for it. Also stands for any mode of a later release.
    #[serde(other)]
    Exec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum EventKind {
    Created,
    Started,
    Suspended,
    Stopped,
    Killed,
    Crashed,
    RolledBack,
    Deleted,
    Evicted,
    Recreated,
    /// A fork was made of it.
    Forked,
    /// A snapshot was taken of it.
    Snapshotted,
    /// The VM was handed to its bucket, or taken over from it by this daemon or another.
    Moved,
    CommandStarted,
    CommandExited,
    Checkpointed,
    /// An automatic checkpoint could not be taken.
    CheckpointFailed,
    /// After a crash, the VM runs again from its last checkpoint.
    Recovered,
    Progress,
    /// The guest waits for a signal.
    Waiting,
    Signaled,
    /// A budget is used up, and the grace period has begun.
    BudgetReached,
    /// The guest has reported a cost.
    Spent,
    /// The host's disk is full, and a write of the guest's waits.
    DiskFull,
    /// The guest's writes go on again.
    DiskFreed,
    /// Of its settings or sizes. Also stands for any kind of a later release.
    #[serde(other)]
    Changed,
}

impl EventKind {
    /// Whether a list or stream of events leaves it out, unless it is asked for all.
    pub fn is_detail(self) -> bool {
        matches!(self, Self::Forked | Self::Snapshotted | Self::CommandStarted | Self::CommandExited)
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct EventList {
    /// Oldest first.
    pub events: Vec<Event>,
    /// Give this as `after` to read on.
    pub last_id: u64,
    /// Whether there are later events already.
    pub has_more: bool,
    /// Some of the events that follow `after` are no longer kept.
    pub missed: bool,
}

/// A page of one VM's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct History {
    pub vm_id: VmId,
    pub events: Vec<Event>,
    /// Give this as `after` to read on, or as `before` where the newest come first.
    pub last_id: u64,
    pub has_more: bool,
}
