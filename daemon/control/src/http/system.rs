//! The routes of the daemon itself.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use ramet_protocol::api::{DaemonStatus, Empty, Health, PageTicket, Recover, Recovery, ShutDown};
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::extract::Body;
use super::idempotency::HoldsSecret;
use super::{Routes, description};
use crate::actor::Actor;
use crate::error::{Context, Error, Result};
use crate::{Daemon, blocking, unrecorded, verbs};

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
async fn status(State(daemon): State<Arc<Daemon>>) -> Result<Json<DaemonStatus>> {
    let home = daemon.home.clone();
    let stored =
        blocking(move || ramet_snapshot::stored_bytes(home.path()).context("cannot measure the data"));
    let lister = daemon.clone();
    let unrecorded = blocking(move || unrecorded::list(&lister));
    Ok(Json(DaemonStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        url: daemon.access.url.clone(),
        api_key: daemon.access.api_key.clone(),
        ssh_port: daemon.ssh.get().map(|ssh| ssh.port),
        ssh_address: daemon.config.ssh_listen.map(|address| address.ip()),
        ssh_host_key: daemon.ssh.get().map(|ssh| ssh.host_key.clone()),
        gateway: daemon.gateway.get().cloned(),
        emulated: daemon.emulated,
        data_bytes: stored.await?.saturating_sub(daemon.database.reserved_bytes()),
        webhooks: crate::webhooks::status(&daemon)?,
        bucket: crate::bucket::watch::status(&daemon)?,
        unrecorded: unrecorded.await?,
        vms: daemon.database.vm_counts()?,
    }))
}

/// Get a short-lived stand-in for the API key, to put in the web page's URL as `#key=`.
#[utoipa::path(post, path = "/v1/page-ticket", responses((status = OK, body = PageTicket)))]
async fn page_ticket(
    State(daemon): State<Arc<Daemon>>,
    _: Body<Empty>,
) -> Result<(Extension<HoldsSecret>, Json<PageTicket>)> {
    Ok((Extension(HoldsSecret), Json(PageTicket { ticket: daemon.doorkeeper.ticket.issue()? })))
}

/// Suspend every VM, reply, and end the daemon. If a VM cannot be suspended, the daemon goes on.
#[utoipa::path(post, path = "/v1/shutdown", responses((status = OK, body = ShutDown)))]
async fn shutdown(State(daemon): State<Arc<Daemon>>, _: Body<Empty>) -> Result<Json<ShutDown>> {
    let suspended = tokio::spawn(Actor::current().does(verbs::shutdown::shutdown(daemon)))
        .await
        .map_err(Error::internal)??;
    Ok(Json(ShutDown { suspended }))
}

/// Bring back the VMs and snapshots whose folders have no record, or discard such folders.
#[utoipa::path(post, path = "/v1/recover", request_body = Recover, responses((status = OK, body = Recovery)))]
async fn recover(State(daemon): State<Arc<Daemon>>, Body(request): Body<Recover>) -> Result<Json<Recovery>> {
    daemon.carry_out(|daemon| unrecorded::recover(daemon, request)).await.map(Json)
}
