//! The bearer key that the TCP port needs.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ramet_protocol::api::Code;
use subtle::ConstantTimeEq;

use crate::Daemon;
use crate::error::Error;

pub async fn require_key(State(daemon): State<Arc<Daemon>>, request: Request, next: Next) -> Response {
    let key = daemon.access.api_key.as_bytes();
    let is_right = bearer(&request).is_some_and(|given| given.as_bytes().ct_eq(key).into());
    if is_right || request.uri().path() == "/healthz" {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; send `Authorization: Bearer KEY`, with the key that \
                   `ramet status --json` prints on the daemon's host";
    ([(WWW_AUTHENTICATE, "Bearer")], Error::new(Code::Unauthorized, message)).into_response()
}

fn bearer(request: &Request) -> Option<&str> {
    let (scheme, key) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
}
