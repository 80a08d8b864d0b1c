//! The routes of a VM's budget.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{Budget, ChangeBudget};
use utoipa_axum::routes;

use super::extract::{BodyWithNulls, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(show_budget, change_budget))
}

/// Show the limits that a VM shares with its forks, and their use.
#[utoipa::path(get, path = "/v1/vms/{id}/budget", responses((status = OK, body = Budget)))]
async fn show_budget(State(server): Shared, Params(id): Params<String>) -> Result<Json<Budget>> {
    Ok(Json(server.engine.inspect_vm(&id).await?.budget.unwrap_or_default()))
}

/// Set, raise or remove limits, in any state. The VMs that the budget had suspended resume.
#[utoipa::path(
    patch, path = "/v1/vms/{id}/budget", request_body = ChangeBudget, responses((status = OK, body = Budget))
)]
async fn change_budget(
    State(server): Shared,
    Params(id): Params<String>,
    BodyWithNulls(change): BodyWithNulls<ChangeBudget>,
) -> Result<Json<Budget>> {
    server.engine.change_budget(&id, change).await.map(Json)
}
