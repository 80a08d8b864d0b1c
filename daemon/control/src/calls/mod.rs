//! What programs in a guest ask of the daemon. A new call is a variant of [`Call`], and an arm of [`dispatch`].

mod budget;
mod line;
mod pace;
mod progress;
pub mod signals;
#[cfg(test)]
mod tests;
mod waits;

use std::sync::Arc;

use ramet_protocol::agent::{Answer, Call, CallId};
use ramet_protocol::api::{Code, Vm, VmId, VmState};

use crate::Daemon;
use crate::error::{Error, Result};
use crate::queue::Alone;
use crate::vmm::Vmm;
pub use line::{Line, attend};

/// The guest that a call comes from.
#[derive(Clone)]
pub struct Caller {
    pub daemon: Arc<Daemon>,
    pub vm: VmId,
    pub vmm: Arc<Vmm>,
    /// Whether it only builds layers.
    is_builder: bool,
}

impl Caller {
    /// A call can come again, on a new connection, while it is still under way.
    async fn alone_with(&self, id: CallId) -> Alone {
        self.daemon.queues.alone(&format!("{} call {id}", self.vm)).await
    }
}

/// Calls begin in the guest's order, and one that awaits something holds up no other. Nothing means that the
/// answer comes later.
async fn dispatch(caller: &Caller, id: CallId, call: Call) -> Result<Option<Answer>> {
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
async fn once(caller: &Caller, id: CallId, act: impl Future<Output = Result<Answer>>) -> Result<Answer> {
    let Caller { daemon, vm, .. } = caller;
    let _alone = caller.alone_with(id).await;
    if let Some(answer) = daemon.database.answer(vm, id)? {
        return Ok(answer);
    }
    let answer = act.await?;
    daemon.database.add_answer(vm, id, &answer).unwrap_or_else(crate::log);
    Ok(answer)
}

async fn checkpoint(caller: &Caller, label: Option<String>) -> Result<Answer> {
    let _in_use = caller.vmm.activity.hold();
    // One at a time, so that a verb waits behind no more than one.
    let mut pace = caller.vmm.line.checkpoints.lock().await;
    pace.take_in_time().await;
    if caller.vmm.has_ended() {
        return Err(Error::new(Code::VmGone, "the VM no longer runs"));
    }
    let id = crate::durable::checkpoint_for_guest(&caller.daemon, &caller.vm, label).await?;
    Ok(Answer::Checkpointed { id: id.to_string() })
}

impl Daemon {
    /// Puts `text` in the running guest's `/run/ramet/notices/NAME`, or with none removes that file. A notice
    /// lasts through a reboot, and ends with the VM's process or the daemon's.
    pub(crate) fn notify_guest(&self, vm: &VmId, name: &'static str, text: Option<String>) {
        self.process(vm).iter().for_each(|vmm| vmm.line.set_notice(name, text.clone()));
    }

    /// Adds what the guest has said of itself.
    pub(crate) fn with_guests_word(&self, mut vm: Vm) -> Vm {
        vm.progress = self.database.progress(&vm.id).unwrap_or_default();
        if vm.state != VmState::Stopped {
            let names = self.database.awaited_signals(&vm.id).unwrap_or_default();
            if !names.is_empty() {
                let mask = self.mask_by_id(vm.id.as_str());
                vm.waiting_for = names.iter().map(|name| mask.apply(name)).collect();
            }
        }
        vm
    }
}
