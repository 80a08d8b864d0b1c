use std::fmt::{self, Display};
use std::io::ErrorKind;

use ramet_protocol::vmm::{Failure, FailureCode};
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// An error in the form that a client of the socket gets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Error(pub Failure);

impl Error {
    pub(crate) fn new(code: FailureCode, message: impl Display) -> Self {
        Self(Failure { code, message: message.to_string() })
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(FailureCode::BadRequest, message)
    }

    pub(crate) fn wrong_state(message: impl Display) -> Self {
        Self::new(FailureCode::WrongState, message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(FailureCode::Internal, message)
    }

    /// Puts what was being done before the cause.
    pub(crate) fn during(self, action: impl Display) -> Self {
        Self::new(self.0.code, format_args!("cannot {action}: {self}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<ramet_snapshot::Error> for Error {
    fn from(error: ramet_snapshot::Error) -> Self {
        use ErrorKind::{
            AddrInUse, AlreadyExists, InvalidFilename, InvalidInput, NotADirectory, NotFound,
            PermissionDenied,
        };
        let code = match &error {
            _ if error.is_no_space() => FailureCode::NoSpace,
            ramet_snapshot::Error::Io { cause, .. } => match cause.kind() {
                AddrInUse | AlreadyExists | InvalidFilename | NotADirectory | NotFound | PermissionDenied => {
                    FailureCode::BadRequest
                }
                InvalidInput if cause.raw_os_error().is_none() => FailureCode::BadRequest,
                _ => FailureCode::Internal,
            },
            _ => FailureCode::BadRequest,
        };
        Self::new(code, error)
    }
}

impl From<ramet_devices::Error> for Error {
    fn from(error: ramet_devices::Error) -> Self {
        match error {
            ramet_devices::Error::BadState { .. } => Self::bad_request(error),
            _ => Self::internal(error),
        }
    }
}
