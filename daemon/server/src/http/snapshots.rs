//! The routes of snapshots.

use axum::Json;
use axum::extract::State;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{DeletedSnapshot, Empty, Snapshot, SnapshotDetails, SnapshotList};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Body, Params, Query};
use super::vms::query::{Deletion, wanted};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(inspect_snapshot)).routes(routes!(verify_snapshot))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(list_snapshots)).routes(routes!(delete_snapshot))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// The most snapshots in the reply. Default: all.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
    /// `NAME=VALUE`. A snapshot must have every one.
    #[serde(default)]
    label: Vec<String>,
    /// List the cached layers of specs instead.
    layers: Option<bool>,
    /// List the checkpoints of this VM instead.
    checkpoints: Option<String>,
}

/// List the snapshots.
#[utoipa::path(get, path = "/v1/vms/snapshots", params(Filter), responses((status = OK, body = SnapshotList)))]
async fn list_snapshots(State(server): Shared, Query(filter): Query<Filter>) -> Result<Json<SnapshotList>> {
    let wanted = wanted(filter.limit, filter.cursor.as_deref(), &filter.label)?;
    match (&filter.checkpoints, filter.layers == Some(true)) {
        (None, layers) => server.engine.list_snapshots(layers, &wanted).map(Json),
        (Some(vm), false) if wanted.labels.is_empty() => {
            server.engine.list_checkpoints(vm, &wanted).map(Json)
        }
        _ => Err(Error::bad_request("checkpoints goes with neither layers nor label")),
    }
}

/// Describe a snapshot and its layers.
#[utoipa::path(get, path = "/v1/vms/snapshots/{id}", responses((status = OK, body = SnapshotDetails)))]
async fn inspect_snapshot(
    State(server): Shared,
    Params(id): Params<String>,
) -> Result<Json<SnapshotDetails>> {
    server.engine.inspect_snapshot(&id).await.map(Json)
}

/// Remove a snapshot. VMs that were made from it go on.
#[utoipa::path(delete, path = "/v1/vms/snapshots/{id}", params(Deletion), responses((status = OK, body = DeletedSnapshot)))]
async fn delete_snapshot(
    State(server): Shared,
    Params(id): Params<String>,
    Query(Deletion { forget }): Query<Deletion>,
    _: Body<Empty>,
) -> Result<Json<DeletedSnapshot>> {
    let id = server.engine.delete_snapshot(&id, forget == Some(true)).await?;
    Ok(Json(DeletedSnapshot { snapshot_id: id.clone(), id }))
}

/// Check every stored byte of a snapshot. A fault is the error `DAMAGED`.
#[utoipa::path(post, path = "/v1/vms/snapshots/{id}/verify", responses((status = OK, body = Snapshot)))]
async fn verify_snapshot(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Snapshot>> {
    server.engine.verify_snapshot(&id).await.map(Json)
}
