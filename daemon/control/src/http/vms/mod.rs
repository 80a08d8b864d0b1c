//! The routes of VMs.

pub mod query;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use futures_util::future::join_all;
use ramet_protocol::api::{
    AwaitVm, ChangeVm, DeletedVm, Empty, ExitedVm, ForkVm, Forks, ResizeVm, RollbackVm, Snapshot, SnapshotVm,
    StartVm, StoppedVm, SuspendedVm, Vm, VmList, VmLogs, VmState,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::create::is_freestyle;
use super::extract::{Body, Params, Query};
use crate::attempt::Attempt;
use crate::error::{Context, Result};
use crate::lifecycle::Verb;
use crate::verbs::power::{self, Outcome};
use crate::{Daemon, blocking, verbs};

use query::Deletion;

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(inspect_vm, change_vm))
        .routes(routes!(resize_vm))
        .routes(routes!(await_vm))
        .routes(routes!(vm_logs))
        .routes(routes!(fork_vm))
        .routes(routes!(snapshot_vm))
        .routes(routes!(rollback_vm))
        .routes(routes!(start_vm))
        .routes(routes!(suspend_vm))
        .routes(routes!(stop_vm))
        .routes(routes!(kill_vm))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(list_vms)).routes(routes!(delete_vm))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// The most VMs in the reply. Default: all.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
    state: Option<VmState>,
    /// `NAME=VALUE`. A VM must have every one.
    #[serde(default)]
    label: Vec<String>,
}

/// List the VMs.
#[utoipa::path(get, path = "/v1/vms", params(Filter), responses((status = OK, body = VmList)))]
async fn list_vms(State(daemon): Shared, Query(filter): Query<Filter>) -> Result<Json<VmList>> {
    let wanted = query::wanted(filter.limit, filter.cursor.as_deref(), &filter.label)?;
    let page = daemon.database.vms(filter.state, &wanted)?;
    let vms = join_all(page.entries.into_iter().map(|vm| daemon.inspect(vm))).await;
    let next_cursor = page.next.map(|next| next.to_string());
    Ok(Json(VmList { vms, next_cursor, counts: daemon.database.vm_counts()? }))
}

/// Change a VM's idle timeout, persistence, labels, checkpoints or time to wake. This does not wake it.
#[utoipa::path(patch, path = "/v1/vms/{id}", request_body = ChangeVm, responses((status = OK, body = Vm)))]
async fn change_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<ChangeVm>,
) -> Result<Json<Vm>> {
    daemon.carry_out(|daemon| verbs::change::change(daemon, id, request)).await.map(Json)
}

/// Grow a VM's disk, or change the memory and vCPUs of one that is stopped.
#[utoipa::path(post, path = "/v1/vms/{id}/resize", request_body = ResizeVm, responses((status = OK, body = Vm)))]
async fn resize_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<ResizeVm>,
) -> Result<Json<Vm>> {
    daemon.carry_out(|daemon| verbs::change::resize(daemon, id, request)).await.map(Json)
}

/// Wait until a VM is stopped or deleted. A suspend does not end the wait.
#[utoipa::path(post, path = "/v1/vms/{id}/await", request_body = AwaitVm, responses((status = OK, body = ExitedVm)))]
async fn await_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<AwaitVm>,
) -> Result<Json<ExitedVm>> {
    verbs::wait::exit(&daemon, &id, request).await.map(Json)
}

/// Describe a VM.
#[utoipa::path(get, path = "/v1/vms/{id}", responses((status = OK, body = Vm)))]
async fn inspect_vm(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<Vm>> {
    Ok(Json(daemon.inspect(daemon.vm(&id)?).await))
}

/// End a VM and remove its disk. Its snapshots and forks stay.
#[utoipa::path(delete, path = "/v1/vms/{id}", params(Deletion), responses((status = OK, body = DeletedVm)))]
async fn delete_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Query(Deletion { forget }): Query<Deletion>,
    _: Body<Empty>,
) -> Result<Json<DeletedVm>> {
    Ok(Json(DeletedVm {
        id: daemon.carry_out_urgently(|daemon| verbs::delete::vm(daemon, id, forget == Some(true))).await?,
    }))
}

