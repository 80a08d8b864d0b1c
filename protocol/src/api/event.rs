//! What has happened to VMs and snapshots.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::SnapshotId;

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
    /// Of its settings or sizes. Also stands for any kind of a later release.
    #[serde(other)]
    Changed,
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
