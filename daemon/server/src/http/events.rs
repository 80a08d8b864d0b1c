//! The routes of events.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use ramet_base::error::{Error, Result};
use ramet_protocol::api::EventList;
use ramet_protocol::limits::MAX_PAGE_ENTRIES;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::Query;
use super::updates::KEEP_ALIVE;
use crate::state::{Routes, Server, Shared};

const LAST_ID_HEADER: &str = "Last-Event-ID";

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(follow_events)).routes(routes!(list_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Following {
    /// Only the events of this VM, by id or name, or of the snapshot with this id.
    vm: Option<String>,
    /// Begin after the event with this id, or with 0 at the oldest that is kept. Default: now.
    after: Option<u64>,
    /// Also each command, and each fork and snapshot as an event of its source.
    all: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// Only the events of this VM, by id or name, or of the snapshot with this id.
    vm: Option<String>,
    /// Begin after the event with this id. Default: at the oldest that is kept.
    after: Option<u64>,
    /// Default 1000.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// Also each command, and each fork and snapshot as an event of its source.
    all: Option<bool>,
}

/// List past events.
#[utoipa::path(get, path = "/v1/events/history", params(Listing), responses((status = OK, body = EventList)))]
async fn list_events(
    State(server): Shared,
    Query(Listing { vm, after, limit, all }): Query<Listing>,
) -> Result<Json<EventList>> {
    let limit = page_size(limit)?;
    let subject = subject(&server, vm)?;
    server.engine.events(subject.as_deref(), after.unwrap_or(0), limit, all == Some(true)).await.map(Json)
}

pub(super) fn page_size(limit: Option<u32>) -> Result<u32> {
    match limit.unwrap_or(MAX_PAGE_ENTRIES) {
        limit @ 1..=MAX_PAGE_ENTRIES => Ok(limit),
        limit => {
            Err(Error::bad_request(format!("limit: a page has 1 to {MAX_PAGE_ENTRIES} events, not {limit}")))
        }
    }
}

/// Follow events until the daemon shuts down.
///
/// The data of each server-sent event is an `Event`. One named `missed` says instead that some
/// events are no longer kept.
#[utoipa::path(get, path = "/v1/events",
    params(Following, ("Last-Event-ID" = Option<u64>, Header, nullable = false, description = "Overrides `after`.")),
    responses((status = OK, content_type = "text/event-stream", body = String)))]
async fn follow_events(
    State(server): Shared,
    Query(Following { vm, after, all }): Query<Following>,
    headers: HeaderMap,
) -> Result<Sse<impl Stream<Item = Result<sse::Event>>>> {
    let subject = subject(&server, vm)?;
    let resumed = headers.get(LAST_ID_HEADER).map(|id| {
        let id = id.to_str().ok().and_then(|id| id.parse().ok());
        id.ok_or_else(|| Error::bad_request(format!("{LAST_ID_HEADER} is not the id of an event")))
    });
    let (after, first) = match resumed.transpose()?.or(after) {
        Some(after) => (after, sse::Event::default().comment("")),
        // With this, a client that is cut off before its first event misses none.
        None => {
            let newest = server.engine.last_event_id().await?;
            (newest, sse::Event::default().id(newest.to_string()))
        }
    };
    let pages = stream::try_unfold((server, subject, after), move |(server, subject, after)| async move {
        let Some(page) = server.engine.next_events(subject.as_deref(), after, all == Some(true)).await?
        else {
            return Ok(None);
        };
        let missed = page.missed.then(|| Ok(sse::Event::default().event("missed").data("{}")));
        let events = page.events.into_iter().map(|event| {
            sse::Event::default().id(event.id.to_string()).json_data(event).map_err(Error::internal)
        });
        Ok::<_, Error>(Some((
            stream::iter(missed.into_iter().chain(events)),
            (server, subject, page.last_id),
        )))
    });
    Ok(Sse::new(stream::iter([Ok(first)]).chain(pages.try_flatten()))
        .keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
}

fn subject(server: &Server, vm: Option<String>) -> Result<Option<String>> {
    vm.map(|vm| server.engine.event_subject(&vm)).transpose()
}
