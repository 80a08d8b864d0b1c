//! Files and directories of any size, as streamed archives.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use ramet_protocol::agent::Request;
use tokio::fs::File;
use utoipa::OpenApi;

use super::paths::{self, VmPath};
use super::socket::Upgrade;
use super::{AsUser, link};
use crate::Daemon;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::http::Routes;

#[derive(OpenApi)]
#[openapi(paths(pack_stream, unpack_stream))]
struct Description;

pub fn routes() -> Routes {
    Routes::with_openapi(Description::openapi())
        .route("/v1/vms/{id}/pack/{*path}", get(pack_stream))
        .route("/v1/vms/{id}/unpack/{*path}", get(unpack_stream))
}

/// Unpacks, as root, what follows the position of `archive`.
pub async fn unpack(guest: &Guest, path: &str, archive: File) -> Result<()> {
    link::upload(guest, Request::Unpack { path: path.into(), user: None }, archive).await
}

/// Get a file, link or directory as a tar archive, on a WebSocket
///
/// The daemon sends `{"type": "ready"}`; then the archive, in binary messages that each start with
/// a byte of 1; and last `{"type": "done"}` or `{"type": "error", "code", "message"}`. The archive's
/// one top entry has the path's last name, which is `.` for a path that ends in `/.`. A file with
/// holes is a sparse entry, in GNU tar's format.
#[utoipa::path(get, path = "/v1/vms/{id}/pack/{path}", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn pack_stream(
    State(daemon): State<Arc<Daemon>>,
    VmPath { vm, path }: VmPath,
    user: AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "copy from";
    let guest = daemon.guest(&vm, action).await?;
    let (path, user) =
        target(&guest, &path, user).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(upgrade.relay(guest, action, Request::Pack { path, user }))
}

/// Unpack a tar archive, sent on a WebSocket
///
/// Send the archive in binary messages of at most 4 MiB, and then `{"type": "end"}`. Its one top
/// entry lands inside the path if that is a directory, and otherwise becomes the path. Each file is
/// replaced in one step. The daemon sends `{"type": "ready"}`, and last `{"type": "done"}` or
/// `{"type": "error", "code", "message"}`.
#[utoipa::path(get, path = "/v1/vms/{id}/unpack/{path}", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn unpack_stream(
    State(daemon): State<Arc<Daemon>>,
    VmPath { vm, path }: VmPath,
    user: AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "copy to";
    let guest = daemon.guest(&vm, action).await?;
    let (path, user) =
        target(&guest, &path, user).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(upgrade.relay(guest, action, Request::Unpack { path, user }))
}

async fn target(guest: &Guest, path: &str, user: AsUser) -> Result<(String, Option<String>)> {
    let user = user.checked(guest)?;
    Ok((paths::resolve(guest, user.as_deref(), path).await?, user))
}
