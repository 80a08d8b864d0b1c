//! The HTTP API: its routes, and the OpenAPI description that is made from them.

mod auth;
mod create;
mod description;
mod events;
pub mod extract;
mod freestyle;
pub(crate) mod idempotency;
mod images;
mod network;
mod secrets;
mod snapshots;
mod system;
#[cfg(test)]
mod tests;
mod vms;

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, Uri};
use axum::{Router, middleware};
use ramet_protocol::api::Code;
use utoipa_axum::router::OpenApiRouter;

use crate::error::Error;
use crate::{Daemon, agent};

pub type Routes = OpenApiRouter<Arc<Daemon>>;

/// How long a stream is silent at most, so that no proxy ends it and a client that died is noticed.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(15);

fn routes() -> Routes {
    let without_queries = vms::routes()
        .merge(create::routes())
        .merge(images::routes())
        .merge(network::routes())
        .merge(secrets::routes())
        .merge(snapshots::routes())
        .merge(system::routes())
        .merge(agent::routes());
    Routes::with_openapi(description::base())
        .merge(without_queries.route_layer(middleware::from_fn(extract::refuse_query)))
        .merge(vms::routes_with_queries())
        .merge(snapshots::routes_with_queries())
        .merge(images::routes_with_queries())
        .merge(events::routes_with_queries())
        .merge(agent::routes_with_queries())
}

/// The API as the Unix socket serves it.
pub fn router(daemon: Arc<Daemon>) -> Router {
    let keys = Arc::new(idempotency::Keys::new(daemon.clone()));
    Router::from(routes())
        .route_layer(middleware::from_fn_with_state(keys, idempotency::once))
        .fallback(|uri: Uri| async move {
            Error::new(Code::NotFound, format!("there is no route {}; /openapi.json lists them", uri.path()))
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            Error::new(Code::MethodNotAllowed, format!("{} does not take {method}", uri.path()))
        })
        .layer(middleware::from_fn(freestyle::describe_errors))
        .with_state(daemon)
}

/// The API as the TCP port serves it.
pub fn with_key(router: Router, daemon: Arc<Daemon>) -> Router {
    router.layer(middleware::from_fn_with_state(daemon, auth::require_key))
}
