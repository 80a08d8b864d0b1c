//! The adapter for Freestyle's clients. They use Ramet's own routes, and this has all that differs for them.

use std::convert::Infallible;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::{FromRequestParts, Request};
use axum::http::header::CONTENT_LENGTH;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ramet_base::error::{Error, Result};
use ramet_base::progress::Progress;
use ramet_engine::{CreateOptions, Readiness};
use ramet_protocol::api::{DEBIAN_IMAGE, DEFAULT_IMAGE, Failure};
use ramet_store::Attempt;
use serde_json::json;

/// Every request of Freestyle's clients has it.
const SDK_HEADER: &str = "x-freestyle-sdk";

/// Whose conventions a request follows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Ramet,
    Freestyle,
}

impl<S: Sync> FromRequestParts<S> for Dialect {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(if parts.headers.contains_key(SDK_HEADER) { Self::Freestyle } else { Self::Ramet })
    }
}

impl Dialect {
    pub fn create_options(self, attempt: Attempt, progress: Progress) -> CreateOptions {
        let default_image = match self {
            Self::Ramet => DEFAULT_IMAGE,
            Self::Freestyle => DEBIAN_IMAGE,
        };
        CreateOptions { attempt, progress, default_image, readiness: self.readiness() }
    }

    /// The guests of Freestyle's clients know no `ramet-guest ready`.
    pub fn readiness(self) -> Readiness {
        match self {
            Self::Ramet => Readiness::Signal,
            Self::Freestyle => Readiness::StartUp,
        }
    }

    /// The guest's path for the `{path}` of a route.
    ///
    /// In `files/tmp/note`, the slash after `files` is the root, so a relative path has to start with `./`
    /// or `../`. Freestyle's clients always send a path as their user wrote it.
    pub fn guest_path(self, path: String) -> String {
        let is_explicit = path.starts_with('~') || matches!(path.split('/').next(), Some("" | "." | ".."));
        if is_explicit || self == Self::Freestyle { path } else { format!("/{path}") }
    }
}

/// Freestyle's clients show the `description` of an error whose code they do not know, and drop its `message`.
pub async fn describe_errors(dialect: Dialect, request: Request, next: Next) -> Result<Response> {
    let reply = next.run(request).await;
    if dialect != Dialect::Freestyle || reply.status().as_u16() < 400 {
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
