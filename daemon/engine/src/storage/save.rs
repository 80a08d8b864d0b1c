//! Writing a snapshot's folder and record: the part that snapshots, checkpoints and cached layers share.

use std::path::PathBuf;
use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::Result;
use ramet_protocol::api::{Event, EventDetails, EventKind, VmState};
use ramet_snapshot::Folder;
use ramet_store::{RecordKind, SnapshotRecord};

use super::garbage::{check_absent, clear_if_partial, clear_snapshot};
use super::space;
use crate::state::Core;
use crate::state::running::RunningVm;
use crate::vm_lock::VmLock;

enum Origin {
    Running(Arc<RunningVm>),
    AtRest(PathBuf),
}

/// Returns once the VM is safe on disk under this record.
pub async fn store(lock: &VmLock, record: SnapshotRecord) -> Result<SnapshotRecord> {
    store_with(lock, record, true, |_| None).await
}

/// As [`store`]. `event` makes the event that the VM gets once the snapshot is whole. Only a VM at rest can
/// be stored without its memory.
pub async fn store_with(
    lock: &VmLock,
    mut record: SnapshotRecord,
    with_memory: bool,
    event: impl FnOnce(&SnapshotRecord) -> Option<Event>,
) -> Result<SnapshotRecord> {
    record.has_memory =
        lock.process().is_some() || with_memory && lock.state_on_disk().await? == VmState::Suspended;
    let origin = lock.process().map_or(Origin::AtRest(lock.dir()), Origin::Running);
    write(&lock.core, origin, record, event).await
}

/// Makes a snapshot that shares all layers of `from`, whose lock the caller holds.
pub async fn copy(core: &Core, from: &SnapshotRecord, record: SnapshotRecord) -> Result<SnapshotRecord> {
    let record = SnapshotRecord { has_memory: from.has_memory, ..record };
    write(core, Origin::AtRest(core.home.snapshot(&from.id)), record, |_| None).await
}

async fn write(
    core: &Core,
    origin: Origin,
    record: SnapshotRecord,
    event: impl FnOnce(&SnapshotRecord) -> Option<Event>,
) -> Result<SnapshotRecord> {
    space::check_not_full(core)?;
    let database = &core.database;
    let id = &record.id;
    let _lock = core.locks.snapshots.exclusive(id).await;
    // A retry or a rebuild uses an id again, and the VM may still be writing the last try.
    if let Origin::Running(vmm) = &origin
        && database.partial_snapshots()?.contains(id)
    {
        vmm.sync().await?;
    }
    clear_if_partial(core, id).await?;
    check_absent(core, id)?;
    database.begin_snapshot(&record)?;
    let written = async {
        database.sync().await?;
        let path = core.home.snapshot(id);
        match origin {
            Origin::Running(vmm) => {
                core.saving(&vmm, vmm.snapshot(path)).await?;
            }
            Origin::AtRest(dir) => {
                let load = if record.has_memory { Folder::load } else { Folder::load_without_memory };
                blocking(move || Ok(Folder::create_with(&path, &load(&Folder::open(&dir)?)?)?)).await?;
            }
        }
        let mut events = Vec::new();
        if !record.is_layer && record.checkpoint.is_none() {
            events.push(core.journal.event(EventKind::Created, id.as_str(), None, EventDetails::default()));
        }
        events.extend(core.event_if_rebuilt(RecordKind::Snapshot, id.as_str())?);
        events.extend(event(&record));
        core.journal.record(&events, || database.finish_snapshot(id))?;
        database.sync().await
    };
    if let Err(error) = written.await {
        clear_snapshot(core, id).await;
        return Err(error);
    }
    core.stored_more.notify_one();
    Ok(record)
}
