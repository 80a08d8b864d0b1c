//! The route that answers a guest's `ramet-guest wait`.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{SignalVm, SignaledVm};
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(signal_vm))
}

/// Answer one `ramet-guest wait` of this name, now or to come, and wake the VM. The reply comes when the signal is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/signal", request_body = SignalVm, responses((status = OK, body = SignaledVm))
)]
async fn signal_vm(
    State(server): Shared,
    Params(id): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(signal): Body<SignalVm>,
) -> Result<Json<SignaledVm>> {
    server.engine.signal(&id, signal, attempt).await.map(Json)
}
