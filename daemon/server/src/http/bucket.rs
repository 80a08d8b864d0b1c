//! The routes that use a bucket. Each is a POST, as its body may hold credentials.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{
    BucketContents, DeleteFromBucket, Empty, Pruned, PullSnapshot, PullVm, PulledSnapshot, PushSnapshot,
    PushVm, Pushed, UseBucket, Vm,
};
use utoipa_axum::routes;

use super::extract::{Body, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(push_snapshot))
        .routes(routes!(pull_snapshot))
        .routes(routes!(push_vm))
        .routes(routes!(pull_vm))
        .routes(routes!(list_bucket))
        .routes(routes!(delete_from_bucket))
        .routes(routes!(prune_bucket))
}

/// Send to a bucket what it lacks of a snapshot.
#[utoipa::path(post, path = "/v1/vms/snapshots/{id}/push", request_body = PushSnapshot, responses((status = OK, body = Pushed)))]
async fn push_snapshot(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<PushSnapshot>,
) -> Result<Json<Pushed>> {
    server.engine.push_snapshot(&id, request).await.map(Json)
}

/// Fetch a snapshot from a bucket, check every byte, and keep it under its own id.
#[utoipa::path(post, path = "/v1/bucket/pull", request_body = PullSnapshot, responses((status = OK, body = PulledSnapshot)))]
async fn pull_snapshot(
    State(server): Shared,
    Body(request): Body<PullSnapshot>,
) -> Result<Json<PulledSnapshot>> {
    server.engine.pull_snapshot(request).await.map(Json)
}

/// Suspend a VM if it runs, save it in the daemon's bucket, and give up its lease.
#[utoipa::path(post, path = "/v1/vms/{id}/push", request_body = PushVm, responses((status = OK, body = Pushed)))]
async fn push_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<PushVm>,
) -> Result<Json<Pushed>> {
    server.engine.push_vm(&id, request).await.map(Json)
}

/// Take a VM over from the daemon's bucket, without starting it.
#[utoipa::path(post, path = "/v1/vms/{id}/pull", request_body = PullVm, responses((status = OK, body = Vm)))]
async fn pull_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<PullVm>,
) -> Result<Json<Vm>> {
    server.engine.pull_vm(&id, request).await.map(Json)
}

/// List the snapshots and VMs in a bucket.
#[utoipa::path(post, path = "/v1/bucket/list", request_body = UseBucket, responses((status = OK, body = BucketContents)))]
async fn list_bucket(State(server): Shared, Body(request): Body<UseBucket>) -> Result<Json<BucketContents>> {
    server.engine.list_bucket(request).await.map(Json)
}

/// Remove a snapshot or a VM from a bucket. Its data stays until a prune.
#[utoipa::path(post, path = "/v1/bucket/delete", request_body = DeleteFromBucket, responses((status = OK, body = Empty)))]
async fn delete_from_bucket(
    State(server): Shared,
    Body(request): Body<DeleteFromBucket>,
) -> Result<Json<Empty>> {
    server.engine.delete_from_bucket(request).await.map(|()| Json(Empty {}))
}

/// Delete the data in a bucket that no snapshot or VM needs.
#[utoipa::path(post, path = "/v1/bucket/prune", request_body = UseBucket, responses((status = OK, body = Pruned)))]
async fn prune_bucket(State(server): Shared, Body(request): Body<UseBucket>) -> Result<Json<Pruned>> {
    server.engine.prune_bucket(request).await.map(Json)
}
