//! Bringing a VM to life in a folder: the part that create, fork, start and rollback share.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::net::Network;
use ramet_protocol::vmm::{Boot, Restore, Status};
use ramet_snapshot::Folder;

use super::delete::clear_scrap;
use crate::database::{SnapshotRecord, VmRecord};
use crate::error::Result;
use crate::guest::Gone;
use crate::turn::Turn;
use crate::vmm::{Vmm, network};
use crate::{Daemon, blocking, imports, log};

pub enum Source {
    /// A first boot.
    New(Box<Boot>),
    /// The disk that the folder holds.
    OwnDisk,
    /// The memory and disk that the folder holds.
    OwnMemory,
    /// Another folder, which no process is using.
    Copy { dir: PathBuf, has_memory: bool },
}

impl Source {
    pub fn snapshot(daemon: &Daemon, snapshot: &SnapshotRecord) -> Self {
        Self::Copy { dir: daemon.home.snapshot(&snapshot.id), has_memory: snapshot.has_memory }
    }
}

/// Returns when the vCPUs have started. A failure leaves no process.
pub async fn launch(daemon: &Daemon, vm: &VmRecord, source: Source) -> Result<Arc<Vmm>> {
    let place = daemon.home.place(&vm.folder);
    if let Source::Copy { dir, has_memory: false } = &source {
        let (from, to) = (dir.clone(), place.dir.clone());
        blocking(move || Ok(Folder::open(&from)?.clone_to(&to)?)).await?;
    }
    let vmm = Vmm::spawn(&daemon.home, place, daemon.slowness()).await?;
    match start(daemon, &vmm, source, network(&vm.settings.policy)).await {
        Ok(_) => Ok(vmm),
        Err(error) => {
            vmm.kill(Gone::Killed).await;
            Err(error)
        }
    }
}

async fn start(daemon: &Daemon, vmm: &Vmm, source: Source, network: Network) -> Result<Status> {
    match source {
        Source::New(boot) => vmm.post("/boot", Boot { network, ..*boot }).await,
        Source::OwnDisk | Source::Copy { has_memory: false, .. } => {
            // A boot is when an old VM gets the agent of this release.
            let home = daemon.home.clone();
            let initrd = blocking(move || imports::initrd(&home)).await?;
            vmm.post("/boot", Boot { initrd: Some(initrd), network, ..Boot::default() }).await
        }
        Source::OwnMemory => vmm.post("/restore", Restore { network, ..Restore::default() }).await,
        Source::Copy { dir, has_memory: true } => {
            vmm.post("/restore", Restore { snapshot: Some(dir), paused: false, network }).await
        }
    }
}

/// Makes new VMs, all or none. `make` gives each turn a process whose guest has been greeted.
///
/// The records reach the disk while `make` works, so nothing waits for that alone. They say
/// "pending" there; recovery keeps such a VM after a power cut, since it may have been reported.
pub async fn make_all<T>(
    daemon: &Arc<Daemon>,
    turns: &[Turn],
    make: impl Future<Output = Result<T>>,
) -> Result<T> {
    let vms: Vec<VmRecord> = turns.iter().map(|turn| turn.vm.clone()).collect();
    daemon.database.add_vms(&vms, &daemon.boot_id)?;
    let recorded = daemon.database.sync();
    let made = async {
        let made = make.await?;
        recorded.await?;
        daemon.database.save_vms(&vms)?;
        Ok(made)
    };
    let made = made.await;
    if made.is_err() {
        if let Err(error) = daemon.database.abandon_vms(&vms) {
            log(error);
        }
        join_all(
            turns
                .iter()
                .map(|turn| clear_scrap(daemon, &turn.vm.folder, turn.release_process(), Gone::Killed)),
        )
        .await;
    }
    made
}

/// Starts a new VM and greets its guest.
pub async fn bring_up(turn: &Turn, source: Source) -> Result<()> {
    let vmm = launch(&turn.daemon, &turn.vm, source).await?;
    turn.take_process(vmm.clone());
    vmm.greet((&turn.vm).into()).await
}
