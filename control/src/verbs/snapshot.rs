//! Taking a snapshot of a VM in any state, and looking into one.

use std::sync::Arc;

use ramet_protocol::api::{Snapshot, SnapshotDetails, SnapshotId, SnapshotVm, VmState};
use ramet_protocol::vmm::{self, Saved};
use ramet_snapshot::Folder;

use super::delete::clear_snapshot;
use crate::database::{SnapshotRecord, now};
use crate::error::{Context, Error, Result};
use crate::turn::Turn;
use crate::{Daemon, blocking, random};

pub async fn take(daemon: Arc<Daemon>, vm: String, request: SnapshotVm) -> Result<Snapshot> {
    let turn = daemon.turn(&vm).await?;
    let what = format!("cannot snapshot {}", turn.vm.label());
    let has_memory =
        turn.process().is_some() || turn.state_on_disk().await.context(&what)? == VmState::Suspended;
    let snapshot = SnapshotRecord {
        id: SnapshotId::from_random(random()?),
        name: request.name,
        source_vm_id: turn.vm.id.clone(),
        has_memory,
        settings: turn.vm.settings.clone(),
        created_at: now(),
    };
    daemon.database.begin_snapshot(&snapshot).context(&what)?;
    let written = write(&turn, &snapshot.id).await;
    if written.is_err() {
        clear_snapshot(&daemon, &snapshot.id).await;
    }
    written.context(what)?;
    Ok(snapshot.into_api())
}

async fn write(turn: &Turn, id: &SnapshotId) -> Result<()> {
    let database = &turn.daemon.database;
    let begun = database.sync();
    let path = turn.daemon.home.snapshot(id);
    match turn.process() {
        Some(vmm) => {
            vmm.post::<Saved>("/snapshot", vmm::Snapshot { path }).await?;
        }
        None => {
            let dir = turn.place().dir;
            blocking(move || Ok(Folder::open(&dir)?.clone_to(&path)?)).await?;
        }
    }
    begun.await?;
    database.finish_snapshot(id)?;
    database.sync().await
}

pub async fn inspect(daemon: &Daemon, snapshot: &str) -> Result<SnapshotDetails> {
    let (snapshot, report) = read(daemon, snapshot, "cannot inspect", Folder::inspect).await?;
    Ok(SnapshotDetails { snapshot, storage: serde_json::to_value(report).map_err(Error::internal)? })
}

pub async fn verify(daemon: &Daemon, snapshot: &str) -> Result<Snapshot> {
    Ok(read(daemon, snapshot, "cannot verify", Folder::verify).await?.0)
}

async fn read<T: Send + 'static>(
    daemon: &Daemon,
    snapshot: &str,
    failure: &str,
    read: fn(&Folder) -> ramet_snapshot::Result<T>,
) -> Result<(Snapshot, T)> {
    let (snapshot, _held) = daemon.hold_snapshot(snapshot).await?;
    let dir = daemon.home.snapshot(&snapshot.id);
    let result = blocking(move || Ok(read(&Folder::open(&dir)?)?)).await;
    let result = result.context(format!("{failure} {}", snapshot.label()))?;
    Ok((snapshot.into_api(), result))
}
