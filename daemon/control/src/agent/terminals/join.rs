//! A terminal on a WebSocket.

use std::convert::Infallible;
use std::num::NonZeroU16;
use std::sync::Arc;

use axum::extract::State;
use axum::extract::ws::Message;
use axum::response::Response;
use ramet_protocol::agent::{Exec, Input, Reply, Request, WindowSize};
use ramet_protocol::api::{Joined, StreamEvent, TerminalInput, TerminalSignal};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{SHELL, check_name, commands, find};
use crate::agent::AsUser;
use crate::agent::background::send_signal;
use crate::agent::commands::with_defaults;
use crate::agent::link::{self, Sender, out_of_turn, require_terminals};
use crate::agent::socket::{FromClient, ToClient, Upgrade, parse};
use crate::agent::stream::carry;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::extract::{Params, Query};
use crate::http::{Rights, Routes};
use crate::{Daemon, random};

const ACTION: &str = "join a terminal in";
const DEFAULT_SIZE: WindowSize = WindowSize { rows: 24, cols: 80 };
const CTRL_C: u8 = 3;

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(open_session)).routes(routes!(join_session))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Opening {
    /// The terminal's name: up to 64 letters, digits, dots, hyphens and underscores. Default: a new one.
    session_id: Option<String>,
    /// A shell command for a new terminal. Default: the user's shell.
    exec: Option<String>,
    /// In place of the header, which a browser cannot send.
    user: Option<String>,
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    rows: Option<NonZeroU16>,
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    cols: Option<NonZeroU16>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Joining {
    /// In place of the header, which a browser cannot send.
    user: Option<String>,
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    rows: Option<NonZeroU16>,
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    cols: Option<NonZeroU16>,
}

/// Open a terminal, or join the running one of that name, on a WebSocket
///
/// The daemon sends `{"type": "sessionInfo", "sessionId", "commandId", "scrollbackBytes",
/// "droppedBytes"}`; then the scrollback and
/// all further output, as binary messages; and last `{"type": "exited", "exitCode"}` or
/// `{"type": "error", "code", "message"}`.
///
/// Send keys as binary messages, `{"type": "resize", "rows", "cols"}`, and
/// `{"type": "signal", "signal": "SIGINT"}` or `"SIGKILL"`. Closing the socket leaves the terminal running.
#[utoipa::path(get, path = "/v1/vms/{id}/pty", params(AsUser, Opening), responses((status = SWITCHING_PROTOCOLS)))]
async fn open_session(
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    Query(Opening { session_id, exec, user, rows, cols }): Query<Opening>,
    AsUser(default_user): AsUser,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let (user, size) = (rights.user(user, default_user)?, size(rows, cols)?);
    let name = session_id.unwrap_or(format!("{:08x}", u32::from_le_bytes(random()?)));
    check_name(&name)?;
    let guest = daemon.guest(&vm, ACTION).await?.on_behalf_of(rights.starter());
    require_terminals(&guest).context(format!("cannot {ACTION} {}", guest.label))?;
    // To join a terminal is no new command for a budget.
    if guest.meter.tab.get().is_some() {
        let commands =
            commands(&guest, user.as_deref()).await.context(format!("cannot {ACTION} {}", guest.label))?;
        let mut running =
            commands.into_iter().filter(|command| command.exit_code.is_none() && command.tty.is_some());
        if let Some(command) = running.find(|command| command.terminal.as_ref() == Some(&name)) {
            return Ok(serve(upgrade, guest, name, Request::Attach { id: command.id }, size));
        }
    }
    let (tty, terminal) = (Some(size.unwrap_or(DEFAULT_SIZE)), Some(name.clone()));
    let mut exec = with_defaults(
        &guest,
        Exec { user, tty, terminal, detached: true, ..Exec::shell(exec.unwrap_or(SHELL.into())) },
    );
    exec.env.entry("TERM".into()).or_insert("xterm-256color".into());
    Ok(serve(upgrade, guest, name, Request::Exec(exec), size))
}

/// Join a terminal, on a WebSocket
///
/// As `pty`, but it opens none. One that has ended gives its scrollback and its status.
#[utoipa::path(get, path = "/v1/vms/{id}/pty/sessions/{session}", params(AsUser, Joining),
    responses((status = SWITCHING_PROTOCOLS)))]
async fn join_session(
    State(daemon): State<Arc<Daemon>>,
    Params((vm, name)): Params<(String, String)>,
    Query(Joining { user, rows, cols }): Query<Joining>,
    AsUser(default_user): AsUser,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let (user, size) = (rights.user(user, default_user)?, size(rows, cols)?);
    let guest = daemon.guest(&vm, ACTION).await?;
    let id =
        find(&guest, user.as_deref(), &name).await.context(format!("cannot {ACTION} {}", guest.label))?;
    Ok(serve(upgrade, guest, name, Request::Attach { id }, size))
}

fn size(rows: Option<NonZeroU16>, cols: Option<NonZeroU16>) -> Result<Option<WindowSize>> {
    if rows.is_some() != cols.is_some() {
        return Err(Error::bad_request("give both rows and cols, or neither"));
    }
    Ok(rows.zip(cols).map(|(rows, cols)| WindowSize { rows: rows.get(), cols: cols.get() }))
}

fn serve(
    upgrade: Upgrade,
    guest: Guest,
    name: String,
    request: Request,
    size: Option<WindowSize>,
) -> Response {
    let what = format!("cannot use the terminal {name} of {}", guest.label);
    upgrade.serve(what, move |to, from| Box::pin(join(guest, name, request, size, to, from)))
}

async fn join(
    guest: Guest,
    session_id: String,
    request: Request,
    size: Option<WindowSize>,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let (Reply::Started(started), receiver, mut sender) = link::request(&guest, &request).await? else {
        return Err(out_of_turn());
    };
    if let Some(size) = size {
        sender.input(Input::Resize(size)).await;
    }
    let joined = Joined {
        session_id,
        command_id: started.id.clone(),
        scrollback_bytes: started.kept_bytes,
        dropped_bytes: started.dropped_bytes,
    };
    carry(&joined, receiver, to, |_, bytes| bytes, to_guest(from, sender, &guest, &started.id)).await
}

async fn to_guest(from: &mut FromClient, mut sender: Sender, guest: &Guest, id: &str) -> Result<Infallible> {
    loop {
        match from.next().await? {
            Message::Text(text) => match parse(&text)? {
                TerminalInput::Resize(size) => sender.input(Input::Resize(size)).await,
                TerminalInput::Signal { signal: TerminalSignal::Interrupt } => sender.data(&[CTRL_C]).await,
                TerminalInput::Signal { signal: TerminalSignal::Kill } => {
                    send_signal(guest, id, libc::SIGKILL).await?
                }
            },
            message => sender.data(&message.into_data()).await,
        }
    }
}
