//! Commands that nobody waits for: starting them, and finding them again.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use ramet_base::error::{Context, Error, Result};
use ramet_engine::RUN;
use ramet_machine::guest::{CollectedOutput, CommandSequence, Guest};
use ramet_protocol::agent::{Command, Exec, Started};
use ramet_protocol::api::{
    Code, CommandList, CommandOutput, Empty, Encoding, SignalCommand, StartCommand, StartedCommand,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::socket::Upgrade;
use super::stream::relay_command;
use crate::http::auth::Rights;
use crate::http::extract::{Body, CurrentAttempt, Params, Query};
use crate::http::user::AsUser;
use crate::state::{Routes, Server, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_commands, start_command))
        .routes(routes!(attach))
        .routes(routes!(signal))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(command_output))
}

/// Start a command, and do not wait for it
#[utoipa::path(post, path = "/v1/vms/{id}/commands", params(AsUser), request_body = StartCommand,
    responses((status = OK, body = StartedCommand)))]
async fn start_command(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(default_user): AsUser,
    rights: Rights,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(asked): Body<StartCommand>,
) -> Result<Json<StartedCommand>> {
    let StartCommand { command, user, workdir, env, timeout_ms, stdin } = asked;
    let exec = Exec {
        command,
        user: rights.user(user, default_user)?,
        workdir,
        env,
        timeout_ms,
        stdin,
        detached: true,
        ..Exec::default()
    };
    let guest = server.engine.guest(&vm, RUN).await?.on_behalf_of(rights.starter());
    let running = CommandSequence::new(&guest, attempt).exec(guest.with_defaults(exec)).await;
    Ok(Json(StartedCommand { id: running.context(format!("cannot {RUN} {}", guest.label))?.started.id }))
}

/// List the commands that run, and the last 64 that ended
///
/// A token sees only those of its users.
#[utoipa::path(get, path = "/v1/vms/{id}/commands", responses((status = OK, body = CommandList)))]
async fn list_commands(
    State(server): Shared,
    Params(vm): Params<String>,
    rights: Rights,
) -> Result<Json<CommandList>> {
    let action = "list the commands of";
    let guest = server.engine.guest(&vm, action).await?;
    let commands = list(&guest, &rights).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(Json(CommandList { commands }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// Default `utf8`, which replaces what is not valid UTF-8.
    encoding: Option<Encoding>,
}

/// Read a command's newest 1 MiB of output, and its status if it has ended
#[utoipa::path(get, path = "/v1/vms/{id}/commands/{command}", params(Reading),
    responses((status = OK, body = CommandOutput)))]
async fn command_output(
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    Query(Reading { encoding }): Query<Reading>,
    rights: Rights,
) -> Result<Json<CommandOutput>> {
    let action = "read a command's output in";
    let guest = guest_with(&server, &vm, action, &id, &rights).await?;
    let mut output = CollectedOutput::default();
    let kept = guest.kept_output(&id, |kind, bytes| output.push(kind, bytes)).await;
    let (Started { id, dropped_bytes, .. }, exited) =
        kept.context(format!("cannot {action} {}", guest.label))?;
    let [stdout, stderr] = output.into_text(encoding.unwrap_or_default());
    let exit_code = exited.map(|exit| exit.exit_code);
    let timed_out = exited.is_some_and(|exit| exit.timed_out);
    Ok(Json(CommandOutput { id, stdout, stderr, exit_code, timed_out, dropped_bytes }))
}

/// Attach to a command, on a WebSocket
///
/// As `exec`, with no first message. Up to 1 MiB of the newest output is sent again.
#[utoipa::path(get, path = "/v1/vms/{id}/commands/{command}/attach", responses((status = SWITCHING_PROTOCOLS)))]
async fn attach(
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "follow a command in";
    let guest = guest_with(&server, &vm, action, &id, &rights).await?;
    Ok(upgrade.serve(format!("cannot {action} {}", guest.label), |to, from| {
        Box::pin(async move { relay_command(guest.attach(&id).await?, to, from).await })
    }))
}

/// Send a signal to a command's process group
#[utoipa::path(post, path = "/v1/vms/{id}/commands/{command}/signal", request_body = SignalCommand,
    responses((status = OK, body = Empty)))]
async fn signal(
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    rights: Rights,
    Body(SignalCommand { signal }): Body<SignalCommand>,
) -> Result<Json<Empty>> {
    let action = "signal a command in";
    let guest = guest_with(&server, &vm, action, &id, &rights).await?;
    guest.signal(&id, signal).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(Json(Empty {}))
}

/// To a token, another user's command does not exist.
async fn guest_with(
    server: &Server,
    vm: &str,
    action: &str,
    command: &str,
    rights: &Rights,
) -> Result<Guest> {
    let guest = server.engine.guest(vm, action).await?;
    let what = format!("cannot {action} {}", guest.label);
    if rights.allow_all_users()
        || list(&guest, rights).await.context(&what)?.iter().any(|own| own.id == command)
    {
        return Ok(guest);
    }
    Err(Error::new(Code::NotFound, format!("{what}: the VM has no command {command:?}")))
}

/// The commands that the caller may see.
async fn list(guest: &Guest, rights: &Rights) -> Result<Vec<Command>> {
    let mut commands = guest.commands().await?;
    commands.retain(|command| rights.allow(command.user.as_deref()));
    Ok(commands)
}
