//! The routes that build: a VM, and a snapshot from a spec.

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;

use ramet_base::error::Result;
use ramet_protocol::api::{Snapshot, Spec, Update, Vm};
use ramet_protocol::limits::MAX_SPEC_BYTES;
use utoipa_axum::routes;

use super::extract::{CurrentAttempt, parse, read_body};
use super::updates::with_updates;
use crate::freestyle::Dialect;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_vm)).routes(routes!(create_snapshot))
}

/// Create a VM, building what its spec lacks. The reply comes when a command can run in it.
#[utoipa::path(
    post, path = "/v1/vms", request_body = Spec,
    responses((status = OK, content((Vm = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn create_vm(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    dialect: Dialect,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let spec = read_spec(body).await?;
    with_updates(&headers, |progress| async move {
        server.engine.create_vm(spec, dialect.create_options(attempt, progress)).await
    })
    .await
}

/// Build a snapshot from a spec. The reply comes when it is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/snapshots", request_body = Spec,
    responses((status = OK, content((Snapshot = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn create_snapshot(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    dialect: Dialect,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let spec = read_spec(body).await?;
    with_updates(&headers, |progress| async move {
        server.engine.create_snapshot(spec, dialect.create_options(attempt, progress)).await
    })
    .await
}

async fn read_spec(body: Body) -> Result<Box<Spec>> {
    parse(&read_body(body, MAX_SPEC_BYTES).await?)
}
