//! What the host and the agent in a guest say to each other.
//!
//! The host connects to vsock port [`PORT`]; the guest never connects out. Both sides send
//! [`frame`]s. An operation starts with a [`Request`] and ends with exactly one last [`Reply`],
//! which is [`Reply::Failed`] if anything went wrong. **A stream that ends before that reply is a
//! lost connection**, and says nothing about the operation: a command goes on running, and a copy
//! into the guest leaves each file either old or new.
//!
//! | request | then, from the host | from the agent |
//! |---|---|---|
//! | `Hello` | | `Hello` |
//! | `Exec`, `Attach` | data, [`Input`] | `Started`, data and error data, `Exited` |
//! | `Output` | | `Started`, data and error data; `Exited`, or `Done` if it still runs |
//! | `Follow` | data, [`Input`] | as `Attach`, with no replay |
//! | `Feed` | data, [`Input`] | `Started`, `Done` or `Failed` for each frame, `Exited` |
//! | `Note` | | `Note` |
//! | `Home` | | `Home` |
//! | `Signal`, `Shutdown`, `EndOwned` | | `Done` |
//! | `ListOwners` | | `Owners` |
//! | `ListCommands` | | `Commands` |
//! | `WakeRequests` | | `WakeRequests` |
//! | `GrowDisk`, `MakeDirectory`, `Remove`, `Rename` | | `Done` |
//! | `Flush` | | `Ready` at once, then `Done` |
//! | `Describe` | | `Entries` |
//! | `Stat` | | `Status` |
//! | `Watch` | | `Ready`, then `Changed` until the host leaves; `Done` if the path goes |
//! | `ReadFile` | | `Directory`; or `Ready`, data, `Done` |
//! | `Pack` | | `Ready`, data, `Done` |
//! | `WriteFile`, `Unpack` | after `Ready`: data, [`Input::End`] | `Ready`, `Done` |
//! | `Session` | data, [`Input`] | as `Exec` |
//! | `Listen` | [`Input::End`] after each `Knock` | `Listening`, then `Knock` until the host leaves |
//! | `Calls` | `Answer`, `Notices` | `Waits`, then `Call` until the host leaves |
//! | `Connect`, `Dial`, `Take` | after `Ready`: data, empty data | `Ready`, data, empty data |
//!
//! Another request may follow on the same stream, except after those from `GrowDisk` down.
//!
//! A suspended guest holds the agent that it booted with, so this protocol only grows: unknown
//! fields are ignored, a new field has a default, and an unknown request is refused as
//! [`FailureCode::Unsupported`]. Raise [`VERSION`] when the host must know what an agent can do.

mod calls;
pub mod client;
mod files;
pub mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

pub use calls::{Answer, BUDGET_NOTICE, Call, CallId, Instance, Notices, Origin, Wait, check_signal_name};
pub use files::{ChangeKind, DirectoryEntry, Entry, FileChange, FileKind, FileStatus};

