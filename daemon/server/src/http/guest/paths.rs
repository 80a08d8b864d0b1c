//! The path in the route of a file call.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::Guest;

use crate::freestyle::Dialect;
use crate::http::extract::Params;
use crate::state::Server;

/// The `{id}` and the `{path}` of a route.
pub struct VmPath {
    pub vm: String,
    pub path: String,
}

impl<S: Send + Sync> FromRequestParts<S> for VmPath {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Params((vm, path)) = Params::<(String, String)>::from_request_parts(parts, state).await?;
        let Ok(dialect) = Dialect::from_request_parts(parts, state).await;
        Ok(Self { vm, path: dialect.guest_path(path) })
    }
}

/// What a [`VmPath`] leads to.
pub struct Target {
    pub guest: Guest,
    /// It is absolute.
    pub path: String,
    /// Begins the message of an error.
    pub what: String,
}

/// Wakes the VM. `action` is as for [`ramet_engine::Engine::guest`].
pub async fn locate(server: &Server, at: VmPath, user: Option<&str>, action: &str) -> Result<Target> {
    let guest = server.engine.guest(&at.vm, action).await?;
    let what = format!("cannot {action} {}", guest.label);
    let path = guest.resolve(user, &at.path).await.context(&what)?;
    Ok(Target { guest, path, what })
}
