//! Commands that nobody waits for: starting them, and finding them again.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Command, Exec, Exited, Reply, Request, Started};
use ramet_protocol::api::{
    Code, CommandList, CommandOutput, Empty, Encoding, SignalCommand, StartCommand, StartedCommand,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::commands::{RUN, with_defaults};
use super::link::{self, Received, in_time, out_of_turn, require_terminals};
use super::run::Commands;
use super::socket::Upgrade;
use super::{AsUser, CollectedOutput};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::extract::{Body, Params, Query};
use crate::http::{Rights, Routes};

type Shared = State<Arc<Daemon>>;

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
    State(daemon): Shared,
    Params(vm): Params<String>,
    AsUser(default_user): AsUser,
    rights: Rights,
    attempt: Attempt,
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
    let guest = daemon.guest(&vm, RUN).await?.on_behalf_of(rights.starter());
    let running = Commands::new(&guest, attempt).start(with_defaults(&guest, exec)).await;
    Ok(Json(StartedCommand { id: running.context(format!("cannot {RUN} {}", guest.label))?.started.id }))
}

/// List the commands that run, and the last 64 that ended
///
/// A token sees only those of its users.
#[utoipa::path(get, path = "/v1/vms/{id}/commands", responses((status = OK, body = CommandList)))]
async fn list_commands(
    State(daemon): Shared,
    Params(vm): Params<String>,
    rights: Rights,
) -> Result<Json<CommandList>> {
    let action = "list the commands of";
    let guest = daemon.guest(&vm, action).await?;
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
    State(daemon): Shared,
    Params((vm, id)): Params<(String, String)>,
    Query(Reading { encoding }): Query<Reading>,
    rights: Rights,
) -> Result<Json<CommandOutput>> {
    let action = "read a command's output in";
    let guest = guest_with(&daemon, &vm, action, &id, &rights).await?;
    let mut output = CollectedOutput::default();
    let kept = kept_output(&guest, id, |kind, bytes| output.push(kind, bytes)).await;
    let (Started { id, dropped_bytes, .. }, exited) =
        kept.context(format!("cannot {action} {}", guest.label))?;
    let [stdout, stderr] = output.into_text(encoding.unwrap_or_default());
    let (exit_code, timed_out) =
        (exited.map(|exit| exit.exit_code), exited.is_some_and(|exit| exit.timed_out));
    Ok(Json(CommandOutput { id, stdout, stderr, exit_code, timed_out, dropped_bytes }))
}

/// Attach to a command, on a WebSocket
///
/// As `exec`, with no first message. Up to 1 MiB of the newest output is sent again.
#[utoipa::path(get, path = "/v1/vms/{id}/commands/{command}/attach", responses((status = SWITCHING_PROTOCOLS)))]
async fn attach(
    State(daemon): Shared,
    Params((vm, id)): Params<(String, String)>,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "follow a command in";
    Ok(upgrade.relay(guest_with(&daemon, &vm, action, &id, &rights).await?, action, Request::Attach { id }))
}

/// Send a signal to a command's process group
#[utoipa::path(post, path = "/v1/vms/{id}/commands/{command}/signal", request_body = SignalCommand,
    responses((status = OK, body = Empty)))]
async fn signal(
    State(daemon): Shared,
    Params((vm, id)): Params<(String, String)>,
    rights: Rights,
    Body(SignalCommand { signal }): Body<SignalCommand>,
) -> Result<Json<Empty>> {
    let action = "signal a command in";
    let guest = guest_with(&daemon, &vm, action, &id, &rights).await?;
    send_signal(&guest, &id, signal).await.context(format!("cannot {action} {}", guest.label))?;
    Ok(Json(Empty {}))
}

/// To a token, another user's command does not exist.
async fn guest_with(
    daemon: &Arc<Daemon>,
    vm: &str,
    action: &str,
    command: &str,
    rights: &Rights,
) -> Result<Guest> {
    let guest = daemon.guest(vm, action).await?;
    let what = format!("cannot {action} {}", guest.label);
    if rights.allow_all_users()
        || list(&guest, rights).await.context(&what)?.iter().any(|own| own.id == command)
    {
        return Ok(guest);
    }
    Err(Error::new(Code::NotFound, format!("{what}: the VM has no command {command:?}")))
}

pub(crate) async fn list(guest: &Guest, rights: &Rights) -> Result<Vec<Command>> {
    if !rights.allow_all_users() {
        require_terminals(guest)?;
    }
    let Reply::Commands { commands } = link::ask(guest, Request::ListCommands).await? else {
        return Err(out_of_turn());
    };
    Ok(commands.into_iter().filter(|command| rights.allow(command.user.as_deref())).collect())
}

pub(crate) async fn send_signal(guest: &Guest, id: &str, signal: i32) -> Result<()> {
    match link::ask(guest, Request::Signal { id: id.into(), signal }).await? {
        Reply::Done => Ok(()),
        _ => Err(out_of_turn()),
    }
}

pub(super) async fn kept_output(
    guest: &Guest,
    id: String,
    mut on_output: impl FnMut(Kind, &[u8]),
) -> Result<(Started, Option<Exited>)> {
    let (Reply::Started(started), mut receiver, _sender) =
        link::request(guest, &Request::Output { id }).await?
    else {
        return Err(out_of_turn());
    };
    in_time(guest, async {
        loop {
            match receiver.next().await? {
                Received::Data(kind, bytes) => on_output(kind, &bytes),
                Received::Reply(Reply::Exited(exited)) => return Ok((started, Some(exited))),
                Received::Reply(Reply::Done) => return Ok((started, None)),
                Received::Reply(_) => return Err(out_of_turn()),
            }
        }
    })
    .await
}
