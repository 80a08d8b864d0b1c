//! Terminals. A terminal is only a name that a user's commands carry, so all of it lives in the guest: its programs and its
//! scrollback outlast a connection, a daemon and a suspend, and a fork has its own copy.

mod join;
mod logs;

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::Guest;
use ramet_machine::guest::session::TERMINAL_SHELL;
use ramet_protocol::agent::Command;
use ramet_protocol::api::{ClosedSession, Code, Empty, Session, SessionList};
use ramet_protocol::limits::MAX_TERMINAL_NAME_BYTES;
use tokio::time::timeout;
use utoipa_axum::routes;

use crate::http::extract::{Body, Params};
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

/// How long a terminal's program has to end after its hang-up.
const HANG_UP_GRACE: Duration = Duration::from_secs(2);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_sessions)).routes(routes!(close_session)).merge(logs::routes())
}

pub fn routes_with_queries() -> Routes {
    join::routes_with_queries()
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    // No URL can hold `.` or `..` as a segment.
    if is_plain && (1..=MAX_TERMINAL_NAME_BYTES).contains(&name.len()) && !matches!(name, "." | "..") {
        return Ok(());
    }
    let rule = format!("1 to {MAX_TERMINAL_NAME_BYTES} letters, digits, dots, hyphens and underscores");
    Err(Error::bad_request(format!("{name:?} cannot name a terminal; use {rule}")))
}

/// The commands in a user's terminals, oldest first. The caller has checked its right to that user.
async fn commands(guest: &Guest, user: Option<&str>) -> Result<Vec<Command>> {
    let user = user.or(guest.user.as_deref()).unwrap_or("root");
    let mut commands = guest.commands().await?;
    commands.retain(|command| command.terminal.is_some() && command.user.as_deref() == Some(user));
    Ok(commands)
}

/// The id of the newest command that has had this terminal's screen.
async fn find(guest: &Guest, user: Option<&str>, name: &str) -> Result<String> {
    let is_it = |command: &Command| command.tty.is_some() && command.terminal.as_deref() == Some(name);
    commands(guest, user)
        .await?
        .into_iter()
        .rfind(is_it)
        .map(|command| command.id)
        .ok_or_else(|| missing(name))
}

fn missing(name: &str) -> Error {
    Error::new(Code::NotFound, format!("this user has no terminal {name:?}"))
}

/// List a user's terminals, with those that ended lately
#[utoipa::path(get, path = "/v1/vms/{id}/pty/sessions", params(AsUser), responses((status = OK, body = SessionList)))]
async fn list_sessions(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
) -> Result<Json<SessionList>> {
    let action = "list the terminals of";
    let guest = server.engine.guest(&vm, action).await?;
    let commands =
        commands(&guest, user.as_deref()).await.context(format!("cannot {action} {}", guest.label))?;
    let mut sessions: Vec<Session> = Vec::new();
    for session in commands.into_iter().filter_map(describe) {
        sessions.retain(|older| older.session_id != session.session_id);
        sessions.push(session);
    }
    Ok(Json(SessionList { sessions }))
}

fn describe(command: Command) -> Option<Session> {
    Some(Session {
        session_id: command.terminal?,
        user: command.user?,
        running: command.exit_code.is_none(),
        exit_code: command.exit_code,
        rows: command.tty?.rows,
        cols: command.tty?.cols,
        exec: Some(command.command).filter(|text| text != TERMINAL_SHELL),
        created_at_ms: command.started_at_ms?,
        exited_at_ms: command.ended_at_ms,
        attached_count: command.attached_count,
    })
}

/// End a terminal
///
/// Its program gets SIGHUP, and SIGKILL if it is still there after two seconds.
#[utoipa::path(delete, path = "/v1/vms/{id}/pty/sessions/{session}", params(AsUser),
    responses((status = OK, body = ClosedSession)))]
async fn close_session(
    State(server): Shared,
    Params((vm, session_id)): Params<(String, String)>,
    AsUser(user): AsUser,
    _: Body<Empty>,
) -> Result<Json<ClosedSession>> {
    let action = "close a terminal in";
    let guest = server.engine.guest(&vm, action).await?;
    let closed = close(&guest, user.as_deref(), &session_id).await;
    Ok(Json(ClosedSession {
        exit_code: closed.context(format!("cannot {action} {}", guest.label))?,
        session_id,
    }))
}

async fn close(guest: &Guest, user: Option<&str>, name: &str) -> Result<i32> {
    let id = find(guest, user, name).await?;
    let mut process = guest.attach(&id).await?;
    let mut exit = std::pin::pin!(process.output.finish(|_, _| {}));
    guest.signal(&id, libc::SIGHUP).await?;
    if let Ok(exited) = timeout(guest.scale.of(HANG_UP_GRACE), &mut exit).await {
        return Ok(exited?.exit_code);
    }
    guest.signal(&id, libc::SIGKILL).await?;
    Ok(guest.in_time(exit).await?.exit_code)
}
