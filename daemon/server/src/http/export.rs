//! The routes of a snapshot as one file.

use std::io;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt};
use ramet_base::error::{Context, Result};
use ramet_engine::{Adopted, Naming};
use ramet_protocol::api::{ImportedSnapshot, Name};
use ramet_transfer::file::MEDIA_TYPE;
use serde::Deserialize;
use utoipa_axum::routes;

use super::extract::{Params, Query};
use crate::state::{Routes, Shared};

/// Not under `/v1/vms/snapshots`, where it would hide a snapshot that is named `import`.
pub const IMPORT: &str = "/v1/snapshots/import";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(export_snapshot))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(import_snapshot))
}

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ImportOptions {
    /// Default: the name in the archive.
    name: Option<Name>,
}

/// Get a snapshot as one file. A failure on the way breaks the connection off.
#[utoipa::path(
    get, path = "/v1/vms/snapshots/{id}/export", responses((status = OK, content(("application/octet-stream"))))
)]
async fn export_snapshot(State(server): Shared, Params(id): Params<String>) -> Result<Response> {
    let body = server.engine.export_snapshot(&id).await.context("cannot export")?;
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], Body::from_stream(body)).into_response())
}

/// Store an exported snapshot under its own id, as an untrusted one. A file that is cut, altered or of
/// a newer format is the error `DAMAGED`, and leaves nothing.
#[utoipa::path(
    post, path = IMPORT, params(ImportOptions), request_body(content(("application/octet-stream"))),
    responses((status = OK, body = ImportedSnapshot))
)]
async fn import_snapshot(
    State(server): Shared,
    Query(options): Query<ImportOptions>,
    archive: Body,
) -> Result<Json<ImportedSnapshot>> {
    let archive = archive.into_data_stream().map_err(io::Error::other).boxed();
    let imported =
        server.engine.import_snapshot(archive, options.name.map_or(Naming::Own, Naming::Given)).await;
    let Adopted { record, notices } = imported.context("cannot import the snapshot")?;
    Ok(Json(ImportedSnapshot { snapshot: record.into_api(), notices }))
}
