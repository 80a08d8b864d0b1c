//! The routes of a VM's published ports and its policy.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{ChangePolicy, Empty, Policy, Port, PortList, Publish, Refusals};
use utoipa_axum::routes;

use super::extract::{Body, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_ports, publish_port))
        .routes(routes!(unpublish_port))
        .routes(routes!(show_policy, change_policy))
        .routes(routes!(list_refusals))
}

/// List a VM's published ports.
#[utoipa::path(get, path = "/v1/vms/{id}/ports", responses((status = OK, body = PortList)))]
async fn list_ports(State(server): Shared, Params(id): Params<String>) -> Result<Json<PortList>> {
    Ok(Json(PortList { ports: server.engine.ports(&id)? }))
}

/// Publish a guest's TCP port on the host.
#[utoipa::path(post, path = "/v1/vms/{id}/ports", request_body = Publish, responses((status = OK, body = Port)))]
async fn publish_port(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<Publish>,
) -> Result<Json<Port>> {
    server.engine.publish(&id, request).await.map(Json)
}

/// Stop publishing a guest's port, and end its connections. The reply lists the ports that are left.
#[utoipa::path(delete, path = "/v1/vms/{id}/ports/{port}", responses((status = OK, body = PortList)))]
async fn unpublish_port(
    State(server): Shared,
    Params((id, port)): Params<(String, u16)>,
    _: Body<Empty>,
) -> Result<Json<PortList>> {
    server.engine.unpublish(&id, port).await.map(Json)
}

/// Show a VM's egress policy and rate limits.
#[utoipa::path(get, path = "/v1/vms/{id}/network", responses((status = OK, body = Policy)))]
async fn show_policy(State(server): Shared, Params(id): Params<String>) -> Result<Json<Policy>> {
    Ok(Json(server.engine.vm_record(&id)?.settings.policy))
}

/// Change a VM's egress policy and rate limits, in any state. The reply comes when they are in force.
#[utoipa::path(
    post, path = "/v1/vms/{id}/network", request_body = ChangePolicy, responses((status = OK, body = Policy))
)]
async fn change_policy(
    State(server): Shared,
    Params(id): Params<String>,
    Body(change): Body<ChangePolicy>,
) -> Result<Json<Policy>> {
    server.engine.change_policy(&id, change).await.map(Json)
}

/// Read what the egress policy has refused.
#[utoipa::path(get, path = "/v1/vms/{id}/network/refusals", responses((status = OK, body = Refusals)))]
async fn list_refusals(State(server): Shared, Params(id): Params<String>) -> Result<Json<Refusals>> {
    Ok(Json(Refusals { refusals: server.engine.refusals(&id).await? }))
}
