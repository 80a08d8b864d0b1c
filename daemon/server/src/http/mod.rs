//! The HTTP API: its routes, and the OpenAPI description that is made from them.

pub mod auth;
mod bucket;
mod budgets;
mod create;
mod description;
mod durable;
mod events;
mod export;
pub mod extract;
mod guest;
mod history;
mod idempotency;
mod identities;
mod images;
mod metrics;
mod network;
pub mod origin;
pub mod page;
pub mod replies;
mod secrets;
mod signals;
mod snapshots;
mod ssh_keys;
mod system;
pub mod tcp;
#[cfg(test)]
mod tests;
mod tokens;
pub mod updates;
mod usage;
mod user;
mod vms;
mod webhooks;

use std::sync::Arc;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, Uri};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Router, middleware};
use ramet_base::error::Error;
use ramet_protocol::api::Code;
use tracing::{Instrument, debug_span};

use crate::state::{Routes, Server};

fn routes() -> Routes {
    let without_queries = vms::routes()
        .merge(budgets::routes())
        .merge(bucket::routes())
        .merge(create::routes())
        .merge(durable::routes())
        .merge(export::routes())
        .merge(identities::routes())
        .merge(images::routes())
        .merge(network::routes())
        .merge(secrets::routes())
        .merge(signals::routes())
        .merge(snapshots::routes())
        .merge(ssh_keys::routes())
        .merge(system::routes())
        .merge(tokens::routes())
        .merge(webhooks::routes())
        .merge(metrics::routes())
        .merge(guest::routes());
    Routes::with_openapi(description::base())
        .merge(without_queries.route_layer(middleware::from_fn(extract::refuse_query)))
        .merge(vms::routes_with_queries())
        .merge(snapshots::routes_with_queries())
        .merge(identities::routes_with_queries())
        .merge(images::routes_with_queries())
        .merge(export::routes_with_queries())
        .merge(events::routes_with_queries())
        .merge(history::routes_with_queries())
        .merge(usage::routes_with_queries())
        .merge(guest::routes_with_queries())
}

/// The API, with no check of who calls.
pub fn router(server: Arc<Server>) -> Router {
    Router::from(routes())
        .route_layer(middleware::from_fn_with_state(server.replies.clone(), idempotency::once))
        .route_layer(middleware::from_fn(name_route))
        .fallback(|uri: Uri| async move {
            Error::new(Code::NotFound, format!("there is no route {}; /openapi.json lists them", uri.path()))
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            Error::new(Code::MethodNotAllowed, format!("{} does not take {method}", uri.path()))
        })
        .with_state(server)
}

/// Only this router knows which of its routes a request has. This tells the log, and the layers outside.
async fn name_route(route: MatchedPath, request: Request, next: Next) -> Response {
    let span = debug_span!("route", route = route.as_str());
    let mut reply = next.run(request).instrument(span).await;
    reply.extensions_mut().insert(route);
    reply
}
