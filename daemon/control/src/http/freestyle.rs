//! Freestyle's clients show the `description` of an error whose code they do not know, and drop its
//! `message`.

use axum::Json;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ramet_protocol::api::Failure;
use serde_json::json;

use super::create::is_freestyle;
use crate::error::{Error, Result};

pub async fn describe_errors(request: Request, next: Next) -> Result<Response> {
    let is_wanted = is_freestyle(request.headers());
    let reply = next.run(request).await;
    if !is_wanted || reply.status().as_u16() < 400 {
        return Ok(reply);
    }
    let (mut head, body) = reply.into_parts();
    let body = to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
    let Ok(Failure { code, message }) = serde_json::from_slice(&body) else {
        return Ok(Response::from_parts(head, body.into()));
    };
    head.headers.remove(CONTENT_LENGTH);
    Ok((head, Json(json!({"code": code, "message": message, "description": message}))).into_response())
}
