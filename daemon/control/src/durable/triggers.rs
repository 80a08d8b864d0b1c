//! When a VM takes a checkpoint by itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_protocol::api::{Checkpoint, CheckpointReason, SnapshotId, VmId, VmState};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::{checkpoint, retention};
use crate::actor::Actor;
use crate::error::Result;
use crate::turn::Turn;
use crate::vmm::Vmm;
use crate::{Daemon, locked, log, random};

/// After a turn could not be had, as during a shutdown.
const RETRY: Duration = Duration::from_secs(1);

/// The checkpoints of one process.
pub struct Clock {
    /// When the last try ended, or else the process began.
    tried: Mutex<Instant>,
    /// The last checkpoint has all that happened before this.
    covered: Mutex<Option<Instant>>,
    rules_changed: Notify,
}

impl Default for Clock {
    fn default() -> Self {
        Self { tried: Mutex::new(Instant::now()), covered: Mutex::default(), rules_changed: Notify::new() }
    }
}

impl Clock {
    /// `begun` is nothing for a try that failed.
    pub(super) fn note(&self, begun: Option<Instant>) {
        *locked(&self.tried) = Instant::now();
        let mut covered = locked(&self.covered);
        *covered = begun.or(*covered);
    }
}

/// Goes on for as long as this process runs the VM. The interval counts from the end of the last
/// checkpoint, so a slow disk leaves the VM's other verbs their turn. Boxed because it takes a turn,
/// which may start another of these.
pub fn keep_time(daemon: Arc<Daemon>, id: VmId, vmm: Arc<Vmm>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        while let Ok(Some(vm)) = daemon.database.vm(id.as_str()) {
            let tried = *locked(&vmm.checkpoints.tried);
            let every = vm.settings.life.checkpoints.every_seconds;
            let due = every.and_then(|seconds| tried.checked_add(Duration::from_secs(seconds)));
            tokio::select! {
                _ = vmm.gone() => return,
                () = vmm.checkpoints.rules_changed.notified() => continue,
                () = sleep_until(due.unwrap_or(tried)), if due.is_some() => {}
            }
            let is_due = move |clock: &Clock| *locked(&clock.tried) == tried;
            if take_if(&daemon, &id, &vmm, CheckpointReason::Timer, is_due).await.is_err()
                || is_due(&vmm.checkpoints)
            {
                sleep(RETRY).await;
            }
        }
    })
}

/// Commands that end together share one checkpoint. False if the VM is to have one, and has not.
pub async fn after_command(daemon: &Arc<Daemon>, id: &VmId) -> bool {
    if !matches!(daemon.database.vm(id.as_str()), Ok(Some(vm)) if vm.settings.life.checkpoints.after_exec) {
        return true;
    }
    let Some(vmm) = daemon.process(id) else { return false };
    let ended = Instant::now();
    let is_lacking = move |clock: &Clock| locked(&clock.covered).is_none_or(|covered| covered < ended);
    // Without a turn, the VM is being suspended or is gone.
    let _ = take_if(daemon, id, &vmm, CheckpointReason::Exec, is_lacking).await;
    !is_lacking(&vmm.checkpoints)
}

async fn take_if(
    daemon: &Arc<Daemon>,
    id: &VmId,
    vmm: &Arc<Vmm>,
    reason: CheckpointReason,
    is_needed: impl FnOnce(&Clock) -> bool + Send + 'static,
) -> Result<()> {
    let (id, vmm) = (id.clone(), vmm.clone());
    let taken = daemon.carry_out(|daemon| async move {
        let turn = daemon.turn(id.as_str()).await?;
        if turn.process().is_some_and(|now| Arc::ptr_eq(&now, &vmm)) && is_needed(&vmm.checkpoints) {
            checkpoint::try_to_take(&turn, reason).await;
        }
        Ok(())
    });
    Actor::Ramet.does(taken).await
}

pub async fn checkpoint_for_guest(
    daemon: &Arc<Daemon>,
    vm: &VmId,
    label: Option<String>,
) -> Result<SnapshotId> {
    let (vm, id) = (vm.to_string(), SnapshotId::from_random(random()?));
    let shown = Checkpoint { label, reason: CheckpointReason::Guest };
    Ok(daemon.carry_out(|daemon| checkpoint::asked(daemon, vm, id, shown)).await?.id)
}

/// Gives a running VM that recovers from crashes something to go back to.
pub async fn anchor(turn: &Turn) {
    let is_wanted = turn.vm.settings.life.checkpoints.recover && turn.process().is_some();
    if is_wanted && matches!(turn.daemon.database.last_checkpoint(&turn.vm), Ok(None)) {
        Actor::Ramet.does(checkpoint::try_to_take(turn, CheckpointReason::Start)).await;
    }
}

/// So that no crash goes back past a suspend. It only links what the suspend wrote.
pub async fn after_suspend(turn: &Turn) {
    if turn.vm.settings.life.checkpoints.recover && turn.vm.state == VmState::Suspended {
        Actor::Ramet.does(checkpoint::try_to_take(turn, CheckpointReason::Suspend)).await;
    }
}

/// So that no crash brings the smaller disk back.
pub async fn after_resize(turn: &Turn) {
    if turn.vm.settings.life.checkpoints.recover && turn.process().is_some() {
        Actor::Ramet.does(checkpoint::try_to_take(turn, CheckpointReason::Resize)).await;
    }
}

/// `recovered` is whether the VM recovered from crashes under its old rules.
pub async fn after_change(turn: &Turn, recovered: bool) {
    turn.process().iter().for_each(|vmm| vmm.checkpoints.rules_changed.notify_one());
    if !recovered && turn.vm.settings.life.checkpoints.recover {
        // One from before may be weeks old.
        turn.daemon.database.unmark_last_checkpoint(&turn.vm.id).unwrap_or_else(log);
        after_suspend(turn).await;
    }
    anchor(turn).await;
    retention::apply(turn).unwrap_or_else(log);
}
