//! The routes of identities and their grants.

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_protocol::api::{Empty, Grant, GrantList, Identity, IdentityList, SetGrant};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params, Query};
use crate::state::{Routes, Shared};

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
    State(server): Shared,
    Query(filter): Query<IdentityFilter>,
) -> Result<Json<IdentityList>> {
    let IdentityFilter { limit, offset, include_managed } = filter;
    server.access.identities(include_managed == Some(true), limit, offset.unwrap_or(0)).map(Json)
}

/// Make an identity, which has no grant and no token yet.
#[utoipa::path(post, path = "/identity/v1/identities", responses((status = OK, body = Identity)))]
async fn create_identity(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    _: Body<Empty>,
) -> Result<Json<Identity>> {
    server.access.create_identity(&attempt).await.map(Json)
}

/// Remove an identity with its grants and tokens, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}", responses((status = OK, body = Empty)))]
async fn delete_identity(
    State(server): Shared,
    Params(identity): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.access.delete_identity(&identity).await.map(|()| Json(Empty {}))
}

/// List an identity's grants.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/permissions/vm", params(Slice),
    responses((status = OK, body = GrantList)))]
async fn list_grants(
    State(server): Shared,
    Params(identity): Params<String>,
    Query(Slice { limit, offset }): Query<Slice>,
) -> Result<Json<GrantList>> {
    server.access.grants(&identity, limit, offset.unwrap_or(0)).map(Json)
}

/// Describe an identity's grant for one VM.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/permissions/vm/{id}",
    responses((status = OK, body = Grant)))]
async fn inspect_grant(
    State(server): Shared,
    Params((identity, vm)): Params<(String, String)>,
) -> Result<Json<Grant>> {
    server.access.grant(&identity, &vm).map(Json)
}

/// Let an identity into a VM. This replaces the users of a grant that it has already.
#[utoipa::path(post, path = "/identity/v1/identities/{identity}/permissions/vm/{id}", request_body = SetGrant,
    responses((status = OK, body = Grant)))]
async fn add_grant(
    State(server): Shared,
    Params((identity, vm)): Params<(String, String)>,
    Body(SetGrant { allowed_users }): Body<SetGrant>,
) -> Result<Json<Grant>> {
    server.access.set_grant(&identity, &vm, allowed_users).await.map(Json)
}

/// Replace a grant's users. Taking any away ends the identity's connections to that VM, and the programs that it started as those users.
#[utoipa::path(put, path = "/identity/v1/identities/{identity}/permissions/vm/{id}", request_body = SetGrant,
    responses((status = OK, body = Grant)))]
async fn change_grant(
    State(server): Shared,
    Params((identity, vm)): Params<(String, String)>,
    Body(SetGrant { allowed_users }): Body<SetGrant>,
) -> Result<Json<Grant>> {
    let grant = server.access.grant(&identity, &vm)?;
    server.access.set_grant(&identity, grant.vm_id.as_str(), allowed_users).await.map(Json)
}

/// Shut an identity out of a VM, and end its connections and the programs that it started there.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}/permissions/vm/{id}",
    responses((status = OK, body = Empty)))]
async fn delete_grant(
    State(server): Shared,
    Params((identity, vm)): Params<(String, String)>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.access.delete_grant(&identity, &vm).await.map(|()| Json(Empty {}))
}
