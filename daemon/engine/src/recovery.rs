//! What a daemon does first: it adopts the VMs that still run, and finishes or undoes whatever the
//! last one left half done. It reads only the records of what was running or under way.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_base::error::Result;
use ramet_machine::Gone;
use ramet_protocol::api::{EventDetails, SnapshotId};
use ramet_protocol::unix;
use ramet_snapshot::Error::{Empty, Invalid};
use ramet_snapshot::Folder;
use ramet_store::VmRecord;
use tokio::task::JoinHandle;
use tracing::warn;

use crate::guarded::race;
use crate::launch::finish_new_vms;
use crate::state::Core;
use crate::storage::garbage::{clear_garbage, clear_if_partial, collect};
use crate::storage::remove::remove_if_over;
use crate::unrecorded;

/// Call it before any verb. Requests may be served while the task runs, so a process that hangs
/// holds up only its own VM.
pub fn recover(core: &Arc<Core>) -> Result<JoinHandle<()>> {
    let database = &core.database;
    for vms in database.pending_batches()?.iter().filter(|vms| may_be_acknowledged(core, vms)) {
        finish_new_vms(core, vms, &EventDetails::default())?;
    }
    // No client has had a reply for the other pending VMs.
    database.abandon_vms(&database.pending_vms()?)?;
    database.abandon_taken_layers()?;
    let running = database.running_vms()?;
    let garbage = database.garbage()?;
    let partial = database.partial_snapshots()?;
    let unrecorded = unrecorded::report(core)?;
    core.home.clear_sockets_but(running.iter().map(|vm| &vm.folder).chain(&garbage).chain(&unrecorded));
    let core = core.clone();
    let racers = database.racers()?;
    Ok(tokio::spawn(async move {
        catch_up(core.clone(), running, garbage, partial).await;
        race::dismiss(&core, racers.iter()).await;
        // After a crash, this also brings the folders' copies of their records up to date.
        core.database.sync().await.unwrap_or_else(|error| warn!("{error}"));
    }))
}

/// Whether a client may have been told that these pending VMs exist. A create or a fork replies once its
/// folders are durable, so a power cut can lose the record that it finished. Such a cut also ends the
/// processes.
fn may_be_acknowledged(core: &Core, vms: &[VmRecord]) -> bool {
    let all_paths = || vms.iter().map(|vm| core.home.vm_paths(&vm.folder));
    all_paths().all(|paths| unix::connect(&paths.socket).is_err())
        && !all_paths().any(|paths| is_half_made(&paths.dir))
}

/// Whether a folder is missing or incomplete. An I/O error does not count.
fn is_half_made(dir: &Path) -> bool {
    let loaded = Folder::open(dir).and_then(|folder| folder.load_without_memory());
    matches!(dir.try_exists(), Ok(false)) || matches!(loaded, Err(Empty(_) | Invalid(_)))
}

async fn catch_up(core: Arc<Core>, running: Vec<VmRecord>, garbage: Vec<String>, partial: Vec<SnapshotId>) {
    // Adoptions come first, since a VMM may still be making the forks or the snapshot that are to be cleared.
    let adoptions = running.iter().map(|vm| async {
        if let Err(error) = remove_if_over(&core, &vm.id).await {
            warn!("cannot adopt {}: {error}", vm.id);
        }
    });
    join_all(adoptions).await;
    join_all(garbage.iter().map(|folder| clear_garbage(&core, folder, None, Gone::Killed))).await;
    for id in &partial {
        let _lock = core.locks.snapshots.exclusive(id).await;
        clear_if_partial(&core, id).await.unwrap_or_else(|error| warn!("{error}"));
    }
    collect(&core);
}
