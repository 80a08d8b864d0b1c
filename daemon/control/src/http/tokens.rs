//! The routes of tokens.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use ramet_protocol::api::{AddToken, CreateToken, Empty, NewToken, TokenList};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use super::idempotency::HoldsSecret;
use crate::Daemon;
use crate::access::issue;
use crate::attempt::Attempt;
use crate::error::Result;

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(list_identity_tokens, create_identity_token))
        .routes(routes!(revoke_identity_token))
}

/// List the tokens of all identities, without their secrets.
#[utoipa::path(get, path = "/v1/tokens", responses((status = OK, body = TokenList)))]
async fn list_tokens(State(daemon): Shared) -> Result<Json<TokenList>> {
    Ok(Json(TokenList { tokens: issue::tokens(&daemon, None)? }))
}

/// Make a token for some VMs, with an identity of its own.
#[utoipa::path(post, path = "/v1/tokens", request_body = CreateToken, responses((status = OK, body = NewToken)))]
async fn create_token(
    State(daemon): Shared,
    attempt: Attempt,
    Body(asked): Body<CreateToken>,
) -> Result<(Extension<HoldsSecret>, Json<NewToken>)> {
    Ok((Extension(HoldsSecret), Json(issue::token_alone(&daemon, &attempt, asked).await?)))
}

/// Revoke a token by its id or its secret, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/v1/tokens/{token}", responses((status = OK, body = Empty)))]
async fn revoke_token(
    State(daemon): Shared,
    Params(token): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    issue::revoke_token(&daemon, &token, None).await.map(|()| Json(Empty {}))
}

/// List an identity's tokens, without their secrets.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/tokens", responses((status = OK, body = TokenList)))]
async fn list_identity_tokens(
    State(daemon): Shared,
    Params(identity): Params<String>,
) -> Result<Json<TokenList>> {
    daemon.database.check_identity(&identity)?;
    Ok(Json(TokenList { tokens: issue::tokens(&daemon, Some(&identity))? }))
}

/// Make a token for an identity.
#[utoipa::path(post, path = "/identity/v1/identities/{identity}/tokens", request_body = AddToken,
    responses((status = OK, body = NewToken)))]
async fn create_identity_token(
    State(daemon): Shared,
    Params(identity): Params<String>,
    attempt: Attempt,
    Body(AddToken { expires_in_seconds }): Body<AddToken>,
) -> Result<(Extension<HoldsSecret>, Json<NewToken>)> {
    Ok((Extension(HoldsSecret), Json(issue::token(&daemon, &attempt, &identity, expires_in_seconds).await?)))
}

/// Revoke one of an identity's tokens, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}/tokens/{token}",
    responses((status = OK, body = Empty)))]
async fn revoke_identity_token(
    State(daemon): Shared,
    Params((identity, token)): Params<(String, String)>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    issue::revoke_token(&daemon, &token, Some(&identity)).await.map(|()| Json(Empty {}))
}
