//! The route of usage. Measuring reads files, so it is asked for by id and is no part of a list.

use axum::Json;
use axum::extract::State;
use futures_util::future::try_join_all;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::UsageList;
use ramet_protocol::limits::MAX_USAGE_IDS;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::Query;
use crate::state::{Routes, Shared};

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(measure_usage))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Wanted {
    /// The id of a VM or a snapshot.
    #[serde(default)]
    #[param(max_items = 100)]
    id: Vec<String>,
}

/// Measure the storage and host memory of some VMs and snapshots. This wakes nothing.
#[utoipa::path(get, path = "/v1/usage", params(Wanted), responses((status = OK, body = UsageList)))]
async fn measure_usage(
    State(server): Shared,
    Query(Wanted { id: ids }): Query<Wanted>,
) -> Result<Json<UsageList>> {
    if ids.len() > MAX_USAGE_IDS {
        let count = ids.len();
        return Err(Error::bad_request(format!("id: at most {MAX_USAGE_IDS} are measured, not {count}")));
    }
    let found = try_join_all(ids.into_iter().map(|id| server.engine.usage(id))).await?;
    Ok(Json(UsageList { usage: found.into_iter().flatten().collect() }))
}
