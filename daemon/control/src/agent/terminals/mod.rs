//! Terminals. One is a name on a user's commands, so all of it lives in the guest: its programs and its
//! scrollback outlast a connection, a daemon and a suspend, and a fork has its own copy.

mod join;
mod logs;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use ramet_protocol::agent::{Command, Reply, Request};
use ramet_protocol::api::{ClosedSession, Code, Empty, Session, SessionList};
use ramet_protocol::limits::MAX_TERMINAL_NAME_BYTES;
use tokio::time::timeout;
use utoipa_axum::routes;

use super::AsUser;
use super::background::{list, send_signal};
use super::link::{self, Received, Receiver, in_time, out_of_turn, require_terminals};
use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::http::extract::{Body, Params};
use crate::http::{Rights, Routes};

/// The user's own shell, unless that only turns a login away.
pub const SHELL: &str = r#"case $SHELL in */nologin | */false) SHELL=$0 ;; esac; exec "$SHELL" -i"#;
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
    require_terminals(guest)?;
    let user = user.or(guest.user.as_deref()).unwrap_or("root");
    let mut commands = list(guest, &Rights::default()).await?;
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
    State(daemon): State<Arc<Daemon>>,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
) -> Result<Json<SessionList>> {
    let action = "list the terminals of";
    let guest = daemon.guest(&vm, action).await?;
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
        exec: Some(command.command).filter(|text| text != SHELL),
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
    State(daemon): State<Arc<Daemon>>,
    Params((vm, session_id)): Params<(String, String)>,
    AsUser(user): AsUser,
    _: Body<Empty>,
) -> Result<Json<ClosedSession>> {
    let action = "close a terminal in";
    let guest = daemon.guest(&vm, action).await?;
    let closed = close(&guest, user.as_deref(), &session_id).await;
    Ok(Json(ClosedSession {
        exit_code: closed.context(format!("cannot {action} {}", guest.label))?,
        session_id,
    }))
}

async fn close(guest: &Guest, user: Option<&str>, name: &str) -> Result<i32> {
    let id = find(guest, user, name).await?;
    let (_, receiver, _sender) = link::request(guest, &Request::Attach { id: id.clone() }).await?;
    let mut exit = std::pin::pin!(exit_code(receiver));
    send_signal(guest, &id, libc::SIGHUP).await?;
    if let Ok(result) = timeout(HANG_UP_GRACE * guest.slowness, &mut exit).await {
        return result;
    }
    send_signal(guest, &id, libc::SIGKILL).await?;
    in_time(guest, exit).await
}

async fn exit_code(mut receiver: Receiver) -> Result<i32> {
    loop {
        match receiver.next().await? {
            Received::Data(..) => {}
            Received::Reply(Reply::Exited(exited)) => return Ok(exited.exit_code),
            Received::Reply(_) => return Err(out_of_turn()),
        }
    }
}