pub const VERSION: u32 = 6;
/// The first version that knows [`Request::Flush`], and that answers a change of files only once it is on disk.
pub const FLUSH_VERSION: u32 = 6;
/// The first version that knows [`Exec::owner`].
pub const OWNER_VERSION: u32 = 6;
/// Where the agent's program is in every guest.
pub const GUEST_PROGRAM: &str = "/run/ramet/bin/ramet-guest";
/// Exists in a guest whose init has become systemd.
pub const SYSTEMD_MARK_FILE: &str = "/run/ramet/systemd";
/// The id of the command that runs an image's entry point.
pub const ENTRYPOINT_ID: &str = "entrypoint";
/// The vsock port that the agent listens on.
pub const PORT: u32 = 1024;
/// `ramet.agent=NAME` on the kernel's command line makes the agent serve that virtio-serial port
/// too, for VMMs without vsock.
pub const SERIAL_PORT_ARG: &str = "ramet.agent";
/// The status of a command that was killed at its timeout, as with `timeout(1)`.
pub const TIMED_OUT_STATUS: i32 = 124;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Request {
    Hello(Hello),
    Exec(Exec),
    /// Replays the output that was kept, and then follows the command.
    Attach {
        id: String,
    },
    /// Only replays the output that was kept.
    Output {
        id: String,
    },
    /// Follows a command from now on.
    Follow {
        id: String,
    },
    /// Gives a command input, and takes none of its output. Each frame is answered once the command
    /// has it, and it then no longer needs the connection.
    Feed {
        id: String,
    },
    /// Asks for a command's [`Exec::note`].
    Note {
        id: String,
    },
    /// Asks for a user's home directory.
    Home {
        user: String,
    },
    /// To the command's process group. It is an operation of its own so that it never waits
    /// behind input that the command does not read.
    Signal {
        id: String,
        signal: i32,
    },
    ListCommands,
    /// Like each file operation, it is done with the ids and groups of `user`, or else as root.
    ReadFile {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    /// Replaces the file in one step, and makes its missing parent directories.
    WriteFile {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        /// Default: that of the file it replaces, or `0o644`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mode: Option<u32>,
        /// `USER[:GROUP]`. Default: that of the file it replaces, or `user`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
        /// Whether to answer before it is on the disk, since a [`Request::Flush`] follows.
        #[serde(default)]
        defers_sync: bool,
    },
    /// A tar archive of a file, link or directory.
    Pack {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    /// Unpacks a tar archive as `cp -a` would copy its one top entry to `path`.
    Unpack {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    /// Joins the stream to a TCP server on the guest's 127.0.0.1, ::1 or own address. Each
    /// direction then ends by itself, with an empty data frame. A stream that ends before that
    /// frame was cut, and the TCP connection at its other end is reset.
    Connect {
        port: u16,
    },
    /// As `Exec`, for a command that belongs to this stream. Its output is not kept, and when the
    /// stream ends its terminal is hung up, or its pipes are closed.
    Session(Exec),
    /// As `Connect`, to any server that `user` can reach from the guest.
    Dial(Endpoint),
    /// Listens in the guest until the host leaves. Port 0 is a free one.
    Listen(Endpoint),
    /// As `Connect`, to the connection that a [`Reply::Knock`] announced. The host's next message
    /// to the listener drops one that it has not taken.
    Take {
        id: u64,
    },
    /// Ends all processes, makes the disk clean and powers off. The reply comes first.
    Shutdown,
    Stat {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    /// With `recursive` it makes the parents too, and the directory may exist.
    MakeDirectory {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        #[serde(default)]
        recursive: bool,
    },
    /// A file, a link or an empty directory; with `recursive`, any directory but `/`.
    Remove {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        #[serde(default)]
        recursive: bool,
    },
    Watch {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        #[serde(default)]
        recursive: bool,
    },
    /// With a depth of 0 the path itself, and otherwise what is that far below it. Each directory
    /// comes just before its entries, and no link below the path is entered.
    Describe {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        depth: u32,
    },
    /// Makes the missing parent directories of `to`.
    Rename {
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        to: String,
    },
    /// Waits until the disk has this size, and grows the file system to it.
    GrowDisk {
        bytes: u64,
    },
    #[serde(rename = "wishes")]
    WakeRequests,
    /// Makes this the one connection that carries the guest's calls. It follows a hello.
    Calls {
        notices: Notices,
    },
    Answer {
        id: CallId,
        answer: Answer,
    },
    /// Replaces all notices.
    Notices {
        notices: Notices,
    },
    /// Writes everything that the guest's programs have written to its disk.
    Flush,
    /// Asks which [`Exec::owner`]s still have a process. The reply has the first few that sort after
    /// `after`, and is empty if there are no more.
    ListOwners {
        after: String,
    },
    /// Kills the commands of these owners, and every process that their commands have left behind.
    EndOwned {
        owners: Vec<String>,
    },
}

impl Request {
    /// What makes an agent of this version write the guest's changes to its disk. An older one runs the
    /// image's `sync`, and answers as it does any [`Request::Session`].
    pub fn flush_for(version: u32) -> Self {
        if version >= FLUSH_VERSION { Self::Flush } else { Self::Session(Exec::argv(["sync"])) }
    }
}

/// A TCP address as the guest sees it, and the user whose socket is to have it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// A name or an address.
    pub host: String,
    pub port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

/// The answer to a [`Hello`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Greeted {
    pub version: u32,
    /// Whether any owner still has a process. If not, [`Request::ListOwners`] would list none.
    #[serde(default)]
    pub has_owners: bool,
}

/// Tells a guest who and when it is, after each boot, resume, fork and rollback.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hello {
    pub vm_id: String,
    pub host_name: String,
    pub unix_nanos: u64,
    pub entropy: [u8; 32],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Entrypoint>,
    #[serde(default)]
    pub instance: Instance,
}

/// An image's own program. The agent starts it once in each boot, as the command
/// [`ENTRYPOINT_ID`], copies its output to the console, and starts it again whenever it fails.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entrypoint {
    pub exec: Exec,
    /// What it gets first at a shutdown. Default `SIGTERM`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<i32>,
}

/// What a guest's programs have asked for with `ramet-guest keep-awake` and `wake-at`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WakeRequests {
    pub keep_awake: bool,
    /// In Unix seconds.
    pub wake_at: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exec {
    pub command: Program,
    /// The id to give it. If the agent has a command with this id, it attaches to that instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `USER[:GROUP]`, by name or number. Default root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Default, and base of a relative path: the user's home, or `/` if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Counts only the time for which the VM runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// Whether input will be sent. Without it and without a terminal, input is `/dev/null`.
    #[serde(default)]
    pub stdin: bool,
    /// Runs the command on a terminal of this size. All its output is then data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tty: Option<WindowSize>,
    /// Nobody waits for its result, which is therefore remembered apart from the others'.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
    /// The name of the terminal that it belongs to. With `tty`, the agent attaches instead to a
    /// running command of this user that has the same name and a `tty`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<String>,
    /// Any text, which the agent keeps for the host while the command runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The host's name for whoever started it, which also covers all of its descendants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

impl Exec {
    pub fn shell(script: impl Into<String>) -> Self {
        Self { command: Program::Shell(script.into()), ..Self::default() }
    }

    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: Program::Argv(argv.into_iter().map(Into::into).collect()), ..Self::default() }
    }
}

