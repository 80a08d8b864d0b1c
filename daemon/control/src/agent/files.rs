//! Single files and directories, as JSON.

use std::sync::Arc;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use ramet_protocol::agent::{DirectoryEntry, FileStatus, Reply, Request};
use ramet_protocol::api::{Code, Empty, FileOrDirectory, MakeDirectory, WriteFile};
use ramet_protocol::limits::MAX_JSON_FILE;
use serde::Deserialize;
use utoipa::{IntoParams, OpenApi};

use super::link::{self, Received, in_time, out_of_turn, require_full};
use super::paths::{self, VmPath};
use super::{AsUser, content};
use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::Routes;
use crate::http::extract::{self, Body, Query};

const MAX_FILE_BYTES: usize = MAX_JSON_FILE.0 as usize;
/// With room for base64, or for escapes.
pub const MAX_FILE_BODY_BYTES: usize = 2 * MAX_FILE_BYTES;
const FILE_ROUTE: &str = "/v1/vms/{id}/files/{*path}";

#[derive(OpenApi)]
#[openapi(paths(read_file, put_file, remove_file, stat_file, make_directory))]
struct Description;

/// A path's slashes may be escaped or not, which OpenAPI has no way to say.
pub fn routes() -> Routes {
    Routes::with_openapi(Description::openapi())
        .route(FILE_ROUTE, get(read_file).put(put_file))
        .route("/v1/vms/{id}/stat/{*path}", get(stat_file))
        .route("/v1/vms/{id}/mkdir/{*path}", post(make_directory))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().route(FILE_ROUTE, delete(remove_file))
}

/// Read a file of at most 32 MiB, or list a directory
#[utoipa::path(get, path = "/v1/vms/{id}/files/{path}", params(AsUser),
    responses((status = OK, body = FileOrDirectory)))]
async fn read_file(
    State(daemon): State<Arc<Daemon>>,
    VmPath { vm, path }: VmPath,
    user: AsUser,
) -> Result<Response> {
    let action = "read a file in";
    let guest = daemon.guest(&vm, action).await?;
    Ok(match read(&guest, path, user).await.context(format!("cannot {action} {}", guest.label))? {
        Found::File(bytes) => content::respond(bytes),
        Found::Directory(files) => Json(FileOrDirectory::Directory { files }).into_response(),
    })
}

#[derive(Debug, PartialEq)]
pub(super) enum Found {
    File(Vec<u8>),
    Directory(Vec<DirectoryEntry>),
}

pub(super) async fn read(guest: &Guest, path: String, user: AsUser) -> Result<Found> {
    let path = paths::resolve(guest, user.0.as_deref(), &path).await?;
    let request = Request::ReadFile { path, user: user.checked(guest)? };
    let (reply, mut receiver, _sender) = link::request(guest, &request).await?;
    match reply {
        Reply::Directory { entries } => return Ok(Found::Directory(entries)),
        Reply::Ready => {}
        _ => return Err(out_of_turn()),
    }
    let mut content = Vec::new();
    loop {
        match in_time(guest, receiver.next()).await? {
            Received::Data(_, bytes) if content.len() + bytes.len() > MAX_FILE_BYTES => {
                return Err(too_large());
            }
            Received::Data(_, bytes) if !bytes.is_empty() => content.extend(bytes),
            Received::Reply(Reply::Done) => break,
            _ => return Err(out_of_turn()),
        }
    }
    Ok(Found::File(content))
}

/// Write a file of at most 32 MiB
///
/// The file is replaced in one step. Missing directories are made.
#[utoipa::path(put, path = "/v1/vms/{id}/files/{path}", params(AsUser),
    request_body = WriteFile, responses((status = OK, body = Empty)))]
