//! The routes of snapshots.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{DeletedSnapshot, Empty, Snapshot, SnapshotDetails, SnapshotList};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params, Query};
use super::vms::query::{Deletion, wanted};
use crate::database::SnapshotRecord;
use crate::error::{Error, Result};
use crate::{Daemon, verbs};

type Shared = State<Arc<Daemon>>;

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
async fn list_snapshots(State(daemon): Shared, Query(filter): Query<Filter>) -> Result<Json<SnapshotList>> {
    let wanted = wanted(filter.limit, filter.cursor.as_deref(), &filter.label)?;
    let page = match (&filter.checkpoints, filter.layers == Some(true)) {
        (None, layers) => daemon.database.snapshots(layers, &wanted)?,
        (Some(vm), false) if wanted.labels.is_empty() => {
            daemon.database.checkpoints(&daemon.vm(vm)?.id, &wanted)?
        }
        _ => return Err(Error::bad_request("checkpoints goes with neither layers nor label")),
    };
    Ok(Json(SnapshotList {
        snapshots: page.entries.into_iter().map(SnapshotRecord::into_api).collect(),
        next_cursor: page.next.map(|next| next.to_string()),
        total_count: daemon.database.snapshot_count()?,
    }))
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
#[utoipa::path(delete, path = "/v1/vms/snapshots/{id}", params(Deletion), responses((status = OK, body = DeletedSnapshot)))]
async fn delete_snapshot(
    State(daemon): Shared,
    Params(id): Params<String>,
    Query(Deletion { forget }): Query<Deletion>,
    _: Body<Empty>,
) -> Result<Json<DeletedSnapshot>> {
    let id = daemon.carry_out(|daemon| verbs::delete::snapshot(daemon, id, forget == Some(true))).await?;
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
