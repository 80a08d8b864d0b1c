//! What VMs and snapshots take of the host.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Of a VM or a snapshot.
    pub id: String,
    /// What its layers take on disk.
    pub stored_bytes: u64,
    /// The part of that which nothing else uses, and which deleting it frees.
    pub unique_bytes: u64,
    /// The host's memory that a running VM has mapped, with each shared page divided among those
    /// that map it. Null for anything else.
    pub resident_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct UsageList {
    /// In the order asked, without those that do not exist.
    pub usage: Vec<Usage>,
}
