//! Starting a VM's process in a folder: the part that create, fork, start and rollback share.

use std::path::{Path, PathBuf};
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_base::error::Result;
use ramet_base::{blocking, random};
use ramet_machine::{Gone, Greeting, Vmm, network};
use ramet_protocol::api::{Event, EventDetails, EventKind, SnapshotId, VmId};
use ramet_protocol::limits::FIRST_COMMAND_TIME;
use ramet_protocol::size::Size;
use ramet_protocol::vmm::{Boot, Restore};
use ramet_snapshot::Folder;
use ramet_store::{RecordKind, Settings, SnapshotRecord, VmRecord};
use tokio::time::sleep;
use tracing::warn;

use crate::checkpoint::triggers;
use crate::memory::admission::admit;
use crate::state::Core;
use crate::storage::garbage::clear_garbage;
use crate::storage::space;
use crate::vm_lock::VmLock;

/// What a process starts from.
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
    pub fn snapshot(core: &Core, snapshot: &SnapshotRecord) -> Self {
        Self::Copy { dir: core.home.snapshot(&snapshot.id), has_memory: snapshot.has_memory }
    }

    fn memory_to_copy(&self) -> Option<&Path> {
        match self {
            Self::Copy { dir, has_memory: true } | Self::Paused(dir) => Some(dir),
            _ => None,
        }
    }
}

/// What must be on disk for new VMs to outlast a power cut.
#[derive(Clone, Copy, PartialEq)]
pub enum DurableWith {
    /// Their folders. Recovery then finishes their records, which spares a flush.
    Folders,
    /// Their finished records too: for a VM that needs more than its folder and its first record.
    Records,
}

/// Returns when the vCPUs have started. A failure leaves no process.
pub async fn launch(core: &Core, vm: &VmRecord, source: Source) -> Result<Arc<Vmm>> {
    core.buckets.claim_lease(vm, core.process(&vm.id).is_some()).await?;
    let paths = core.vm_paths(vm);
    if let Source::Copy { dir, has_memory: false } = &source {
        let from = dir.clone();
        let to = paths.dir.clone();
        blocking(move || Ok(Folder::open(&from)?.clone_to(&to)?)).await?;
    }
    // A process that cannot make its folder has no way to say why, so check for a full disk.
    let vmm = core
        .machines
        .spawn(paths, source.memory_to_copy(), core.locks.vms.overtaking(&vm.id))
        .await
        .or_else(|error| space::check_not_full(core).and(Err(error)))?;

    let started = async {
        core.budgets.prepare(&vm.id, &vmm).await?;
        start(core, &vmm, source, &vm.settings).await
    };
    match started.await {
        Ok(()) => Ok(vmm),
        Err(error) => {
            vmm.kill(Gone::Killed).await;
            Err(error)
        }
    }
}

async fn start(core: &Core, vmm: &Vmm, source: Source, settings: &Settings) -> Result<()> {
    let network = network(&settings.policy);
    match source {
        Source::New(boot) => vmm.boot(Boot { network, ..*boot }).await,
        Source::OwnDisk | Source::Copy { has_memory: false, .. } => {
            // A boot is when an old VM gets the agent of this release.
            let home = core.home.clone();
            let initrd = blocking(move || ramet_images::parts::initrd(&home)).await?;
            let boot = Boot {
                initrd: Some(initrd),
                cpus: Some(settings.cpus),
                cpu_baseline: Some(settings.cpu_baseline),
                memory: Some(Size(settings.memory_bytes)),
                disk_size: Some(Size(settings.disk_bytes)),
                network,
                ..Boot::default()
            };
            vmm.boot(boot).await
        }
        Source::OwnMemory => vmm.restore(Restore { network, ..Restore::default() }).await,
        Source::Copy { dir, has_memory: true } => {
            vmm.restore(Restore { snapshot: Some(dir), paused: false, network }).await
        }
        Source::Paused(dir) => vmm.restore(Restore { snapshot: Some(dir), paused: true, network }).await,
    }
}

/// Makes new VMs, all or none. `make` gives each lock a process that has been through [`settle`].
///
/// They are recorded as pending before they have a file, and as finished before anyone is told of them.
pub async fn make_all<T>(
    core: &Arc<Core>,
    locks: &[VmLock],
    durable_with: DurableWith,
    make: impl Future<Output = Result<T>>,
) -> Result<T> {
    let vms: Vec<VmRecord> = locks.iter().map(|lock| lock.vm.clone()).collect();
    space::check_room_for(core, 0).await?;
    let _ticket = admit(core, &vms).await?;
    match durable_with {
        DurableWith::Folders => core.database.add_batch(&vms)?,
        DurableWith::Records => core.database.add_vms(&vms)?,
    }
    let outcome = async {
        core.database.sync().await?;
        let value = make.await?;
        finish_new_vms(core, &vms, &locks.first().map(VmLock::timed).unwrap_or_default())?;
        match durable_with {
            DurableWith::Folders => core.database.sync_in_background(),
            DurableWith::Records => core.database.sync().await?,
        }
        Ok(value)
    };
    let outcome = outcome.await;
    if outcome.is_ok() {
        join_all(locks.iter().map(triggers::ensure_one)).await;
    } else {
        undo(core, locks, &vms).await;
        // If a folder could not be removed, recovery would otherwise finish its VM.
        core.database.sync().await.unwrap_or_else(|error| warn!("{error}"));
    }
    outcome
}