/// In JSON, a string or an array of strings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged, expecting = "a shell command, or an array of a program and its arguments")]
pub enum Program {
    /// For `/bin/bash` if the guest has it, or else `/bin/sh`, after the login profile.
    Shell(String),
    /// A program, found on the command's `PATH`, and its arguments.
    Argv(Vec<String>),
}

impl Default for Program {
    fn default() -> Self {
        Self::Shell(String::new())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct WindowSize {
    pub rows: u16,
    pub cols: u16,
}

/// What the host may say in the course of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Input {
    /// All data has been sent.
    End,
    Resize(WindowSize),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Reply {
    Hello(Greeted),
    Started(Started),
    Exited(Exited),
    Commands {
        commands: Vec<Command>,
    },
    Directory {
        entries: Vec<DirectoryEntry>,
    },
    Entries {
        entries: Vec<Entry>,
    },
    Note {
        note: Option<String>,
    },
    Home {
        path: String,
    },
    Owners {
        owners: Vec<String>,
    },
    Status(FileStatus),
    Changed(FileChange),
    Listening {
        port: u16,
    },
    Knock {
        id: u64,
        from: std::net::SocketAddr,
    },
    #[serde(rename = "wishes")]
    WakeRequests(WakeRequests),
    // The calls that are pending, or whose end the daemon has yet to confirm.
    Waits {
        ids: Vec<CallId>,
    },
    Call {
        id: CallId,
        call: Call,
    },
    Ready,
    Done,
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Started {
    pub id: String,
    pub tty: bool,
    /// How much of the oldest output is no longer kept, and so will not be replayed.
    pub dropped_bytes: u64,
    /// How much output will be replayed.
    pub kept_bytes: u64,
    /// The process id in the guest. Absent if the command never started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exited {
    /// As a shell reports it: 128 plus the number of a fatal signal, 126 or 127 for a program that
    /// cannot be run or found. [`TIMED_OUT_STATUS`] after a timeout.
    pub exit_code: i32,
    pub timed_out: bool,
}

/// A command that runs, or that ended lately.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Command {
    pub id: String,
    /// The start of its text.
    pub command: String,
    /// In the guest. Absent if it never started.
    pub pid: Option<u32>,
    /// Absent while it runs.
    pub exit_code: Option<i32>,
    /// As the request named it.
    pub user: Option<String>,
    /// The name of the terminal that it belongs to.
    pub terminal: Option<String>,
    pub tty: Option<WindowSize>,
    /// In Unix milliseconds, by the guest's clock.
    pub started_at_ms: Option<u64>,
    pub ended_at_ms: Option<u64>,
    /// How many clients follow it.
    #[serde(default)]
    pub attached_count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: FailureCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FailureCode {
    BadRequest,
    /// No such file, command or server.
    NotFound,
    /// The user lacks the permission.
    Denied,
    /// The guest's disk is full.
    NoSpace,
    /// The guest is out of memory, processes or descriptors, or a limit of the agent is reached.
    Exhausted,
    /// The agent is too old for this request.
    Unsupported,
    #[serde(other)]
    Internal,
}

impl Failure {
    pub fn new(code: FailureCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let code = match error.kind() {
            NotFound => FailureCode::NotFound,
            PermissionDenied => FailureCode::Denied,
            StorageFull | QuotaExceeded => FailureCode::NoSpace,
            OutOfMemory | WouldBlock => FailureCode::Exhausted,
            AlreadyExists | ArgumentListTooLong | DirectoryNotEmpty | InvalidData | InvalidFilename
            | InvalidInput | IsADirectory | NotADirectory | ResourceBusy | ReadOnlyFilesystem
            | UnexpectedEof => FailureCode::BadRequest,
            _ => FailureCode::Internal,
        };
        Self::new(code, error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_from_a_newer_host_is_read_without_its_new_fields() {
        let request = serde_json::from_str(r#"{"type":"exec","command":["ls"],"novel":1}"#);
        assert_eq!(request.ok(), Some(Request::Exec(Exec::argv(["ls"]))));
    }

    #[test]
    fn what_the_first_released_agent_sends_is_still_understood() {
        let reply = |text| serde_json::from_str::<Reply>(text).unwrap();
        assert_eq!(
            reply(r#"{"type":"hello","version":5}"#),
            Reply::Hello(Greeted { version: 5, has_owners: false })
        );
        assert_eq!(
            reply(r#"{"type":"started","id":"a","tty":false,"droppedBytes":0,"keptBytes":0}"#),
            Reply::Started(Started {
                id: "a".into(),
                tty: false,
                dropped_bytes: 0,
                kept_bytes: 0,
                pid: None
            })
        );
        assert_eq!(
            reply(r#"{"type":"exited","exitCode":3,"timedOut":false}"#),
            Reply::Exited(Exited { exit_code: 3, timed_out: false })
        );
    }
}
