//! Running commands, and finding them again.

use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use ramet_protocol::agent::{Exec, Reply, Request};
use ramet_protocol::api::{Code, CommandList, Empty, ExecAwait, ExecResult, ExecStream, SignalCommand};
use utoipa_axum::routes;

use super::link::{self, out_of_turn};
use super::run::Commands;
use super::stream::Upgrade;
use super::{AsUser, CollectedOutput};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::Routes;
use crate::http::extract::{Body, Params};
use crate::http::idempotency::{HoldsSecret, KEY_HEADER};

const RUN: &str = "run a command in";

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(exec_await))
        .routes(routes!(exec_stream))
        .routes(routes!(list_commands))
        .routes(routes!(attach))
        .routes(routes!(signal))
}

/// Run a command to its end
///
/// If the caller or the VM goes away first, the command is not ended.
#[utoipa::path(post, path = "/v1/vms/{id}/exec-await", params(AsUser), request_body = ExecAwait,
    responses((status = OK, body = ExecResult)))]
async fn exec_await(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    attempt: Attempt,
    Body(asked): Body<ExecAwait>,
) -> Result<(Option<Extension<HoldsSecret>>, Json<ExecResult>)> {
    let guest = daemon.guest(&vm, RUN).await?;
    let secrets = daemon.vm(guest.id.as_str())?.settings.secrets;
    let asked = ExecAwait { user: asked.user.or(user), ..asked };
    let (result, holds_secret) = run(&guest, attempt, asked, &secrets).await?;
    Ok((holds_secret.map(Extension), Json(result)))
}

/// `secrets` are names in the guest's environment.
pub(super) async fn run(
    guest: &Guest,
    attempt: Attempt,
    asked: ExecAwait,
    secrets: &[String],
) -> Result<(ExecResult, Option<HoldsSecret>)> {
    let ExecAwait { command, user, workdir, env, timeout_ms, encoding } = asked;
    let exec = with_defaults(guest, Exec { command, user, workdir, env, timeout_ms, ..Exec::default() });
    let mut running =
        Commands::new(guest, attempt).start(exec).await.context(format!("cannot {RUN} {}", guest.label))?;
    let mut output = CollectedOutput::default();
    let exited = running.finish(|kind, bytes| output.push(kind, bytes)).await;
    let exited = exited.context(format!("cannot follow command {:.32}", running.started.id))?;
    let mut values = secrets.iter().filter_map(|name| guest.env.get(name)).map(|value| value.trim());
    let holds_secret = values.any(|value| !value.is_empty() && output.contains(value));
    Ok((output.into_result(running.started, exited, encoding), holds_secret.then_some(HoldsSecret)))
}

/// Run a command, with its input and output on a WebSocket
///
/// First send, as text, the fields of `exec-await` less `encoding`, and perhaps `"stdin": true` and
/// `"tty": {"rows", "cols"}`. Then send input as binary messages of at most 4 MiB, `{"type": "end"}`
/// at its end, and `{"type": "resize", "rows", "cols"}`.
///
/// The daemon sends `{"type": "started", "id", "tty", "droppedBytes"}`; then binary messages, whose
/// first byte is 1 for standard output or 2 for standard error; and last
/// `{"type": "exited", "exitCode", "timedOut"}` or `{"type": "error", "code", "message"}`.
/// Closing the socket does not end the command.
#[utoipa::path(get, path = "/v1/vms/{id}/exec", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn exec_stream(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    AsUser(default_user): AsUser,
    headers: HeaderMap,
    upgrade: Upgrade,
) -> Result<Response> {
    if headers.contains_key(KEY_HEADER) {
        let message =
            format!("a stream takes no {KEY_HEADER}; use exec-await, or attach to the command again");
        return Err(Error::new(Code::UnsupportedOption, message));
    }
    Ok(upgrade.relay_asked(daemon.guest(&vm, RUN).await?, RUN, |guest, asked| {
        let ExecStream { command, user, workdir, env, timeout_ms, stdin, tty } = asked;
        let user = user.or(default_user);
        Request::Exec(with_defaults(
            guest,
            Exec { command, id: None, user, workdir, env, timeout_ms, stdin, tty },
        ))
    }))
}

/// List the commands that run, and the last 64 that ended
#[utoipa::path(get, path = "/v1/vms/{id}/commands",
    responses((status = OK, body = CommandList)))]
async fn list_commands(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
) -> Result<Json<CommandList>> {
    match ask(&daemon, &vm, "list the commands of", Request::ListCommands).await? {
        Reply::Commands { commands } => Ok(Json(CommandList { commands })),
        _ => Err(out_of_turn()),
    }
}

/// Attach to a command, on a WebSocket
///
/// As `exec`, with no first message. Up to 1 MiB of the newest output is sent again.
#[utoipa::path(get, path = "/v1/vms/{id}/commands/{command}/attach", responses((status = SWITCHING_PROTOCOLS)))]
async fn attach(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, id)): Params<(String, String)>,
    upgrade: Upgrade,
) -> Result<Response> {
    let action = "follow a command in";
    Ok(upgrade.relay(daemon.guest(&vm, action).await?, action, Request::Attach { id }))
}

/// Send a signal to a command's process group
#[utoipa::path(post, path = "/v1/vms/{id}/commands/{command}/signal", request_body = SignalCommand,
    responses((status = OK, body = Empty)))]
async fn signal(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, id)): Params<(String, String)>,
    Body(SignalCommand { signal }): Body<SignalCommand>,
) -> Result<Json<Empty>> {
    match ask(&daemon, &vm, "signal a command in", Request::Signal { id, signal }).await? {
        Reply::Done => Ok(Json(Empty {})),
        _ => Err(out_of_turn()),
    }
}

async fn ask(daemon: &Arc<Daemon>, vm: &str, action: &str, request: Request) -> Result<Reply> {
    let guest = daemon.guest(vm, action).await?;
    link::ask(&guest, request).await.context(format!("cannot {action} {}", guest.label))
}

/// What the command says overrides the VM's user, working directory and variables.
pub(super) fn with_defaults(guest: &Guest, exec: Exec) -> Exec {
    let workdir = match (&guest.workdir, exec.workdir) {
        (Some(base), Some(own)) => Some(Path::new(base).join(own).display().to_string()),
        (base, own) => own.or(base.clone()),
    };
    let env = guest.env.clone().into_iter().chain(exec.env).collect();
    Exec { user: exec.user.or(guest.user.clone()), workdir, env, ..exec }
}
