//! The route of a VM's history.

use axum::Json;
use axum::extract::State;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{EventKind, History};
use ramet_store::history::Span;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::events::page_size;
use super::extract::{Params, Query};
use crate::state::{Routes, Shared};

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(vm_history))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// Only the events after the one with this id.
    after: Option<u64>,
    /// Only the events before the one with this id.
    before: Option<u64>,
    /// Only the events of these kinds, with commas between them.
    kind: Option<String>,
    /// Which come first. Default `oldest`.
    #[param(inline)]
    order: Option<Order>,
    /// Default 1000.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
enum Order {
    Oldest,
    Newest,
}

/// Read a VM's history
///
/// It has each change of state, command, fork, snapshot and checkpoint, and who asked for it. This
/// wakes nothing, and works for a week after the VM is deleted.
#[utoipa::path(get, path = "/v1/vms/{id}/history", params(Reading), responses((status = OK, body = History)))]
async fn vm_history(
    State(server): Shared,
    Params(vm): Params<String>,
    Query(Reading { after, before, kind, order, limit }): Query<Reading>,
) -> Result<Json<History>> {
    let span = Span {
        after: after.unwrap_or(0),
        before: before.unwrap_or(u64::MAX),
        kinds: kind.map(|names| names.split(',').map(parse_kind).collect()).transpose()?,
        newest_first: order == Some(Order::Newest),
        limit: page_size(limit)?,
    };
    server.engine.history(&vm, &span).await.map(Json)
}

fn parse_kind(name: &str) -> Result<EventKind> {
    // An unknown name would be read as `changed`.
    let kind = serde_json::from_value::<EventKind>(name.into()).ok().filter(|kind| kind.to_string() == name);
    kind.ok_or_else(|| {
        Error::bad_request(format!(
            "kind: no event is of the kind {name:?}; /openapi.json lists each EventKind"
        ))
    })
}
