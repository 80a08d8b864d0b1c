//! What a guest says of its work, and the signals that it waits for.

use serde::{Deserialize, Serialize};

use super::{VmId, VmState};

/// What `ramet-guest progress` reported.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct VmProgress {
    pub percent: Option<u8>,
    pub message: Option<String>,
    /// When the daemon heard it. RFC 3339, in UTC.
    pub time: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct SignalVm {
    /// 1 to 64 letters, digits and `._-:`, with no `-` first.
    pub name: String,
    /// What `ramet-guest wait` prints. At most 64 KiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SignaledVm {
    pub vm_id: VmId,
    pub name: String,
    pub state: VmState,
    /// Whether the guest was waiting for this name. If not, the signal is kept for its next wait.
    pub awaited: bool,
    /// Why the VM could not be woken. The signal is kept all the same.
    pub wake_error: Option<String>,
}
