//! The routes of VMs.

pub mod query;

use axum::Json;
use axum::extract::State;
use ramet_base::error::Result;
use ramet_engine::Outcome;
use ramet_protocol::api::{
    AwaitVm, ChangeVm, DeletedVm, Empty, ExitedVm, ForkVm, Forks, ResizeVm, RollbackVm, Snapshot, SnapshotVm,
    StartVm, StoppedVm, SuspendedVm, Vm, VmList, VmLogs, VmState,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Body, CurrentAttempt, Params, Query};
use crate::freestyle::Dialect;
use crate::state::{Routes, Shared};
use query::Deletion;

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
async fn list_vms(State(server): Shared, Query(filter): Query<Filter>) -> Result<Json<VmList>> {
    let wanted = query::wanted(filter.limit, filter.cursor.as_deref(), &filter.label)?;
    server.engine.list_vms(filter.state, &wanted).await.map(Json)
}

/// Change a VM's idle timeout, persistence, labels, checkpoints or time to wake. This does not wake it.
#[utoipa::path(patch, path = "/v1/vms/{id}", request_body = ChangeVm, responses((status = OK, body = Vm)))]
async fn change_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<ChangeVm>,
) -> Result<Json<Vm>> {
    server.engine.change_vm(&id, request).await.map(Json)
}

/// Grow a VM's disk, or change the memory and vCPUs of one that is stopped.
#[utoipa::path(post, path = "/v1/vms/{id}/resize", request_body = ResizeVm, responses((status = OK, body = Vm)))]
async fn resize_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<ResizeVm>,
) -> Result<Json<Vm>> {
    server.engine.resize(&id, request).await.map(Json)
}

/// Wait until a VM is stopped or deleted. A suspend does not end the wait.
#[utoipa::path(post, path = "/v1/vms/{id}/await", request_body = AwaitVm, responses((status = OK, body = ExitedVm)))]
async fn await_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<AwaitVm>,
) -> Result<Json<ExitedVm>> {
    server.engine.wait_for_exit(&id, request).await.map(Json)
}

/// Describe a VM.
#[utoipa::path(get, path = "/v1/vms/{id}", responses((status = OK, body = Vm)))]
async fn inspect_vm(State(server): Shared, Params(id): Params<String>) -> Result<Json<Vm>> {
    server.engine.inspect_vm(&id).await.map(Json)
}

/// End a VM and remove its disk. Its snapshots and forks stay.
#[utoipa::path(delete, path = "/v1/vms/{id}", params(Deletion), responses((status = OK, body = DeletedVm)))]
async fn delete_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Query(Deletion { forget }): Query<Deletion>,
    _: Body<Empty>,
) -> Result<Json<DeletedVm>> {
    Ok(Json(DeletedVm { id: server.engine.delete_vm(&id, forget == Some(true)).await? }))
}

/// Read a VM's serial console.
#[utoipa::path(get, path = "/v1/vms/{id}/logs", responses((status = OK, body = VmLogs)))]
async fn vm_logs(State(server): Shared, Params(id): Params<String>) -> Result<Json<VmLogs>> {
    Ok(Json(VmLogs { console: server.engine.console(&id).await? }))
}

/// Fork a VM in any state. The reply comes when a command can run in every fork.
#[utoipa::path(post, path = "/v1/vms/{id}/fork", request_body = ForkVm, responses((status = OK, body = Forks)))]
async fn fork_vm(
    State(server): Shared,
    Params(id): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(request): Body<ForkVm>,
) -> Result<Json<Forks>> {
    server.engine.fork(&id, request, attempt).await.map(Json)
}

/// Snapshot a VM in any state. The reply comes when the snapshot is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/snapshot", request_body = SnapshotVm, responses((status = OK, body = Snapshot))
)]
async fn snapshot_vm(
    State(server): Shared,
    Params(id): Params<String>,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(request): Body<SnapshotVm>,
) -> Result<Json<Snapshot>> {
    server.engine.take_snapshot(&id, request, attempt).await.map(Json)
}

/// Put a VM back to any snapshot, and run it. A failure leaves the VM as it was.
#[utoipa::path(post, path = "/v1/vms/{id}/rollback", request_body = RollbackVm, responses((status = OK, body = Vm)))]
async fn rollback_vm(
    State(server): Shared,
    Params(id): Params<String>,
    Body(request): Body<RollbackVm>,
) -> Result<Json<Vm>> {
    server.engine.roll_back(&id, request).await.map(Json)
}

/// Resume a suspended VM, or boot a stopped one. The reply comes when a command can run in it.
#[utoipa::path(post, path = "/v1/vms/{id}/start", request_body = StartVm, responses((status = OK, body = Vm)))]
async fn start_vm(
    State(server): Shared,
    Params(id): Params<String>,
    dialect: Dialect,
    Body(request): Body<StartVm>,
) -> Result<Json<Vm>> {
    server.engine.start_vm(&id, request, dialect.readiness()).await.map(Json)
}

/// Save a VM and end its process. The reply comes when it is safe on disk. An ephemeral VM is
/// deleted instead.
#[utoipa::path(post, path = "/v1/vms/{id}/suspend", responses((status = OK, body = SuspendedVm)))]
async fn suspend_vm(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<SuspendedVm>> {
    let Outcome { vm, deleted, .. } = server.sandboxes.suspend_vm(id).await?;
    Ok(Json(SuspendedVm { snapshot_layer_id: vm.vm_instance_id.clone(), vm, deleted }))
}

/// Shut the guest down, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/stop", responses((status = OK, body = StoppedVm)))]
async fn stop_vm(
    State(server): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<StoppedVm>> {
    let Outcome { vm, forced, .. } = server.engine.stop(&id).await?;
    Ok(Json(StoppedVm { vm_id: vm.id.clone(), vm, forced }))
}

/// Cut the guest's power, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/kill", responses((status = OK, body = Vm)))]
async fn kill_vm(State(server): Shared, Params(id): Params<String>, _: Body<Empty>) -> Result<Json<Vm>> {
    Ok(Json(server.engine.kill(&id).await?.vm))
}
