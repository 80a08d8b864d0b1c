//! The route of a VM's history.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{EventKind, History, VmId};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::events::page_size;
use super::extract::{Params, Query};
use crate::Daemon;
use crate::database::Kind;
use crate::database::history::Span;
use crate::error::{Error, Result};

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
    State(daemon): State<Arc<Daemon>>,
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
    let page = daemon.database.history(&find(&daemon, &vm)?, &span)?;
    // As in `Daemon::read_events`.
    daemon.database.sync().await?;
    Ok(Json(page))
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

/// A name is that of the VM which has it now, or else of the last that had it.
fn find(daemon: &Daemon, id_or_name: &str) -> Result<VmId> {
    daemon.vm(id_or_name).map(|vm| vm.id).or_else(|missing| {
        let buried = daemon.database.tombstone(Kind::Vm, id_or_name)?.map(|stone| stone.id);
        match buried.as_deref().unwrap_or(id_or_name).parse() {
            Ok(id) if daemon.database.has_history(&id)? => Ok(id),
            _ => Err(missing),
        }
    })
}
