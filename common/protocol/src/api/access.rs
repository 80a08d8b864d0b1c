//! Identities, what they are granted, and their tokens.

use serde::{Deserialize, Serialize};

use super::VmId;

/// Whoever holds one of its tokens may do what it is granted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Identity {
    pub id: String,
    /// It was made for one token, and goes with that.
    pub managed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct IdentityList {
    /// Oldest first.
    pub identities: Vec<Identity>,
    pub offset: u32,
    pub total: u32,
}

/// An identity's right to run commands, open terminals and use files in one VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub id: String,
    pub identity_id: String,
    pub vm_id: VmId,
    /// Null allows every user, root too.
    pub allowed_users: Option<Vec<String>>,
    /// RFC 3339, in UTC.
    pub granted_at: String,
    /// Always `operator`.
    pub granted_by: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct GrantList {
    /// Oldest first.
    pub permissions: Vec<Grant>,
    pub offset: u32,
    pub total: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetGrant {
    /// Each is `USER[:GROUP]`, as a request must spell it. Default: every user, root too.
    pub allowed_users: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AddToken {
    /// Default: it lasts until it is revoked.
    #[cfg_attr(feature = "openapi", schema(minimum = 1, maximum = 315360000))]
    pub expires_in_seconds: Option<u64>,
}

/// A token with an identity of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateToken {
    /// Ids or names.
    #[cfg_attr(feature = "openapi", schema(min_items = 1, max_items = 1000))]
    pub vms: Vec<String>,
    /// Each is `USER[:GROUP]`, as a request must spell it. Default: every user, root too.
    pub users: Option<Vec<String>>,
    /// Default: it lasts until it is revoked.
    #[cfg_attr(feature = "openapi", schema(minimum = 1, maximum = 315360000))]
    pub expires_in_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub id: String,
    pub identity_id: String,
    /// RFC 3339, in UTC.
    pub created_at: String,
    pub expires_at: Option<String>,
    /// Those of its identity.
    pub grants: Vec<Grant>,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct NewToken {
    /// The secret. The daemon keeps only its hash, and cannot show it again.
    pub token: String,
    #[serde(flatten)]
    pub details: Token,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TokenList {
    /// Those that have not expired, oldest first.
    pub tokens: Vec<Token>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct PageTicket {
    /// Stands for the API key for 10 minutes.
    pub ticket: String,
}
