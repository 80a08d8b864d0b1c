//! Running a guarded command for a client. A client that leaves gets no more tries, but the try
//! that is under way is followed to its end, and undone if that was asked for.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::ws::Message;
use futures_util::FutureExt;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exec, Exited, Input, Reply, Request, Started};
use ramet_protocol::api::{Code, SnapshotId, StreamEvent, VmId};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::CollectedOutput;
use super::commands::{RUN, with_defaults};
use super::link::{self, Received, out_of_turn};
use super::run::Commands;
use super::socket::{FromClient, ToClient};
use super::stream::{tagged, to_guest};
use super::unattended::follow_after_suspend;
use crate::actor::Actor;
use crate::attempt::Attempt;
use crate::audience::{self, Attendance, Audience};
use crate::durable::step::{Rules, Step};
use crate::error::{Error, Result};
use crate::guest::{Gone, Guest};
use crate::{Daemon, locked};

/// The status of a try that ended its guest or its agent.
const GUEST_WENT_DOWN: i32 = 125;

/// The last try of a guarded command.
pub struct Outcome {
    pub output: CollectedOutput,
    pub started: Started,
    pub exited: Exited,
    pub tries: u32,
    pub rolled_back_to: Option<SnapshotId>,
}

/// Runs a user's command to its end in whichever process the VM has now.
pub async fn run_in(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Exited)> {
    let mut guest = daemon.guest(vm.as_str(), RUN).await?;
    let (started, exited) = start_and_follow(daemon, &mut guest, exec, output).await?;
    Ok((started, exited?))
}

/// The outer error is a failure to start the command, and the inner one a failure to follow it.
async fn start_and_follow(
    daemon: &Arc<Daemon>,
    guest: &mut Guest,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Result<Exited>)> {
    let timeout_ms = exec.timeout_ms;
    let mut running = Commands::new(guest, Attempt::fresh()?).start(with_defaults(guest, exec)).await?;
    let error = match running.finish_in_time(|kind, bytes| output.push(kind, bytes)).await {
        Ok(exited) => return Ok((running.started, Ok(exited))),
        Err(error) => error,
    };
    let started = running.started;
    let collect = |kind, bytes: &[u8]| output.push(kind, bytes);
    let followed = follow_after_suspend(daemon, guest, &started, timeout_ms, error, collect).await;
    if followed.is_ok() {
        // What it wrote between the resume and the new connection is missing.
        output.mark_truncated();
    }
    Ok((started, followed))
}

/// A command that takes its guest down has failed, and is what a guard is for. Returns a line for its
/// standard error. An end that somebody asked for stays an error.
async fn as_failure(guest: &Guest, error: Error) -> Result<(Exited, Vec<u8>)> {
    if error.code != Code::GuestFailed && !matches!(guest.why_dropped().await, Some(Gone::Crashed(_))) {
        return Err(error);
    }
    Ok((Exited { exit_code: GUEST_WENT_DOWN, timed_out: false }, format!("ramet: {error}\n").into()))
}

async fn collect_one_try(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Exited)> {
    let mut guest = daemon.guest(vm.as_str(), RUN).await?;
    let (started, followed) = start_and_follow(daemon, &mut guest, exec, output).await?;
    match followed {
        Ok(exited) => Ok((started, exited)),
        Err(error) => {
            let (exited, line) = as_failure(&guest, error).await?;
            output.push(Kind::ErrorData, &line);
            Ok((started, exited))
        }
    }
}

pub async fn collect(daemon: Arc<Daemon>, vm: VmId, exec: Exec, rules: Rules) -> Result<Outcome> {
    let (_here, mut left) = oneshot::channel::<()>();
    let tries = async move {
        let mut step = Step::begin(&daemon, &vm, rules).await?;
        loop {
            let mut output = CollectedOutput::default();
            let (started, exited) = collect_one_try(&daemon, &vm, exec.clone(), &mut output).await?;
            match step.delay_after(exited) {
                Some(delay) if timeout(delay, &mut left).await.is_err() => {
                    step = step.prepare_next_try().await?
                }
                _ => {
                    let (tries, rolled_back_to) = (step.tries, step.end(exited).await?);
                    return Ok(Outcome { output, started, exited, tries, rolled_back_to });
                }
            }
        }
    };
    audience::outlast(Actor::current().does(tries)).await.map_err(Error::internal)?
}

