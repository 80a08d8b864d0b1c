//! The route of usage. Measuring reads files, so it is asked for by id and is no part of a list.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use futures_util::future::try_join_all;
use ramet_protocol::api::{SnapshotId, Usage, UsageList, VmId};
use ramet_protocol::limits::MAX_USAGE_IDS;
use ramet_snapshot::{Footprint, Pool};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::extract::Query;
use crate::error::{Error, Result};
use crate::life::host_memory::proportional_bytes;
use crate::{Daemon, blocking};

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
    State(daemon): State<Arc<Daemon>>,
    Query(Wanted { id: ids }): Query<Wanted>,
) -> Result<Json<UsageList>> {
    if ids.len() > MAX_USAGE_IDS {
        let count = ids.len();
        return Err(Error::bad_request(format!("id: at most {MAX_USAGE_IDS} are measured, not {count}")));
    }
    let found = try_join_all(ids.into_iter().map(|id| measure(&daemon, id))).await?;
    Ok(Json(UsageList { usage: found.into_iter().flatten().collect() }))
}

async fn measure(daemon: &Daemon, id: String) -> Result<Option<Usage>> {
    let (folder, vmm) = if let Ok(vm) = id.parse::<VmId>() {
        (daemon.database.vm(&id)?.map(|vm| daemon.home.place(&vm.folder).dir), daemon.process(&vm))
    } else if let Ok(snapshot) = id.parse::<SnapshotId>() {
        (daemon.database.snapshot(&id)?.map(|_| daemon.home.snapshot(&snapshot)), None)
    } else {
        return Err(Error::bad_request(format!("id: {id:?} is not the id of a VM or a snapshot")));
    };
    let Some(folder) = folder else { return Ok(None) };
    let runner = match vmm {
        Some(vmm) => vmm.read_counters().await.and_then(|status| status.runner_pid),
        None => None,
    };
    let pool = Pool::new(&daemon.home.pool());
    blocking(move || {
        let Footprint { stored_bytes, unique_bytes } = Footprint::of(&folder, &pool);
        Ok(Some(Usage {
            id,
            stored_bytes,
            unique_bytes,
            resident_bytes: runner.and_then(proportional_bytes),
        }))
    })
    .await
}
