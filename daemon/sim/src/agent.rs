//! The agent of a simulated guest. It refuses what it does not know as unsupported.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::clock::unix_millis;
use ramet_protocol::agent::{
    Call, Exited, Failure, FailureCode, Greeted, Notices, Reply, Request, VERSION, frame,
};
use ramet_protocol::vmm::Exit;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::guest::GuestCommand;
use crate::process::{Process, ProcessState};
use crate::stream::{AgentStream, read_frame};

/// A test's own agent, which takes a connection over at the first request that it accepts.
pub(crate) struct CustomAgent {
    pub accepts: fn(&Request) -> bool,
    pub serve: Box<dyn Fn(Request, AgentStream) -> BoxFuture<'static, io::Result<()>> + Send + Sync>,
}

/// Serves one connection, until it or the process ends.
pub(crate) async fn serve(process: Process, stream: AgentStream, custom: Option<Arc<CustomAgent>>) {
    tokio::select! {
        biased;
        () = process.until(|state| state.has_ended) => {}
        _ = serve_requests(&process, stream, custom) => {}
    }
}

async fn serve_requests(
    process: &Process,
    mut stream: AgentStream,
    custom: Option<Arc<CustomAgent>>,
) -> io::Result<()> {
    loop {
        let request = stream.request().await?;
        process.until(|state| state.guest_runs() && !state.is_hung).await;
        if let Some(custom) = custom.as_ref().filter(|custom| (custom.accepts)(&request)) {
            return (custom.serve)(request, stream).await;
        }
        let reply = match request {
            Request::Hello(_) => {
                let has_owners = process.read(|state| !state.guest.owners().is_empty());
                Reply::Hello(Greeted { version: VERSION, has_owners })
            }
            Request::Calls { notices } => return carry_calls(process, stream, notices).await,
            Request::WakeRequests => Reply::WakeRequests(process.read(|state| state.guest.wake_requests)),
            Request::Flush => {
                stream.reply(Reply::Ready).await?;
                Reply::Done
            }
            Request::GrowDisk { .. } => Reply::Done,
            Request::Shutdown => {
                let replied = stream.reply(Reply::Done).await;
                process.exit(Exit::PoweredOff);
                return replied;
            }
            Request::Exec(exec) | Request::Session(exec) => {
                let id = process.change(|state| state.guest.start(exec));
                follow(process, &mut stream, &id, true).await?
            }
            Request::Attach { id } => follow(process, &mut stream, &id, true).await?,
            Request::Follow { id } | Request::Feed { id } => follow(process, &mut stream, &id, false).await?,
            Request::ListCommands => Reply::Commands {
                commands: process
                    .read(|state| state.guest.commands.iter().map(GuestCommand::listed).collect()),
            },
            Request::ListOwners { after } => {
                let mut owners = process.read(|state| state.guest.owners());
                owners.retain(|owner| *owner > after);
                Reply::Owners { owners }
            }
            Request::EndOwned { owners } => {
                process.change(|state| state.guest.kill_commands_of(&owners));
                Reply::Done
            }
            _ => Reply::Failed(Failure::new(FailureCode::Unsupported, "a simulated guest cannot do this")),
        };
        stream.reply(reply).await?;
    }
}

/// Follows a command to its end, and returns the last reply.
async fn follow(process: &Process, stream: &mut AgentStream, id: &str, replays: bool) -> io::Result<Reply> {
    let Some(command) = process.read(|state| state.guest.command(id).cloned()) else {
        return Ok(Reply::Failed(Failure::new(FailureCode::NotFound, "there is no such command")));
    };
    stream.reply(Reply::Started(command.started())).await?;
    if replays {
        stream.data(command.output.as_bytes()).await?;
    }
    let left = Duration::from_millis(command.ends_at.saturating_sub(unix_millis()));
    let ended = process.until(|state| !state.guest.command(id).is_some_and(GuestCommand::is_running));
    let _ = timeout(left, ended).await;
    process.until(ProcessState::guest_runs).await;
    let exit_code = process.read(|state| state.guest.command(id).unwrap_or(&command).exit_code);
    Ok(Reply::Exited(Exited { exit_code, timed_out: false }))
}

async fn carry_calls(process: &Process, mut stream: AgentStream, notices: Notices) -> io::Result<()> {
    let ids = process.change(|state| {
        state.guest.notices = notices;
        let waits = state.guest.unanswered.iter().filter(|(_, call)| matches!(call, Call::Wait(_)));
        waits.map(|(id, _)| *id).collect()
    });
    stream.reply(Reply::Waits { ids }).await?;
    let (mut reader, mut writer) = tokio::io::split(stream.0);
    let send_calls = async {
        let mut sent = HashSet::new();
        loop {
            let next = |state: &ProcessState| {
                let mut calls = state.guest.unanswered.iter();
                calls.find(|(id, _)| !sent.contains(*id)).map(|(id, call)| (*id, call.clone()))
            };
            process.until(|state| state.guest_runs() && next(state).is_some()).await;
            if let Some((id, call)) = process.read(next) {
                sent.insert(id);
                writer.write_all(&frame::message(&Reply::Call { id, call })?).await?;
            }
        }
    };
    let take_answers = async {
        loop {
            let request = read_frame(&mut reader).await?.message()?;
            process.change(|ProcessState { guest, .. }| match request {
                Request::Answer { id, answer } => {
                    guest.unanswered.remove(&id);
                    guest.answers.insert(id, answer);
                }
                Request::Notices { notices } => guest.notices = notices,
                _ => {}
            });
        }
    };
    tokio::select! {
        failed = send_calls => failed,
        failed = take_answers => failed,
    }
}
