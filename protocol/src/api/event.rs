//! What has happened to VMs and snapshots.

use std::fmt;

use serde::{Deserialize, Serialize};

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
