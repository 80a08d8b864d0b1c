//! Delete, of a VM or a snapshot.

use std::str::FromStr;
use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::ExclusiveLock;
use ramet_protocol::api::{Code, SnapshotId, VmId};
use ramet_store::{RecordKind, SnapshotRecord};

use crate::state::Core;
use crate::storage::remove::{remove_snapshot, remove_vm};
use crate::vm_lock::VmLock;

/// With `forget`, it is not rebuilt even if it asked to be.
pub async fn vm(core: Arc<Core>, vm: String, forget: bool) -> Result<VmId> {
    let _no_rebuild = lock_rebuild(&core, RecordKind::Vm, &vm).await?;
    let mut lock = match VmLock::acquire_urgently(&core, &vm).await {
        Ok(lock) => lock,
        Err(error) => return already_gone(&core, RecordKind::Vm, &vm, forget, error).await,
    };
    if forget {
        lock.vm.recipe = None;
    }
    remove_vm(&lock, None).await.context(format!("cannot delete {}", lock.vm.label()))?;
    Ok(lock.vm.id)
}

pub async fn snapshot(core: Arc<Core>, snapshot: String, forget: bool) -> Result<SnapshotId> {
    let _no_rebuild = lock_rebuild(&core, RecordKind::Snapshot, &snapshot).await?;
    let waited = async {
        let SnapshotRecord { id, checkpoint, .. } = core.database.require_snapshot(&snapshot)?;
        let guard = match checkpoint {
            // See the order of locks.
            Some(_) => core.locks.snapshots.exclusive_once_free(&id).await,
            None => core.locks.snapshots.exclusive(&id).await,
        };
        core.database.require_snapshot(id.as_str()).map(|record| (record, guard))
    };
    let (mut record, _lock) = match waited.await {
        Ok(waited) => waited,
        Err(error) => return already_gone(&core, RecordKind::Snapshot, &snapshot, forget, error).await,
    };
    if forget {
        record.recipe = None;
    }
    remove_snapshot(&core, &record, None).await.context(format!("cannot delete {}", record.label()))?;
    Ok(record.id)
}

/// Waits for a rebuild that is under way, and keeps the next from starting.
async fn lock_rebuild(core: &Core, kind: RecordKind, id_or_name: &str) -> Result<Option<ExclusiveLock>> {
    let Some(tombstone) = core.database.tombstone(kind, id_or_name)? else { return Ok(None) };
    Ok(Some(core.locks.rebuilds.exclusive(&tombstone.id).await))
}

/// Deleting what is gone already succeeds.
async fn already_gone<T: FromStr>(
    core: &Core,
    kind: RecordKind,
    target: &str,
    forget: bool,
    error: Error,
) -> Result<T> {
    let is_gone = matches!(error.code, Code::VmNotFound | Code::SnapshotNotFound | Code::Evicted);
    let Some(tombstone) = core.database.tombstone(kind, target)?.filter(|_| is_gone) else {
        return Err(error);
    };
    if forget {
        core.database.forget_recipe(&tombstone.id)?;
    }
    core.database.sync().await?;
    tombstone.id.parse().map_err(|_| error)
}
