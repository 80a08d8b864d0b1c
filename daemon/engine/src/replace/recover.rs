//! Bringing a VM back from its last checkpoint after a crash.
//!
//! The crash leaves the VM stopped and interrupted, with an alarm that is due, and all of that is
//! in its record. Whatever starts it next, in this daemon or a later one, comes here instead of booting.

use ramet_base::actor::Actor;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{Code, EventDetails, EventKind, SnapshotId, VmId};
use ramet_store::SnapshotRecord;
use tokio::time::Instant;
use tracing::warn;

use super::successor::Successor;
use crate::crash::KEPT_DISK_LABEL;
use crate::state::Core;
use crate::storage::save;
use crate::vm_lock::VmLock;

/// Recovers a stopped VM that is to start, if it is due to. False if it should boot from its disk after all.
pub async fn instead_of_boot(lock: &mut VmLock) -> Result<bool> {
    let Some(last) = lock.core.database.last_checkpoint(&lock.vm)?.filter(|_| lock.vm.is_due_to_recover())
    else {
        return Ok(false);
    };
    match Actor::Ramet.scope(go_back(lock, &last.id)).await {
        Ok(()) => Ok(true),
        // No later try would do better, and the disk is whole.
        Err(error)
            if lock.process().is_none()
                && matches!(
                    error.code,
                    Code::Damaged | Code::BadRequest | Code::GuestFailed | Code::SnapshotNotFound
                ) =>
        {
            warn!("{} boots from its disk, as {} is of no use: {error}", lock.vm.label(), last.id);
            Ok(false)
        }
        Err(error) => Err(error).context(format!("cannot recover from {}", last.id)),
    }
}

async fn go_back(lock: &mut VmLock, checkpoint: &SnapshotId) -> Result<()> {
    let core = lock.core.clone();
    let begun = Instant::now();
    let (checkpoint, _held) = core.share_snapshot(checkpoint.as_str()).await?;
    let disk = keep_disk(lock).await?;
    if let Some(checkpoint) = &checkpoint.checkpoint {
        untake_signals_since(&core, &lock.vm.id, checkpoint.taken_at);
    }
    let vm = lock.vm.id.clone();
    let message = format!("the disk that it had at the crash is the snapshot {disk}");
    let event = || {
        let details = EventDetails {
            snapshot_id: Some(checkpoint.id.clone()),
            name: checkpoint.checkpoint.as_ref().and_then(|checkpoint| checkpoint.shown.label.clone()),
            duration_ms: Some(begun.elapsed().as_millis() as u64),
            ..EventDetails::default()
        };
        core.journal.event(EventKind::Recovered, vm.as_str(), Some(&message), details)
    };
    Successor::prepare(&core, &lock.vm, &checkpoint).await?.swap_in(lock, event).await
}

/// Keeps the crashed VM's disk as a snapshot. Its id is derived from the crash, so that a second try keeps no
/// second copy.
async fn keep_disk(lock: &VmLock) -> Result<SnapshotId> {
    let mut id = [0; 6];
    let crash = format!("{} {}", lock.vm.folder, lock.vm.used_at);
    blake3::Hasher::new().update(crash.as_bytes()).finalize_xof().fill(&mut id);
    let mut record = SnapshotRecord::new(SnapshotId::from_random(id), &lock.vm);
    if lock.core.database.snapshot(record.id.as_str())?.is_some() {
        return Ok(record.id);
    }
    record.settings.labels.insert(KEPT_DISK_LABEL.to_owned(), lock.vm.id.to_string());
    Ok(save::store(lock, record).await?.id)
}

/// Makes the signals that the guest took after this time available again. Call it before the VM goes back to
/// that time.
pub fn untake_signals_since(core: &Core, vm: &VmId, unix_millis: u64) {
    core.database.untake_signals(vm, unix_millis).unwrap_or_else(|error| warn!("{error}"));
}
