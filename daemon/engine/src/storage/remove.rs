//! Removing a VM or a snapshot: the part that a delete shares with eviction and with the end of an ephemeral VM.
//! The record goes first, and the folder stays listed as garbage until it is gone too.

use std::sync::Arc;

use ramet_base::error::{Context, Result};
use ramet_machine::Gone;
use ramet_protocol::api::{DeleteEvent, Event, EventDetails, EventKind, ExitReason, SnapshotId, VmId};
use ramet_store::{SnapshotRecord, Wanted};

use super::garbage::{clear_checkpoints, clear_garbage, clear_snapshot};
use crate::state::Core;
use crate::vm_lock::VmLock;

/// Removes a VM with its checkpoints. `eviction` says when and why, if this is one.
pub async fn remove_vm(lock: &VmLock, eviction: Option<String>) -> Result<()> {
    let core = &lock.core;
    let checkpoints = core.database.checkpoints(&lock.vm.id, &Wanted::default())?.entries;
    let event = event_of_removal(core, lock.vm.id.as_str(), eviction.as_deref());
    core.journal.record(&[event], || core.database.delete_vm(&lock.vm, eviction))?;
    core.ports.release(&core.host, &lock.vm.id, |_| true).await;
    let recorded = core.database.sync().await;
    clear_garbage(core, &lock.vm.folder, lock.release_process().map(|process| process.vmm()), Gone::Deleted)
        .await;
    core.vm_ended.notify_waiters();
    if !checkpoints.is_empty() {
        // An eviction needs the space at once. But whoever uses a checkpoint may be waiting for this VM's
        // lock, so those in use are cleared in the background.
        let ids = checkpoints.into_iter().map(|checkpoint| checkpoint.id);
        let (free, used) = ids.partition(|id| core.locks.snapshots.try_exclusive(id).is_some());
        tokio::spawn(clear_checkpoints(core.clone(), used));
        clear_checkpoints(core.clone(), free).await;
    }
    recorded
}

/// Takes a VM's lock, which records the end of its process. Then removes the VM if it was to last until its
/// guest powered off, and that has happened.
pub async fn remove_if_over(core: &Arc<Core>, vm: &VmId) -> Result<()> {
    let lock = VmLock::acquire(core, vm.as_str()).await?;
    let powered_off = lock.vm.last_exit.as_ref().is_some_and(|exit| exit.reason == ExitReason::Stopped);
    match lock.vm.settings.life.persistence.delete_event() {
        Some(DeleteEvent::OnStop) if powered_off => remove_vm(&lock, None).await,
        _ => Ok(()),
    }
}

/// The caller has the snapshot's lock exclusively.
pub async fn remove_snapshot(core: &Core, record: &SnapshotRecord, eviction: Option<String>) -> Result<()> {
    let event = (!record.is_layer).then(|| event_of_removal(core, record.id.as_str(), eviction.as_deref()));
    core.journal.record(event.as_slice(), || {
        if record.checkpoint.is_some() {
            core.buckets.queue.withdraw(&record.id);
        }
        core.database.delete_snapshot(record, eviction)
    })?;
    let recorded = core.database.sync().await;
    clear_snapshot(core, &record.id).await;
    recorded
}

fn event_of_removal(core: &Core, id: &str, eviction: Option<&str>) -> Event {
    let kind = if eviction.is_some() { EventKind::Evicted } else { EventKind::Deleted };
    core.journal.event(kind, id, eviction, EventDetails::default())
}

/// Removes a cached layer once nobody is starting from it.
pub async fn remove_layer(core: Arc<Core>, id: SnapshotId) -> Result<()> {
    let _lock = core.locks.snapshots.exclusive(&id).await;
    let Some(layer) = core.database.snapshot(id.as_str())? else { return Ok(()) };
    remove_snapshot(&core, &layer, None).await.context(format!("cannot delete {}", layer.label()))
}
