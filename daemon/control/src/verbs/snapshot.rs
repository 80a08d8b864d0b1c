//! Taking a snapshot of a VM in any state, and looking into one.

use std::path::PathBuf;
use std::sync::Arc;

use ramet_protocol::api::{
    Event, EventDetails, EventKind, Snapshot, SnapshotDetails, SnapshotId, SnapshotVm, VmState, check_labels,
};
use ramet_protocol::vmm::{self, Saved};
use ramet_snapshot::Folder;

use super::delete::clear_snapshot;
use crate::attempt::Attempt;
use crate::database::{Kind, RecordCopy, SnapshotRecord};
use crate::error::{Context, Error, Result};
use crate::life::space;
use crate::turn::Turn;
use crate::vmm::Vmm;
use crate::{Daemon, blocking};

enum Origin {
    Running(Arc<Vmm>),
    AtRest(PathBuf),
}

pub async fn take(
    daemon: Arc<Daemon>,
    vm: String,
    request: SnapshotVm,
    attempt: Attempt,
) -> Result<Snapshot> {
    if let Some(taken) = daemon.database.snapshot(attempt.snapshot_id().as_str())? {
        return Ok(taken.into_api());
    }
    let mut turn = daemon.turn_for_use(&vm).await?;
    turn.mark_used()?;
    let mut record =
        SnapshotRecord { name: request.name, ..SnapshotRecord::new(attempt.snapshot_id(), &turn.vm) };
    let taken = async {
        let settings = &mut record.settings;
        let persistence = request.persistence.unwrap_or(settings.life.persistence);
        settings.life.persistence = persistence.checked_for_snapshot().map_err(Error::bad_request)?;
        settings.labels.extend(request.labels);
        check_labels(&settings.labels).map_err(Error::bad_request)?;
        let began = std::time::Instant::now();
        let tell = |taken: &SnapshotRecord| {
            let name = taken.name.as_ref().map(ToString::to_string);
            let details = EventDetails { snapshot_id: Some(taken.id.clone()), name, ..turn.timed() };
            Some(daemon.event(EventKind::Snapshotted, turn.vm.id.as_str(), None, details))
        };
        store_with(&turn, record, true, tell).await.inspect(|_| daemon.metrics.took("snapshot", began))
    };
    Ok(taken.await.context(format!("cannot snapshot {}", turn.vm.label()))?.into_api())
}

/// Returns once the VM is safe on disk under this record.
pub async fn store(turn: &Turn, record: SnapshotRecord) -> Result<SnapshotRecord> {
    store_with(turn, record, true, |_| None).await
}

/// As [`store`]. `tell` makes the event that the VM gets once the snapshot is whole. Only a VM at rest can
/// be stored without its memory.
pub async fn store_with(
    turn: &Turn,
    mut record: SnapshotRecord,
    with_memory: bool,
    tell: impl FnOnce(&SnapshotRecord) -> Option<Event>,
) -> Result<SnapshotRecord> {
    record.has_memory =
        turn.process().is_some() || with_memory && turn.state_on_disk().await? == VmState::Suspended;
    let origin = turn.process().map_or(Origin::AtRest(turn.dir()), Origin::Running);
    write(&turn.daemon, origin, record, tell).await
}

/// A second snapshot that shares all layers of one that the caller holds.
pub async fn copy(daemon: &Daemon, from: &SnapshotRecord, record: SnapshotRecord) -> Result<SnapshotRecord> {
    let record = SnapshotRecord { has_memory: from.has_memory, ..record };
    write(daemon, Origin::AtRest(daemon.home.snapshot(&from.id)), record, |_| None).await
}

async fn write(
    daemon: &Daemon,
    origin: Origin,
    record: SnapshotRecord,
    tell: impl FnOnce(&SnapshotRecord) -> Option<Event>,
) -> Result<SnapshotRecord> {
    space::check_not_full(daemon)?;
    let (database, id) = (&daemon.database, &record.id);
    let _alone = daemon.queues.alone(id.as_str()).await;
    // A retry or a rebuild uses an id again, and the VM may still be writing the last try.
    if let Origin::Running(vmm) = &origin
        && database.partial_snapshots()?.contains(id)
    {
        vmm.sync().await?;
    }
    clear_if_partial(daemon, id).await?;
    crate::unrecorded::check_absent(daemon, id)?;
    database.begin_snapshot(&record)?;
    let written = async {
        database.sync().await?;
        let path = daemon.home.snapshot(id);
        match origin {
            Origin::Running(vmm) => {
                daemon.saving(&vmm, vmm.post::<Saved>("/snapshot", vmm::Snapshot { path })).await?;
            }
            Origin::AtRest(dir) => {
                let load = if record.has_memory { Folder::load } else { Folder::load_without_memory };
                blocking(move || Ok(Folder::create_with(&path, &load(&Folder::open(&dir)?)?)?)).await?;
            }
        }
        let mut events = Vec::new();
        if !record.is_layer && record.checkpoint.is_none() {
            events.push(daemon.event(EventKind::Created, id.as_str(), None, EventDetails::default()));
        }
        events.extend(daemon.event_if_rebuilt(Kind::Snapshot, id.as_str())?);
        events.extend(tell(&record));
        daemon.record(&events, || database.finish_snapshot(id))?;
        database.sync().await
    };
    if let Err(error) = written.await {
        clear_snapshot(daemon, id).await;
        return Err(error);
    }
    daemon.stored_more.notify_one();
    Ok(record)
}

/// The caller is alone in the snapshot's queue.
pub async fn clear_if_partial(daemon: &Daemon, id: &SnapshotId) -> Result<()> {
    if daemon.database.partial_snapshots()?.contains(id) {
        clear_snapshot(daemon, id).await;
    }
    Ok(())
}

pub async fn inspect(daemon: &Daemon, snapshot: &str) -> Result<SnapshotDetails> {
    let (snapshot, report) = read(daemon, snapshot, "cannot inspect", Folder::inspect).await?;
    Ok(SnapshotDetails { snapshot, storage: serde_json::to_value(report).map_err(Error::internal)? })
}

pub async fn verify(daemon: &Daemon, snapshot: &str) -> Result<Snapshot> {
    let verify = |folder: &Folder| folder.verify().map(|()| RecordCopy::verify(folder.path()));
    let (snapshot, copy) = read(daemon, snapshot, "cannot verify", verify).await?;
    copy.context(format!("cannot verify {}", snapshot.id)).map(|()| snapshot)
}

async fn read<T: Send + 'static>(
    daemon: &Daemon,
    snapshot: &str,
    failure: &str,
    read: fn(&Folder) -> ramet_snapshot::Result<T>,
) -> Result<(Snapshot, T)> {
    let (snapshot, _held) = daemon.look_at_snapshot(snapshot).await?;
    let dir = daemon.home.snapshot(&snapshot.id);
    let result = blocking(move || Ok(read(&Folder::open(&dir)?)?)).await;
    let result = result.context(format!("{failure} {}", snapshot.label()))?;
    Ok((snapshot.into_api(), result))
}
