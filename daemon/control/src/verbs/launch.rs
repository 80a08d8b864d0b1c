//! Bringing a VM to life in a folder: the part that create, fork, start and rollback share.

use std::path::{Path, PathBuf};
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::VmId;
use ramet_protocol::size::Size;
use ramet_protocol::vmm::{Boot, Restore, Status};
use ramet_snapshot::Folder;

use super::delete::clear_scrap;
use crate::database::{Settings, SnapshotRecord, VmRecord};
use crate::durable::triggers;
use crate::error::Result;
use crate::guest::Gone;
use crate::life::admission::admit;
use crate::life::space;
use crate::turn::Turn;
use crate::vmm::{Identity, Vmm, network};
use crate::{Daemon, blocking, imports, log, random};

pub enum Source {
    /// A first boot.
    New(Box<Boot>),
    /// The disk that the folder holds.
    OwnDisk,
    /// The memory and disk that the folder holds.
    OwnMemory,
    /// Another folder, which no process is using.
    Copy { dir: PathBuf, has_memory: bool },
    /// The memory and disk of such a folder, with the guest left paused.
    Paused(PathBuf),
}

impl Source {
    pub fn snapshot(daemon: &Daemon, snapshot: &SnapshotRecord) -> Self {
        Self::Copy { dir: daemon.home.snapshot(&snapshot.id), has_memory: snapshot.has_memory }
    }

    fn memory_to_copy(&self) -> Option<&Path> {
        match self {
            Self::Copy { dir, has_memory: true } | Self::Paused(dir) => Some(dir),
            _ => None,
        }
    }
}

/// From when on new VMs outlast a power cut.
#[derive(Clone, Copy, PartialEq)]
pub enum Made {
    /// Once all of their folders do, since recovery then finishes their records. That spares a flush.
    WithFolders,
    /// Once they are recorded as finished: for a VM that needs more than its folder and its first record.
    WithRecords,
}

/// Returns when the vCPUs have started. A failure leaves no process.
pub async fn launch(daemon: &Daemon, vm: &VmRecord, source: Source) -> Result<Arc<Vmm>> {
    crate::bucket::lease::claim(daemon, vm).await?;
    let place = daemon.place_of(vm);
    if let Source::Copy { dir, has_memory: false } = &source {
        let (from, to) = (dir.clone(), place.dir.clone());
        blocking(move || Ok(Folder::open(&from)?.clone_to(&to)?)).await?;
    }
    // A process that could not make its folder had no way to say so.
    let vmm = Vmm::spawn(daemon, &vm.id, place, source.memory_to_copy())
        .await
        .or_else(|error| space::check_not_full(daemon).and(Err(error)))?;
    vmm.supervise(daemon, &vm.id);
    let started = async {
        crate::budgets::prepare(daemon, &vm.id, &vmm).await?;
        start(daemon, &vmm, source, &vm.settings).await
    };
    match started.await {
        Ok(status) => {
            vmm.see(&status);
            Ok(vmm)
        }
        Err(error) => {
            vmm.kill(Gone::Killed).await;
            Err(error)
        }
    }
}

async fn start(daemon: &Daemon, vmm: &Vmm, source: Source, settings: &Settings) -> Result<Status> {
    let network = network(&settings.policy);
    match source {
        Source::New(boot) => vmm.post("/boot", Boot { network, ..*boot }).await,
        Source::OwnDisk | Source::Copy { has_memory: false, .. } => {
            // A boot is when an old VM gets the agent of this release.
            let home = daemon.home.clone();
            let initrd = blocking(move || imports::initrd(&home)).await?;
            let boot = Boot {
                initrd: Some(initrd),
                cpus: Some(settings.cpus),
                cpu_baseline: Some(settings.cpu_baseline),
                memory: Some(Size(settings.memory_bytes)),
                disk_size: Some(Size(settings.disk_bytes)),
                network,
                ..Boot::default()
            };
            vmm.post("/boot", boot).await
        }
        Source::OwnMemory => restore(vmm, Restore { network, ..Restore::default() }).await,
        Source::Copy { dir, has_memory: true } => {
            restore(vmm, Restore { snapshot: Some(dir), paused: false, network }).await
        }
        Source::Paused(dir) => restore(vmm, Restore { snapshot: Some(dir), paused: true, network }).await,
    }
}

