//! The routes of VMs.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use ramet_protocol::api::{
    CreateVm, DeletedVm, Empty, ForkVm, Forks, RollbackVm, Snapshot, SnapshotVm, StartVm, StoppedVm,
    SuspendedVm, Vm, VmList, VmLogs,
};
use utoipa_axum::routes;

use super::Routes;
use super::extract::{Body, Params};
use crate::error::{Context, Result};
use crate::lifecycle::Verb;
use crate::verbs::power::{self, Outcome};
use crate::{Daemon, blocking, verbs};

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_vms, create_vm))
        .routes(routes!(inspect_vm, delete_vm))
        .routes(routes!(vm_logs))
        .routes(routes!(fork_vm))
        .routes(routes!(snapshot_vm))
        .routes(routes!(rollback_vm))
        .routes(routes!(start_vm))
        .routes(routes!(suspend_vm))
        .routes(routes!(stop_vm))
        .routes(routes!(kill_vm))
}

/// List the VMs.
#[utoipa::path(get, path = "/v1/vms", responses((status = OK, body = VmList)))]
async fn list_vms(State(daemon): Shared) -> Result<Json<VmList>> {
    let vms = join_all(daemon.database.vms()?.into_iter().map(|vm| daemon.inspect(vm))).await;
    Ok(Json(VmList { vms, counts: daemon.database.vm_counts()? }))
}

/// Create a VM. The reply comes when a command can run in it.
#[utoipa::path(post, path = "/v1/vms", request_body = CreateVm, responses((status = OK, body = Vm)))]
async fn create_vm(State(daemon): Shared, Body(request): Body<CreateVm>) -> Result<Json<Vm>> {
    daemon.carry_out(|daemon| verbs::create::create(daemon, request)).await.map(Json)
}

/// Describe a VM.
#[utoipa::path(get, path = "/v1/vms/{id}", responses((status = OK, body = Vm)))]
async fn inspect_vm(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<Vm>> {
    Ok(Json(daemon.inspect(daemon.vm(&id)?).await))
}

/// End a VM and remove its disk. Its snapshots and forks stay.
#[utoipa::path(delete, path = "/v1/vms/{id}", responses((status = OK, body = DeletedVm)))]
async fn delete_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<DeletedVm>> {
    Ok(Json(DeletedVm { id: daemon.carry_out(|daemon| verbs::delete::vm(daemon, id)).await? }))
}

/// Read a VM's serial console.
#[utoipa::path(get, path = "/v1/vms/{id}/logs", responses((status = OK, body = VmLogs)))]
async fn vm_logs(State(daemon): Shared, Params(id): Params<String>) -> Result<Json<VmLogs>> {
    let place = daemon.home.place(&daemon.vm(&id)?.folder);
    let console =
        blocking(move || place.console().context(format!("cannot read the console of {id}"))).await?;
    Ok(Json(VmLogs { console }))
}

/// Fork a VM in any state. The reply comes when a command can run in every fork.
#[utoipa::path(post, path = "/v1/vms/{id}/fork", request_body = ForkVm, responses((status = OK, body = Forks)))]
async fn fork_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<ForkVm>,
) -> Result<Json<Forks>> {
    daemon.carry_out(|daemon| verbs::fork::fork(daemon, id, request)).await.map(Json)
}

/// Snapshot a VM in any state. The reply comes when the snapshot is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/{id}/snapshot", request_body = SnapshotVm, responses((status = OK, body = Snapshot))
)]
async fn snapshot_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    Body(request): Body<SnapshotVm>,
) -> Result<Json<Snapshot>> {
    daemon.carry_out(|daemon| verbs::snapshot::take(daemon, id, request)).await.map(Json)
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
    Body(request): Body<StartVm>,
) -> Result<Json<Vm>> {
    let verb = if request.discard_memory { Verb::StartFromDisk } else { Verb::Start };
    Ok(Json(apply(&daemon, id, verb).await?.vm))
}

/// Save a VM and end its process. The reply comes when it is safe on disk.
#[utoipa::path(post, path = "/v1/vms/{id}/suspend", responses((status = OK, body = SuspendedVm)))]
async fn suspend_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<SuspendedVm>> {
    let Outcome { vm, .. } = apply(&daemon, id, Verb::Suspend).await?;
    Ok(Json(SuspendedVm { snapshot_layer_id: vm.vm_instance_id.clone(), vm }))
}

/// Shut the guest down, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/stop", responses((status = OK, body = StoppedVm)))]
async fn stop_vm(
    State(daemon): Shared,
    Params(id): Params<String>,
    _: Body<Empty>,
) -> Result<Json<StoppedVm>> {
    let Outcome { vm, forced } = apply(&daemon, id, Verb::Stop).await?;
    Ok(Json(StoppedVm { vm_id: vm.id.clone(), vm, forced }))
}

/// Cut the guest's power, and keep its disk.
#[utoipa::path(post, path = "/v1/vms/{id}/kill", responses((status = OK, body = Vm)))]
async fn kill_vm(State(daemon): Shared, Params(id): Params<String>, _: Body<Empty>) -> Result<Json<Vm>> {
    Ok(Json(apply(&daemon, id, Verb::Kill).await?.vm))
}

async fn apply(daemon: &Arc<Daemon>, id: String, verb: Verb) -> Result<Outcome> {
    daemon.carry_out(|daemon| power::apply(daemon, id, verb)).await
}
