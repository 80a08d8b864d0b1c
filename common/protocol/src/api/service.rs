//! A systemd service, and the bodies of the systemd routes.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a service: a table with `name`")]
pub struct Service {
    /// The unit is `NAME.service`.
    pub name: String,
    /// Default `service`.
    pub mode: Option<ServiceMode>,
    /// Shell commands, run in order. Of a long-running service, the last is the one that stays.
    #[serde(default)]
    pub exec: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub workdir: Option<String>,
    /// Units that must have started first, if they start at all.
    #[serde(default)]
    pub after: Vec<String>,
    /// Units that start with this one, and without which it stops.
    #[serde(default)]
    pub requires: Vec<String>,
    /// Units to start when it fails.
    #[serde(default)]
    pub on_failure: Vec<String>,
    /// Default `multi-user.target`.
    #[serde(default)]
    pub wanted_by: Vec<String>,
    /// Whether it starts now and at each boot. Default true.
    pub enable: Option<bool>,
    /// For starting and for stopping. Zero for no limit.
    pub timeout_sec: Option<u32>,
    /// A one-shot that has succeeded never runs again.
    pub delete_after_success: Option<bool>,
    /// Whether a one-shot counts as active once it has ended. Default true.
    pub remain_after_exit: Option<bool>,
    /// It has started only once it says so with `sd_notify`.
    pub ready_signal: Option<bool>,
    /// It has started only once this TCP port accepts connections on loopback.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u16>, minimum = 1))]
    pub ready_port: Option<NonZeroU16>,
    pub watchdog_sec: Option<u32>,
    /// Default: `on-failure` after a second, or `no` for a one-shot.
    pub restart_policy: Option<RestartPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum ServiceMode {
    /// Long-running.
    Service,
    /// Runs to its end.
    Oneshot,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a table with `policy`")]
pub struct RestartPolicy {
    pub policy: Restart,
    pub restart_sec: Option<u32>,
    pub start_limit_burst: Option<u32>,
    pub start_limit_interval_sec: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    No,
    OnFailure,
    OnAbnormal,
    Always,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[serde(expecting = "a table with `services` or `patchedServices`")]
pub struct Systemd {
    /// Freestyle's place for the spec's `services`.
    pub services: Vec<Service>,
    /// Changes of units that exist. What one does not name stays as it is.
    pub patched_services: Vec<Service>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ServiceList {
    pub services: Vec<ServiceStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub name: String,
    pub active_state: String,
    pub sub_state: String,
    pub load_state: String,
    pub description: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AddedService {
    pub success: bool,
    pub message: String,
    pub service_name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DeletedService {
    pub success: bool,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ServiceLogs {
    /// Oldest first.
    pub logs: Vec<ServiceLogEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ServiceLogEntry {
    pub message: String,
    /// RFC 3339, in UTC.
    pub timestamp: String,
    /// Syslog's, from `0` to `7`.
    pub priority: Option<String>,
    pub unit: Option<String>,
}

/// The services to start, stop or restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct ServiceIds {
    pub services: Vec<ServiceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct ServiceId {
    pub id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ServiceResults {
    pub results: Vec<ServiceResult>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ServiceResult {
    pub service_id: String,
    pub success: bool,
    pub message: String,
}
