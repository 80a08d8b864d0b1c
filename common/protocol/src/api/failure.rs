//! The API's errors.

use serde::{Deserialize, Serialize};

/// The body of every error.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    /// One line: what failed, on what, and what to do.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    BadRequest,
    UnsupportedOption,
    Unauthorized,
    Forbidden,
    NotFound,
    VmNotFound,
    SnapshotNotFound,
    /// The VM or snapshot was removed to keep within the storage budget.
    Evicted,
    MethodNotAllowed,
    NameTaken,
    PortInUse,
    WrongState,
    /// The VM was suspended, rolled back or ended during the request.
    VmGone,
    TooLarge,
    /// Stored data is cut, changed or not Ramet's.
    Damaged,
    /// The guest did not come up, or did not answer.
    GuestFailed,
    /// An image or a repository could not be fetched.
    FetchFailed,
    /// A bucket does not answer, or refuses.
    BucketFailed,
    /// A step of a spec failed.
    BuildFailed,
    /// The `Idempotency-Key` belongs to another request, or what came of that request is not known.
    KeyConflict,
    /// A budget of the VM is used up, or has too little left for this.
    BudgetExceeded,
    /// The host has too little memory for another running VM.
    NoMemory,
    ShuttingDown,
    NoSpace,
    /// The VM's process has stopped making progress. It is left as it is.
    VmmStalled,
    /// Also stands for any code of a later release.
    #[serde(other)]
    Internal,
}

impl Code {
    pub fn http_status(self) -> u16 {
        match self {
            Self::BadRequest | Self::UnsupportedOption => 400,
            Self::Unauthorized => 401,
            Self::BudgetExceeded => 402,
            Self::Forbidden => 403,
            Self::NotFound | Self::VmNotFound | Self::SnapshotNotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::NameTaken | Self::PortInUse | Self::WrongState | Self::VmGone | Self::KeyConflict => 409,
            Self::Evicted => 410,
            Self::TooLarge => 413,
            Self::Damaged | Self::GuestFailed | Self::FetchFailed | Self::BuildFailed => 422,
            Self::BucketFailed => 424,
            Self::NoMemory => 429,
            Self::Internal => 500,
            Self::ShuttingDown => 503,
            Self::VmmStalled => 504,
            Self::NoSpace => 507,
        }
    }
}
