//! Commands and terminals, which E2B knows by their process ids.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use ramet_base::mask::Mask;
use ramet_machine::guest::{Guest, Process};
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Command, Exec, Exited, Program, WindowSize};
use ramet_protocol::api::Empty;
use ramet_protocol::limits::{MAX_COMMAND_NOTE_BYTES, MAX_RUNNING_COMMANDS};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::call::{Call, too_late};
use super::rpc::Replies;
use crate::e2b::fault::{Fault, Result};

pub const KEEP_ALIVE: &str = r#"{"event":{"keepalive":{}}}"#;
const BASH: &str = "/bin/bash";
/// How much of a command's text is listed, where all of it and its variables are too long.
const SHORTENED_CHARS: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    process: Config,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub size: WindowSize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    /// JSON leaves out a zero.
    #[serde(default)]
    pid: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selected {
    pub process: Selector,
}

impl Config {
    /// The packages ask for bash as a login shell. The agent's own login keeps the image's `PATH`, and
    /// does without bash where there is none.
    fn program(&self) -> Program {
        match (self.cmd.as_str(), &self.args.iter().map(String::as_str).collect::<Vec<_>>()[..]) {
            (BASH, ["-l", "-c", script]) => Program::Shell((*script).into()),
            (BASH, ["-i", "-l"]) => Program::Shell(r#"exec "$0" -i"#.into()),
            _ => Program::Argv([&self.cmd].into_iter().chain(&self.args).cloned().collect()),
        }
    }

    fn mask(&mut self, mask: &Mask) {
        for text in self.args.iter_mut().chain(self.envs.values_mut()).chain([&mut self.cmd]) {
            let may_be_shortened = text.chars().count() == SHORTENED_CHARS;
            *text = if may_be_shortened { mask.apply_to_start(text) } else { mask.apply(text) };
        }
    }

    /// What a list will show. The guest keeps it, so that it holds in forks and snapshots.
    fn note(&self) -> Option<String> {
        let fitting =
            |note: Value| Some(note.to_string()).filter(|note| note.len() <= MAX_COMMAND_NOTE_BYTES);
        let shortened = self.args.iter().map(|arg| format!("{arg:.SHORTENED_CHARS$}"));
        fitting(json!(self))
            .or_else(|| fitting(json!({ "cmd": self.cmd, "args": shortened.collect::<Vec<_>>() })))
            .or_else(|| fitting(json!({})))
    }
}

pub async fn start(call: Call, Start { process, pty, stdin }: Start, replies: Replies) -> Result<()> {
    let guest = call.guest().await?;
    let workdir = match process.cwd.as_deref().filter(|cwd| !cwd.is_empty()) {
        Some(cwd) => Some(call.resolve(&guest, cwd).await?),
        None => guest.workdir.clone(),
    };
    let exec = Exec {
        command: process.program(),
        note: process.note(),
        user: Some(call.user.clone()),
        workdir,
        env: process.envs,
        // As in E2B, the call's time is also the command's, whether or not its client stays.
        timeout_ms: call.timeout.map(|timeout| timeout.as_millis() as u64),
        stdin: stdin.unwrap_or(true),
        tty: pty.map(|pty| pty.size),
        ..Exec::default()
    };
    relay(guest.exec(guest.with_env(exec)).await?, &replies).await
}

/// As in E2B, earlier output is not sent again.
pub async fn connect(call: Call, Selected { process }: Selected, replies: Replies) -> Result<()> {
    let (guest, id, owner) = find(&call, &process).await?;
    owner.limit(async { relay(guest.follow(&id, None).await?, &replies).await }).await
}

async fn relay(mut process: Process, replies: &Replies) -> Result<()> {
    let send = |event: Value| replies.send(json!({ "event": event }));
    send(json!({ "start": { "pid": process.started.pid.unwrap_or(0) } })).await;
    let has_terminal = process.started.tty;
    let exited = process.output.forward(|kind, bytes| {
        let stream = match kind {
            _ if has_terminal => "pty",
            Kind::ErrorData => "stderr",
            _ => "stdout",
        };
        send(json!({ "data": { stream: BASE64_STANDARD.encode(bytes) } })).map(Ok)
    });
    let Exited { exit_code, timed_out } = exited.await?;
    if timed_out {
        return Err(too_late());
    }
    let status = format!("exit status {exit_code}");
    let error = (exit_code != 0).then_some(&status);
    send(json!({ "end": { "exitCode": exit_code, "exited": true, "status": status, "error": error } })).await;
    Ok(())
}

/// The commands that run as a user whom the caller may be, each with the call as that user.
async fn running(call: &Call, guest: &Guest) -> Result<impl Iterator<Item = (Command, Call)>> {
    let commands = guest.commands().await?;
    Ok(commands.into_iter().filter(|command| command.exit_code.is_none()).filter_map(|command| {
        let owner = call.as_user(command.user.as_deref().unwrap_or("root")).ok()?;
        Some((command, owner))
    }))
}

/// The guest, the command's id, and the call as its user.
pub async fn find(call: &Call, Selector { pid }: &Selector) -> Result<(Guest, String, Call)> {
    let guest = call.guest().await?;
    let found = running(call, &guest).await?.find(|(command, _)| command.pid == Some(*pid));
    let (command, owner) = found.ok_or_else(|| Fault::not_found(format!("no command has the pid {pid}")))?;
    Ok((guest, command.id, owner))
}

/// Only those that were started through this API.
pub async fn list(call: Call, _: Empty) -> Result<Value> {
    let guest = call.guest().await?;
    let mut processes = Vec::new();
    let commands: Vec<_> = running(&call, &guest).await?.take(MAX_RUNNING_COMMANDS).collect();
    for (Command { id, pid, .. }, _) in commands {
        if let Some(note) = guest.note(&id).await?
            && note.len() <= MAX_COMMAND_NOTE_BYTES
            && let Ok(mut config) = serde_json::from_str::<Config>(&note)
        {
            config.mask(&guest.mask);
            processes.push(json!({ "pid": pid, "config": config }));
        }
    }
    Ok(json!({ "processes": processes }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    signal: Signal,
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = libc::SIGTERM as isize,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = libc::SIGKILL as isize,
}

pub async fn signal(call: Call, SendSignal { process, signal }: SendSignal) -> Result<Value> {
    let (guest, id, _) = find(&call, &process).await?;
    guest.signal(&id, signal as i32).await?;
    Ok(json!({}))
}