/// Returns the last event, which it has not sent. With retries there is no input, and any message
/// from the client calls them off.
pub async fn stream(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    (exec, rules): (Exec, Rules),
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    if rules.retries > 0 && exec.stdin {
        return Err(Error::bad_request(
            "input cannot be given again, so it does not go with retries; use a file",
        ));
    }
    let audience = Audience::default();
    let attendance = audience.attend();
    audience.awaits(stream_tries(daemon, vm, (exec, rules), attendance, to, from)).await
}

async fn stream_tries(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    (exec, rules): (Exec, Rules),
    attendance: Attendance,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let mut attendance = Some(attendance);
    let mut step = Step::begin(daemon, vm, rules).await?;
    loop {
        let (exited, is_called_off) =
            stream_one_try(daemon, vm, exec.clone(), &mut attendance, to, from).await?;
        if let Some(delay) = step.delay_after(exited).filter(|_| !is_called_off) {
            let retrying =
                StreamEvent::Retrying { exit_code: exited.exit_code, delay_ms: delay.as_millis() as u64 };
            if to.event(&retrying).await.is_ok() && timeout(delay, call_off(from)).await.is_err() {
                step = step.prepare_next_try().await?;
                continue;
            }
        }
        if let Some(snapshot_id) = step.end(exited).await? {
            to.event(&StreamEvent::RolledBack { snapshot_id }).await?;
        }
        return Ok(StreamEvent::Exited(exited));
    }
}

async fn call_off(from: &mut FromClient) {
    let is_resize = |message: &Message| {
        matches!(serde_json::from_slice(&message.clone().into_data()), Ok(Input::Resize(_)))
    };
    while from.next().await.is_ok_and(|message| is_resize(&message)) {}
}

/// Also returns whether the client has left, or wants no more tries. `attendance` is taken when it leaves.
async fn stream_one_try(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    exec: Exec,
    attendance: &mut Option<Attendance>,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<(Exited, bool)> {
    let mut guest = daemon.guest(vm.as_str(), RUN).await?;
    let (has_input, timeout_ms) = (exec.stdin, exec.timeout_ms);
    // Only its silence is bounded, since a slow client holds the output up too.
    let allowed = timeout_ms.map_or(Duration::MAX, Duration::from_millis);
    let silence = allowed.saturating_add(link::PATIENCE * guest.slowness);
    let request = Request::Exec(with_defaults(&guest, exec));
    let (Reply::Started(started), mut receiver, mut sender) = link::request(&guest, &request).await? else {
        return Err(out_of_turn());
    };
    // Either direction may be the one to notice that the client has left.
    let shared = Mutex::new(attendance);
    let leave = || drop(locked(&shared).take());
    let output = async {
        let mut is_heard = to.event(&StreamEvent::Started(started.clone())).await.is_ok();
        loop {
            let mut next = pin!(link::within(silence, receiver.next()));
            let received = match to.with_heartbeat(next.as_mut().map(Ok)).await {
                Ok(received) => received,
                Err(_) => {
                    leave();
                    next.await
                }
            };
            match received? {
                Received::Data(kind, bytes) => {
                    is_heard = is_heard && to.data(tagged(kind, bytes)).await.is_ok()
                }
                Received::Reply(Reply::Exited(exited)) => return Ok(exited),
                Received::Reply(_) => return Err(out_of_turn()),
            }
            if !is_heard {
                leave();
            }
        }
    };
    let mut is_called_off = false;
    let input = async {
        if has_input {
            // It ends only when the client does, and the command must not then wait for more.
            let _ = to_guest(from, &mut sender).await;
            is_called_off = true;
            leave();
            sender.input(Input::End).await;
        } else {
            call_off(from).await;
            is_called_off = true;
            while from.next().await.is_ok() {}
            leave();
        }
    };
    let followed = {
        let mut output = pin!(output);
        tokio::select! {
            biased;
            // From here on, no client holds it up.
            () = input => link::within(silence, output).await,
            exited = &mut output => exited,
        }
    };
    let error = match followed {
        Ok(exited) => return Ok((exited, is_called_off)),
        Err(error) => error,
    };
    match follow_after_suspend(daemon, &mut guest, &started, timeout_ms, error, |_, _| {}).await {
        Ok(exited) => Ok((exited, true)),
        Err(error) => {
            let (exited, line) = as_failure(&guest, error).await?;
            let _ = to.data(tagged(Kind::ErrorData, line)).await;
            Ok((exited, is_called_off))
        }
    }
}
