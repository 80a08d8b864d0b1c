//! Folders of VMs and snapshots that have no record, and bringing them back.

use serde::{Deserialize, Serialize};

use super::Name;

/// A folder in `vms/` or `snapshots/` that the database does not know. It is never removed unasked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Unrecorded {
    /// It starts with the id that the VM or snapshot had.
    pub folder: String,
    pub name: Option<Name>,
    /// Why it is not brought back, if that is known.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Recover {
    /// Only these, even if they were deleted. By default, all that were not.
    pub folders: Vec<String>,
    /// Remove the named folders for good, and end their processes.
    pub discard: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    pub recovered: Vec<Recovered>,
    /// The folders that still have no record.
    pub unrecorded: Vec<Unrecorded>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Recovered {
    /// Of the VM or the snapshot.
    pub id: String,
    pub name: Option<Name>,
    /// What it has lost.
    pub notices: Vec<String>,
}
