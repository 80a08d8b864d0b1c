//! What a terminal has shown, for a client that does not join it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use ramet_base::clock::rfc3339;
use ramet_base::error::{Context, Result};
use ramet_machine::guest::CollectedOutput;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::api::{
    Code, Encoding, Terminal, TerminalLine, TerminalList, TerminalLogs, TerminalOutput,
};
use ramet_protocol::limits::MAX_LOG_LINES;
use utoipa_axum::routes;

use super::{commands, missing};
use crate::http::extract::Params;
use crate::http::user::AsUser;
use crate::state::{Routes, Server, Shared};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_terminals))
        .routes(routes!(terminal_logs))
        .routes(routes!(terminal_output))
}

/// List the names of a user's terminals, with those that `exec-await` was given
#[utoipa::path(get, path = "/v1/vms/{id}/terminals", params(AsUser), responses((status = OK, body = TerminalList)))]
async fn list_terminals(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
) -> Result<Json<TerminalList>> {
    let action = "list the terminals of";
    let guest = server.engine.guest(&vm, action).await?;
    let mut terminals = BTreeMap::new();
    for command in
        commands(&guest, user.as_deref()).await.context(format!("cannot {action} {}", guest.label))?
    {
        // A guest can claim any time. One that RFC 3339 cannot write is cut.
        let began = Duration::from_millis(command.started_at_ms.unwrap_or(0));
        let name = command.terminal.unwrap_or_default();
        let first = Terminal { name: name.clone(), status: "exited".into(), created: rfc3339(began) };
        let terminal = terminals.entry(name).or_insert(first);
        if command.exit_code.is_none() {
            terminal.status = "running".into();
        }
    }
    Ok(Json(TerminalList { terminals: terminals.into_values().collect() }))
}

/// Read a terminal's scrollback as plain lines
#[utoipa::path(get, path = "/v1/vms/{id}/terminals/{terminal}/logs", params(AsUser),
    responses((status = OK, body = TerminalLogs)))]
async fn terminal_logs(
    State(server): Shared,
    Params((vm, name)): Params<(String, String)>,
    AsUser(user): AsUser,
) -> Result<Json<TerminalLogs>> {
    Ok(Json(TerminalLogs { logs: lines(&scrollback(&server, &vm, user, &name).await?) }))
}

/// Read a terminal's scrollback with its escape sequences
#[utoipa::path(get, path = "/v1/vms/{id}/terminals/{terminal}/xterm-256color", params(AsUser),
    responses((status = OK, body = TerminalOutput)))]
async fn terminal_output(
    State(server): Shared,
    Params((vm, name)): Params<(String, String)>,
    AsUser(user): AsUser,
) -> Result<Json<TerminalOutput>> {
    Ok(Json(TerminalOutput { output: scrollback(&server, &vm, user, &name).await? }))
}

async fn scrollback(server: &Server, vm: &str, user: Option<String>, name: &str) -> Result<String> {
    let action = "read a terminal of";
    let guest = server.engine.guest(vm, action).await?;
    let read = async {
        let mut commands = commands(&guest, user.as_deref()).await?;
        commands.retain(|command| command.terminal.as_deref() == Some(name));
        commands.first().ok_or_else(|| missing(name))?;
        let mut output = CollectedOutput::default();
        for command in commands {
            match guest.kept_output(&command.id, |_, bytes| output.push(Kind::Data, bytes)).await {
                // It has been forgotten since it was listed.
                Err(error) if error.code == Code::NotFound => {}
                result => drop(result?),
            }
        }
        let [text, _] = output.into_text(Encoding::Utf8);
        Ok(text)
    };
    guest.in_time(read).await.context(format!("cannot {action} {}", guest.label))
}

fn lines(scrollback: &str) -> Vec<TerminalLine> {
    let plain = console::strip_ansi_codes(scrollback);
    // After a carriage return, as in a progress bar, the rest is written over the line.
    let shown = |line: &str| {
        let last = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
        TerminalLine { line: last.replace(|c: char| c.is_control() && c != '\t', "") }
    };
    let mut lines: Vec<_> = plain.lines().rev().take(MAX_LOG_LINES as usize).map(shown).collect();
    lines.reverse();
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_log_line_is_what_the_screen_would_show() {
        let lines = super::lines("\x1b[1;32mok\x1b[0m\r\n10%\r100%\r\n\r\na\tb\x07");
        assert_eq!(lines.into_iter().map(|line| line.line).collect::<Vec<_>>(), ["ok", "100%", "", "a\tb"]);
    }
}
