//! Single files and directories, as JSON.

use axum::Json;
use axum::body::to_bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::{Found, Guest, NewFile};
use ramet_protocol::agent::{DirectoryEntry, FileStatus};
use ramet_protocol::api::{Code, Empty, FileOrDirectory, MakeDirectory, WriteFile};
use ramet_protocol::limits::MAX_JSON_FILE;
use serde::Deserialize;
use utoipa::{IntoParams, OpenApi};

use super::content;
use super::paths::{Target, VmPath, locate};
use crate::http::extract::{self, Body, Query};
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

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
    State(server): Shared,
    VmPath { vm, path }: VmPath,
    AsUser(user): AsUser,
) -> Result<Response> {
    let action = "read a file in";
    let guest = server.engine.guest(&vm, action).await?;
    Ok(
        match read(&guest, &path, user.as_deref())
            .await
            .context(format!("cannot {action} {}", guest.label))?
        {
            Content::File(bytes) => content::respond(bytes),
            Content::Directory(files) => Json(FileOrDirectory::Directory { files }).into_response(),
        },
    )
}

#[derive(Debug, PartialEq)]
pub(super) enum Content {
    File(Vec<u8>),
    Directory(Vec<DirectoryEntry>),
}

pub(super) async fn read(guest: &Guest, path: &str, user: Option<&str>) -> Result<Content> {
    let path = guest.resolve(user, path).await?;
    let mut download = match guest.read(&path, user).await? {
        Found::Directory(entries) => return Ok(Content::Directory(entries)),
        Found::File(download) => download,
    };
    let mut content = Vec::new();
    while let Some(bytes) = download.next(guest).await? {
        if content.len() + bytes.len() > MAX_FILE_BYTES {
            return Err(too_large());
        }
        content.extend(bytes);
    }
    Ok(Content::File(content))
}

/// Write a file of at most 32 MiB
///
/// The file is replaced in one step. Missing directories are made.
#[utoipa::path(put, path = "/v1/vms/{id}/files/{path}", params(AsUser),
    request_body = WriteFile, responses((status = OK, body = Empty)))]
async fn put_file(
    State(server): Shared,
    VmPath { vm, path }: VmPath,
    AsUser(user): AsUser,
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
    let guest = server.engine.guest(&vm, action).await?;
    let written =
        write(&guest, &path, user.as_deref(), NewFile { mode, owner, defers_sync: false }, &content).await;
    written.map(|()| Json(Empty {})).context(format!("cannot {action} {}", guest.label))
}

pub(super) async fn write(
    guest: &Guest,
    path: &str,
    user: Option<&str>,
    file: NewFile,
    bytes: &[u8],
) -> Result<()> {
    guest.write(&guest.resolve(user, path).await?, user, file, bytes).await
}

fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| Error::bad_request(format!("mode: {text:?} is not an octal mode like \"644\"")))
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
    State(server): Shared,
    at: VmPath,
    AsUser(user): AsUser,
    Query(Removal { recursive }): Query<Removal>,
    _: Body<Empty>,
) -> Result<Json<Empty>> {
    let Target { guest, path, what } = locate(&server, at, user.as_deref(), "remove a file in").await?;
    guest.remove(&path, user.as_deref(), recursive.unwrap_or(false)).await.context(what)?;
    Ok(Json(Empty {}))
}

/// Describe a file, link or directory
#[utoipa::path(get, path = "/v1/vms/{id}/stat/{path}", params(AsUser), responses((status = OK, body = FileStatus)))]
async fn stat_file(State(server): Shared, at: VmPath, AsUser(user): AsUser) -> Result<Json<FileStatus>> {
    let Target { guest, path, what } = locate(&server, at, user.as_deref(), "describe a file in").await?;
    guest.stat(&path, user.as_deref()).await.map(Json).context(what)
}

/// Make a directory
#[utoipa::path(post, path = "/v1/vms/{id}/mkdir/{path}", params(AsUser), request_body = MakeDirectory,
    responses((status = OK, body = Empty)))]
async fn make_directory(
    State(server): Shared,
    at: VmPath,
    AsUser(user): AsUser,
    Body(MakeDirectory { recursive }): Body<MakeDirectory>,
) -> Result<Json<Empty>> {
    let Target { guest, path, what } = locate(&server, at, user.as_deref(), "make a directory in").await?;
    guest.make_directory(&path, user.as_deref(), recursive).await.context(what)?;
    Ok(Json(Empty {}))
}

fn too_large() -> Error {
    Error::new(Code::TooLarge, format!("a file in JSON is at most {MAX_JSON_FILE}; use `ramet vm cp`"))
}
