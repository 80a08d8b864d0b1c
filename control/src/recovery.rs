//! What a daemon does first: it adopts the VMs that still run, and finishes or undoes whatever the
//! last one left half done. It looks only at what was running or under way, never at every VM.

use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::{SnapshotId, VmId};
use ramet_snapshot::Folder;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::error::Result;
use crate::guest::Gone;
use crate::verbs::delete::{clear_scrap, clear_snapshot, collect};
use crate::{Daemon, log};

/// Call it before any verb. Requests may be served while the task runs, so a process that hangs
/// holds up only its own VM.
pub fn recover(daemon: &Arc<Daemon>) -> Result<JoinHandle<()>> {
    decide_pending(daemon)?;
    let database = &daemon.database;
    let (running, scrap, partial) =
        (database.running_vms()?, database.scrap()?, database.partial_snapshots()?);
    Ok(tokio::spawn(catch_up(daemon.clone(), running, scrap, partial)))
}

/// If only the daemon died, a pending VM was never reported, and is undone. If the host went down,
/// the note that it was finished may be what was lost, so it is kept if it has anything on disk.
fn decide_pending(daemon: &Daemon) -> Result<()> {
    for (vm, boot_id) in daemon.database.pending_vms()? {
        let is_stored =
            || Folder::open(&daemon.home.place(&vm.folder).dir).is_ok_and(|folder| !folder.is_empty());
        if boot_id != daemon.boot_id && is_stored() {
            daemon.database.save_vms(from_ref(&vm))?;
        } else {
            daemon.database.abandon_vms(from_ref(&vm))?;
        }
    }
    Ok(())
}

async fn catch_up(daemon: Arc<Daemon>, running: Vec<VmId>, scrap: Vec<String>, partial: Vec<SnapshotId>) {
    let has_leftovers = !scrap.is_empty() || !partial.is_empty();
    join_all(running.iter().map(|id| adopt(&daemon, id, has_leftovers))).await;
    join_all(scrap.iter().map(|folder| clear_scrap(&daemon, folder, None, Gone::Killed))).await;
    join_all(partial.iter().map(|id| clear_snapshot(&daemon, id))).await;
    collect(&daemon);
}

async fn adopt(daemon: &Arc<Daemon>, id: &VmId, has_leftovers: bool) {
    match daemon.turn(id.as_str()).await.map(|turn| turn.end().1) {
        // It may still be making the forks or the snapshot that are to be cleared. Any request
        // waits behind that work, so the answer does not matter.
        Ok(Some(vmm)) if has_leftovers => drop(timeout(vmm.patience() * 12, vmm.sync()).await),
        Ok(_) => {}
        Err(error) => log(format_args!("cannot adopt {id}: {error}")),
    }
}
