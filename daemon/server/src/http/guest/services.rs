//! The routes of a guest's systemd services.

use axum::Json;
use axum::extract::State;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::NewFile;
use ramet_protocol::api::{
    AddedService, Code, DeletedService, Empty, Service, ServiceIds, ServiceList, ServiceResult,
    ServiceResults, ServiceStatus,
};
use ramet_protocol::limits::MAX_SERVICES_AT_ONCE;
use ramet_spec::{Step, unit};
use ramet_store::Attempt;
use utoipa_axum::routes;

use super::files;
use super::systemd::{Systemd, failure_reason, no_such, systemctl};
use crate::http::extract::{Body, CurrentAttempt, Params};
use crate::http::user::AsUser;
use crate::state::{Routes, Server, Shared};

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
    Ok(unit::name(id)?)
}

/// List the services that systemd has loaded, and all that were added
#[utoipa::path(get, path = "/v1/vms/{id}/systemd/services", params(AsUser),
    responses((status = OK, body = ServiceList)))]
async fn list_services(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
) -> Result<Json<ServiceList>> {
    let action = "list the services of";
    let guest = server.engine.guest(&vm, action).await?.unrecorded();
    let list = async {
        let mut systemd = Systemd::reach(&guest, user, attempt).await?;
        // systemd unloads a unit that is neither enabled nor running.
        let mut units = vec!["*.service".to_owned()];
        if let files::Content::Directory(files) = files::read(&guest, &unit::path(""), None).await? {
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
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(service): Body<Service>,
) -> Result<Json<AddedService>> {
    let name = unit_name(&service.name)?;
    let steps = unit::install(&service)?;
    let action = "add a service to";
    let guest = server.engine.guest(&vm, action).await?.unrecorded();
    let add = async {
        let _lock = server.service_locks.exclusive(&(guest.id.clone(), name.clone())).await;
        let mut systemd = Systemd::reach(&guest, user.clone(), attempt.clone()).await?;
        if !attempt.is_retry() && guest.exists(&unit::path(&name)).await? {
            return Err(Error::new(Code::NameTaken, format!("it has {name} already; delete that first")));
        }
        for step in steps {
            match step {
                Step::Write { path, bytes, mode, owner } => {
                    let file = NewFile { mode, owner, defers_sync: false };
                    files::write(&guest, &path, user.as_deref(), file, &bytes).await?;
                }
                Step::Run { exec, .. } => match systemd.run(exec).await? {
                    result if result.exit_code == 0 => {}
                    result => return Ok((false, failure_reason(&result))),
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
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    AsUser(user): AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    _: Body<Empty>,
) -> Result<Json<DeletedService>> {
    let name = unit_name(&id)?;
    let exec = unit::remove(&id)?;
    let action = "delete a service of";
    let guest = server.engine.guest(&vm, action).await?.unrecorded();
    let delete = async {
        let result = Systemd::reach(&guest, user, attempt).await?.run(exec).await?;
        match result.exit_code {
            0 => Ok(DeletedService { success: true, message: format!("deleted {name}") }),
            NO_SUCH_UNIT => Err(no_such(&unit::path(&name))),
            _ => Ok(DeletedService { success: false, message: failure_reason(&result) }),
        }
    };
    delete.await.map(Json).context(format!("cannot {action} {}", guest.label))
}

/// Describe a service
#[utoipa::path(get, path = "/v1/vms/{id}/systemd/services/{service}/status", params(AsUser),
    responses((status = OK, body = ServiceStatus)))]
async fn service_status(
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    AsUser(user): AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
) -> Result<Json<ServiceStatus>> {
    let name = unit_name(&id)?;
    let action = "describe a service of";
    let guest = server.engine.guest(&vm, action).await?.unrecorded();
    let status = async { Systemd::reach(&guest, user, attempt).await?.status(&name).await };
    status.await.map(Json).context(format!("cannot {action} {}", guest.label))
}

/// Start services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/start", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn start_services(
    State(server): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&server, &vm, user, attempt, ids, ("start", "started")).await
}

/// Stop services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/stop", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn stop_services(
    State(server): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&server, &vm, user, attempt, ids, ("stop", "stopped")).await
}

/// Restart services, one after another
#[utoipa::path(post, path = "/v1/vms/{id}/systemd/restart", params(AsUser), request_body = ServiceIds,
    responses((status = OK, body = ServiceResults)))]
async fn restart_services(
    State(server): Shared,
    Params(vm): Params<String>,
    user: AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(ids): Body<ServiceIds>,
) -> Result<Json<ServiceResults>> {
    apply(&server, &vm, user, attempt, ids, ("restart", "restarted")).await
}

async fn apply(
    server: &Server,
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
    let guest = server.engine.guest(vm, &action).await?.unrecorded();
    let what = format!("cannot {action} {}", guest.label);
    let mut systemd = Systemd::reach(&guest, user, attempt).await.context(&what)?;
    let mut results = Vec::new();
    for (service, name) in services.into_iter().zip(names) {
        let message = format!("{done} {name}");
        let result = systemd.run(systemctl(&[verb], &[name])).await.context(&what)?;
        let success = result.exit_code == 0;
        let message = if success { message } else { failure_reason(&result) };
        results.push(ServiceResult { service_id: service.id, success, message });
    }
    Ok(Json(ServiceResults { results }))
}
