//! E2B's control API, which only the operator may use.

mod create;
mod describe;
mod extract;
mod life;
mod list;
mod network;
mod snapshots;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{MethodRouter, any, delete, get, post, put};
use ramet_access::Caller;
use ramet_base::actor::Actor;
use ramet_protocol::api::Empty;

use super::fault::{Fault, Result};
use crate::http::extract::Query;
use crate::state::{Server, Shared};

const KEY_HEADER: &str = "X-API-Key";
/// The routes whose GET takes a query.
const LISTS: [&str; 2] = ["/v2/sandboxes", "/snapshots"];
/// The rest of E2B's API.
pub(super) const UNSUPPORTED: [&str; 16] = [
    "/default-templates",
    "/sandboxes",
    "/sandboxes/{id}/{*rest}",
    "/secrets",
    "/secrets/{*rest}",
    "/templates",
    "/templates/tags",
    "/templates/{id}/{*rest}",
    "/unstable/{*rest}",
    "/v2/sandboxes/{id}/{*rest}",
    "/v2/templates",
    "/v2/templates/{*rest}",
    "/v3/templates",
    "/volumecontent/{*rest}",
    "/volumes",
    "/volumes/{*rest}",
];

pub(super) fn supported() -> [(&'static str, MethodRouter<Arc<Server>>); 10] {
    [
        ("/v2/sandboxes", post(create::create).get(list::list)),
        ("/v2/sandboxes/{id}/connect", post(life::connect)),
        ("/sandboxes/{id}", get(describe::get).delete(life::kill)),
        ("/sandboxes/{id}/fork", post(create::fork)),
        ("/sandboxes/{id}/network", put(network::update)),
        ("/sandboxes/{id}/pause", post(life::pause)),
        ("/sandboxes/{id}/snapshots", post(snapshots::take)),
        ("/sandboxes/{id}/timeout", post(life::set_timeout)),
        ("/snapshots", get(snapshots::list)),
        ("/templates/{id}", delete(snapshots::remove)),
    ]
}

pub fn routes(server: &Arc<Server>) -> Router<Arc<Server>> {
    let with_query_check = |route: MethodRouter<_>| route.route_layer(middleware::from_fn(refuse_query));
    let supported = supported().map(|(path, route)| (path, with_query_check(route).fallback(unsupported)));
    let routes = supported.into_iter().chain(UNSUPPORTED.map(|path| (path, any(unsupported))));
    routes
        .fold(Router::new(), |router, (path, route)| router.route(path, route))
        .route_layer(middleware::from_fn_with_state(server.clone(), require_operator))
}

async fn require_operator(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    let key = request.headers().get(KEY_HEADER).and_then(|key| key.to_str().ok()).unwrap_or_default();
    match server.authenticator.authenticate(key).await? {
        Caller::Operator => Ok(Actor::Operator.scope(next.run(request)).await),
        Caller::Scoped(_) => {
            Err(Fault::new(StatusCode::FORBIDDEN, "this needs the API key, and not a token"))
        }
    }
}

async fn refuse_query(request: Request, next: Next) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    if head.method != Method::GET || !LISTS.contains(&head.uri.path()) {
        Query::<Empty>::from_request_parts(&mut head, &()).await?;
    }
    Ok(next.run(Request::from_parts(head, body)).await)
}

async fn unsupported(method: Method, uri: Uri) -> Fault {
    Fault::no_route(&method, &uri)
}
