//! E2B's API, for its `e2b` packages. A sandbox is a VM with a timeout.
//!
//! The packages talk to two servers: the control API in [`api`], and a daemon in each sandbox, envd.
//! Here [`envd`] stands in for all of those, and reaches each guest through its agent.

mod api;
mod envd;
mod fault;
mod sandbox;
#[cfg(test)]
mod tests;
mod timeouts;
mod token;
mod unread;

use std::sync::Arc;

use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use axum::{Router, middleware};

use crate::Daemon;
pub use sandbox::note_suspend;
pub use timeouts::enforce_timeouts;
pub use token::{TRAFFIC_TOKEN_HEADER, Tokens};

/// The packages refuse by themselves what later versions add: metadata of files, entries in the
/// events of a watch, and watches of network mounts.
const ENVD_VERSION: &str = "0.5.7";
/// Whom a sandbox acts as, unless its template or the request names another.
const DEFAULT_USER: &str = "user";

/// Every route does its own authentication, on the Unix socket too.
pub fn router(daemon: Arc<Daemon>) -> Router {
    api::routes(&daemon)
        .merge(envd::routes())
        .route_layer(middleware::from_fn(unread::discard))
        .route_layer(middleware::map_response(close_after_refusal))
        .with_state(daemon)
}

async fn close_after_refusal(mut reply: Response) -> Response {
    if reply.status() == StatusCode::UNAUTHORIZED {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}
