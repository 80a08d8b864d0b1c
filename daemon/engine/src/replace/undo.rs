//! A rollback that can be undone: the state that it replaces is first kept as a checkpoint.
//!
//! `vm rollback`, a guarded command and a race all replace the whole VM, with whatever other clients and
//! programs did in it meanwhile. Crash recovery and a take-over keep a snapshot instead.

use ramet_base::blocking;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{Checkpoint, CheckpointReason, SnapshotId};
use ramet_snapshot::{Capture, Context as _, Folder};
use ramet_store::SnapshotRecord;
use rustix::io::Errno;
use tracing::warn;

use super::successor::{self, Successor};
use crate::checkpoint::{self, retention};
use crate::vm_lock::VmLock;

/// Why a VM's state is replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Asked,
    /// A try of a guarded command has failed.
    FailedTry,
    Race,
}

/// Rolls the VM back to `snapshot`. That is refused if the present state cannot be kept, unless that is damaged.
pub async fn replace(lock: &mut VmLock, snapshot: &SnapshotRecord, cause: Cause, why: &str) -> Result<()> {
    let core = lock.core.clone();
    let folder = lock.vm.folder.clone();
    let vmm = lock.process();
    lock.core.budgets.check(&lock.vm)?;
    // Hold new requests back. One that began after the checkpoint would be acknowledged, and yet be in
    // neither state.
    if let Some(vmm) = &vmm {
        vmm.prepare_to_sleep();
    }
    let mut kept = None;
    let replaced = async {
        // Pause the guest, since the same goes for a request that is under way.
        if let Some(vmm) = &vmm {
            vmm.pause().await?;
        }
        let (keeping, successor) =
            tokio::join!(keep(lock, snapshot, cause), Successor::prepare(&core, &lock.vm, snapshot));
        kept = match keeping.context("cannot keep its present state as a checkpoint") {
            Ok(kept) => kept,
            Err(error) => {
                if let Ok(successor) = successor {
                    successor.discard().await;
                }
                return Err(error);
            }
        };
        successor::roll_back(lock, successor?, why).await
    };
    let replaced = replaced.await;
    if lock.vm.folder == folder {
        if let Some(vmm) = vmm {
            lock.unpause(vmm.vmm()).await;
            vmm.stay();
        }
        // The VM was not replaced. Checkpoints of failed rollbacks would push out those of states that are
        // really gone.
        retention::discard(&lock.core, kept.into_iter().collect()).unwrap_or_else(|error| warn!("{error}"));
    } else {
        retention::apply(lock).unwrap_or_else(|error| warn!("{error}"));
    }
    replaced
}

async fn keep(lock: &VmLock, target: &SnapshotRecord, cause: Cause) -> Result<Option<SnapshotId>> {
    let reason = if cause == Cause::Race { CheckpointReason::Race } else { CheckpointReason::Rollback };
    let step = (cause == Cause::FailedTry).then(|| target.id.clone());
    let take = |with_memory| {
        checkpoint::take_for_undo(lock, Checkpoint { label: None, reason }, step.clone(), with_memory)
    };
    let error = match take(true).await {
        Err(error) if is_damaged(lock, Folder::load).await => error,
        taken => return taken.map(|kept| Some(kept.release())),
    };
    // A rollback is how such a VM is mended.
    if is_damaged(lock, Folder::load_without_memory).await {
        warn!("{} is replaced with no checkpoint of it: {error}", lock.vm.label());
        return Ok(None);
    }
    warn!("the checkpoint of {} has only its disk: {error}", lock.vm.label());
    take(false).await.map(|kept| Some(kept.release()))
}

/// Whether the VM is at rest, and the files that `load` needs are missing, invalid or unreadable.
async fn is_damaged(lock: &VmLock, load: fn(&Folder) -> ramet_snapshot::Result<Capture>) -> bool {
    let dir = lock.dir();
    let read = move || {
        let capture = load(&Folder::open(&dir)?)?;
        capture.layers().try_for_each(|layer| layer.read_all(|_, _| Ok(())).map(drop).doing("read a layer"))
    };
    let is_unreadable = move || Ok(read().is_err_and(|error| !is_shortage(&error)));
    lock.process().is_none() && blocking(is_unreadable).await.unwrap_or(false)
}

/// Whether the error only says that the host lacks file descriptors or memory for now.
fn is_shortage(error: &ramet_snapshot::Error) -> bool {
    let ramet_snapshot::Error::Io { cause, .. } = error else { return false };
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