async fn restore(vmm: &Vmm, request: Restore) -> Result<Status> {
    vmm.dial_ahead();
    vmm.post("/restore", request).await
}

/// Makes new VMs, all or none. `make` gives each turn a process that has been through [`settle`].
///
/// They are recorded as pending before they have a file, and as finished before anyone is told of them.
pub async fn make_all<T>(
    daemon: &Arc<Daemon>,
    turns: &[Turn],
    made: Made,
    make: impl Future<Output = Result<T>>,
) -> Result<T> {
    let vms: Vec<VmRecord> = turns.iter().map(|turn| turn.vm.clone()).collect();
    space::check_room_for(daemon, 0).await?;
    let _ticket = admit(daemon, &vms).await?;
    match made {
        Made::WithFolders => daemon.database.add_batch(&vms)?,
        Made::WithRecords => daemon.database.add_vms(&vms)?,
    }
    let outcome = async {
        daemon.database.sync().await?;
        let value = make.await?;
        daemon.finish_new_vms(&vms, &turns.first().map(Turn::timed).unwrap_or_default())?;
        match made {
            Made::WithFolders => daemon.database.sync_in_background(),
            Made::WithRecords => daemon.database.sync().await?,
        }
        Ok(value)
    };
    let outcome = outcome.await;
    match outcome {
        Ok(_) => _ = join_all(turns.iter().map(triggers::anchor)).await,
        Err(_) => {
            undo(daemon, turns, &vms).await;
            // Or recovery could finish them, if a folder could not be removed.
            daemon.database.sync().await.unwrap_or_else(log);
        }
    }
    outcome
}

/// Lends `work` a VM that nobody else sees, and removes it afterwards. Drive it to its end.
pub async fn with_builder<T>(
    daemon: &Arc<Daemon>,
    settings: Settings,
    source: Source,
    work: impl AsyncFnOnce(&Turn) -> Result<T>,
) -> Result<T> {
    let vm = VmRecord { hidden: true, ..VmRecord::new(VmId::from_random(random()?), None, settings) };
    let turn = daemon.first_turn(vm).await;
    space::check_room_for(daemon, 0).await?;
    let ticket = admit(daemon, from_ref(&turn.vm)).await?;
    daemon.database.add_vms(from_ref(&turn.vm))?;
    let worked = async {
        daemon.database.sync().await?;
        bring_up(&turn, source).await?;
        drop(ticket);
        work(&turn).await
    };
    let worked = worked.await;
    undo(daemon, from_ref(&turn), from_ref(&turn.vm)).await;
    worked
}

async fn undo(daemon: &Daemon, turns: &[Turn], vms: &[VmRecord]) {
    daemon.database.abandon_vms(vms).unwrap_or_else(log);
    daemon.vm_ended.notify_waiters();
    let clear = |turn: &Turn| (turn.vm.folder.clone(), turn.release_process());
    let cleared = turns.iter().map(clear).map(|(folder, vmm)| async move {
        clear_scrap(daemon, &folder, vmm, Gone::Killed).await;
    });
    join_all(cleared.collect::<Vec<_>>()).await;
}

/// Starts a new VM, and settles it.
pub async fn bring_up(turn: &Turn, source: Source) -> Result<()> {
    settle(turn, launch(&turn.daemon, &turn.vm, source).await?, turn.identity()).await
}

/// Gives a new VM its process. Returns once a command can run in it, and its folder would survive a
/// power cut.
pub async fn settle(turn: &Turn, vmm: Arc<Vmm>, identity: Identity) -> Result<()> {
    let _in_use = vmm.activity.hold();
    turn.take_process(vmm.clone());
    vmm.greet_and_sync(identity).await
}
