//! Commands and files in a running VM.
//!
//! What streams goes over a WebSocket. The daemon's text messages are [`StreamEvent`]s, and its
//! binary messages are a byte that names the stream, [`STDOUT`] or [`STDERR`], and then data. A
//! client's text messages are [`Input`](crate::agent::Input)s, and its binary messages are data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Code, Failure, SnapshotId};
use crate::agent::{Command, DirectoryEntry, Exited, FileChange, Program, Started, WindowSize};

/// A command's standard output, or an archive.
pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;

/// How bytes are written in a JSON string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Utf8,
    Base64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExecAwait {
    pub command: Program,
    /// `USER[:GROUP]`, by name or number. Default: the VM's user, or root.
    pub user: Option<String>,
    /// Default, and base of a relative path: the VM's working directory, or the user's home.
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// After this much of the VM's running time, the command and its descendants are killed.
    pub timeout_ms: Option<u64>,
    /// Of the output. `utf8` replaces what is not valid UTF-8.
    #[serde(default)]
    pub encoding: Encoding,
    /// The name of a terminal, whose logs then have the output too.
    pub terminal: Option<String>,
    /// Take a checkpoint first, and go back to it if the last try fails. Needs the API key.
    #[serde(default)]
    pub rollback_on_failure: bool,
    /// How many more times to try after a failure, each from that checkpoint. Needs the API key.
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(maximum = 100))]
    pub retries: u32,
    /// The wait before the first retry, which then doubles. Default 1000.
    #[cfg_attr(feature = "openapi", schema(maximum = 300_000))]
    pub backoff_ms: Option<u64>,
}

/// The fields mean what they do for `exec-await`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StartCommand {
    pub command: Program,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub timeout_ms: Option<u64>,
    /// Keep its input open for a client that attaches. Otherwise it is `/dev/null`.
    #[serde(default)]
    pub stdin: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct StartedCommand {
    pub id: String,
}

/// What is kept of a command's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct CommandOutput {
    pub id: String,
    pub stdout: String,
    pub stderr: String,
    /// Null while it runs.
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    /// How much of the oldest output is no longer kept.
    pub dropped_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ExecResult {
    /// The command's.
    pub id: String,
    pub stdout: String,
    pub stderr: String,
    /// As a shell reports it, or 124 after a timeout.
    pub exit_code: i32,
    /// The same as `exitCode`.
    pub status_code: i32,
    pub timed_out: bool,
    /// The output reached its limit of 16 MiB, and the rest was dropped. A stream has no limit.
    pub truncated: bool,
    /// How often a guarded command ran. The other fields are those of its last try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tries: Option<u32>,
    /// The checkpoint that the VM went back to after that try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_to: Option<SnapshotId>,
}

/// A client's first message on a stream that starts a command. The fields are those of
/// [`Exec`](crate::agent::Exec).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExecStream {
    pub command: Program,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub timeout_ms: Option<u64>,
    #[serde(default)]
    pub stdin: bool,
    pub tty: Option<WindowSize>,
    /// Runs it as the SSH gateway would.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback_on_failure: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backoff_ms: Option<u64>,
}

/// A stream that ends without `exited`, `done` or `error` was cut.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum StreamEvent {
    Started(Started),
    Exited(Exited),
    /// A try of a guarded command failed, and `started` follows again.
    #[serde(rename_all = "camelCase")]
    Retrying {
        exit_code: i32,
        delay_ms: u64,
    },
    /// A guarded command's last try failed, and `exited` follows.
    #[serde(rename_all = "camelCase")]
    RolledBack {
        snapshot_id: SnapshotId,
    },
    /// An archive follows, or may now be sent.
    Ready,
    Done,
    Error(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct CommandList {
    /// Oldest first.
    pub commands: Vec<Command>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct SignalCommand {
    /// Its number in Linux on x86-64.
    pub signal: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    pub content: String,
    /// Default `utf8`.
    pub encoding: Option<Encoding>,
    /// In octal, such as `"755"`. Default: that of the file it replaces, or `644`.
    #[cfg_attr(feature = "openapi", schema(pattern = "^0?[0-7]{3,4}$"))]
    pub mode: Option<String>,
    /// `USER[:GROUP]`. Default: that of the file it replaces, or the user who writes.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct MakeDirectory {
    /// Make its parents too, and succeed if it exists.
    #[serde(default)]
    pub recursive: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WatchFiles {
    /// Default: the VM's working directory, or else `/root`, or `/home/USER` for another user.
    pub path: Option<String>,
    /// Whether to watch the directories below it too. Default true.
    pub recursive: Option<bool>,
    /// When the watch ends. Default an hour.
    #[cfg_attr(feature = "openapi", schema(minimum = 1, maximum = 86400))]
    pub timeout_seconds: Option<u64>,
}

/// One line of a watch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged)]
pub enum WatchLine {
    Change(FileChange),
    /// The last line. A watch that ends without it was cut.
    #[serde(rename_all = "camelCase")]
    End {
        /// Always `end`.
        event_type: String,
        /// The path that was asked for.
        filename: String,
        /// Set if it failed.
        code: Option<Code>,
        message: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged)]
pub enum FileOrDirectory {
    /// In `base64` only if it is not valid UTF-8.
    File {
        content: String,
        encoding: Encoding,
    },
    Directory {
        files: Vec<DirectoryEntry>,
    },
}

/// Names the `USER[:GROUP]` of the guest that a request acts as.
pub const USER_HEADER: &str = "X-Freestyle-Vm-Linux-User-Id";
