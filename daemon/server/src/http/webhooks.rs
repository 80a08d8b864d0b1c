//! The routes of webhooks.

use axum::extract::State;
use axum::{Extension, Json};
use ramet_base::error::Result;
use ramet_protocol::api::{CreateWebhook, Empty, NewWebhook, Webhook, WebhookList, WebhookTest};
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params};
use super::idempotency::HoldsSecret;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_webhooks, create_webhook))
        .routes(routes!(delete_webhook))
        .routes(routes!(test_webhook))
        .routes(routes!(skip_webhook_event))
}

/// List the webhooks, each with its backlog and without its secret.
#[utoipa::path(get, path = "/v1/webhooks", responses((status = OK, body = WebhookList)))]
async fn list_webhooks(State(server): Shared) -> Result<Json<WebhookList>> {
    Ok(Json(WebhookList { webhooks: server.engine.list_webhooks()? }))
}

/// Send events to a URL from now on, signed as Standard Webhooks specifies.
#[utoipa::path(post, path = "/v1/webhooks", request_body = CreateWebhook, responses((status = OK, body = NewWebhook)))]
async fn create_webhook(
    State(server): Shared,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(asked): Body<CreateWebhook>,
) -> Result<(Extension<HoldsSecret>, Json<NewWebhook>)> {
    Ok((Extension(HoldsSecret), Json(server.engine.create_webhook(asked, &attempt).await?)))
}

/// Delete a webhook and its backlog.
#[utoipa::path(delete, path = "/v1/webhooks/{webhook}", responses((status = OK, body = Empty)))]
async fn delete_webhook(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    server.engine.delete_webhook(&id).await.map(|()| Json(Empty {}))
}

/// Send a test message. If it is delivered, the webhook is enabled and its backlog is tried at once.
#[utoipa::path(post, path = "/v1/webhooks/{webhook}/test", responses((status = OK, body = WebhookTest)))]
async fn test_webhook(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<WebhookTest>> {
    server.engine.test_webhook(&id).await.map(Json)
}

/// Drop the oldest event in a webhook's backlog.
#[utoipa::path(post, path = "/v1/webhooks/{webhook}/skip", responses((status = OK, body = Webhook)))]
async fn skip_webhook_event(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<Webhook>> {
    server.engine.skip_webhook_event(&id).await.map(Json)
}
