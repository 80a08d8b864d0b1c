//! Starting commands, and finding them again.

use std::path::Path;

use ramet_base::error::Result;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Command, Exec, Exited, Reply, Request, Started};

use super::Guest;
use super::link::{InputStream, Operation, Receiver, unexpected_reply};
use super::process::{Ending, OutputStream, Process};

/// Sends input to a command without reading its output, so it never makes the command wait.
pub struct Feeder {
    pub started: Started,
    pub input: InputStream,
    receiver: Receiver,
}

impl Guest {
    /// Adds the VM's variables. The command's own override them.
    pub fn with_env(&self, exec: Exec) -> Exec {
        Exec { env: self.env.clone().into_iter().chain(exec.env).collect(), ..exec }
    }

    /// Adds the VM's user, working directory and variables. What the command says overrides them.
    pub fn with_defaults(&self, exec: Exec) -> Exec {
        let workdir = match (&self.workdir, exec.workdir) {
            // The agent resolves a relative directory from the user's home.
            (_, Some(own)) if own == "~" || own.starts_with("~/") => Some(own.replacen('~', ".", 1)),
            (Some(base), Some(own)) => Some(Path::new(base).join(own).display().to_string()),
            (base, own) => own.or(base.clone()),
        };
        self.with_env(Exec { user: exec.user.or(self.user.clone()), workdir, ..exec })
    }

    /// Starts a command just as it is given; see [`Self::with_defaults`].
    pub async fn exec(&self, exec: Exec) -> Result<Process> {
        let timeout_ms = exec.timeout_ms;
        Process::new(self.request(&Request::Exec(exec)).await?, timeout_ms)
    }

    /// As [`Self::exec`], for a command that belongs to its connection. The guest keeps no record of it, and hangs
    /// it up when the [`Process`] is dropped.
    pub async fn exec_attached(&self, exec: Exec) -> Result<Process> {
        Process::new(self.request(&Request::Session(exec)).await?, None)
    }

    /// Follows a command, from the start of the output that the guest has kept.
    pub async fn attach(&self, id: &str) -> Result<Process> {
        Process::new(self.request(&Request::Attach { id: id.into() }).await?, None)
    }

    /// Follows a command from now on. `timeout_ms` is the one that it was started with.
    pub async fn follow(&self, id: &str, timeout_ms: Option<u64>) -> Result<Process> {
        Process::new(self.request(&Request::Follow { id: id.into() }).await?, timeout_ms)
    }

    /// Reads the output that the guest has kept of a command, and its exit if it has ended.
    pub async fn kept_output(
        &self,
        id: &str,
        on_output: impl FnMut(Kind, &[u8]),
    ) -> Result<(Started, Option<Exited>)> {
        let Operation { reply, receiver, input: _open } =
            self.request(&Request::Output { id: id.into() }).await?;
        let Reply::Started(started) = reply else { return Err(unexpected_reply()) };
        Ok((started, self.in_time(OutputStream::new(receiver).finish(on_output)).await?))
    }

    pub async fn feed(&self, id: &str) -> Result<Feeder> {
        match self.request(&Request::Feed { id: id.into() }).await? {
            Operation { reply: Reply::Started(started), receiver, input } => {
                Ok(Feeder { started, input, receiver })
            }
            _ => Err(unexpected_reply()),
        }
    }

    /// Waits for a command to end, without taking its output.
    pub async fn exit_of(&self, id: &str) -> Result<Exited> {
        self.feed(id).await?.confirmation().await?.ok_or_else(unexpected_reply)
    }

    /// The commands that run, and those that ended lately.
    pub async fn commands(&self) -> Result<Vec<Command>> {
        match self.ask(Request::ListCommands).await? {
            Reply::Commands { commands } => Ok(commands),
            _ => Err(unexpected_reply()),
        }
    }

    /// The [`Exec::note`] of a command that runs.
    pub async fn note(&self, id: &str) -> Result<Option<String>> {
        match self.ask(Request::Note { id: id.into() }).await? {
            Reply::Note { note } => Ok(note),
            _ => Err(unexpected_reply()),
        }
    }

    /// Signals a command's process group.
    pub async fn signal(&self, id: &str, signal: i32) -> Result<()> {
        self.order(Request::Signal { id: id.into(), signal }).await
    }
}

impl Feeder {
    /// Waits until the command has the next frame that was sent. Returns its exit if it has ended instead.
    pub async fn confirmation(&mut self) -> Result<Option<Exited>> {
        Ending::from_reply(self.receiver.next_reply().await?).ok_or_else(unexpected_reply)
    }
}
