//! The routes of identities and their grants.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{Code, Empty, Grant, GrantList, Identity, IdentityList, SetGrant};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params, Query};
use crate::Daemon;
use crate::access::issue;
use crate::attempt::Attempt;
use crate::error::{Error, Result};

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_identity)).routes(routes!(delete_identity)).routes(routes!(
        inspect_grant,
        add_grant,
        change_grant,
        delete_grant
    ))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(list_identities)).routes(routes!(list_grants))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct IdentityFilter {
    /// Default: all.
    limit: Option<u32>,
    offset: Option<u32>,
    /// Also those that were made for one token.
    include_managed: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Slice {
    /// Default: all.
    limit: Option<u32>,
    offset: Option<u32>,
}

/// List the identities.
#[utoipa::path(get, path = "/identity/v1/identities", params(IdentityFilter),
    responses((status = OK, body = IdentityList)))]
async fn list_identities(
    State(daemon): Shared,
    Query(filter): Query<IdentityFilter>,
) -> Result<Json<IdentityList>> {
    let IdentityFilter { limit, offset, include_managed } = filter;
    daemon.database.identities(include_managed == Some(true), limit, offset.unwrap_or(0)).map(Json)
}

/// Make an identity, which has no grant and no token yet.
#[utoipa::path(post, path = "/identity/v1/identities", responses((status = OK, body = Identity)))]
async fn create_identity(State(daemon): Shared, attempt: Attempt, _: Body<Empty>) -> Result<Json<Identity>> {
    issue::identity(&daemon, &attempt).await.map(Json)
}

/// Remove an identity with its grants and tokens, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}", responses((status = OK, body = Empty)))]
async fn delete_identity(
    State(daemon): Shared,
    Params(identity): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    daemon.database.delete_identity(&identity)?;
    issue::take_effect(&daemon).await.map(|()| Json(Empty {}))
}

/// List an identity's grants.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/permissions/vm", params(Slice),
    responses((status = OK, body = GrantList)))]
async fn list_grants(
    State(daemon): Shared,
    Params(identity): Params<String>,
    Query(Slice { limit, offset }): Query<Slice>,
) -> Result<Json<GrantList>> {
    daemon.database.check_identity(&identity)?;
    daemon.database.grants(&identity, limit, offset.unwrap_or(0)).map(Json)
}

/// Describe an identity's grant for one VM.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/permissions/vm/{id}",
    responses((status = OK, body = Grant)))]
async fn inspect_grant(
    State(daemon): Shared,
    Params((identity, vm)): Params<(String, String)>,
) -> Result<Json<Grant>> {
    find(&daemon, &identity, &vm).map(Json)
}

/// Let an identity into a VM. This replaces the users of a grant that it has already.
#[utoipa::path(post, path = "/identity/v1/identities/{identity}/permissions/vm/{id}", request_body = SetGrant,
    responses((status = OK, body = Grant)))]
async fn add_grant(
    State(daemon): Shared,
    Params((identity, vm)): Params<(String, String)>,
    Body(SetGrant { allowed_users }): Body<SetGrant>,
) -> Result<Json<Grant>> {
    issue::grant(&daemon, &identity, &vm, allowed_users).await.map(Json)
}

/// Replace a grant's users. Taking any away ends the identity's connections to that VM, and the programs that it started as those users.
#[utoipa::path(put, path = "/identity/v1/identities/{identity}/permissions/vm/{id}", request_body = SetGrant,
    responses((status = OK, body = Grant)))]
async fn change_grant(
    State(daemon): Shared,
    Params((identity, vm)): Params<(String, String)>,
    Body(SetGrant { allowed_users }): Body<SetGrant>,
) -> Result<Json<Grant>> {
    let grant = find(&daemon, &identity, &vm)?;
    issue::grant(&daemon, &identity, grant.vm_id.as_str(), allowed_users).await.map(Json)
}

/// Shut an identity out of a VM, and end its connections and the programs that it started there.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}/permissions/vm/{id}",
    responses((status = OK, body = Empty)))]
async fn delete_grant(
    State(daemon): Shared,
    Params((identity, vm)): Params<(String, String)>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    daemon.database.delete_grant(&find(&daemon, &identity, &vm)?)?;
    issue::take_effect(&daemon).await.map(|()| Json(Empty {}))
}

fn find(daemon: &Daemon, identity: &str, vm: &str) -> Result<Grant> {
    daemon.database.check_identity(identity)?;
    let grant = daemon.database.grant(identity, daemon.vm_id(vm)?.as_str())?;
    grant.ok_or_else(|| Error::new(Code::NotFound, format!("{identity} has no grant for {vm}")))
}
