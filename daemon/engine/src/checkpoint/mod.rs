//! Checkpoints: snapshots that belong to their VM. This file takes one.

pub mod retention;
pub mod triggers;

use std::sync::Arc;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::SharedLock;
use ramet_base::random;
use ramet_protocol::api::{
    Checkpoint, CheckpointReason, Code, EventDetails, EventKind, Snapshot, SnapshotId, check_checkpoint_label,
};
use ramet_protocol::limits::MAX_LABEL_BYTES;
use ramet_store::{CheckpointRecord, SnapshotRecord};
use tokio::time::Instant;
use tracing::warn;

use crate::state::Core;
use crate::storage::{save, space};
use crate::vm_lock::VmLock;

/// A checkpoint that no rule removes for as long as this lives.
pub struct HeldCheckpoint {
    pub record: SnapshotRecord,
    _held: SharedLock,
}

impl HeldCheckpoint {
    pub fn release(self) -> SnapshotId {
        self.record.id
    }
}

/// Takes the checkpoint that a client or a guest has asked for.
pub async fn asked(core: Arc<Core>, vm: String, id: SnapshotId, shown: Checkpoint) -> Result<Snapshot> {
    if let Some(taken) = core.database.snapshot(id.as_str())? {
        return Ok(taken.into_api());
    }
    let is_guest = shown.reason == CheckpointReason::Guest;
    let mut lock = VmLock::acquire(&core, &vm).await?;
    lock.mark_used()?;
    let taken = async {
        if let Some(label) = &shown.label {
            check_checkpoint_label(label).map_err(Error::bad_request)?;
        }
        if lock.vm.settings.life.checkpoints.keep == 0 {
            let message = "it keeps none; `ramet vm set --checkpoint-keep` allows them";
            return Err(Error::new(Code::WrongState, message));
        }
        if is_guest {
            // A guest must not be able to push its neighbours out of memory or off the disk.
            core.check_reserve()?;
            space::check_fits(&core, lock.vm.settings.memory_bytes).await?;
        }
        let label = shown.label.map(|label| masked_label(&lock, &label));
        take_as(&lock, id, Checkpoint { label, ..shown }).await
    };
    Ok(taken.await.context(format!("cannot checkpoint {}", lock.vm.label()))?.record.into_api())
}

/// Masks the secrets in a label. That can make it longer, so it is cut to the limit that an import checks.
fn masked_label(lock: &VmLock, label: &str) -> String {
    let mut label = lock.core.journal.mask(&lock.vm).apply(label);
    while label.len() > MAX_LABEL_BYTES {
        label.pop();
    }
    label
}

pub async fn take(lock: &VmLock, reason: CheckpointReason) -> Result<HeldCheckpoint> {
    take_as(lock, SnapshotId::from_random(random()?), Checkpoint { label: None, reason }).await
}

/// As [`take`], for a checkpoint that nobody asked for. A failure is only logged and announced.
pub async fn try_to_take(lock: &VmLock, reason: CheckpointReason) {
    if let Err(error) = take(lock, reason).await {
        warn!("cannot checkpoint {}: {error}", lock.vm.label());
        lock.announce(EventKind::CheckpointFailed, Some(&error.message));
    }
}

/// Returns once it is safe on disk, and is the one that a crash goes back to.
async fn take_as(lock: &VmLock, id: SnapshotId, shown: Checkpoint) -> Result<HeldCheckpoint> {
    lock.refuse_if_due_to_recover()?;
    let begun = Instant::now();
    let taken = store(lock, id, shown, None, true).await;
    if let Some(vmm) = lock.process() {
        vmm.checkpoints.note(taken.is_ok().then_some(begun));
    }
    taken.inspect(|_| retention::apply(lock).unwrap_or_else(|error| warn!("{error}")))
}

/// Takes a checkpoint of a state that the VM is about to leave. No crash goes back to it, and it pushes no
/// other out yet.
pub(super) async fn take_for_undo(
    lock: &VmLock,
    shown: Checkpoint,
    step: Option<SnapshotId>,
    with_memory: bool,
) -> Result<HeldCheckpoint> {
    store(lock, SnapshotId::from_random(random()?), shown, step, with_memory).await
}

async fn store(
    lock: &VmLock,
    id: SnapshotId,
    shown: Checkpoint,
    step: Option<SnapshotId>,
    with_memory: bool,
) -> Result<HeldCheckpoint> {
    let core = &lock.core;
    let vm = &lock.vm;
    let begun = Instant::now();
    let checkpoint =
        CheckpointRecord { shown: shown.clone(), instance: vm.folder.clone(), taken_at: unix_millis(), step };
    let record = SnapshotRecord { checkpoint: Some(checkpoint), ..SnapshotRecord::new(id, vm) };
    let event = |record: &SnapshotRecord| {
        let details = EventDetails {
            snapshot_id: Some(record.id.clone()),
            name: shown.label,
            duration_ms: Some(begun.elapsed().as_millis() as u64),
            ..EventDetails::default()
        };
        Some(core.journal.event(EventKind::Checkpointed, vm.id.as_str(), Some(why(shown.reason)), details))
    };
    let stored = save::store_with(lock, record, with_memory, event).await?;
    let (record, _held) = core.share_snapshot(stored.id.as_str()).await?;
    Ok(HeldCheckpoint { record, _held })
}

fn why(reason: CheckpointReason) -> &'static str {
    match reason {
        CheckpointReason::Timer => "its interval had passed",
        CheckpointReason::Exec => "a command had ended",
        CheckpointReason::Start => "it had none to go back to",
        CheckpointReason::Suspend => "it was suspended",
        CheckpointReason::Guard => "a guarded command was to run",
        CheckpointReason::Race => "a race was won",
        CheckpointReason::Rollback => "its state was about to be replaced",
        CheckpointReason::Resize => "its disk had grown",
        CheckpointReason::Guest => "the guest asked for it",
        CheckpointReason::Asked => "it was asked for",
    }
}
