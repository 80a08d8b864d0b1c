//! Which web pages may use the API. A browser names the page in `Origin`, on a WebSocket too, where
//! CORS alone would stop nothing.

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, VARY,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ramet_base::error::{Error, Result};
use ramet_protocol::api::Code;

use crate::state::Shared;

pub async fn check(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let Some(origin) = headers.get(ORIGIN).cloned() else { return Ok(next.run(request).await) };
    let page = origin.to_str().unwrap_or_default();
    if is_own(page, headers) {
        return Ok(next.run(request).await);
    }
    if !server.config.cors_origins.iter().any(|allowed| allowed == page) {
        let message = format!("a page from {page:?} may not use the API; `corsOrigins` lists those that may");
        return Err(Error::new(Code::Forbidden, message));
    }
    let is_preflight =
        request.method() == Method::OPTIONS && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let mut reply = if is_preflight { preflight(headers) } else { next.run(request).await };
    let headers = reply.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(VARY, HeaderValue::from_static("Origin"));
    Ok(reply)
}

/// Either scheme, since a proxy may end the TLS. A guest's page differs at least in its port.
fn is_own(origin: &str, headers: &HeaderMap) -> bool {
    let host = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    host.zip(headers.get(HOST))
        .is_some_and(|(page, own)| page.as_bytes().eq_ignore_ascii_case(own.as_bytes()))
}

fn preflight(request: &HeaderMap) -> Response {
    let fixed =
        [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, PATCH, DELETE"), (ACCESS_CONTROL_MAX_AGE, "600")];
    let asked = request.get(ACCESS_CONTROL_REQUEST_HEADERS);
    (StatusCode::NO_CONTENT, fixed, asked.map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]), ())
        .into_response()
}
