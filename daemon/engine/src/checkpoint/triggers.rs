//! When a VM takes a checkpoint by itself.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::error::Result;
use ramet_base::{locked, random};
use ramet_protocol::api::{Checkpoint, CheckpointReason, SnapshotId, VmId, VmState};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::retention;
use crate::checkpoint;
use crate::state::Core;
use crate::state::running::{CheckpointClock, RunningVm};
use crate::vm_lock::VmLock;

/// After a lock could not be had, as during a shutdown.
const RETRY: Duration = Duration::from_secs(1);

/// Takes a VM's periodic checkpoints until this process ends. The interval counts from the end of the last
/// checkpoint, so that even with a slow disk the VM's other verbs get its lock.
pub async fn run_timer(core: Arc<Core>, id: VmId, vmm: Arc<RunningVm>) {
    while let Ok(Some(vm)) = core.database.vm(id.as_str()) {
        let tried = *locked(&vmm.checkpoints.tried);
        let every = vm.settings.life.checkpoints.every_seconds;
        let due = every.and_then(|seconds| tried.checked_add(Duration::from_secs(seconds)));
        tokio::select! {
            _ = vmm.gone() => return,
            () = vmm.checkpoints.rules_changed.notified() => continue,
            () = sleep_until(due.unwrap_or(tried)), if due.is_some() => {}
        }
        let is_due = move |clock: &CheckpointClock| *locked(&clock.tried) == tried;
        if take_if(&core, &id, &vmm, CheckpointReason::Timer, is_due).await.is_err()
            || is_due(&vmm.checkpoints)
        {
            sleep(RETRY).await;
        }
    }
}

/// Commands that end together share one checkpoint. False if the VM is to have one, and has not.
pub async fn after_command(core: &Arc<Core>, id: &VmId) -> bool {
    if !matches!(core.database.vm(id.as_str()), Ok(Some(vm)) if vm.settings.life.checkpoints.after_exec) {
        return true;
    }
    let Some(vmm) = core.process(id) else { return false };
    let ended = Instant::now();
    let is_lacking =
        move |clock: &CheckpointClock| locked(&clock.covered).is_none_or(|covered| covered < ended);
    // If the lock cannot be had, the daemon is shutting down or the VM is gone.
    let _ = take_if(core, id, &vmm, CheckpointReason::Exec, is_lacking).await;
    !is_lacking(&vmm.checkpoints)
}

async fn take_if(
    core: &Arc<Core>,
    id: &VmId,
    vmm: &Arc<RunningVm>,
    reason: CheckpointReason,
    is_needed: impl FnOnce(&CheckpointClock) -> bool + Send + 'static,
) -> Result<()> {
    let id = id.clone();
    let vmm = vmm.clone();
    let taken = core.spawn(|core| async move {
        let lock = VmLock::acquire(&core, id.as_str()).await?;
        if lock.process().is_some_and(|now| Arc::ptr_eq(&now, &vmm)) && is_needed(&vmm.checkpoints) {
            checkpoint::try_to_take(&lock, reason).await;
        }
        Ok(())
    });
    Actor::Ramet.scope(taken).await
}

pub async fn checkpoint_for_guest(core: &Arc<Core>, vm: &VmId, label: Option<String>) -> Result<SnapshotId> {
    let vm = vm.to_string();
    let id = SnapshotId::from_random(random()?);
    let shown = Checkpoint { label, reason: CheckpointReason::Guest };
    Ok(core.spawn(|core| checkpoint::asked(core, vm, id, shown)).await?.id)
}

/// Gives a running VM that recovers from crashes something to go back to.
pub async fn ensure_one(lock: &VmLock) {
    let is_wanted = lock.vm.settings.life.checkpoints.recover && lock.process().is_some();
    if is_wanted && matches!(lock.core.database.last_checkpoint(&lock.vm), Ok(None)) {
        Actor::Ramet.scope(checkpoint::try_to_take(lock, CheckpointReason::Start)).await;
    }
}

/// Takes a checkpoint, so that no crash goes back past a suspend. It only links what the suspend wrote.
pub async fn after_suspend(lock: &VmLock) {
    if lock.vm.settings.life.checkpoints.recover && lock.vm.state == VmState::Suspended {
        Actor::Ramet.scope(checkpoint::try_to_take(lock, CheckpointReason::Suspend)).await;
    }
}

/// Takes a checkpoint, so that no crash brings the smaller disk back.
pub async fn after_resize(lock: &VmLock) {
    if lock.vm.settings.life.checkpoints.recover && lock.process().is_some() {
        Actor::Ramet.scope(checkpoint::try_to_take(lock, CheckpointReason::Resize)).await;
    }
}

/// Applies changed checkpoint rules. `recovered` is whether the VM recovered from crashes under the old ones.
pub async fn after_change(lock: &VmLock, recovered: bool) {
    if let Some(vmm) = lock.process() {
        vmm.checkpoints.rules_changed.notify_one();
    }
    if !recovered && lock.vm.settings.life.checkpoints.recover {
        // A checkpoint from before the change may be weeks old, so no crash should go back to it.
        lock.core.database.unmark_last_checkpoint(&lock.vm.id).unwrap_or_else(|error| warn!("{error}"));
        after_suspend(lock).await;
    }
    ensure_one(lock).await;
    retention::apply(lock).unwrap_or_else(|error| warn!("{error}"));
}
