//! What a session runs in the guest, and the programs that the host lends for it.

use std::sync::LazyLock;

use ramet_protocol::agent::{Exec, FLUSH_VERSION, GUEST_PROGRAM, Program, Request};
use ramet_protocol::api::Code;
use ramet_protocol::parts;

use crate::agent::link;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::queue::Queues;

/// Runs after the profiles. An account's `nologin` is no bar, since the grant says who may come in.
pub const USERS_SHELL: &str = r#"case $SHELL in */nologin | */false) SHELL=$0 ;; esac
command -v "$SHELL" >/dev/null || SHELL=$0
exec "$SHELL""#;

/// The last of each is where a lent one is.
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
        Program::Argv(_) => *command == sftp() && guest.agent_version < FLUSH_VERSION,
    }
}

/// The agent takes only UTF-8, so the shell is made to spell other text out.
pub fn from_bytes(command: &[u8]) -> Program {
    Program::Shell(str::from_utf8(command).map(String::from).unwrap_or_else(|_| {
        let octal: String = command.iter().map(|byte| format!("\\{byte:03o}")).collect();
        format!("eval \"$(printf '{octal}')\"")
    }))
}

pub fn set_variable(exec: &mut Exec, name: &str, value: &str) -> Option<()> {
    let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
    is_valid.then(|| drop(exec.env.insert(name.into(), value.into())))
}

/// An empty command is the user's shell. A session starts in the user's home and not in the VM's
/// working directory, since that is what clients take a relative path to be under.
pub async fn prepare(guest: &Guest, mut exec: Exec) -> Result<Request> {
    super::require_agent(guest)?;
    if let Program::Shell(command) = &mut exec.command {
        lend(guest, "sh", SHELLS).await?;
        if command.is_empty() {
            *command = USERS_SHELL.into();
        } else if command.contains("rsync --server") {
            lend(guest, "rsync", RSYNCS).await?;
        } else if command.starts_with("scp -") {
            lend(guest, "scp", SCPS).await?;
        }
    }
    // Unless root is named, the agent does not look up its shell and home.
    let user = exec.user.or(guest.user.clone()).or_else(|| Some("root".into()));
    let env = guest.env.clone().into_iter().chain(exec.env).collect();
    Ok(Request::Session(Exec { user, env, ..exec }))
}

/// Puts the host's program in the guest's memory, at the end of its `PATH`, unless it is at one of `places`.
async fn lend(guest: &Guest, name: &str, places: &[&str]) -> Result<()> {
    // Sessions that start together would each unpack a copy, and fill a small guest's `/run`.
    static LENDING: LazyLock<Queues> = LazyLock::new(Queues::default);
    let _alone = LENDING.alone(guest.id.as_str()).await;
    for place in places {
        match link::ask(guest, Request::Stat { path: (*place).into(), user: None }).await {
            Err(error) if matches!(error.code, Code::NotFound | Code::BadRequest) => {}
            found => return found.map(drop),
        }
    }
    let unpack = async {
        let archive = tokio::fs::File::open(parts::guest_file(&format!("lent-{name}.tar"))?).await?;
        link::upload(guest, Request::Unpack { path: "/run".into(), user: None }, archive).await
    };
    unpack.await.context(format!("it has no {name}, and cannot take the host's"))
}
