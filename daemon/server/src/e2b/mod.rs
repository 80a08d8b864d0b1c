//! E2B's API, for its `e2b` packages. A sandbox is a VM with a timeout.
//!
//! The packages talk to two servers: the control API in [`api`], and a daemon in each sandbox, envd.
//! Here [`envd`] stands in for all of those, and reaches each guest through its agent.

mod api;
mod envd;
mod fault;
pub mod sandbox;
#[cfg(test)]
mod tests;
pub mod timeouts;
pub mod token;
mod unread;

use std::sync::Arc;

use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use axum::{Router, middleware};

use crate::state::Server;

/// Every route does its own authentication, on the Unix socket too.
pub fn router(server: Arc<Server>) -> Router {
    api::routes(&server)
        .merge(envd::routes())
        .route_layer(middleware::from_fn(unread::discard))
        .route_layer(middleware::map_response(close_after_refusal))
        .with_state(server)
}

async fn close_after_refusal(mut reply: Response) -> Response {
    if reply.status() == StatusCode::UNAUTHORIZED {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}
