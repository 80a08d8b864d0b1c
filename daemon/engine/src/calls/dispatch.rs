//! Answering one call. A new call is a variant of [`Call`], and an arm of [`dispatch`].

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::{Answer, Call, CallId};
use ramet_protocol::api::Code;
use tracing::warn;

use super::context::CallContext;
use super::{budget, progress, waits};
use crate::checkpoint::triggers::checkpoint_for_guest;

/// Calls begin in the guest's order, and one that awaits something holds up no other. `None` means that the
/// answer comes later.
pub async fn dispatch(caller: &CallContext, id: CallId, call: Call) -> Result<Option<Answer>> {
    call.check().map_err(Error::bad_request)?;
    let answer = match call {
        Call::Ping => Answer::Done,
        Call::Progress { .. } if caller.is_builder => Answer::Done,
        Call::Budget => budget::show(caller).await,
        _ if caller.is_builder => return Err(Error::bad_request("a step of a build cannot do this")),
        Call::Checkpoint { label } => once(caller, id, checkpoint(caller, label)).await?,
        Call::Progress { percent, message } => progress::report(caller, id, percent, message)?,
        Call::Spend { amount, note } => budget::spend(caller, id, amount, note).await?,
        Call::Wait(wait) => return waits::begin(caller, id, wait),
        Call::EndWait { wait, took } => waits::end(caller, wait, took).map(|()| Answer::Done)?,
        Call::Unknown => {
            return Err(Error::new(Code::UnsupportedOption, "the daemon is too old for this; upgrade Ramet"));
        }
    };
    Ok(Some(answer))
}

/// For a call with an effect. If it comes again it gets its first answer, unless that was an error.
async fn once(caller: &CallContext, id: CallId, act: impl Future<Output = Result<Answer>>) -> Result<Answer> {
    let CallContext { core, vm, .. } = caller;
    let _lock = caller.lock_call(id).await;
    if let Some(answer) = core.database.answer(vm, id)? {
        return Ok(answer);
    }
    let answer = act.await?;
    core.database.add_answer(vm, id, &answer).unwrap_or_else(|error| warn!("{error}"));
    Ok(answer)
}

async fn checkpoint(caller: &CallContext, label: Option<String>) -> Result<Answer> {
    let _in_use = caller.vmm.activity.hold();
    // One at a time, so that a verb waits behind no more than one.
    let mut limiter = caller.vmm.calls.checkpoints.lock().await;
    limiter.acquire().await;
    if caller.vmm.has_ended() {
        return Err(Error::new(Code::VmGone, "the VM no longer runs"));
    }
    let id = checkpoint_for_guest(&caller.core, &caller.vm, label).await?;
    Ok(Answer::Checkpointed { id: id.to_string() })
}
