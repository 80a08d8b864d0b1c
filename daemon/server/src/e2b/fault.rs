//! Errors, with the statuses and codes from which the packages choose their exceptions.

use std::fmt::Display;

use axum::Json;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use ramet_base::error::{Error, one_line};
use ramet_protocol::api::Code;
use serde_json::{Value, json};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Fault {
    pub status: StatusCode,
    message: String,
}

impl Fault {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: one_line(&message.to_string()) }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn unsupported(option: &str) -> Self {
        Self::invalid(format!("the option {option:?} is not supported here; leave it out"))
    }

    pub fn no_route(method: &Method, uri: &Uri) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("Ramet does not support {method} {:.200}", uri.path()))
    }

    /// The Python package tells this from a network's failure by the words "was not found".
    pub fn not_running(why: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format!("a running sandbox was not found: {why}"))
    }

    /// As the Connect protocol has it.
    pub fn for_rpc(&self) -> Value {
        let code = match self.status.as_u16() {
            400 | 413 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            409 => "already_exists",
            415 | 501 => "unimplemented",
            429 => "resource_exhausted",
            502 | 503 => "unavailable",
            504 => "deadline_exceeded",
            _ => "internal",
        };
        json!({ "code": code, "message": self.message })
    }
}

impl From<Error> for Fault {
    fn from(Error { code, message }: Error) -> Self {
        let status = match code {
            Code::VmGone => return Self::not_running(message),
            Code::Evicted => StatusCode::NOT_FOUND,
            // A guest's full disk comes as `GuestFailed`, so only the message tells it apart.
            Code::GuestFailed if message.ends_with(&format!("(os error {})", libc::ENOSPC)) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ => StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        };
        Self::new(status, message)
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "code": self.status.as_u16(), "message": self.message }))).into_response()
    }
}
