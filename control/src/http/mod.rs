//! The HTTP API: its routes, and the OpenAPI description that is made from them.

mod auth;
pub mod extract;

use std::sync::Arc;

use axum::http::{Method, Uri};
use axum::routing::get;
use axum::{Json, Router, middleware};
use ramet_protocol::api::Code;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;

use crate::Daemon;
use crate::error::Error;

pub type Routes = OpenApiRouter<Arc<Daemon>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Ramet", description = "Linux VMs that sleep on disk, wake fast and fork."),
    security(("apiKey" = []))
)]
struct Description;

fn routes() -> Routes {
    Routes::with_openapi(Description::openapi())
}

/// The API as the Unix socket serves it.
pub fn router(daemon: Arc<Daemon>) -> Router {
    let (router, mut description) = routes().split_for_parts();
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("apiKey", scheme);
    let description = Arc::new(description);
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
