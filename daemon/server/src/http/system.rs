//! The routes of the daemon itself.

use axum::extract::State;
use axum::{Extension, Json};
use ramet_base::error::Result;
use ramet_engine::EngineStatus;
use ramet_protocol::api::{DaemonStatus, Empty, Health, PageTicket, Recover, Recovery, ShutDown};
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::description;
use super::extract::Body;
use super::idempotency::HoldsSecret;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(health))
        .routes(routes!(status))
        .routes(routes!(page_ticket))
        .routes(routes!(shutdown))
        .routes(routes!(recover))
        .routes(routes!(describe))
}

/// Whether the daemon answers. It needs no key.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = OK, body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { ok: true })
}

/// Describe the API.
#[utoipa::path(get, path = "/openapi.json", responses((status = OK, body = Object)))]
async fn describe() -> Json<OpenApi> {
    Json(description::complete(super::routes().into_openapi()))
}

/// Describe the daemon.
#[utoipa::path(get, path = "/v1/status", responses((status = OK, body = DaemonStatus)))]
async fn status(State(server): Shared) -> Result<Json<DaemonStatus>> {
    let EngineStatus { emulated, data_bytes, webhooks, bucket, unrecorded, vms } =
        server.engine.status().await?;
    let ssh = server.addresses.ssh.get();
    Ok(Json(DaemonStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        url: server.addresses.api_url.clone(),
        api_key: server.authenticator.api_key().to_owned(),
        ssh_port: ssh.map(|ssh| ssh.port),
        ssh_address: server.config.ssh_listen.map(|address| address.ip()),
        ssh_host_key: ssh.map(|ssh| ssh.host_key.clone()),
        gateway: server.addresses.gateway.get().cloned(),
        emulated,
        data_bytes,
        webhooks,
        bucket,
        unrecorded,
        vms,
    }))
}

/// Get a short-lived stand-in for the API key, to put in the web page's URL as `#key=`.
#[utoipa::path(post, path = "/v1/page-ticket", responses((status = OK, body = PageTicket)))]
async fn page_ticket(
    State(server): Shared,
    _: Body<Empty>,
) -> Result<(Extension<HoldsSecret>, Json<PageTicket>)> {
    Ok((Extension(HoldsSecret), Json(PageTicket { ticket: server.authenticator.issue_ticket()? })))
}

/// Suspend every VM, reply, and end the daemon. If a VM cannot be suspended, the daemon goes on.
#[utoipa::path(post, path = "/v1/shutdown", responses((status = OK, body = ShutDown)))]
async fn shutdown(State(server): Shared, _: Body<Empty>) -> Result<Json<ShutDown>> {
    Ok(Json(ShutDown { suspended: server.engine.shut_down().await? }))
}

/// Bring back the VMs and snapshots whose folders have no record, or discard such folders.
#[utoipa::path(post, path = "/v1/recover", request_body = Recover, responses((status = OK, body = Recovery)))]
async fn recover(State(server): Shared, Body(request): Body<Recover>) -> Result<Json<Recovery>> {
    server.engine.recover_folders(request).await.map(Json)
}
