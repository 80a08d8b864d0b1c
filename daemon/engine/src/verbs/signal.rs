//! Signal: answering a guest's `ramet-guest wait`.

use std::sync::Arc;

use ramet_base::error::{Context, Result, one_line};
use ramet_protocol::api::{EventDetails, EventKind, SignalVm, SignaledVm, VmState};
use ramet_store::{Attempt, Urgency};

use super::{materialize, power};
use crate::state::Core;
use crate::state::calls::check_signal;
use crate::vm_lock::VmLock;

/// This takes the VM's lock, so that it cannot miss a VM that is just falling asleep.
pub async fn send(core: Arc<Core>, vm: String, signal: SignalVm, attempt: Attempt) -> Result<SignaledVm> {
    let SignalVm { name, data } = signal;
    let data = data.unwrap_or_default();
    check_signal(&name, &data)?;
    materialize::vm(&core, &vm).await?;
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let awaited =
        lock.vm.state != VmState::Stopped && core.database.awaited_signals(&lock.vm.id)?.contains(&name);
    let what = format!("cannot signal {}", lock.vm.label());
    store(&mut lock, &name, &data, &attempt).await.context(what)?;
    // The signal is stored, so a failure to wake is no error: the client would send it again.
    let wake_error = power::wake(&mut lock).await.err().map(|error| one_line(&error.message));
    if let Some(vmm) = lock.process() {
        vmm.activity.touch();
        vmm.calls.signaled.notify_one();
    }
    let name = core.journal.mask(&lock.vm).apply(&name);
    Ok(SignaledVm { vm_id: lock.vm.id, name, state: lock.vm.state, awaited, wake_error })
}

async fn store(lock: &mut VmLock, name: &str, data: &str, attempt: &Attempt) -> Result<()> {
    if lock.process().is_none() {
        // If the VM has moved to another host, a signal stored here would never reach it.
        lock.core.buckets.claim_lease(&lock.vm, false).await?;
    }
    // The alarm wakes it even if the daemon dies now, or the host has no room yet.
    lock.vm.alarms.at_once |= lock.vm.is_asleep();
    let core = &lock.core;
    let vm = &lock.vm.id;
    core.database.transaction(Urgency::Ordinary, || {
        if !core.database.add_signal(vm, name, data, &attempt.id("signal"))? {
            return lock.save();
        }
        let details = EventDetails { name: Some(name.into()), ..EventDetails::default() };
        core.journal
            .record(&[core.journal.event(EventKind::Signaled, vm.as_str(), None, details)], || lock.save())
    })?;
    core.database.sync().await
}
