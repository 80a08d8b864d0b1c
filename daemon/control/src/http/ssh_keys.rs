//! The routes of SSH keys.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{AddSshKey, Empty, SshKey, SshKeyList};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::error::Result;
use crate::ssh::keys;

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_ssh_keys, add_ssh_key)).routes(routes!(delete_ssh_key))
}

/// List the public keys that the SSH gateway lets in.
#[utoipa::path(get, path = "/v1/ssh-keys", responses((status = OK, body = SshKeyList)))]
async fn list_ssh_keys(State(daemon): Shared) -> Result<Json<SshKeyList>> {
    Ok(Json(SshKeyList { keys: keys::list(&daemon)? }))
}

/// Let a public key in by SSH: to every VM, to some, or to those of an identity.
#[utoipa::path(post, path = "/v1/ssh-keys", request_body = AddSshKey, responses((status = OK, body = SshKey)))]
async fn add_ssh_key(
    State(daemon): Shared,
    attempt: Attempt,
    Body(asked): Body<AddSshKey>,
) -> Result<Json<SshKey>> {
    keys::add(&daemon, &attempt, asked).await.map(Json)
}

/// Delete a key by its id, or all with a fingerprint, and end their connections and the programs that they started.
#[utoipa::path(delete, path = "/v1/ssh-keys/{key}", responses((status = OK, body = Empty)))]
async fn delete_ssh_key(
    State(daemon): Shared,
    Params(key): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    keys::delete(&daemon, &key).await.map(|()| Json(Empty {}))
}
