//! The HTTP API: its routes, and the OpenAPI description that is made from them.

pub(crate) mod auth;
mod bucket;
mod budgets;
mod create;
mod description;
mod durable;
mod events;
mod export;
pub mod extract;
mod freestyle;
mod history;
pub(crate) mod idempotency;
mod identities;
mod images;
mod metrics;
mod network;
mod origin;
pub mod page;
mod secrets;
mod signals;
mod snapshots;
mod ssh_keys;
mod system;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;
mod tokens;
mod usage;
mod vms;
mod webhooks;

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, Uri};
use axum::{Router, middleware};
use ramet_protocol::api::Code;
use utoipa_axum::router::OpenApiRouter;

use crate::error::Error;
use crate::{Daemon, agent};
pub(crate) use auth::{Door, Rights};
pub(crate) use create::is_freestyle;

pub type Routes = OpenApiRouter<Arc<Daemon>>;

/// How long a stream is silent at most, so that no proxy ends it and a client that died is noticed.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(15);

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
        .merge(agent::routes());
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
        .merge(agent::routes_with_queries())
}

/// The API, with no check of who calls.
pub fn router(daemon: Arc<Daemon>) -> Router {
    let keys = Arc::new(idempotency::Keys::new(daemon.clone()));
    Router::from(routes())
        .route_layer(middleware::from_fn_with_state(keys, idempotency::once))
        .route_layer(middleware::from_fn(metrics::name_route))
        .fallback(|uri: Uri| async move {
            Error::new(Code::NotFound, format!("there is no route {}; /openapi.json lists them", uri.path()))
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            Error::new(Code::MethodNotAllowed, format!("{} does not take {method}", uri.path()))
        })
        .with_state(daemon)
}

/// All that a listener serves: the API behind its guard, beside what authenticates for itself.
pub(crate) fn doors(api: Router, daemon: Arc<Daemon>, door: Door) -> Router {
    let guard = middleware::from_fn_with_state((daemon.clone(), door), auth::guard);
    Router::new()
        .fallback_service(api)
        .layer(guard)
        .layer(middleware::from_fn(freestyle::describe_errors))
        // The layers above do not reach what is merged from here on.
        .merge(page::router(&ramet_protocol::parts::page_dir()))
        .merge(crate::e2b::router(daemon.clone()))
        .layer(middleware::from_fn_with_state(daemon.clone(), origin::check))
        .layer(middleware::from_fn_with_state(daemon, metrics::count))
}
