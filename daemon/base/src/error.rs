//! The daemon's one error type. Rust's orphan rule puts every conversion into it here.

use std::fmt::Display;
use std::io;

use ramet_protocol::api::Code;
use ramet_protocol::limits::MAX_ERROR_CHARS;
use ramet_protocol::text::escape;
use ramet_protocol::vmm::{self, FailureCode};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(Code::BadRequest, message)
    }

    /// For stored or received data that cannot be used.
    pub fn damaged(message: impl Display) -> Self {
        Self::new(Code::Damaged, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(Code::Internal, message)
    }
}

pub trait Context<T> {
    /// Puts what was being done before the cause, and keeps the cause's code.
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let Error { code, message } = error.into();
            Error { code, message: format!("{what}: {message}") }
        })
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::new(Code::NoSpace, error),
            _ => Self::internal(error),
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
        Self::new(if full { Code::NoSpace } else { Code::Internal }, format!("database: {error}"))
    }
}

impl From<ramet_protocol::parts::Missing> for Error {
    fn from(error: ramet_protocol::parts::Missing) -> Self {
        Self::internal(error)
    }
}

impl From<ramet_snapshot::Error> for Error {
    fn from(error: ramet_snapshot::Error) -> Self {
        match error {
            _ if error.is_no_space() => Self::new(Code::NoSpace, error),
            ramet_snapshot::Error::Io { .. } => Self::internal(error),
            _ => Self::damaged(error),
        }
    }
}

impl From<vmm::client::Error> for Error {
    fn from(error: vmm::client::Error) -> Self {
        let vmm::client::Error::Refused(failure) = &error else { return Self::internal(error) };
        let code = match failure.code {
            FailureCode::BadRequest => Code::BadRequest,
            FailureCode::WrongState => Code::WrongState,
            FailureCode::NoSpace => Code::NoSpace,
            FailureCode::NotFound | FailureCode::Internal => Code::Internal,
        };
        Self::new(code, error)
    }
}

impl From<ramet_bucket::Error> for Error {
    fn from(error: ramet_bucket::Error) -> Self {
        use ramet_bucket::Error::*;
        match error {
            Unavailable(why) => Self::new(Code::BucketFailed, why),
            Damaged(why) => Self::damaged(why),
            Misused(why) => Self::bad_request(why),
            Local(error) => error.into(),
            Receiver(error) => error.downcast().map_or_else(Self::internal, |ours| *ours),
        }
    }
}

impl From<ramet_spec::Error> for Error {
    fn from(error: ramet_spec::Error) -> Self {
        Self::new(error.code, error.message)
    }
}

/// A message may quote a client or a guest at any length, and must stay one line that is safe on a
/// terminal. Its cause is at one end or the other.
pub fn one_line(message: &str) -> String {
    escape(&shorten(message).replace(char::is_control, " "))
}

pub(crate) fn shorten(message: &str) -> String {
    let half = MAX_ERROR_CHARS / 2;
    let start = message.char_indices().nth(half).map_or(message.len(), |(at, _)| at);
    let end = message.char_indices().nth_back(half).map_or(0, |(at, _)| at);
    if start < end { format!("{} ... {}", &message[..start], &message[end..]) } else { message.to_owned() }
}

#[cfg(feature = "http")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        use axum::http::StatusCode;

        let status =
            StatusCode::from_u16(self.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let failure = ramet_protocol::api::Failure { code: self.code, message: one_line(&self.message) };
        (status, axum::Json(failure)).into_response()
    }
}
