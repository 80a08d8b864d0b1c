//! The routes of SSH keys.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{AddSshKey, Empty, SshKey, SshKeyList};
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params};
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_ssh_keys, add_ssh_key)).routes(routes!(delete_ssh_key))
}

/// List the public keys that the SSH gateway lets in.
#[utoipa::path(get, path = "/v1/ssh-keys", responses((status = OK, body = SshKeyList)))]
async fn list_ssh_keys(State(server): Shared) -> Result<Json<SshKeyList>> {
    Ok(Json(SshKeyList { keys: server.access.ssh_keys()? }))
}

/// Let a public key in by SSH: to every VM, to some, or to those of an identity.
#[utoipa::path(post, path = "/v1/ssh-keys", request_body = AddSshKey, responses((status = OK, body = SshKey)))]
async fn add_ssh_key(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(asked): Body<AddSshKey>,
) -> Result<Json<SshKey>> {
    ramet_ssh::add_key(&server.access, &attempt, asked).await.map(Json)
}

/// Delete a key by its id, or all with a fingerprint, and end their connections and the programs that they started.
#[utoipa::path(delete, path = "/v1/ssh-keys/{key}", responses((status = OK, body = Empty)))]
async fn delete_ssh_key(
    State(server): Shared,
    Params(key): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.access.delete_ssh_key(&key).await.map(|()| Json(Empty {}))
}
