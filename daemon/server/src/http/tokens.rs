//! The routes of tokens.

use axum::extract::State;
use axum::{Extension, Json};
use ramet_base::error::Result;
use ramet_protocol::api::{AddToken, CreateToken, Empty, NewToken, TokenList};
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params};
use super::idempotency::HoldsSecret;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(list_identity_tokens, create_identity_token))
        .routes(routes!(revoke_identity_token))
}

/// List the tokens of all identities, without their secrets.
#[utoipa::path(get, path = "/v1/tokens", responses((status = OK, body = TokenList)))]
async fn list_tokens(State(server): Shared) -> Result<Json<TokenList>> {
    Ok(Json(TokenList { tokens: server.access.tokens(None)? }))
}

/// Make a token for some VMs, with an identity of its own.
#[utoipa::path(post, path = "/v1/tokens", request_body = CreateToken, responses((status = OK, body = NewToken)))]
async fn create_token(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(asked): Body<CreateToken>,
) -> Result<(Extension<HoldsSecret>, Json<NewToken>)> {
    Ok((Extension(HoldsSecret), Json(server.access.create_token(&attempt, asked).await?)))
}

/// Revoke a token by its id or its secret, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/v1/tokens/{token}", responses((status = OK, body = Empty)))]
async fn revoke_token(
    State(server): Shared,
    Params(token): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.access.revoke_token(&token, None).await.map(|()| Json(Empty {}))
}

/// List an identity's tokens, without their secrets.
#[utoipa::path(get, path = "/identity/v1/identities/{identity}/tokens", responses((status = OK, body = TokenList)))]
async fn list_identity_tokens(
    State(server): Shared,
    Params(identity): Params<String>,
) -> Result<Json<TokenList>> {
    Ok(Json(TokenList { tokens: server.access.tokens(Some(&identity))? }))
}

/// Make a token for an identity.
#[utoipa::path(post, path = "/identity/v1/identities/{identity}/tokens", request_body = AddToken,
    responses((status = OK, body = NewToken)))]
async fn create_identity_token(
    State(server): Shared,
    Params(identity): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(AddToken { expires_in_seconds }): Body<AddToken>,
) -> Result<(Extension<HoldsSecret>, Json<NewToken>)> {
    Ok((
        Extension(HoldsSecret),
        Json(server.access.create_token_for(&attempt, &identity, expires_in_seconds).await?),
    ))
}

/// Revoke one of an identity's tokens, and end its connections and the programs that it started.
#[utoipa::path(delete, path = "/identity/v1/identities/{identity}/tokens/{token}",
    responses((status = OK, body = Empty)))]
async fn revoke_identity_token(
    State(server): Shared,
    Params((identity, token)): Params<(String, String)>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.access.revoke_token(&token, Some(&identity)).await.map(|()| Json(Empty {}))
}
