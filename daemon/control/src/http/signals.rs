//! The route that answers a guest's `ramet-guest wait`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{SignalVm, SignaledVm};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::calls::signals;
use crate::error::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(signal_vm))
}

/// Answer one `ramet-guest wait` of this name, now or to come, and wake the VM. The reply comes when the signal is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/signal", request_body = SignalVm, responses((status = OK, body = SignaledVm))
)]
async fn signal_vm(
    State(daemon): State<Arc<Daemon>>,
    Params(id): Params<String>,
    attempt: Attempt,
    Body(signal): Body<SignalVm>,
) -> Result<Json<SignaledVm>> {
    daemon.carry_out(|daemon| signals::send(daemon, id, signal, attempt)).await.map(Json)
}
