//! The public keys that the SSH gateway lets in.

use serde::{Deserialize, Serialize};

use super::Grant;

/// With neither `identityId` nor `vms`, the key is the operator's, and opens every VM as any user.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AddSshKey {
    /// The line of an OpenSSH `.pub` file: Ed25519, ECDSA, or RSA of at least 2048 bits.
    pub public_key: String,
    /// The key opens what this identity is granted.
    pub identity_id: Option<String>,
    /// Ids or names. The key gets an identity of its own, with these.
    #[cfg_attr(feature = "openapi", schema(min_items = 1, max_items = 1000))]
    pub vms: Option<Vec<String>>,
    /// With `vms`. Default: every user, root too.
    pub users: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SshKey {
    pub id: String,
    /// With its comment.
    pub public_key: String,
    /// As `ssh-keygen -l` prints it.
    pub fingerprint: String,
    /// Null for the operator's.
    pub identity_id: Option<String>,
    /// Those of its identity. Null for the operator's, which needs none.
    pub grants: Option<Vec<Grant>>,
    /// RFC 3339, in UTC.
    pub created_at: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SshKeyList {
    /// Oldest first.
    pub keys: Vec<SshKey>,
}
