//! `GET /metrics`, and the count of requests.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::prometheus_text;
use utoipa_axum::routes;

use super::Routes;
use crate::Daemon;
use crate::error::Result;

/// A client can make up any other, and each would be a new series.
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

pub fn routes() -> Routes {
    Routes::new().routes(routes!(metrics))
}

/// Report the metrics, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
async fn metrics(State(daemon): State<Arc<Daemon>>) -> Result<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], crate::metrics::scrape(&daemon).await?))
}

/// Tells [`count`], which stands outside the API's router so that it sees what the guard refuses.
pub async fn name_route(route: MatchedPath, request: Request, next: Next) -> Response {
    let mut reply = next.run(request).await;
    reply.extensions_mut().insert(route);
    reply
}

pub async fn count(State(daemon): State<Arc<Daemon>>, request: Request, next: Next) -> Response {
    let method = METHODS.into_iter().find(|known| request.method() == known).unwrap_or("other");
    let outer = request.extensions().get::<MatchedPath>().cloned();
    let reply = next.run(request).await;
    let route = reply.extensions().get().or(outer.as_ref()).map_or("other", MatchedPath::as_str);
    let status = reply.status().as_u16().to_string();
    let labels = [("method", method.into()), ("route", route.into()), ("status", status)];
    daemon.metrics.requests.get_or_create(&labels).inc();
    reply
}
