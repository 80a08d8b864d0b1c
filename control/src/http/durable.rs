//! The routes of checkpoints and races.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{CheckpointVm, Snapshot};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::durable::checkpoint;
use crate::error::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(checkpoint_vm))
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
    daemon.carry_out(|daemon| checkpoint::asked(daemon, id, attempt.snapshot_id(), label)).await.map(Json)
}
