//! The routes of checkpoints and races.

use axum::extract::State;
use axum::{Extension, Json};
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{CheckpointVm, RaceResult, RaceVm, Snapshot};
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params};
use super::idempotency::HoldsSecret;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(checkpoint_vm)).routes(routes!(race_vm))
}

/// Take a checkpoint of a VM in any state. The reply comes when it is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/checkpoint", request_body = CheckpointVm, responses((status = OK, body = Snapshot))
)]
async fn checkpoint_vm(
    State(server): Shared,
    Params(id): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(CheckpointVm { label }): Body<CheckpointVm>,
) -> Result<Json<Snapshot>> {
    server.engine.take_checkpoint(&id, label, attempt).await.map(Json)
}

/// Run each command in a fork of its own, and give the VM the state of the first that succeeds
///
/// The forks are deleted. A client that leaves calls the race off, unless it sent an `Idempotency-Key`.
#[utoipa::path(post, path = "/v1/vms/{id}/race", request_body = RaceVm, responses((status = OK, body = RaceResult)))]
async fn race_vm(
    State(server): Shared,
    Params(id): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(request): Body<RaceVm>,
) -> Result<(Option<Extension<HoldsSecret>>, Json<RaceResult>)> {
    let what = format!("cannot race in {id}");
    let vm = server.engine.vm_id(&id)?;
    attempt.only_once().await.context(&what)?;
    let (result, holds_secret) = server.engine.race(vm, request).await.context(what)?;
    Ok((holds_secret.then_some(Extension(HoldsSecret)), Json(result)))
}
