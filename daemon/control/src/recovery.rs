//! What a daemon does first: it adopts the VMs that still run, and finishes or undoes whatever the
//! last one left half done. It reads only the records of what was running or under way.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::{EventDetails, SnapshotId};
use ramet_protocol::unix;
use ramet_snapshot::Error::{Empty, Invalid};
use ramet_snapshot::Folder;
use tokio::task::JoinHandle;

use crate::database::VmRecord;
use crate::durable::race;
use crate::error::Result;
use crate::guest::Gone;
use crate::verbs::delete::{clear_scrap, collect, remove_if_over};
use crate::verbs::snapshot::clear_if_partial;
use crate::{Daemon, log, unrecorded};

/// Call it before any verb. Requests may be served while the task runs, so a process that hangs
/// holds up only its own VM.
pub fn recover(daemon: &Arc<Daemon>) -> Result<JoinHandle<()>> {
    let database = &daemon.database;
    for vms in database.pending_batches()?.iter().filter(|vms| may_be_acknowledged(daemon, vms)) {
        daemon.finish_new_vms(vms, &EventDetails::default())?;
    }
    // No client was told of the others.
    database.abandon_vms(&database.pending_vms()?)?;
    database.abandon_taken_layers()?;
    let (running, scrap, partial) =
        (database.running_vms()?, database.scrap()?, database.partial_snapshots()?);
    let unrecorded = unrecorded::report(daemon)?;
    daemon.home.clear_sockets_but(running.iter().map(|vm| &vm.folder).chain(&scrap).chain(&unrecorded));
    let (daemon, racers) = (daemon.clone(), database.racers()?);
    Ok(tokio::spawn(async move {
        catch_up(daemon.clone(), running, scrap, partial).await;
        race::dismiss(&daemon, racers.iter()).await;
        // After a crash, this also brings the folders' copies of their records up to date.
        daemon.database.sync().await.unwrap_or_else(log);
    }))
}

/// A create or a fork replies once its folders are durable, so a power cut can take the end of its record. That
/// would also have ended the processes.
fn may_be_acknowledged(daemon: &Daemon, vms: &[VmRecord]) -> bool {
    let places = || vms.iter().map(|vm| daemon.home.place(&vm.folder));
    places().all(|place| unix::connect(&place.socket).is_err())
        && !places().any(|place| is_half_made(&place.dir))
}

/// A folder that only cannot be read now is not.
fn is_half_made(dir: &Path) -> bool {
    let loaded = Folder::open(dir).and_then(|folder| folder.load_without_memory());
    matches!(dir.try_exists(), Ok(false)) || matches!(loaded, Err(Empty(_) | Invalid(_)))
}

async fn catch_up(daemon: Arc<Daemon>, running: Vec<VmRecord>, scrap: Vec<String>, partial: Vec<SnapshotId>) {
    // These come first, since one may still be making the forks or the snapshot that are to be cleared.
    let adoptions = running.iter().map(|vm| async {
        if let Err(error) = async { remove_if_over(&daemon.turn(vm.id.as_str()).await?).await }.await {
            log(format_args!("cannot adopt {}: {error}", vm.id));
        }
    });
    join_all(adoptions).await;
    join_all(scrap.iter().map(|folder| clear_scrap(&daemon, folder, None, Gone::Killed))).await;
    for id in &partial {
        let _alone = daemon.queues.alone(id.as_str()).await;
        clear_if_partial(&daemon, id).await.unwrap_or_else(log);
    }
    collect(&daemon);
}
