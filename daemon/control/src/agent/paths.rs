//! Makes the path of a file call name what it would name in a command.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::api::Code;

use super::link::{self, out_of_turn};
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::http::extract::Params;
use crate::http::is_freestyle;

/// The `{id}` and the `{path}` of a route.
pub struct VmPath {
    pub vm: String,
    pub path: String,
}

impl<S: Send + Sync> FromRequestParts<S> for VmPath {
    type Rejection = Error;

    /// In `files/tmp/note`, the slash after `files` is the root, so a relative path has to start with `./`
    /// or `../`. Freestyle's clients always send a path as their user wrote it.
    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Params((vm, path)) = Params::<(String, String)>::from_request_parts(parts, state).await?;
        let is_explicit = path.starts_with('~') || matches!(path.split('/').next(), Some("" | "." | ".."));
        let path = if is_explicit || is_freestyle(&parts.headers) { path } else { format!("/{path}") };
        Ok(Self { vm, path })
    }
}

/// An absolute path. `~` and `~NAME` are as in a shell, and a relative path starts where a command of
/// `user` does. The end of the path stays as it is, since a last `/` or `/.` has a meaning.
pub async fn resolve(guest: &Guest, user: Option<&str>, path: &str) -> Result<String> {
    if path.starts_with('/') {
        return Ok(path.into());
    }
    let user = user.or(guest.user.as_deref());
    if let Some(after_tilde) = path.strip_prefix('~') {
        let (name, rest) = after_tilde.split_once('/').unwrap_or((after_tilde, ""));
        if let Some(home) = expand_tilde(guest, user, name).await? {
            return Ok(join(&home, rest));
        }
    }
    Ok(join(&starting_directory(guest, user).await?, path))
}

/// Nothing if `name` is no account, which makes it a file's name like any other.
async fn expand_tilde(guest: &Guest, user: Option<&str>, name: &str) -> Result<Option<String>> {
    if name.is_empty() {
        return match guest.env.get("HOME").filter(|home| home.starts_with('/')) {
            Some(home) => Ok(Some(home.clone())),
            None => home(guest, user).await.map(Some),
        };
    }
    // The agent would take these for a user's number, or for a user and a group.
    if name.parse::<u32>().is_ok() || name.contains(':') {
        return Ok(None);
    }
    match home(guest, Some(name)).await {
        Err(error) if error.code == Code::BadRequest => Ok(None),
        found => found.map(Some),
    }
}

async fn starting_directory(guest: &Guest, user: Option<&str>) -> Result<String> {
    let workdir = guest.workdir.as_deref().unwrap_or_default();
    if workdir.starts_with('/') {
        return Ok(workdir.into());
    }
    let home = home(guest, user).await?;
    // A command whose user cannot enter its home starts at the root.
    let inside = Request::Stat { path: join(&home, "."), user: user.map(String::from) };
    match link::ask(guest, inside).await {
        Err(error) if matches!(error.code, Code::NotFound | Code::Forbidden | Code::BadRequest) => {
            Ok(join("/", workdir))
        }
        entered => entered.map(|_| join(&home, workdir)),
    }
}

async fn home(guest: &Guest, user: Option<&str>) -> Result<String> {
    // For a command with no user, the agent looks nothing up either.
    let Some(user) = user else { return Ok("/root".into()) };
    match link::ask(guest, Request::Home { user: user.into() }).await? {
        Reply::Home { path } => Ok(path),
        _ => Err(out_of_turn()),
    }
}

fn join(directory: &str, rest: &str) -> String {
    format!("{}/{rest}", directory.trim_end_matches('/'))
}
