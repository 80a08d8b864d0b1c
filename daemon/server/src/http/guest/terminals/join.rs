//! A terminal on a WebSocket.

use std::convert::Infallible;
use std::num::NonZeroU16;

use axum::extract::State;
use axum::extract::ws::Message;
use axum::response::Response;
use ramet_base::error::{Context, Error, Result};
use ramet_base::random;
use ramet_machine::guest::session::TERMINAL_SHELL;
use ramet_machine::guest::{Guest, InputStream, Process};
use ramet_protocol::agent::{Exec, Input, WindowSize};
use ramet_protocol::api::{Joined, StreamEvent, TerminalInput, TerminalSignal};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{check_name, commands, find};
use crate::http::auth::Rights;
use crate::http::extract::{Params, Query};
use crate::http::guest::socket::{FromClient, ToClient, Upgrade, parse};
use crate::http::guest::stream::carry;
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

const ACTION: &str = "join a terminal in";
const DEFAULT_SIZE: WindowSize = WindowSize { rows: 24, cols: 80 };
const CTRL_C: u8 = 3;

/// The command that a terminal shows.
enum Source {
    New(Box<Exec>),
    /// By its id.
    Existing(String),
}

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
    State(server): Shared,
    Params(vm): Params<String>,
    Query(Opening { session_id, exec, user, rows, cols }): Query<Opening>,
    AsUser(default_user): AsUser,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let user = rights.user(user, default_user)?;
    let size = size(rows, cols)?;
    let name = session_id.unwrap_or(format!("{:08x}", u32::from_le_bytes(random()?)));
    check_name(&name)?;
    let guest = server.engine.guest(&vm, ACTION).await?.on_behalf_of(rights.starter());

    // An `exec` would join a running terminal too, but a budget would count it as a new command.
    if guest.has_budget() {
        let commands =
            commands(&guest, user.as_deref()).await.context(format!("cannot {ACTION} {}", guest.label))?;
        let mut running =
            commands.into_iter().filter(|command| command.exit_code.is_none() && command.tty.is_some());
        if let Some(command) = running.find(|command| command.terminal.as_ref() == Some(&name)) {
            return Ok(serve(upgrade, guest, name, Source::Existing(command.id), size));
        }
    }
    let tty = Some(size.unwrap_or(DEFAULT_SIZE));
    let terminal = Some(name.clone());
    let mut exec = guest.with_defaults(Exec {
        user,
        tty,
        terminal,
        detached: true,
        ..Exec::shell(exec.unwrap_or(TERMINAL_SHELL.into()))
    });
    exec.env.entry("TERM".into()).or_insert("xterm-256color".into());
    Ok(serve(upgrade, guest, name, Source::New(Box::new(exec)), size))
}

/// Join a terminal, on a WebSocket
///
/// As `pty`, but it opens none. One that has ended gives its scrollback and its status.
#[utoipa::path(get, path = "/v1/vms/{id}/pty/sessions/{session}", params(AsUser, Joining),
    responses((status = SWITCHING_PROTOCOLS)))]
async fn join_session(
    State(server): Shared,
    Params((vm, name)): Params<(String, String)>,
    Query(Joining { user, rows, cols }): Query<Joining>,
    AsUser(default_user): AsUser,
    rights: Rights,
    upgrade: Upgrade,
) -> Result<Response> {
    let user = rights.user(user, default_user)?;
    let size = size(rows, cols)?;
    let guest = server.engine.guest(&vm, ACTION).await?;
    let id =
        find(&guest, user.as_deref(), &name).await.context(format!("cannot {ACTION} {}", guest.label))?;
    Ok(serve(upgrade, guest, name, Source::Existing(id), size))
}

fn size(rows: Option<NonZeroU16>, cols: Option<NonZeroU16>) -> Result<Option<WindowSize>> {
    if rows.is_some() != cols.is_some() {
        return Err(Error::bad_request("give both rows and cols, or neither"));
    }
    Ok(rows.zip(cols).map(|(rows, cols)| WindowSize { rows: rows.get(), cols: cols.get() }))
}

fn serve(upgrade: Upgrade, guest: Guest, name: String, source: Source, size: Option<WindowSize>) -> Response {
    let what = format!("cannot use the terminal {name} of {}", guest.label);
    upgrade.serve(what, move |to, from| Box::pin(join(guest, name, source, size, to, from)))
}

async fn join(
    guest: Guest,
    session_id: String,
    source: Source,
    size: Option<WindowSize>,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let Process { started, output, input: mut sender, .. } = match source {
        Source::New(exec) => guest.exec(*exec).await?,
        Source::Existing(id) => guest.attach(&id).await?,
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
    let input = to_guest(from, sender, &guest, &started.id);
    carry(&joined, output, to, |_, bytes| bytes, input).await.map(StreamEvent::Exited)
}

async fn to_guest(
    from: &mut FromClient,
    mut sender: InputStream,
    guest: &Guest,
    id: &str,
) -> Result<Infallible> {
    loop {
        match from.next().await? {
            Message::Text(text) => match parse(&text)? {
                TerminalInput::Resize(size) => sender.input(Input::Resize(size)).await,
                TerminalInput::Signal { signal: TerminalSignal::Interrupt } => sender.data(&[CTRL_C]).await,
                TerminalInput::Signal { signal: TerminalSignal::Kill } => {
                    guest.signal(id, libc::SIGKILL).await?
                }
            },
            message => sender.data(&message.into_data()).await,
        }
    }
}
