//! The routes of a VM's published ports and its policy.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{ChangePolicy, Empty, Policy, Port, PortList, Publish, Refusals};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::error::{Context, Result};
use crate::verbs::network;
use crate::{Daemon, blocking};

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_ports, publish_port))
        .routes(routes!(unpublish_port))
        .routes(routes!(show_policy, change_policy))
        .routes(routes!(list_refusals))
}

/// List a VM's published ports.
#[utoipa::path(get, path = "/v1/vms/{id}/ports", responses((status = OK, body = PortList)))]
async fn list_ports(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<PortList>> {
    Ok(Json(PortList { ports: daemon.describe(daemon.vm(&id)?).ports }))
}

/// Publish a guest's TCP port on the host.
#[utoipa::path(post, path = "/v1/vms/{id}/ports", request_body = Publish, responses((status = OK, body = Port)))]
async fn publish_port(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(wish): Body<Publish>,
) -> Result<Json<Port>> {
    daemon.carry_out(|daemon| network::publish(daemon, id, wish)).await.map(Json)
}

/// Stop publishing a guest's port, and end its connections. The reply lists the ports that are left.
#[utoipa::path(delete, path = "/v1/vms/{id}/ports/{port}", responses((status = OK, body = PortList)))]
async fn unpublish_port(
    State(daemon): Shared,
    Params((id, port)): Params<(String, u16)>,
    _: Body<Empty>,
) -> Result<Json<PortList>> {
    daemon.carry_out(|daemon| network::unpublish(daemon, id, port)).await.map(Json)
}

/// Show a VM's egress policy and rate limits.
#[utoipa::path(get, path = "/v1/vms/{id}/network", responses((status = OK, body = Policy)))]
async fn show_policy(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<Policy>> {
    Ok(Json(daemon.vm(&id)?.settings.policy))
}

/// Change a VM's egress policy and rate limits, in any state. The reply comes when they are in force.
#[utoipa::path(
    post, path = "/v1/vms/{id}/network", request_body = ChangePolicy, responses((status = OK, body = Policy))
)]
async fn change_policy(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(change): Body<ChangePolicy>,
) -> Result<Json<Policy>> {
    daemon.carry_out(|daemon| network::change_policy(daemon, id, change)).await.map(Json)
}

/// Read what the egress policy has refused.
#[utoipa::path(get, path = "/v1/vms/{id}/network/refusals", responses((status = OK, body = Refusals)))]
async fn list_refusals(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<Refusals>> {
    let place = daemon.place_of(&daemon.vm(&id)?);
    let read = blocking(move || place.refusals().context(format!("cannot read the refusals of {id}")));
    Ok(Json(Refusals { refusals: read.await? }))
}
