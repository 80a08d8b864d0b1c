//! Deleting VMs and snapshots. The record goes first, and names the folder until that is gone too.

use std::sync::Arc;

use ramet_protocol::api::{Code, SnapshotId, VmId};
use ramet_snapshot::Pool;

use crate::error::{Context, Result};
use crate::guest::Gone;
use crate::layout::remove_folder;
use crate::vmm::{Vmm, remove_sockets};
use crate::{Daemon, blocking, log};

pub async fn vm(daemon: Arc<Daemon>, vm: String) -> Result<VmId> {
    let turn = match daemon.turn(&vm).await {
        Err(error) if error.code == Code::VmNotFound => return daemon.database.deleted_vm(&vm)?.ok_or(error),
        turn => turn?,
    };
    let what = format!("cannot delete {}", turn.vm.label());
    daemon.database.delete_vm(&turn.vm).context(&what)?;
    daemon.ports.release(&turn.vm.id, |_| true).await;
    let recorded = daemon.database.sync().await;
    clear_scrap(&daemon, &turn.vm.folder, turn.release_process(), Gone::Deleted).await;
    recorded.context(what)?;
    Ok(turn.vm.id)
}

pub async fn snapshot(daemon: Arc<Daemon>, snapshot: String) -> Result<SnapshotId> {
    let waited = async {
        let id = daemon.snapshot(&snapshot)?.id;
        let alone = daemon.queues.alone(id.as_str()).await;
        daemon.snapshot(id.as_str()).map(|record| (record, alone))
    };
    let (record, _alone) = match waited.await {
        Err(error) if error.code == Code::SnapshotNotFound => {
            return daemon.database.deleted_snapshot(&snapshot)?.ok_or(error);
        }
        waited => waited?,
    };
    let what = format!("cannot delete {}", record.label());
    daemon.database.delete_snapshot(&record).context(&what)?;
    let recorded = daemon.database.sync().await;
    clear_snapshot(&daemon, &record.id).await;
    recorded.context(what)?;
    Ok(record.id)
}

/// Ends the process of a folder that is recorded as scrap, and removes the folder. What fails is
/// logged, and tried again when the daemon next starts.
pub async fn clear_scrap(daemon: &Daemon, folder: &str, known: Option<Arc<Vmm>>, why: Gone) {
    let place = daemon.home.place(folder);
    let clear = async {
        let vmm = match known {
            Some(vmm) => Some(vmm),
            None => Vmm::find(place.clone(), daemon.slowness()).await?,
        };
        if let Some(vmm) = vmm {
            vmm.kill(why).await;
        }
        remove_sockets(&place);
        blocking(move || remove_folder(&place.dir)).await?;
        daemon.database.forget_scrap(folder)
    };
    clear.await.unwrap_or_else(log);
    collect(daemon);
}

/// As [`clear_scrap`], for a snapshot that is not whole.
pub async fn clear_snapshot(daemon: &Daemon, id: &SnapshotId) {
    let dir = daemon.home.snapshot(id);
    let removed = blocking(move || remove_folder(&dir)).await;
    removed.and_then(|()| daemon.database.forget_snapshot(id)).unwrap_or_else(log);
    collect(daemon);
}

/// Frees, in the background, the layers that only the pool still holds.
pub fn collect(daemon: &Daemon) {
    let pool = Pool::new(&daemon.home.pool());
    tokio::task::spawn_blocking(move || pool.collect().unwrap_or_else(log));
}
