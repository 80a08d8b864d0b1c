//! The routes of snapshots.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{DeletedSnapshot, Empty, Snapshot, SnapshotDetails, SnapshotList};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::database::SnapshotRecord;
use crate::error::Result;
use crate::{Daemon, verbs};

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_snapshots))
        .routes(routes!(inspect_snapshot, delete_snapshot))
        .routes(routes!(verify_snapshot))
}

/// List the snapshots.
#[utoipa::path(get, path = "/v1/vms/snapshots", responses((status = OK, body = SnapshotList)))]
async fn list_snapshots(State(daemon): Shared) -> Result<Json<SnapshotList>> {
    let snapshots: Vec<_> = daemon.database.snapshots()?.into_iter().map(SnapshotRecord::into_api).collect();
    Ok(Json(SnapshotList { total_count: snapshots.len() as u64, snapshots }))
}

/// Describe a snapshot and its layers.
#[utoipa::path(get, path = "/v1/vms/snapshots/{id}", responses((status = OK, body = SnapshotDetails)))]
async fn inspect_snapshot(
    State(daemon): Shared,
    Params(id): Params<String>,
) -> Result<Json<SnapshotDetails>> {
    verbs::snapshot::inspect(&daemon, &id).await.map(Json)
}

/// Remove a snapshot. VMs that were made from it go on.
#[utoipa::path(delete, path = "/v1/vms/snapshots/{id}", responses((status = OK, body = DeletedSnapshot)))]
async fn delete_snapshot(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<DeletedSnapshot>> {
    let id = daemon.carry_out(|daemon| verbs::delete::snapshot(daemon, id)).await?;
    Ok(Json(DeletedSnapshot { snapshot_id: id.clone(), id }))
}

/// Check every stored byte of a snapshot. A fault is the error `DAMAGED`.
#[utoipa::path(post, path = "/v1/vms/snapshots/{id}/verify", responses((status = OK, body = Snapshot)))]
async fn verify_snapshot(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Snapshot>> {
    verbs::snapshot::verify(&daemon, &id).await.map(Json)
}
