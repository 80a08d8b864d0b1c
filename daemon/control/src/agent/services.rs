//! The routes of a guest's systemd services.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::{
    AddedService, Code, DeletedService, Empty, Service, ServiceIds, ServiceList, ServiceResult,
    ServiceResults, ServiceStatus,
};
use ramet_protocol::limits::MAX_SERVICES_AT_ONCE;
use ramet_spec::{Step, unit};
use utoipa_axum::routes;

use super::systemd::{Systemd, complaint, exists, no_such, systemctl};
use super::{AsUser, files};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::error::{Context, Error, Result};
use crate::http::Routes;
use crate::http::extract::{Body, Params};

type Shared = State<Arc<Daemon>>;

/// The status of [`unit::remove`] when there is no such file.
const NO_SUCH_UNIT: i32 = 4;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_services, add_service))
        .routes(routes!(delete_service))
        .routes(routes!(service_status))
        .routes(routes!(start_services))
        .routes(routes!(stop_services))
        .routes(routes!(restart_services))
}

pub(super) fn unit_name(id: &str) -> Result<String> {
    unit::name(id).map_err(refused)
}

fn refused(error: ramet_spec::Error) -> Error {
    Error::new(error.code, error.message)
}

/// List the services that systemd has loaded, and all that were added
#[utoipa::path(get, path = "/v1/vms/{id}/systemd/services", params(AsUser),
    responses((status = OK, body = ServiceList)))]
async fn list_services(
    State(daemon): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    attempt: Attempt,
) -> Result<Json<ServiceList>> {
    let action = "list the services of";
    let guest = daemon.guest(&vm, action).await?.unrecorded();
    let list = async {
        let mut systemd = Systemd::reach(&guest, user, attempt).await?;
        // systemd unloads a unit that is neither enabled nor running.
        let mut units = vec!["*.service".to_owned()];
        if let files::Found::Directory(files) = files::read(&guest, unit::path(""), AsUser(None)).await? {
            let is_service = |name: &String| name.ends_with(".service") && !name.ends_with("@.service");
            let names = files.into_iter().map(|file| file.name).filter(is_service);
            units.extend(names.filter_map(|name| unit::name(&name).ok()));
        }
        systemd.statuses(&units).await
    };
    Ok(Json(ServiceList { services: list.await.context(format!("cannot {action} {}", guest.label))? }))
}

/// Add a service, and start it unless `enable` is false
///
/// If it does not start, it stays, and the reply has `success` false and the end of its log.
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/services", params(AsUser), request_body = Service,
    responses((status = OK, body = AddedService)))]
async fn add_service(
    State(daemon): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    attempt: Attempt,
    Body(service): Body<Service>,
) -> Result<Json<AddedService>> {
    let (name, steps) = (unit_name(&service.name)?, unit::install(&service).map_err(refused)?);
    let action = "add a service to";
    let guest = daemon.guest(&vm, action).await?.unrecorded();
    let add = async {
        let _alone = daemon.queues.alone(&format!("{} {name}", guest.id)).await;
        let mut systemd = Systemd::reach(&guest, user.clone(), attempt.clone()).await?;
        if !attempt.is_retry() && exists(&guest, &unit::path(&name)).await? {
            return Err(Error::new(Code::NameTaken, format!("it has {name} already; delete that first")));
        }
        for step in steps {
            match step {
                Step::Write { path, bytes, mode, owner } => {
                    files::write(&guest, path, AsUser(user.clone()), &bytes, mode, owner).await?;
                }
                Step::Run { exec, .. } => match systemd.run(exec).await? {
                    result if result.exit_code == 0 => {}
                    result => return Ok((false, complaint(&result))),
                },
                Step::Checkout(_) => return Err(Error::internal("a service needs no repository")),
            }
        }
        Ok((true, format!("added {name}")))
    };
    let (success, message) = add.await.context(format!("cannot {action} {}", guest.label))?;
    Ok(Json(AddedService { success, message, service_name: service.name }))
}

/// Stop a service that was added, and remove it
#[utoipa::path(delete, path = "/v1/vms/{id}/systemd/services/{service}", params(AsUser),
    responses((status = OK, body = DeletedService)))]
async fn delete_service(
    State(daemon): Shared,
    Params((vm, id)): Params<(String, String)>,
    AsUser(user): AsUser,
    attempt: Attempt,
    _: Body<Empty>,
) -> Result<Json<DeletedService>> {
    let (name, exec) = (unit_name(&id)?, unit::remove(&id).map_err(refused)?);
    let action = "delete a service of";
    let guest = daemon.guest(&vm, action).await?.unrecorded();
    let delete = async {
        let result = Systemd::reach(&guest, user, attempt).await?.run(exec).await?;
        match result.exit_code {
            0 => Ok(DeletedService { success: true, message: format!("deleted {name}") }),
            NO_SUCH_UNIT => Err(no_such(&unit::path(&name))),
            _ => Ok(DeletedService { success: false, message: complaint(&result) }),
        }
    };
    delete.await.map(Json).context(format!("cannot {action} {}", guest.label))
}

/// Describe a service
#[utoipa::path(get, path = "/v1/vms/{id}/systemd/services/{service}/status", params(AsUser),
    responses((status = OK, body = ServiceStatus)))]
async fn service_status(
    State(daemon): Shared,
    Params((vm, id)): Params<(String, String)>,
    AsUser(user): AsUser,
    attempt: Attempt,
) -> Result<Json<ServiceStatus>> {
    let (name, action) = (unit_name(&id)?, "describe a service of");
    let guest = daemon.guest(&vm, action).await?.unrecorded();
    let status = async { Systemd::reach(&guest, user, attempt).await?.status(&name).await };
    status.await.map(Json).context(format!("cannot {action} {}", guest.label))
}

/// Start services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/start", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn start_services(
    State(daemon): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    attempt: Attempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&daemon, &vm, user, attempt, ids, ("start", "started")).await
}

/// Stop services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/stop", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn stop_services(
    State(daemon): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    attempt: Attempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&daemon, &vm, user, attempt, ids, ("stop", "stopped")).await
}

/// Restart services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/restart", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn restart_services(
    State(daemon): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    attempt: Attempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&daemon, &vm, user, attempt, ids, ("restart", "restarted")).await
}

async fn apply(
    daemon: &Arc<Daemon>,
    vm: &str,
    AsUser(user): AsUser,
    attempt: Attempt,
    ServiceIds { services }: ServiceIds,
    (verb, done): (&str, &str),
) -> Result<Json<ServiceResults>> {
    if services.len() > MAX_SERVICES_AT_ONCE {
        return Err(Error::bad_request(format!("services: name at most {MAX_SERVICES_AT_ONCE} at once")));
    }
    let names = services.iter().map(|service| unit_name(&service.id)).collect::<Result<Vec<_>>>()?;
    let action = format!("{verb} services of");
    let guest = daemon.guest(vm, &action).await?.unrecorded();
    let what = format!("cannot {action} {}", guest.label);
    let mut systemd = Systemd::reach(&guest, user, attempt).await.context(&what)?;
    let mut results = Vec::new();
    for (service, name) in services.into_iter().zip(names) {
        let message = format!("{done} {name}");
        let result = systemd.run(systemctl(&[verb], &[name])).await.context(&what)?;
        let success = result.exit_code == 0;
        let message = if success { message } else { complaint(&result) };
        results.push(ServiceResult { service_id: service.id, success, message });
    }
    Ok(Json(ServiceResults { results }))
}
