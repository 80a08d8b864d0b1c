//! The gateway's own answers.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use ramet_base::error::one_line;

/// Plain text, since the message may quote a client or a guest.
pub fn page(status: StatusCode, message: impl Display) -> Response {
    let message = one_line(&message.to_string());
    let headers = [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    // With this, a browser asks its user for a token.
    let challenge =
        (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, r#"Basic realm="Ramet""#)]);
    (status, headers, challenge, format!("{status}\n\nramet: {message}\n")).into_response()
}
