//! Small files as JSON, and anything as a streamed archive.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_protocol::agent::frame::CHUNK_BYTES;
use ramet_protocol::agent::{Input, Reply, Request};
use ramet_protocol::api::{Code, Empty, Encoding, FileOrDirectory, WriteFile};
use ramet_protocol::limits::MAX_JSON_FILE;
use utoipa::OpenApi;

use super::link::{self, Received, in_time, out_of_turn};
use super::stream::Upgrade;
use super::{AsUser, USER_HEADER};
use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::Routes;
use crate::http::extract::Params;

const MAX_FILE_BYTES: usize = MAX_JSON_FILE.0 as usize;

#[derive(OpenApi)]
#[openapi(paths(read_file, write_file, pack, unpack))]
struct Description;

/// A path's slashes may be escaped or not, which OpenAPI has no way to say.
pub fn routes() -> Routes {
    Routes::with_openapi(Description::openapi())
        .route("/v1/vms/{id}/files/{*path}", get(read_file).put(write_file))
        .route("/v1/vms/{id}/pack/{*path}", get(pack))
        .route("/v1/vms/{id}/unpack/{*path}", get(unpack))
}

/// Read a file of at most 32 MiB, or list a directory
#[utoipa::path(get, path = "/v1/vms/{id}/files/{path}",
    responses((status = OK, body = FileOrDirectory)))]
async fn read_file(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, path)): Params<(String, String)>,
    user: AsUser,
) -> Result<Json<FileOrDirectory>> {
    let action = "read a file in";
    only_as_root(user)?;
    let guest = daemon.guest(&vm, action).await?;
    read(&guest, path).await.map(Json).context(format!("cannot {action} {}", guest.label))
}

pub(super) async fn read(guest: &Guest, path: String) -> Result<FileOrDirectory> {
    let (reply, mut receiver, _sender) = link::request(guest, &Request::ReadFile { path }).await?;
    match reply {
        Reply::Directory { entries } => return Ok(FileOrDirectory::Directory { files: entries }),
        Reply::Ready => {}
        _ => return Err(out_of_turn()),
    }
    let mut content = Vec::new();
    loop {
        match in_time(guest, receiver.next()).await? {
            Received::Data(_, bytes) if content.len() + bytes.len() > MAX_FILE_BYTES => {
                return Err(too_large());
            }
            Received::Data(_, bytes) => content.extend(bytes),
            Received::Reply(Reply::Done) => break,
            Received::Reply(_) => return Err(out_of_turn()),
        }
    }
    let (content, encoding) = match String::from_utf8(content) {
        Ok(text) => (text, Encoding::Utf8),
        Err(binary) => (BASE64_STANDARD.encode(binary.as_bytes()), Encoding::Base64),
    };
    Ok(FileOrDirectory::File { content, encoding })
}

/// Write a file of at most 32 MiB
///
/// The file is replaced in one step and keeps its mode and owner. Missing directories are made.
#[utoipa::path(put, path = "/v1/vms/{id}/files/{path}",
    request_body = WriteFile, responses((status = OK, body = Empty)))]
async fn write_file(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, path)): Params<(String, String)>,
    user: AsUser,
    body: Body,
) -> Result<Json<Empty>> {
    let action = "write a file in";
    only_as_root(user)?;
    let content = decode(&to_bytes(body, 2 * MAX_FILE_BYTES).await.map_err(|_| too_large())?)?;
    let guest = daemon.guest(&vm, action).await?;
    write(&guest, path, &content).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(Json(Empty {}))
}

fn decode(body: &[u8]) -> Result<Vec<u8>> {
    let WriteFile { content, encoding } =
        serde_json::from_slice(body).map_err(|error| Error::bad_request(format!("bad body: {error}")))?;
    let content = match encoding.unwrap_or_default() {
        Encoding::Utf8 => content.into_bytes(),
        Encoding::Base64 => BASE64_STANDARD
            .decode(content)
            .map_err(|error| Error::bad_request(format!("content is not base64: {error}")))?,
    };
    if content.len() > MAX_FILE_BYTES { Err(too_large()) } else { Ok(content) }
}

async fn write(guest: &Guest, path: String, content: &[u8]) -> Result<()> {
    let (Reply::Ready, mut receiver, mut sender) = link::request(guest, &Request::WriteFile { path }).await?
    else {
        return Err(out_of_turn());
    };
    // After a failure the agent still takes all the data, so its reply can wait.
    let exchange = async {
        for chunk in content.chunks(CHUNK_BYTES) {
            sender.data(chunk).await;
        }
        sender.input(Input::End).await;
        receiver.next().await
    };
    match in_time(guest, exchange).await? {
        Received::Reply(Reply::Done) => Ok(()),
        _ => Err(out_of_turn()),
    }
}

/// Get a file, link or directory as a tar archive, on a WebSocket
///
/// The daemon sends `{"type": "ready"}`; then the archive, in binary messages that each start with
/// a byte of 1; and last `{"type": "done"}` or `{"type": "error", "code", "message"}`. The archive's
/// one top entry has the path's last name, which is `.` for a path that ends in `/.`.
#[utoipa::path(get, path = "/v1/vms/{id}/pack/{path}", responses((status = SWITCHING_PROTOCOLS)))]
async fn pack(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, path)): Params<(String, String)>,
    user: AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "copy from";
    only_as_root(user)?;
    Ok(upgrade.relay(daemon.guest(&vm, action).await?, action, Request::Pack { path }))
}

/// Unpack a tar archive, sent on a WebSocket
///
/// Send the archive in binary messages of at most 4 MiB, and then `{"type": "end"}`. Its one top
/// entry lands inside the path if that is a directory, and otherwise becomes the path. Each file is
/// replaced in one step. The daemon sends `{"type": "ready"}`, and last `{"type": "done"}` or
/// `{"type": "error", "code", "message"}`.
#[utoipa::path(get, path = "/v1/vms/{id}/unpack/{path}", responses((status = SWITCHING_PROTOCOLS)))]
async fn unpack(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, path)): Params<(String, String)>,
    user: AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "copy to";
    only_as_root(user)?;
    Ok(upgrade.relay(daemon.guest(&vm, action).await?, action, Request::Unpack { path }))
}

fn only_as_root(AsUser(user): AsUser) -> Result<()> {
    if user.is_none_or(|user| user == "root") {
        return Ok(());
    }
    Err(Error::new(
        Code::UnsupportedOption,
        format!("files are read and written as root; leave out {USER_HEADER}"),
    ))
}

fn too_large() -> Error {
    Error::new(Code::TooLarge, format!("a file in JSON is at most {MAX_JSON_FILE}; use `ramet vm cp`"))
}
