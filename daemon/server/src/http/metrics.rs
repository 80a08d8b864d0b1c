//! The route of the metrics.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text;
use ramet_base::error::Result;
use utoipa_axum::routes;

use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(metrics))
}

/// Report the metrics, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
async fn metrics(State(server): Shared) -> Result<impl IntoResponse> {
    let mut page = server.engine.metrics().await?;
    server.requests.encode(&mut page)?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page))
}
