//! The HTTP API: its routes, and the OpenAPI description that is made from them.

mod auth;
mod description;
pub mod extract;
mod network;
mod snapshots;
mod system;
#[cfg(test)]
mod tests;
mod vms;

use std::sync::Arc;

use axum::http::{Method, Uri};
use axum::routing::get;
use axum::{Json, Router, middleware};
use ramet_protocol::api::Code;
use utoipa_axum::router::OpenApiRouter;

use crate::Daemon;
use crate::error::Error;

pub type Routes = OpenApiRouter<Arc<Daemon>>;

fn routes() -> Routes {
    let without_queries = vms::routes()
        .merge(network::routes())
        .merge(snapshots::routes())
        .merge(system::routes())
        .merge(crate::agent::routes());
    Routes::with_openapi(description::base())
        .merge(without_queries.route_layer(middleware::from_fn(extract::refuse_query)))
}

/// The API as the Unix socket serves it.
pub fn router(daemon: Arc<Daemon>) -> Router {
    let (router, description) = routes().split_for_parts();
    let description = Arc::new(description::complete(description));
    router
        .route("/openapi.json", get(move || async move { Json((*description).clone()) }))
        .fallback(|uri: Uri| async move {
            Error::new(Code::NotFound, format!("there is no route {}; /openapi.json lists them", uri.path()))
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            Error::new(Code::MethodNotAllowed, format!("{} does not take {method}", uri.path()))
        })
        .with_state(daemon)
}

/// The API as the TCP port serves it.
pub fn with_key(router: Router, daemon: Arc<Daemon>) -> Router {
    router.layer(middleware::from_fn_with_state(daemon, auth::require_key))
}
