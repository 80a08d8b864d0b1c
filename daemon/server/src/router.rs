//! All that one of the API's listeners serves.

use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;

use crate::http::auth::{self, ListenerKind};
use crate::http::{origin, page};
use crate::requests::{OTHER, method_name, traced};
use crate::state::{Server, Shared};
use crate::{e2b, freestyle};

/// `api` behind its guard, the web page, and E2B's routes, which authenticate by themselves.
pub fn for_listener(api: Router, server: Arc<Server>, listener: ListenerKind) -> Router {
    let guard = middleware::from_fn_with_state((server.clone(), listener), auth::guard);
    Router::new()
        .fallback_service(api)
        .layer(guard)
        .layer(middleware::from_fn(freestyle::describe_errors))
        // The layers above do not reach what is merged from here on.
        .merge(page::router(&ramet_protocol::parts::page_dir()))
        .merge(e2b::router(server.clone()))
        .layer(middleware::from_fn_with_state(server.clone(), origin::check))
        .layer(middleware::from_fn_with_state(server, observe))
}

/// It is the outermost layer, so that it also sees what the guard refuses.
async fn observe(State(server): Shared, request: Request, next: Next) -> Response {
    let method = method_name(request.method());
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or(OTHER, MatchedPath::as_str);
    let reply = traced(method, route, next.run(request)).await;
    server.requests.count(method, route, &reply);
    reply
}
