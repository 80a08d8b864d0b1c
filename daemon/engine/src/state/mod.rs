//! What all of the engine's work shares. Nothing here starts or ends a VM.

pub mod admission;
pub mod calls;
pub mod gate;
pub mod locks;
pub mod ports;
pub mod rate;
pub mod running;

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::slice::from_ref;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use ramet_base::actor::Actor;
use ramet_base::config::Config;
use ramet_base::error::{Error, Result};
use ramet_base::home::Home;
use ramet_base::host::Host;
use ramet_base::layout::VmPaths;
use ramet_base::locked;
use ramet_base::locks::SharedLock;
use ramet_base::proc::HostMemory;
use ramet_budgets::Budgets;
use ramet_images::repos::Repositories;
use ramet_images::{HostSettingsCache, Images};
use ramet_journal::Journal;
use ramet_journal::webhooks::Webhooks;
use ramet_machine::guest::Tunnel;
use ramet_machine::{Machines, Vmm};
use ramet_protocol::api::{Code, Event, EventDetails, EventKind, Life, VmId};
use ramet_store::{Database, RecordKind, SnapshotRecord, VmRecord};
use ramet_transfer::bucket::Buckets;
use tokio::sync::{Notify, Semaphore};
use tracing::Instrument;

use self::admission::{Admission, Room};
use self::gate::{Gate, Priority};
use self::locks::Locks;
use self::ports::Ports;
use self::running::RunningVm;

/// The entry points of tasks that low modules start and that call verbs. [`Core`] is handed them, so that no module
/// names one above it.
pub struct Hooks {
    /// Starts the tasks that watch a VM's process.
    pub supervise: fn(&Arc<Core>, &VmRecord, &Arc<RunningVm>),
    /// Wakes a VM, and connects to a port of its guest.
    pub connect: for<'a> fn(&'a Arc<Core>, &'a str, NonZeroU16) -> Pending<'a, Tunnel>,
}

/// Work that starts when it is awaited. A verb's future is large, and the box keeps it from being copied along the
/// stack.
pub type Pending<'a, T> = BoxFuture<'a, Result<T>>;

/// The services of the crates below, and the engine's own tables.
pub struct Core {
    pub home: Home,
    pub host: Arc<Host>,
    pub config: Arc<Config>,
    pub database: Arc<Database>,
    pub journal: Arc<Journal>,
    pub webhooks: Arc<Webhooks>,
    pub images: Images,
    pub repositories: Repositories,
    pub host_settings: HostSettingsCache,
    pub machines: Machines,
    pub budgets: Arc<Budgets>,
    pub buckets: Arc<Buckets>,

    pub gate: Gate,
    pub locks: Locks,
    /// An entry is changed only by the holder of that VM's lock.
    pub processes: Mutex<HashMap<VmId, Arc<RunningVm>>>,
    pub admission: Admission,
    pub ports: Ports,
    /// A permit for each VM whose memory is being written.
    pub saves: Semaphore,
    /// Notified when the storage limit is worth another check.
    pub stored_more: Notify,
    /// Notified when any VM has lost its process or been deleted.
    pub vm_ended: Notify,
    pub hooks: Hooks,
}

impl Core {
    /// Runs a verb in a task of its own, so that it finishes even if its client goes away. A shutdown waits for it.
    pub fn spawn<T, F>(self: &Arc<Self>, verb: impl FnOnce(Arc<Self>) -> F) -> Pending<'_, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.spawn_as(Priority::Normal, Box::pin(verb(self.clone())))
    }

    pub fn spawn_as<T: Send + 'static>(
        &self,
        priority: Priority,
        verb: Pending<'static, T>,
    ) -> Pending<'_, T> {
        Box::pin(async move { run_to_end(self.gate.admit(priority)?, verb).await })
    }

    /// Runs `save` once few enough other VMs are being saved. A save whose VMM is stuck gives its permit up.
    pub async fn saving<T>(&self, vmm: &Vmm, save: impl Future<Output = Result<T>>) -> Result<T> {
        let permit = vmm.unless_overtaken(self.saves.acquire()).await?;
        let mut save = Box::pin(save);
        tokio::select! {
            saved = &mut save => return saved,
            () = vmm.until_it_seems_stuck() => drop(permit),
        }
        save.await
    }

    /// Finds a snapshot, which cannot be deleted while the returned lock lives. This does not change its
    /// place in the order of eviction.
    pub async fn share_snapshot(&self, id_or_name: &str) -> Result<(SnapshotRecord, SharedLock)> {
        let id = self.database.require_snapshot(id_or_name)?.id;
        let guard = self.locks.snapshots.shared(&id).await;
        Ok((self.database.require_snapshot(id.as_str())?, guard))
    }

    /// As [`Self::share_snapshot`], for starting a VM from it, which puts it last in the order of eviction.
    pub async fn use_snapshot(&self, id_or_name: &str) -> Result<(SnapshotRecord, SharedLock)> {
        let (record, guard) = self.share_snapshot(id_or_name).await?;
        // A full disk is no reason to refuse it.
        let _ = self.database.touch_snapshot(&record.id);
        Ok((record, guard))
    }

    /// What a VM gets that asks for nothing else.
    pub fn default_life(&self) -> Life {
        Life { idle_timeout_seconds: self.config.idle_timeout_seconds, ..Life::default() }
    }

    pub fn process(&self, vm: &VmId) -> Option<Arc<RunningVm>> {
        locked(&self.processes).get(vm).cloned()
    }

    pub fn running(&self) -> Vec<(VmId, Arc<RunningVm>)> {
        locked(&self.processes).iter().map(|(id, vmm)| (id.clone(), vmm.clone())).collect()
    }

    /// The VM's paths, with the mask that hides its secrets in its logs. This reads those from the database.
    pub fn vm_paths(&self, vm: &VmRecord) -> VmPaths {
        VmPaths { mask: self.journal.mask(vm), ..self.home.vm_paths(&vm.folder) }
    }

    pub fn room(&self) -> Room {
        Room::new(&self.config, self.host_memory())
    }

    /// Fails if the host is short of memory. For work that only a guest has asked for.
    pub fn check_reserve(&self) -> Result<()> {
        let room = self.room();
        if room.available < room.reserve {
            return Err(Error::new(Code::NoMemory, "the host is short of memory; try again later"));
        }
        Ok(())
    }

    /// Whether a VM could start without suspending another, and without taking memory that is being freed for
    /// another.
    pub fn has_room(&self, vm: &VmRecord) -> bool {
        Arc::strong_count(&self.admission.making_room) == 1
            && self.admission.ticket(from_ref(vm), self.room()).is_ok()
    }

    pub fn host_memory(&self) -> Option<HostMemory> {
        self.machines.hypervisor.host_memory()
    }

    /// The `recreated` event, if the VM or snapshot that is about to be recorded under this id is a rebuild.
    pub fn event_if_rebuilt(&self, kind: RecordKind, id: &str) -> Result<Option<Event>> {
        let is_rebuilt =
            self.database.tombstone(kind, id)?.is_some_and(|tombstone| tombstone.record.is_some());
        Ok(is_rebuilt.then(|| self.journal.event(EventKind::Recreated, id, None, EventDetails::default())))
    }
}

/// Runs `verb` in a task of its own, which keeps the present actor and span, and holds `admitted` until it
/// ends.
pub async fn run_to_end<T: Send + 'static>(
    admitted: impl Send + 'static,
    verb: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let verb = Actor::current().scope(verb).in_current_span();
    let task = tokio::spawn(async move {
        let _admitted = admitted;
        verb.await
    });
    task.await.map_err(Error::internal)?
}
