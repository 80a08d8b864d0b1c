//! Running commands, and finding them again.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use ramet_protocol::agent::{Exec, Reply, Request};
use ramet_protocol::api::{CommandList, Empty, ExecAwait, ExecResult, ExecStream, SignalCommand};
use utoipa_axum::routes;

use super::link::{self, Received, out_of_turn};
use super::stream::Upgrade;
use super::{AsUser, CollectedOutput};
use crate::Daemon;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::http::Routes;
use crate::http::extract::{Body, Params};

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
#[utoipa::path(post, path = "/v1/vms/{id}/exec-await", request_body = ExecAwait,
    responses((status = OK, body = ExecResult)))]
async fn exec_await(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    Body(asked): Body<ExecAwait>,
) -> Result<Json<ExecResult>> {
    let guest = daemon.guest(&vm, RUN).await?;
    run(&guest, ExecAwait { user: asked.user.or(user), ..asked }).await.map(Json)
}

pub(super) async fn run(guest: &Guest, asked: ExecAwait) -> Result<ExecResult> {
    let ExecAwait { command, user, workdir, env, timeout_ms, encoding } = asked;
    let exec =
        Exec { command, user, workdir, env: environment(guest, env), timeout_ms, stdin: false, tty: None };
    let (reply, mut receiver, _sender) =
        link::request(guest, &Request::Exec(exec)).await.context(format!("cannot {RUN} {}", guest.label))?;
    let Reply::Started(started) = reply else { return Err(out_of_turn()) };
    let what = format!("cannot follow command {:.32}", started.id);
    let mut output = CollectedOutput::default();
    loop {
        match receiver.next().await.context(&what)? {
            Received::Data(kind, bytes) => output.push(kind, &bytes),
            Received::Reply(Reply::Exited(exited)) => {
                return Ok(output.into_result(started, exited, encoding));
            }
            Received::Reply(_) => return Err(out_of_turn()),
        }
    }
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
#[utoipa::path(get, path = "/v1/vms/{id}/exec", responses((status = SWITCHING_PROTOCOLS)))]
async fn exec_stream(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    AsUser(default_user): AsUser,
    upgrade: Upgrade,
) -> Result<Response> {
    Ok(upgrade.relay_asked(daemon.guest(&vm, RUN).await?, RUN, |guest, asked| {
        let ExecStream { command, user, workdir, env, timeout_ms, stdin, tty } = asked;
        let (user, env) = (user.or(default_user), environment(guest, env));
        Request::Exec(Exec { command, user, workdir, env, timeout_ms, stdin, tty })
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
    Ok(link::request(&guest, &request).await.context(format!("cannot {action} {}", guest.label))?.0)
}

/// The command's own variables override the VM's.
fn environment(guest: &Guest, own: BTreeMap<String, String>) -> BTreeMap<String, String> {
    guest.env.clone().into_iter().chain(own).collect()
}
