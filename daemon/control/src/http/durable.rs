//! The routes of checkpoints and races.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use ramet_protocol::api::{Checkpoint, CheckpointReason, CheckpointVm, RaceResult, RaceVm, Snapshot};
use tokio::sync::oneshot;
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use super::idempotency::HoldsSecret;
use crate::actor::Actor;
use crate::attempt::Attempt;
use crate::durable::{checkpoint, race};
use crate::error::{Context, Error, Result};
use crate::{Daemon, audience};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(checkpoint_vm)).routes(routes!(race_vm))
}

/// Take a checkpoint of a VM in any state. The reply comes when it is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/checkpoint", request_body = CheckpointVm, responses((status = OK, body = Snapshot))
)]
async fn checkpoint_vm(
    State(daemon): State<Arc<Daemon>>,
    Params(id): Params<String>,
    attempt: Attempt,
    Body(CheckpointVm { label }): Body<CheckpointVm>,
) -> Result<Json<Snapshot>> {
    let shown = Checkpoint { label, reason: CheckpointReason::Asked };
    daemon.carry_out(|daemon| checkpoint::asked(daemon, id, attempt.snapshot_id(), shown)).await.map(Json)
}

/// Run each command in a fork of its own, and give the VM the state of the first that succeeds
///
/// The forks are deleted. A client that leaves calls the race off, unless it sent an `Idempotency-Key`.
#[utoipa::path(post, path = "/v1/vms/{id}/race", request_body = RaceVm, responses((status = OK, body = RaceResult)))]
async fn race_vm(
    State(daemon): State<Arc<Daemon>>,
    Params(id): Params<String>,
    attempt: Attempt,
    Body(request): Body<RaceVm>,
) -> Result<(Option<Extension<HoldsSecret>>, Json<RaceResult>)> {
    let what = format!("cannot race in {id}");
    let (vm, (_here, left)) = (daemon.vm_id(&id)?, oneshot::channel::<()>());
    attempt.only_once().await.context(&what)?;
    let race = Actor::current().does(race::race(daemon, vm, request, async { drop(left.await) }));
    let (result, holds_secret) = audience::outlast(race).await.map_err(Error::internal)?.context(what)?;
    Ok((holds_secret.then_some(Extension(HoldsSecret)), Json(result)))
}
