//! The list of sandboxes, and the pages of every list.

use axum::Json;
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::percent_decode_str;
use ramet_protocol::limits::MAX_SANDBOX_PAGE;
use ramet_store::sandboxes::SandboxRecord;
use serde::Deserialize;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::describe;
use super::extract::Filter;
use crate::e2b::fault::{Fault, Result};
use crate::state::Shared;

/// How many rows are read at a time, in search of those that a filter lets through.
const BATCH: u32 = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Wanted {
    metadata: Option<String>,
    /// Separated by commas.
    state: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
    order: Option<Order>,
    limit: Option<u32>,
    next_token: Option<i64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

pub async fn list(State(server): Shared, wanted: Filter<Wanted>) -> Result<Response> {
    let wanted = wanted?.0;
    let metadata = metadata(wanted.metadata.as_deref().unwrap_or_default())?;
    let states: Vec<_> = wanted.state.as_deref().unwrap_or("running,paused").split(',').collect();
    if let Some(state) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(Fault::invalid(format!("state is running or paused, not {state:?}")));
    }
    let started_after = wanted.started_after.as_deref().map(unix_millis).transpose()?;
    let template = wanted.template.as_deref().map(super::snapshots::untagged);
    let matches = |SandboxRecord { terms, started_at, .. }: &SandboxRecord| {
        metadata.iter().all(|(name, value)| terms.metadata.get(name) == Some(value))
            && started_after.is_none_or(|after| i128::from(*started_at) >= after)
            && template.is_none_or(|name| terms.template == name || terms.alias.as_deref() == Some(name))
    };

    let mut page = Page::new(wanted.limit)?;
    let mut after = wanted.next_token;
    loop {
        let batch = server.sandboxes.page(after, wanted.order != Some(Order::Asc), BATCH)?;
        let Some((last, _)) = batch.last() else { return Ok(page.finish(false)) };
        after = Some(*last);
        for (position, record) in batch.into_iter().filter(|(_, record)| matches(record)) {
            let sandbox = server.sandboxes.with_vm(record)?;
            if let Some(sandbox) = sandbox.filter(|sandbox| states.contains(&describe::state(sandbox)))
                && !page.add(position, describe::describe(&server, &sandbox))
            {
                return Ok(page.finish(true));
            }
        }
        tokio::task::yield_now().await;
    }
}

/// A query within the query, whose names and values the packages escape once more.
fn metadata(text: &str) -> Result<Vec<(String, String)>> {
    let pairs: Vec<(String, String)> =
        serde_html_form::from_str(text).map_err(|error| Fault::invalid(format!("metadata: {error}")))?;
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(pairs.iter().map(|(name, value)| (unescape(name), unescape(value))).collect())
}

fn unix_millis(text: &str) -> Result<i128> {
    let time = OffsetDateTime::parse(text, &Rfc3339)
        .map_err(|_| Fault::invalid(format!("startedAfter: {text:?} is no time in RFC 3339")))?;
    Ok(time.unix_timestamp_nanos() / 1_000_000)
}

pub struct Page {
    limit: usize,
    entries: Vec<Value>,
    last_position: i64,
}

impl Page {
    pub fn new(limit: Option<u32>) -> Result<Self> {
        match limit.unwrap_or(MAX_SANDBOX_PAGE) {
            limit @ 1..=MAX_SANDBOX_PAGE => {
                Ok(Self { limit: limit as usize, entries: Vec::new(), last_position: 0 })
            }
            limit => Err(Fault::invalid(format!("limit is 1 to {MAX_SANDBOX_PAGE}, not {limit}"))),
        }
    }

    /// Says whether there was room for it.
    pub fn add(&mut self, position: i64, entry: Value) -> bool {
        let has_room = self.entries.len() < self.limit;
        if has_room {
            self.entries.push(entry);
            self.last_position = position;
        }
        has_room
    }

    pub fn finish(self, has_more: bool) -> Response {
        let next = has_more.then(|| ("X-Next-Token", self.last_position.to_string()));
        (AppendHeaders(next), Json(self.entries)).into_response()
    }
}
