//! Removing the folders that no record wants any more. What fails is logged, and tried again at the next start.

use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::{Error, Result};
use ramet_base::layout::remove_folder;
use ramet_machine::{Gone, Vmm, remove_sockets};
use ramet_protocol::api::{Code, SnapshotId};
use ramet_snapshot::Pool;
use tracing::warn;

use crate::state::Core;

/// Ends the process of a folder that is recorded as garbage, and removes the folder. `known` is that process,
/// if the caller has it.
pub async fn clear_garbage(core: &Core, folder: &str, known: Option<Arc<Vmm>>, why: Gone) {
    let paths = core.home.vm_paths(folder);
    let clear = async {
        let vmm = match known {
            Some(vmm) => Some(vmm),
            None => core.machines.find(paths.clone()).await?,
        };
        if let Some(vmm) = vmm {
            vmm.kill(why).await;
        }
        remove_sockets(&paths);
        blocking(move || remove_folder(&paths.dir)).await?;
        core.database.forget_garbage(folder)
    };
    clear.await.unwrap_or_else(|error| warn!("{error}"));
    collect(core);
}

/// As [`clear_garbage`], for a snapshot that is not whole.
pub async fn clear_snapshot(core: &Core, id: &SnapshotId) {
    let dir = core.home.snapshot(id);
    core.machines.hypervisor.dismiss_standby(&dir).await;
    let removed = blocking(move || remove_folder(&dir)).await;
    removed.and_then(|()| core.database.forget_snapshot(id)).unwrap_or_else(|error| warn!("{error}"));
    collect(core);
}

/// Frees, in the background, the layers that only the pool still holds.
pub fn collect(core: &Core) {
    let pool = Pool::new(&core.home.pool());
    tokio::task::spawn_blocking(move || pool.collect().unwrap_or_else(|error| warn!("{error}")));
}

/// Clears a snapshot if it is not whole. The caller has its lock exclusively.
pub async fn clear_if_partial(core: &Core, id: &SnapshotId) -> Result<()> {
    if core.database.partial_snapshots()?.contains(id) {
        clear_snapshot(core, id).await;
    }
    Ok(())
}

/// Fails if the snapshot has a folder with no record. Call it before beginning the record, since a failure
/// after that removes the folder.
pub fn check_absent(core: &Core, id: &SnapshotId) -> Result<()> {
    if core.home.snapshot(id).exists() && !core.database.recorded_folders()?.contains(id.as_str()) {
        let message = format!("{id} has a folder with no record; run `ramet recover {id}`, or add --discard");
        return Err(Error::new(Code::NameTaken, message));
    }
    Ok(())
}

/// Removes the files of checkpoints that are hidden, each once nothing uses it.
pub async fn clear_checkpoints(core: Arc<Core>, ids: Vec<SnapshotId>) {
    ids.iter().for_each(|id| core.buckets.queue.withdraw(id));
    // Without this, a power cut could leave a checkpoint listed that has no files.
    if let Err(error) = core.database.sync().await {
        return warn!("{error}");
    }
    for id in ids {
        let _lock = core.locks.snapshots.exclusive(&id).await;
        clear_if_partial(&core, &id).await.unwrap_or_else(|error| warn!("{error}"));
    }
}
