//! Deleting VMs and snapshots. The record goes first, and names the folder until that is gone too.

use std::str::FromStr;
use std::sync::Arc;

use ramet_protocol::api::{Code, DeleteEvent, Event, EventDetails, EventKind, SnapshotId, VmId};
use ramet_snapshot::Pool;

use crate::database::{Kind, SnapshotRecord, Wanted};
use crate::durable::retention;
use crate::error::{Context, Error, Result};
use crate::guest::Gone;
use crate::layout::remove_folder;
use crate::turn::Turn;
use crate::vmm::{Vmm, remove_sockets};
use crate::{Daemon, blocking, log};

/// With `forget`, it is not rebuilt even if it asked to be.
pub async fn vm(daemon: Arc<Daemon>, vm: String, forget: bool) -> Result<VmId> {
    let _no_rebuild = daemon.bar_rebuild(Kind::Vm, &vm).await?;
    let mut turn = match daemon.urgent_turn(&vm).await {
        Ok(turn) => turn,
        Err(error) => return already(&daemon, Kind::Vm, &vm, forget, error).await,
    };
    turn.vm.recipe.take_if(|_| forget);
    remove_vm(&turn, None).await.context(format!("cannot delete {}", turn.vm.label()))?;
    Ok(turn.vm.id)
}

pub async fn snapshot(daemon: Arc<Daemon>, snapshot: String, forget: bool) -> Result<SnapshotId> {
    let _no_rebuild = daemon.bar_rebuild(Kind::Snapshot, &snapshot).await?;
    let waited = async {
        let id = daemon.snapshot(&snapshot)?.id;
        let alone = daemon.queues.alone(id.as_str()).await;
        daemon.snapshot(id.as_str()).map(|record| (record, alone))
    };
    let (mut record, _alone) = match waited.await {
        Ok(waited) => waited,
        Err(error) => return already(&daemon, Kind::Snapshot, &snapshot, forget, error).await,
    };
    record.recipe.take_if(|_| forget);
    remove_snapshot(&daemon, &record, None).await.context(format!("cannot delete {}", record.label()))?;
    Ok(record.id)
}

/// Deleting what is gone already succeeds.
async fn already<T: FromStr>(
    daemon: &Daemon,
    kind: Kind,
    target: &str,
    forget: bool,
    error: Error,
) -> Result<T> {
    let is_gone = matches!(error.code, Code::VmNotFound | Code::SnapshotNotFound | Code::Evicted);
    let Some(stone) = daemon.database.tombstone(kind, target)?.filter(|_| is_gone) else { return Err(error) };
    if forget {
        daemon.database.forget_recipe(&stone.id)?;
    }
    daemon.database.sync().await?;
    stone.id.parse().map_err(|_| error)
}

/// `eviction` says when and why, if this is one.
pub async fn remove_vm(turn: &Turn, eviction: Option<String>) -> Result<()> {
    let daemon = &turn.daemon;
    let checkpoints = daemon.database.checkpoints(&turn.vm.id, &Wanted::default())?.entries;
    let event = event_of_removal(daemon, turn.vm.id.as_str(), eviction.as_deref());
    daemon.record(&[event], || daemon.database.delete_vm(&turn.vm, eviction))?;
    daemon.ports.release(&turn.vm.id, |_| true).await;
    let recorded = daemon.database.sync().await;
    clear_scrap(daemon, &turn.vm.folder, turn.release_process(), Gone::Deleted).await;
    daemon.vm_ended.notify_waiters();
    if !checkpoints.is_empty() {
        // Eviction counts on the space, but what uses one of them may be waiting for this turn.
        let ids = checkpoints.into_iter().map(|checkpoint| checkpoint.id);
        let (free, used) = ids.partition(|id| daemon.queues.alone_if_free(id.as_str()).is_some());
        tokio::spawn(retention::clear(daemon.clone(), used));
        retention::clear(daemon.clone(), free).await;
    }
    recorded
}

/// Deletes a VM that was to last until its guest powered off, if that has happened.
pub async fn remove_if_over(turn: &Turn) -> Result<()> {
    let powered_off = turn.vm.last_exit.as_ref().is_some_and(|exit| exit.reason == "stopped");
    match turn.vm.settings.life.persistence.delete_event() {
        Some(DeleteEvent::OnStop) if powered_off => remove_vm(turn, None).await,
        _ => Ok(()),
    }
}

/// The caller is alone in the snapshot's queue.
pub async fn remove_snapshot(
    daemon: &Daemon,
    record: &SnapshotRecord,
    eviction: Option<String>,
) -> Result<()> {
    let event = (!record.is_layer).then(|| event_of_removal(daemon, record.id.as_str(), eviction.as_deref()));
    daemon.record(event.as_slice(), || {
        if record.checkpoint.is_some() {
            crate::bucket::replicate::withdraw(daemon, &record.id);
        }
        daemon.database.delete_snapshot(record, eviction)
    })?;
    let recorded = daemon.database.sync().await;
    clear_snapshot(daemon, &record.id).await;
    recorded
}

fn event_of_removal(daemon: &Daemon, id: &str, eviction: Option<&str>) -> Event {
    let kind = if eviction.is_some() { EventKind::Evicted } else { EventKind::Deleted };
    daemon.event(kind, id, eviction, EventDetails::default())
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
    daemon.standbys.dismiss(&dir).await;
    let removed = blocking(move || remove_folder(&dir)).await;
    removed.and_then(|()| daemon.database.forget_snapshot(id)).unwrap_or_else(log);
    collect(daemon);
}

/// Frees, in the background, the layers that only the pool still holds.
pub fn collect(daemon: &Daemon) {
    let pool = Pool::new(&daemon.home.pool());
    tokio::task::spawn_blocking(move || pool.collect().unwrap_or_else(log));
}
