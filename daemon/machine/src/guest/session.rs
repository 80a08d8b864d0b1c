//! Sessions: commands that run as after a login, and the programs that the host lends a guest for them.

use std::sync::LazyLock;

use ramet_base::error::{Context, Result};
use ramet_base::locks::LockTable;
use ramet_protocol::agent::{Exec, GUEST_PROGRAM, Program};
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::parts;

use super::Guest;
use super::process::Process;

/// Starts the user's shell, after the profiles have run. An account's `nologin` is ignored, since the grant
/// decides who may log in.
pub const USERS_SHELL: &str = r#"case $SHELL in */nologin | */false) SHELL=$0 ;; esac
command -v "$SHELL" >/dev/null || SHELL=$0
exec "$SHELL""#;

/// What a terminal runs: the user's own shell, unless that is `nologin` or `false`.
pub const TERMINAL_SHELL: &str = r#"case $SHELL in */nologin | */false) SHELL=$0 ;; esac; exec "$SHELL" -i"#;
/// Where each program may be in a guest. The last path is where the host's copy is put.
const SHELLS: &[&str] = &["/bin/sh", "/bin/bash", "/run/ramet/bin/sh"];
const RSYNCS: &[&str] = &["/usr/bin/rsync", "/run/ramet/bin/rsync"];
const SCPS: &[&str] = &["/usr/bin/scp", "/run/ramet/bin/scp"];

pub fn sftp() -> Program {
    Program::Argv(vec![GUEST_PROGRAM.into(), "sftp".into()])
}

/// Whether a session receives files, and does not itself write them to the disk before it ends.
pub fn needs_flush(guest: &Guest, command: &Program) -> bool {
    match command {
        Program::Shell(text) if text.starts_with("scp -") => text.split(' ').any(|word| word == "-t"),
        Program::Shell(text) => text.contains("rsync --server") && !text.contains("--sender"),
        Program::Argv(_) => *command == sftp() && guest.leaves_changes_unflushed(),
    }
}

impl Guest {
    /// An empty command is the user's shell. A session starts in the user's home and not in the VM's
    /// working directory, since that is what clients take a relative path to be under.
    pub async fn session(&self, mut exec: Exec) -> Result<Process> {
        if let Program::Shell(command) = &mut exec.command {
            lend(self, "sh", SHELLS).await?;
            if command.is_empty() {
                *command = USERS_SHELL.into();
            } else if command.contains("rsync --server") {
                lend(self, "rsync", RSYNCS).await?;
            } else if command.starts_with("scp -") {
                lend(self, "scp", SCPS).await?;
            }
        }
        // Unless root is named, the agent does not look up its shell and home.
        let user = exec.user.or(self.user.clone()).or_else(|| Some("root".into()));
        self.exec_attached(self.with_env(Exec { user, ..exec })).await
    }
}

/// Puts the host's program in the guest's memory, at the end of its `PATH`, unless it is at one of `paths`.
async fn lend(guest: &Guest, name: &str, paths: &[&str]) -> Result<()> {
    // Sessions that start together would each unpack a copy, and fill a small guest's `/run`.
    static LENDING: LazyLock<LockTable<VmId>> = LazyLock::new(LockTable::default);
    let _lock = LENDING.exclusive(&guest.id).await;
    for path in paths {
        match guest.stat(path, None).await {
            Err(error) if matches!(error.code, Code::NotFound | Code::BadRequest) => {}
            found => return found.map(drop),
        }
    }
    let unpack = async {
        let archive = tokio::fs::File::open(parts::guest_file(&format!("lent-{name}.tar"))?).await?;
        guest.unpack("/run", None, archive).await
    };
    unpack.await.context(format!("it has no {name}, and cannot take the host's"))
}
