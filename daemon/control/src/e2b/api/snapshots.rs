//! Snapshots. They are Ramet's own, whoever took them, and each can be a template.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use ramet_protocol::api::{Name, Snapshot, SnapshotVm};
use serde::Deserialize;
use serde_json::{Value, json};

use super::list::Page;
use super::{Asked, Filter, Id, Shared};
use crate::attempt::Attempt;
use crate::database::Wanted;
use crate::e2b::fault::{Fault, Result};
use crate::e2b::sandbox::Sandbox;
use crate::verbs::{delete, snapshot};

/// Snapshots have no tags, so this one means the same as none.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id, "names": snapshot.name.as_slice() })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Take {
    name: Option<Name>,
    memory: Option<bool>,
}

pub async fn take(State(daemon): Shared, id: Id, asked: Asked<Take>) -> Result<(StatusCode, Json<Value>)> {
    let Take { name, memory } = asked?.0;
    if memory == Some(false) {
        return Err(Fault::unsupported("memory: false"));
    }
    let (id, attempt) = (Sandbox::get(&daemon, &id?.0)?.vm.id, Attempt::fresh()?);
    let request = SnapshotVm { name, ..SnapshotVm::default() };
    let taken = daemon.carry_out(|daemon| snapshot::take(daemon, id.to_string(), request, attempt)).await?;
    Ok((StatusCode::CREATED, Json(describe(&taken))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Search {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<i64>,
}

pub async fn list(State(daemon): Shared, search: Filter<Search>) -> Result<Response> {
    let Search { sandbox, name, limit, next_token } = search?.0;
    let (mut page, name) = (Page::new(limit)?, name.as_deref().map(untagged));
    // One at a time, since a page tells the position of only its last entry.
    let mut wanted = Wanted { after: next_token.unwrap_or(0), limit: Some(1), ..Wanted::default() };
    loop {
        let mut found = daemon.database.snapshots(false, &wanted)?;
        let snapshot = found.entries.pop().filter(|snapshot| {
            sandbox.as_ref().is_none_or(|id| snapshot.source_vm_id.as_str() == id)
                && name.is_none_or(|name| snapshot.label() == name || snapshot.id.as_str() == name)
        });
        if let Some(snapshot) = snapshot
            && !page.add(found.next.unwrap_or_default(), describe(&snapshot.into_api()))
        {
            return Ok(page.finish(true));
        }
        let Some(next) = found.next else { return Ok(page.finish(false)) };
        wanted.after = next;
        tokio::task::coop::consume_budget().await;
    }
}

pub async fn remove(State(daemon): Shared, id: Id) -> Result<StatusCode> {
    let id = daemon.snapshot(untagged(&id?.0))?.id;
    daemon.carry_out(|daemon| delete::snapshot(daemon, id.to_string(), true)).await?;
    Ok(StatusCode::NO_CONTENT)
}
