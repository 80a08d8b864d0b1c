//! Taking a snapshot of a VM in any state, and inspecting or verifying one.

use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{EventDetails, EventKind, Snapshot, SnapshotDetails, SnapshotVm, check_labels};
use ramet_snapshot::Folder;
use ramet_store::{Attempt, RecordCopy, SnapshotRecord};
use tokio::time::Instant;

use super::materialize;
use crate::state::Core;
use crate::storage::save::store_with;
use crate::vm_lock::VmLock;

pub async fn take(core: Arc<Core>, vm: String, request: SnapshotVm, attempt: Attempt) -> Result<Snapshot> {
    if let Some(taken) = core.database.snapshot(attempt.snapshot_id().as_str())? {
        return Ok(taken.into_api());
    }
    materialize::vm(&core, &vm).await?;
    let mut lock = VmLock::acquire(&core, &vm).await?;
    lock.mark_used()?;
    let mut record =
        SnapshotRecord { name: request.name, ..SnapshotRecord::new(attempt.snapshot_id(), &lock.vm) };
    let taken = async {
        let settings = &mut record.settings;
        let persistence = request.persistence.unwrap_or(settings.life.persistence);
        settings.life.persistence = persistence.checked_for_snapshot().map_err(Error::bad_request)?;
        settings.labels.extend(request.labels);
        check_labels(&settings.labels).map_err(Error::bad_request)?;
        let began = Instant::now();
        let event = |taken: &SnapshotRecord| {
            let name = taken.name.as_ref().map(ToString::to_string);
            let details = EventDetails { snapshot_id: Some(taken.id.clone()), name, ..lock.timed() };
            Some(core.journal.event(EventKind::Snapshotted, lock.vm.id.as_str(), None, details))
        };
        store_with(&lock, record, true, event).await.inspect(|_| core.journal.metrics.took("snapshot", began))
    };
    Ok(taken.await.context(format!("cannot snapshot {}", lock.vm.label()))?.into_api())
}

pub async fn inspect(core: &Core, snapshot: &str) -> Result<SnapshotDetails> {
    let (snapshot, report) = read(core, snapshot, "cannot inspect", Folder::inspect).await?;
    Ok(SnapshotDetails { snapshot, storage: serde_json::to_value(report).map_err(Error::internal)? })
}

pub async fn verify(core: &Core, snapshot: &str) -> Result<Snapshot> {
    let verify = |folder: &Folder| folder.verify().map(|()| RecordCopy::verify(folder.path()));
    let (snapshot, copy) = read(core, snapshot, "cannot verify", verify).await?;
    copy.context(format!("cannot verify {}", snapshot.id)).map(|()| snapshot)
}

async fn read<T: Send + 'static>(
    core: &Core,
    snapshot: &str,
    failure: &str,
    read: fn(&Folder) -> ramet_snapshot::Result<T>,
) -> Result<(Snapshot, T)> {
    let (snapshot, _held) = core.share_snapshot(snapshot).await?;
    let dir = core.home.snapshot(&snapshot.id);
    let result = blocking(move || Ok(read(&Folder::open(&dir)?)?)).await;
    let result = result.context(format!("{failure} {}", snapshot.label()))?;
    Ok((snapshot.into_api(), result))
}
