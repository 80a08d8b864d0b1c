//! The routes of secrets.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{DeletedSecret, Empty, Secret, SecretList, SetSecret};
use utoipa_axum::routes;

use super::extract::{Body, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_secrets)).routes(routes!(set_secret, delete_secret))
}

/// List the secrets' names.
#[utoipa::path(get, path = "/v1/secrets", responses((status = OK, body = SecretList)))]
async fn list_secrets(State(server): Shared) -> Result<Json<SecretList>> {
    Ok(Json(SecretList { secrets: server.engine.list_secrets()? }))
}

/// Store a secret, or replace its value for the commands that start from now on.
#[utoipa::path(put, path = "/v1/secrets/{name}", request_body = SetSecret, responses((status = OK, body = Secret)))]
async fn set_secret(
    State(server): Shared,
    Params(name): Params<String>,
    Body(request): Body<SetSecret>,
) -> Result<Json<Secret>> {
    server.engine.set_secret(&name, &request.value).await.map(Json)
}

/// Remove a secret. Commands in the VMs that name it no longer get it.
#[utoipa::path(delete, path = "/v1/secrets/{name}", responses((status = OK, body = DeletedSecret)))]
async fn delete_secret(
    State(server): Shared,
    Params(name): Params<String>,
    _: Body<Empty>,
) -> Result<Json<DeletedSecret>> {
    server.engine.delete_secret(&name).await?;
    Ok(Json(DeletedSecret { name }))
}