/// Runs `work` on a hidden VM, and removes that afterwards. Do not drop the future before it ends.
pub async fn with_builder<T>(
    core: &Arc<Core>,
    settings: Settings,
    source: Source,
    work: impl AsyncFnOnce(&VmLock) -> Result<T>,
) -> Result<T> {
    let vm = VmRecord { hidden: true, ..VmRecord::new(VmId::from_random(random()?), None, settings) };
    let lock = VmLock::for_new_vm(core, vm).await;
    space::check_room_for(core, 0).await?;
    let ticket = admit(core, from_ref(&lock.vm)).await?;
    core.database.add_vms(from_ref(&lock.vm))?;
    let worked = async {
        core.database.sync().await?;
        bring_up(&lock, source).await?;
        drop(ticket);
        work(&lock).await
    };
    let worked = worked.await;
    undo(core, from_ref(&lock), from_ref(&lock.vm)).await;
    worked
}

async fn undo(core: &Core, locks: &[VmLock], vms: &[VmRecord]) {
    core.database.abandon_vms(vms).unwrap_or_else(|error| warn!("{error}"));
    core.vm_ended.notify_waiters();
    let clear = |lock: &VmLock| (lock.vm.folder.clone(), lock.release_process().map(|process| process.vmm()));
    let cleared = locks.iter().map(clear).map(|(folder, vmm)| async move {
        clear_garbage(core, &folder, vmm, Gone::Killed).await;
    });
    join_all(cleared.collect::<Vec<_>>()).await;
}

/// [`launch`] and then [`settle`].
pub async fn bring_up(lock: &VmLock, source: Source) -> Result<()> {
    settle(lock, launch(&lock.core, &lock.vm, source).await?, lock.greeting()).await
}

/// Gives a new VM its process. Returns once a command can run in it, and its folder would survive a
/// power cut.
pub async fn settle(lock: &VmLock, vmm: Arc<Vmm>, greeting: Greeting) -> Result<()> {
    let _in_use = vmm.activity.hold();
    lock.take_process(vmm.clone());
    vmm.greet_and_sync(greeting).await
}

/// Records VMs that were made together as finished, with their events.
pub fn finish_new_vms(core: &Core, vms: &[VmRecord], details: &EventDetails) -> Result<()> {
    let events = vms.iter().map(|vm| events_of_creation(core, vm, details.clone()));
    core.journal.record(&events.collect::<Result<Vec<_>>>()?.concat(), || core.database.finish_vms(vms))
}

/// The events of a new VM: its own, and its parent's.
fn events_of_creation(core: &Core, vm: &VmRecord, details: EventDetails) -> Result<Vec<Event>> {
    let details = EventDetails { snapshot_id: vm.snapshot_id.clone(), ..details };
    let own = EventDetails { parent_id: vm.parent_id.clone(), ..details.clone() };
    let mut events = vec![core.journal.event(EventKind::Created, vm.id.as_str(), None, own)];
    if let Some(parent) = &vm.parent_id {
        let details = EventDetails { fork_id: Some(vm.id.clone()), ..details };
        events.push(core.journal.event(EventKind::Forked, parent.as_str(), None, details));
    }
    events.extend(core.event_if_rebuilt(RecordKind::Vm, vm.id.as_str())?);
    Ok(events)
}

/// Has a process load this snapshot in the background, since another VM is likely to start from it soon.
pub fn expect_start(core: &Arc<Core>, snapshot: SnapshotId) {
    if !core.config.start_ahead {
        return;
    }
    let core = core.clone();
    tokio::spawn(async move {
        // The VM that has just started gets the CPU for its first command.
        sleep(FIRST_COMMAND_TIME).await;
        // If this fails, the start that needed it does the same work, and says why.
        let _ = core.spawn(|core| prepare_standby(core, snapshot)).await;
    });
}

async fn prepare_standby(core: Arc<Core>, id: SnapshotId) -> Result<()> {
    let Some(_lock) = core.locks.standbys.try_exclusive(&id) else { return Ok(()) };
    let (record, _held) = core.share_snapshot(id.as_str()).await?;
    let vm = VmRecord::new(VmId::from_random(random()?), None, record.settings);
    if record.has_memory && core.has_room(&vm) {
        core.machines.hypervisor.prepare_standby(core.home.snapshot(&id)).await?;
    }
    Ok(())
}
