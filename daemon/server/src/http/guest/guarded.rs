//! Running a guarded command on a WebSocket. A client that leaves gets no more tries, but the try
//! that is under way is followed to its end, and undone if that was asked for.

use std::pin::pin;
use std::sync::Mutex;

use axum::extract::ws::Message;
use futures_util::FutureExt;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_engine::{Engine, GuardRules, RUN, as_failure};
use ramet_machine::audience::{Attendance, Audience};
use ramet_machine::guest::{Chunk, Process, within};
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exec, Exited, Input};
use ramet_protocol::api::{StreamEvent, VmId};
use tokio::time::timeout;

use super::socket::{FromClient, ToClient};
use super::stream::{tagged, to_guest};

/// Returns the last event, which it has not sent. With retries there is no input, and any message
/// from the client calls them off.
pub async fn stream(
    engine: &Engine,
    vm: &VmId,
    exec: Exec,
    rules: GuardRules,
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
    audience.scope(stream_tries(engine, vm, exec, rules, attendance, to, from)).await
}

async fn stream_tries(
    engine: &Engine,
    vm: &VmId,
    exec: Exec,
    rules: GuardRules,
    attendance: Attendance,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let mut attendance = Some(attendance);
    let mut step = engine.begin_guarded(vm, rules).await?;
    loop {
        let (exited, is_called_off) =
            stream_one_try(engine, vm, exec.clone(), &mut attendance, to, from).await?;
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
    engine: &Engine,
    vm: &VmId,
    exec: Exec,
    attendance: &mut Option<Attendance>,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<(Exited, bool)> {
    let mut guest = engine.guest(vm.as_str(), RUN).await?;
    let has_input = exec.stdin;
    let timeout_ms = exec.timeout_ms;
    // The timeout is on each silence and not on the whole, since a slow client holds the output up too.
    let silence = guest.time_for_command(timeout_ms);
    let Process { started, output: mut chunks, input: mut sender, .. } =
        guest.exec(guest.with_defaults(exec)).await?;
    // Either direction may be the one to notice that the client has left.
    let shared = Mutex::new(attendance);
    let leave = || drop(locked(&shared).take());
    let output = async {
        let mut is_connected = to.event(&StreamEvent::Started(started.clone())).await.is_ok();
        loop {
            let mut next = pin!(within(silence, chunks.next()));
            let received = match to.with_heartbeat(next.as_mut().map(Ok)).await {
                Ok(received) => received,
                Err(_) => {
                    leave();
                    next.await
                }
            };
            match received? {
                Chunk::Data(kind, bytes) => {
                    is_connected = is_connected && to.data(tagged(kind, bytes)).await.is_ok()
                }
                Chunk::End(exited) => return Ok(exited),
            }
            if !is_connected {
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
            () = input => within(silence, output).await,
            exited = &mut output => exited,
        }
    };
    let error = match followed {
        Ok(exited) => return Ok((exited, is_called_off)),
        Err(error) => error,
    };
    match engine.follow_after_suspend(&mut guest, &started, timeout_ms, error).await {
        Ok(exited) => Ok((exited, true)),
        Err(error) => {
            let (exited, line) = as_failure(&guest, error).await?;
            let _ = to.data(tagged(Kind::ErrorData, line)).await;
            Ok((exited, is_called_off))
        }
    }
}
