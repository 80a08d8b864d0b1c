//! Terminals, which outlast the connections that join them.

use serde::{Deserialize, Serialize};

use crate::agent::WindowSize;

/// The daemon's first message on a terminal's WebSocket. Its last is a
/// [`StreamEvent`](super::StreamEvent).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename = "sessionInfo", rename_all = "camelCase")]
pub struct Joined {
    pub session_id: String,
    /// It differs once the terminal has ended and its name is used again.
    pub command_id: String,
    /// How much of the output that follows is old.
    pub scrollback_bytes: u64,
    /// How much of the oldest output is no longer in the scrollback.
    pub dropped_bytes: u64,
}

/// A client's text message on a terminal's WebSocket.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum TerminalInput {
    Resize(WindowSize),
    Signal { signal: TerminalSignal },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum TerminalSignal {
    /// As Ctrl-C.
    #[serde(rename = "SIGINT")]
    Interrupt,
    #[serde(rename = "SIGKILL")]
    Kill,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Session {
    /// The terminal's name.
    pub session_id: String,
    pub user: String,
    pub running: bool,
    pub exit_code: Option<i32>,
    pub rows: u16,
    pub cols: u16,
    /// The start of its command. Null for a shell.
    pub exec: Option<String>,
    /// In Unix milliseconds.
    pub created_at_ms: u64,
    pub exited_at_ms: Option<u64>,
    /// How many clients have joined it.
    pub attached_count: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SessionList {
    /// Oldest first.
    pub sessions: Vec<Session>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ClosedSession {
    pub session_id: String,
    pub exit_code: i32,
}

/// All the commands that a user has run under one terminal's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Terminal {
    pub name: String,
    /// `running` while any of them is, and then `exited`.
    pub status: String,
    /// RFC 3339, in UTC.
    pub created: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TerminalList {
    /// By name.
    pub terminals: Vec<Terminal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TerminalLogs {
    /// The newest 10,000, oldest first.
    pub logs: Vec<TerminalLine>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TerminalLine {
    /// Without escape sequences.
    pub line: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TerminalOutput {
    /// With its escape sequences.
    pub output: String,
}