/// Read a VM's serial console.
#[utoipa::path(get, path = "/v1/vms/{id}/logs", responses((status = OK, body = VmLogs)))]
async fn vm_logs(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<VmLogs>> {
    let place = daemon.place_of(&daemon.vm(&id)?);
    let read = blocking(move || Ok(place.mask.apply_to_log(&place.console()?)));
    Ok(Json(VmLogs { console: read.await.context(format!("cannot read the console of {id}"))? }))
}

/// Fork a VM in any state. The reply comes when a command can run in every fork.
#[utoipa::path(post, path = "/v1/vms/{id}/fork", request_body = ForkVm, responses((status = OK, body = Forks)))]
async fn fork_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    attempt: Attempt,
    Body(request): Body<ForkVm>,
) -> Result<Json<Forks>> {
    daemon.carry_out(|daemon| verbs::fork::fork(daemon, id, request, attempt)).await.map(Json)
}

/// Snapshot a VM in any state. The reply comes when the snapshot is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/snapshot", request_body = SnapshotVm, responses((status = OK, body = Snapshot))
)]
async fn snapshot_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    attempt: Attempt,
    Body(request): Body<SnapshotVm>,
) -> Result<Json<Snapshot>> {
    daemon.carry_out(|daemon| verbs::snapshot::take(daemon, id, request, attempt)).await.map(Json)
}

/// Put a VM back to any snapshot, and run it. A failure leaves the VM as it was.
#[utoipa::path(post, path = "/v1/vms/{id}/rollback", request_body = RollbackVm, responses((status = OK, body = Vm)))]
async fn rollback_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<RollbackVm>,
) -> Result<Json<Vm>> {
    daemon.carry_out(|daemon| verbs::rollback::rollback(daemon, id, request)).await.map(Json)
}

/// Resume a suspended VM, or boot a stopped one. The reply comes when a command can run in it.
#[utoipa::path(post, path = "/v1/vms/{id}/start", request_body = StartVm, responses((status = OK, body = Vm)))]
async fn start_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    headers: HeaderMap,
    Body(request): Body<StartVm>,
) -> Result<Json<Vm>> {
    power::start(&daemon, id, request, is_freestyle(&headers)).await.map(Json)
}

/// Save a VM and end its process. The reply comes when it is safe on disk. An ephemeral VM is
/// deleted instead.
#[utoipa::path(post, path = "/v1/vms/{id}/suspend", responses((status = OK, body = SuspendedVm)))]
async fn suspend_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<SuspendedVm>> {
    let Outcome { vm, deleted, .. } = apply(&daemon, id, Verb::Suspend).await?;
    Ok(Json(SuspendedVm { snapshot_layer_id: vm.vm_instance_id.clone(), vm, deleted }))
}

/// Shut the guest down, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/stop", responses((status = OK, body = StoppedVm)))]
async fn stop_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<StoppedVm>> {
    let Outcome { vm, forced, .. } = apply(&daemon, id, Verb::Stop).await?;
    Ok(Json(StoppedVm { vm_id: vm.id.clone(), vm, forced }))
}

/// Cut the guest's power, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/kill", responses((status = OK, body = Vm)))]
async fn kill_vm(State(daemon): Shared, Params(id): Params<String>, _: Body<Empty>) -> Result<Json<Vm>> {
    Ok(Json(daemon.carry_out_urgently(|daemon| power::end(daemon, id, Verb::Kill)).await?.vm))
}

async fn apply(daemon: &Arc<Daemon>, id: String, verb: Verb) -> Result<Outcome> {
    daemon.carry_out(|daemon| power::end(daemon, id, verb)).await
}