async fn put_file(
    State(daemon): State<Arc<Daemon>>,
    VmPath { vm, path }: VmPath,
    user: AsUser,
    body: axum::body::Body,
) -> Result<Json<Empty>> {
    let WriteFile { content, encoding, mode, owner } =
        extract::parse(&to_bytes(body, MAX_FILE_BODY_BYTES).await.map_err(|_| too_large())?)?;
    let content = content::decode(content, encoding.unwrap_or_default())?;
    if content.len() > MAX_FILE_BYTES {
        return Err(too_large());
    }
    let mode = mode.as_deref().map(parse_mode).transpose()?;
    let action = "write a file in";
    let guest = daemon.guest(&vm, action).await?;
    let written = write(&guest, path, user, &content, mode, owner).await;
    written.map(|()| Json(Empty {})).context(format!("cannot {action} {}", guest.label))
}

fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| Error::bad_request(format!("mode: {text:?} is not an octal mode like \"644\"")))
}

/// As root.
pub async fn write_file(
    guest: &Guest,
    path: &str,
    bytes: &[u8],
    mode: Option<u32>,
    owner: Option<String>,
) -> Result<()> {
    write(guest, path.into(), AsUser(None), bytes, mode, owner).await
}

pub(super) async fn write(
    guest: &Guest,
    path: String,
    user: AsUser,
    bytes: &[u8],
    mode: Option<u32>,
    owner: Option<String>,
) -> Result<()> {
    if mode.is_some() || owner.is_some() {
        require_full(guest)?;
    }
    let path = paths::resolve(guest, user.0.as_deref(), &path).await?;
    link::upload(
        guest,
        Request::WriteFile { path, user: user.checked(guest)?, mode, owner, defers_sync: false },
        bytes,
    )
    .await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Removal {
    /// Remove a directory with all that is in it.
    recursive: Option<bool>,
}

/// Remove a file, a link or an empty directory
#[utoipa::path(delete, path = "/v1/vms/{id}/files/{path}", params(AsUser, Removal),
    responses((status = OK, body = Empty)))]
async fn remove_file(
    State(daemon): State<Arc<Daemon>>,
    at: VmPath,
    AsUser(user): AsUser,
    Query(Removal { recursive }): Query<Removal>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    let request = |path, user| Request::Remove { path, user, recursive: recursive.unwrap_or(false) };
    done(ask(&daemon, at, user, "remove a file in", request).await?)
}

/// Describe a file, link or directory
#[utoipa::path(get, path = "/v1/vms/{id}/stat/{path}", params(AsUser), responses((status = OK, body = FileStatus)))]
async fn stat_file(
    State(daemon): State<Arc<Daemon>>,
    at: VmPath,
    AsUser(user): AsUser,
) -> Result<Json<FileStatus>> {
    match ask(&daemon, at, user, "describe a file in", |path, user| Request::Stat { path, user }).await? {
        Reply::Status(status) => Ok(Json(status)),
        _ => Err(out_of_turn()),
    }
}

/// Make a directory
#[utoipa::path(post, path = "/v1/vms/{id}/mkdir/{path}", params(AsUser), request_body = MakeDirectory,
    responses((status = OK, body = Empty)))]
async fn make_directory(
    State(daemon): State<Arc<Daemon>>,
    at: VmPath,
    AsUser(user): AsUser,
    Body(MakeDirectory { recursive }): Body<MakeDirectory>,
) -> Result<Json<Empty>> {
    let request = |path, user| Request::MakeDirectory { path, user, recursive };
    done(ask(&daemon, at, user, "make a directory in", request).await?)
}

/// `request` is given the absolute path and the user.
async fn ask(
    daemon: &Arc<Daemon>,
    at: VmPath,
    user: Option<String>,
    action: &str,
    request: impl FnOnce(String, Option<String>) -> Request,
) -> Result<Reply> {
    let guest = daemon.guest(&at.vm, action).await?;
    let what = format!("cannot {action} {}", guest.label);
    require_full(&guest).context(&what)?;
    let path = paths::resolve(&guest, user.as_deref(), &at.path).await.context(&what)?;
    link::ask(&guest, request(path, user)).await.context(what)
}

fn done(reply: Reply) -> Result<Json<Empty>> {
    if reply == Reply::Done { Ok(Json(Empty {})) } else { Err(out_of_turn()) }
}

fn too_large() -> Error {
    Error::new(Code::TooLarge, format!("a file in JSON is at most {MAX_JSON_FILE}; use `ramet vm cp`"))
}
