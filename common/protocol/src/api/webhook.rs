//! The URLs that events are sent to.

use serde::{Deserialize, Serialize};

use super::VmId;

#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateWebhook {
    /// HTTP or HTTPS. A user and password in it are sent as Basic authentication.
    pub url: String,
    /// Kinds of event, such as `crashed`, or types, such as `snapshot.created`. Default: all.
    #[serde(default)]
    pub events: Vec<String>,
    /// Only the events of this VM, by id or name.
    pub vm: Option<String>,
    /// `whsec_` and 24 to 64 bytes in base64. Default: a random one.
    pub secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub id: String,
    /// Without its user, password and query. The daemon's status leaves out its path too.
    pub url: String,
    /// Empty for all.
    pub events: Vec<String>,
    pub vm_id: Option<VmId>,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// Its receiver answered 410. It gets no events until a test succeeds.
    pub disabled: bool,
    /// The events that wait to be delivered.
    pub backlog: u64,
    /// When the oldest of them happened.
    pub oldest_at: Option<String>,
    pub delivered: u64,
    /// The tries that failed.
    pub failures: u64,
    /// The events that were skipped, or did not fit in the backlog.
    pub dropped: u64,
    /// Why the last try failed. Null if it did not.
    pub last_error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct NewWebhook {
    #[serde(flatten)]
    pub webhook: Webhook,
    /// What its receiver checks signatures with. No other reply has it.
    pub secret: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct WebhookList {
    /// Oldest first.
    pub webhooks: Vec<Webhook>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct WebhookTest {
    pub delivered: bool,
    /// Why not.
    pub error: Option<String>,
}
