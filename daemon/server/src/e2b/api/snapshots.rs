//! Snapshots. They are Ramet's own, whoever took them, and each can be a template.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use ramet_protocol::api::{Name, Snapshot, SnapshotVm};
use ramet_store::{Attempt, Wanted};
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Asked, Filter, Id};
use super::list::Page;
use crate::e2b::fault::{Fault, Result};
use crate::state::Shared;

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

pub async fn take(State(server): Shared, id: Id, asked: Asked<Take>) -> Result<(StatusCode, Json<Value>)> {
    let Take { name, memory } = asked?.0;
    if memory == Some(false) {
        return Err(Fault::unsupported("memory: false"));
    }
    let id = server.sandboxes.get(&id?.0)?.vm.id;
    let attempt = Attempt::fresh()?;
    let request = SnapshotVm { name, ..SnapshotVm::default() };
    let taken = server.engine.take_snapshot(id.as_str(), request, attempt).await?;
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

pub async fn list(State(server): Shared, search: Filter<Search>) -> Result<Response> {
    let Search { sandbox, name, limit, next_token } = search?.0;
    let mut page = Page::new(limit)?;
    let name = name.as_deref().map(untagged);
    // One at a time, since a page gives the position of only its last entry.
    let mut wanted = Wanted { after: next_token.unwrap_or(0), limit: Some(1), ..Wanted::default() };
    loop {
        let mut found = server.engine.snapshot_records(&wanted)?;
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

pub async fn remove(State(server): Shared, id: Id) -> Result<StatusCode> {
    let id = server.engine.snapshot_record(untagged(&id?.0))?.id;
    server.engine.delete_snapshot(id.as_str(), true).await?;
    Ok(StatusCode::NO_CONTENT)
}
