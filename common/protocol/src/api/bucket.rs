//! The bodies of the routes that use a bucket.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Name, Snapshot, SnapshotId, VmId};

/// What is left out comes from the daemon's configuration or environment.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct BucketAccess {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    pub session_token: Option<String>,
    /// What encrypts the objects: at least 32 random bytes. Empty for none, even if the daemon has one.
    pub key: Option<String>,
}

impl BucketAccess {
    /// From the standard `AWS_*` variables.
    pub fn from_env() -> Self {
        let first = |names: &[&str]| {
            names.iter().filter_map(|name| std::env::var(name).ok()).find(|text| !text.is_empty())
        };
        Self {
            endpoint: first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            region: first(&["AWS_REGION", "AWS_DEFAULT_REGION"]),
            access_key_id: first(&["AWS_ACCESS_KEY_ID"]),
            secret_access_key: first(&["AWS_SECRET_ACCESS_KEY"]),
            session_token: first(&["AWS_SESSION_TOKEN"]),
            key: None,
        }
    }

    /// Fills in what this leaves out. The credentials come whole from one or the other.
    pub fn or(self, other: Self) -> Self {
        let has_own = self.access_key_id.is_some() || self.secret_access_key.is_some();
        let credentials = if has_own { self.clone() } else { other.clone() };
        Self {
            endpoint: self.endpoint.or(other.endpoint),
            region: self.region.or(other.region),
            key: self.key.or(other.key),
            ..credentials
        }
    }
}

impl fmt::Debug for BucketAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BucketAccess").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct UseBucket {
    /// The bucket and a prefix in it. Default: the daemon's.
    pub url: Option<String>,
    pub access: BucketAccess,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct PushSnapshot {
    /// The bucket and a prefix in it. Default: the daemon's.
    pub url: Option<String>,
    pub access: BucketAccess,
    /// Send even what the bucket has, which mends objects that were damaged there.
    pub resend: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct PullSnapshot {
    /// What a push gave; a prefix that holds one snapshot; or the id of one in the daemon's bucket.
    pub url: Option<String>,
    pub access: BucketAccess,
    /// Default: the name that it has there, if that is free here.
    pub name: Option<Name>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct PushVm {
    /// Send even what the bucket has, which mends objects that were damaged there.
    pub resend: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct PullVm {
    /// Take it even if its lease cannot be had. It may then run on two hosts for a while.
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeleteFromBucket {
    /// Of a snapshot or a VM.
    pub id: String,
    /// The bucket and a prefix in it. Default: the daemon's.
    pub url: Option<String>,
    #[serde(default)]
    pub access: BucketAccess,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Pushed {
    /// Of the snapshot or the VM.
    pub id: String,
    /// For a snapshot, what a pull takes.
    pub url: String,
    /// As they went over the network.
    pub sent_bytes: u64,
    /// Of data that the bucket had already, before compression.
    pub skipped_bytes: u64,
    pub encrypted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct PulledSnapshot {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    pub received_bytes: u64,
    /// What was dropped or kept on the way in.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BucketContents {
    pub url: String,
    /// Oldest first.
    pub snapshots: Vec<BucketSnapshot>,
    pub vms: Vec<BucketVm>,
    /// Why each entry that is not listed could not be read.
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BucketSnapshot {
    pub id: SnapshotId,
    pub name: Option<Name>,
    pub source_vm_id: VmId,
    pub created_at: String,
    pub url: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BucketVm {
    pub id: VmId,
    pub name: Option<Name>,
    /// The daemon that has its lease, or had it last.
    pub holder: String,
    /// Whether any daemon may take it over.
    pub released: bool,
    /// The time of the state that a take-over would get. Null if there is none yet.
    pub saved_at: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Pruned {
    pub deleted_objects: u64,
    pub deleted_bytes: u64,
    pub kept_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BucketStatus {
    pub url: String,
    /// What this daemon is called in leases.
    pub holder: String,
    pub encrypted: bool,
    pub replicate: bool,
    /// At the last look. Null before the first.
    pub reachable: Option<bool>,
    /// Why it is not reachable, or else why something is still waiting.
    pub error: Option<String>,
    /// The VMs and snapshots that wait to be sent.
    pub pending: u64,
    pub oldest_pending_seconds: u64,
    /// Since the daemon started, to and from any bucket.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}
