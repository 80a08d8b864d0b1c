//! Files and directories of any size, as streamed archives.

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use ramet_base::error::Result;
use ramet_machine::guest::{Download, Unpacking};
use utoipa::OpenApi;

use super::paths::{Target, VmPath, locate};
use super::socket::Upgrade;
use super::stream::relay_transfer;
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

#[derive(OpenApi)]
#[openapi(paths(pack_stream, unpack_stream))]
struct Description;

pub fn routes() -> Routes {
    Routes::with_openapi(Description::openapi())
        .route("/v1/vms/{id}/pack/{*path}", get(pack_stream))
        .route("/v1/vms/{id}/unpack/{*path}", get(unpack_stream))
}

/// Get a file, link or directory as a tar archive, on a WebSocket
///
/// The daemon sends `{"type": "ready"}`; then the archive, in binary messages that each start with
/// a byte of 1; and last `{"type": "done"}` or `{"type": "error", "code", "message"}`. The archive's
/// one top entry has the path's last name, which is `.` for a path that ends in `/.`. A file with
/// holes is a sparse entry, in GNU tar's format.
#[utoipa::path(get, path = "/v1/vms/{id}/pack/{path}", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn pack_stream(
    State(server): Shared,
    at: VmPath,
    AsUser(user): AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let Target { guest, path, what } = locate(&server, at, user.as_deref(), "copy from").await?;
    Ok(upgrade.serve(what, |to, from| {
        Box::pin(async move {
            let Download { output, input } = guest.pack(&path, user.as_deref()).await?;
            relay_transfer(output, input, to, from).await
        })
    }))
}

/// Unpack a tar archive, sent on a WebSocket
///
/// Send the archive in binary messages of at most 4 MiB, and then `{"type": "end"}`. Its one top
/// entry lands inside the path if that is a directory, and otherwise becomes the path. Each file is
/// replaced in one step. The daemon sends `{"type": "ready"}`, and last `{"type": "done"}` or
/// `{"type": "error", "code", "message"}`.
#[utoipa::path(get, path = "/v1/vms/{id}/unpack/{path}", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn unpack_stream(
    State(server): Shared,
    at: VmPath,
    AsUser(user): AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let Target { guest, path, what } = locate(&server, at, user.as_deref(), "copy to").await?;
    Ok(upgrade.serve(what, |to, from| {
        Box::pin(async move {
            let Unpacking { output, input } = guest.begin_unpack(&path, user.as_deref()).await?;
            relay_transfer(output, input, to, from).await
        })
    }))
}
