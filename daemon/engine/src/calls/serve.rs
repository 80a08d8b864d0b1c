//! Serving the connection that carries a guest's calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use ramet_base::actor::Actor;
use ramet_base::error::{Result, one_line};
use ramet_base::locked;
use ramet_machine::CallConnection;
use ramet_protocol::agent::{Answer, Call, CallId, Failure, FailureCode};
use ramet_protocol::api::{Code, VmId};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::warn;

use super::context::CallContext;
use super::dispatch::dispatch;
use super::{progress, waits};
use crate::state::Core;
use crate::state::running::RunningVm;

type Outcome = (CallId, Result<Option<Answer>>);

/// Answers a guest's calls until its process ends. `is_builder` is for a VM that only builds layers.
pub async fn serve(core: Arc<Core>, vm: VmId, vmm: Arc<RunningVm>, is_builder: bool) {
    let caller = CallContext { core, vm, vmm, is_builder };
    let serve_each = async {
        while let Some(connection) = caller.vmm.accept_calls().await {
            attend(&caller, connection).await;
        }
    };
    tokio::select! {
        _ = caller.vmm.gone() => {}
        () = serve_each => {}
    }
}

/// Returns when the connection has ended, or the guest has broken the protocol.
pub(super) async fn attend(caller: &CallContext, connection: CallConnection) {
    let _ = Actor::Guest.scope(answer_calls(caller, connection)).await;
    locked(&caller.vmm.calls.reports).waits.clear();
}

async fn answer_calls(caller: &CallContext, mut connection: CallConnection) -> io::Result<()> {
    let calls = &caller.vmm.calls;
    let mut notices = calls.notices.subscribe();
    let first = notices.borrow_and_update().clone();
    let ids = connection.open(first).await?;
    caller.core.database.keep_waits(&caller.vm, &ids).unwrap_or_else(|error| warn!("{error}"));
    let mut under_way = FuturesUnordered::new();
    loop {
        while let Some((id, outcome)) = waits::next_answer(caller) {
            answer(&mut connection, (id, outcome.map(Some))).await?;
        }
        let delay = [waits::next_timeout(caller), progress::announce(caller)].into_iter().flatten().min();
        tokio::select! {
            received = connection.next_call() => {
                let (id, call) = received?;
                calls.rate.lock().await.acquire().await;
                match begin(caller, id, call).await? {
                    Begun::Over(outcome) => answer(&mut connection, outcome).await?,
                    Begun::UnderWay(task) => under_way.push(task),
                }
            }
            Some(outcome) = under_way.next() => answer(&mut connection, outcome?).await?,
            Ok(()) = notices.changed() => {
                let notices = notices.borrow_and_update().clone();
                connection.set_notices(notices).await?;
            }
            () = calls.signaled.notified() => {}
            () = sleep(delay.unwrap_or(Duration::ZERO)), if delay.is_some() => {}
        }
    }
}

enum Begun {
    Over(Outcome),
    /// It goes on if the connection ends, so that its answer is there when the call comes again.
    UnderWay(JoinHandle<Outcome>),
}

async fn begin(caller: &CallContext, id: CallId, call: Call) -> io::Result<Begun> {
    let permit = caller.vmm.calls.permits.clone().acquire_owned().await.map_err(io::Error::other)?;
    let caller = caller.clone();
    let mut work = Box::pin(Actor::Guest.scope(async move {
        let _permit = permit;
        (id, dispatch(&caller, id, call).await)
    }));
    Ok(work.as_mut().now_or_never().map_or_else(|| Begun::UnderWay(tokio::spawn(work)), Begun::Over))
}

async fn answer(connection: &mut CallConnection, (id, outcome): Outcome) -> io::Result<()> {
    let answer = match outcome {
        Ok(Some(answer)) => answer,
        // The answer comes later, or the daemon is shutting down and the guest will ask the next.
        Err(error) if error.code != Code::ShuttingDown => {
            Answer::Failed(Failure::new(FailureCode::Internal, one_line(&error.message)))
        }
        _ => return Ok(()),
    };
    connection.answer(id, answer).await
}
