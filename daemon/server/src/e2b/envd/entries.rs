//! Describing, listing, making, moving and removing what a path names.

use axum::http::StatusCode;
use ramet_machine::guest::Guest;
use ramet_protocol::agent::Entry;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use crate::e2b::fault::{Fault, Result};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AtPath {
    path: String,
}

async fn reach(call: &Call, path: &str) -> Result<(Guest, String)> {
    let guest = call.guest().await?;
    let path = call.resolve(&guest, path).await?;
    Ok((guest, path))
}

async fn describe(call: &Call, guest: &Guest, path: &str, depth: u32) -> Result<Vec<Entry>> {
    Ok(guest.entries(path, Some(&call.user), depth).await?)
}

/// Nothing if it does not exist.
pub async fn find_entry(call: &Call, guest: &Guest, path: &str) -> Result<Option<Entry>> {
    match describe(call, guest, path, 0).await {
        Err(fault) if fault.status == StatusCode::NOT_FOUND => Ok(None),
        entries => Ok(entries?.pop()),
    }
}

async fn with_entry(call: &Call, guest: &Guest, path: &str) -> Result<Value> {
    Ok(json!({ "entry": describe(call, guest, path, 0).await?.first().map(show) }))
}

pub fn name_of(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or(path)
}

fn show(Entry { path, status, link }: &Entry) -> Value {
    let mode = u32::from_str_radix(&status.permissions, 8).unwrap_or(0) & 0o777;
    // A link has the type of what it leads to. The packages leave out of a list what has no type.
    let (kind, letter) = match (status.is_directory, status.is_file, status.is_symlink) {
        (true, _, is_link) => ("FILE_TYPE_DIRECTORY", if is_link { 'L' } else { 'd' }),
        (_, false, true) => ("FILE_TYPE_SYMLINK", 'L'),
        (.., is_link) => ("FILE_TYPE_FILE", if is_link { 'L' } else { '-' }),
    };
    let bits =
        "rwxrwxrwx".chars().enumerate().map(|(at, bit)| if mode & (0o400 >> at) == 0 { '-' } else { bit });
    json!({
        "name": name_of(path),
        "path": path,
        "type": kind,
        "size": status.size.to_string(),
        "mode": mode,
        "permissions": String::from_iter([letter].into_iter().chain(bits)),
        "owner": status.owner,
        "group": status.group,
        "modifiedTime": status.modified,
        "isSymlink": status.is_symlink,
        "symlinkTarget": link,
    })
}

pub async fn stat(call: Call, AtPath { path }: AtPath) -> Result<Value> {
    let (guest, path) = reach(&call, &path).await?;
    with_entry(&call, &guest, &path).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct List {
    path: String,
    depth: u32,
}

pub async fn list(call: Call, List { path, depth }: List) -> Result<Value> {
    let (guest, path) = reach(&call, &path).await?;
    let entries = describe(&call, &guest, &path, depth.max(1)).await?;
    Ok(json!({ "entries": entries.iter().map(show).collect::<Vec<_>>() }))
}

pub async fn make_directory(call: Call, AtPath { path }: AtPath) -> Result<Value> {
    let (guest, path) = reach(&call, &path).await?;
    if find_entry(&call, &guest, &path).await?.is_some_and(|entry| entry.status.is_directory) {
        return Err(Fault::conflict(format!("the directory {path:?} exists")));
    }
    guest.make_directory(&path, Some(&call.user), true).await?;
    with_entry(&call, &guest, &path).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn rename(call: Call, Move { source, destination }: Move) -> Result<Value> {
    let (guest, path) = reach(&call, &source).await?;
    let to = call.resolve(&guest, &destination).await?;
    guest.rename(&path, Some(&call.user), &to).await?;
    with_entry(&call, &guest, &to).await
}

/// A directory goes with all that is in it, and what is gone already is no error.
pub async fn remove(call: Call, AtPath { path }: AtPath) -> Result<Value> {
    if path.is_empty() {
        return Err(Fault::invalid("path is empty"));
    }
    let (guest, path) = reach(&call, &path).await?;
    match guest.remove(&path, Some(&call.user), true).await.map_err(Fault::from) {
        Err(fault) if fault.status != StatusCode::NOT_FOUND => Err(fault),
        _ => Ok(json!({})),
    }
}
