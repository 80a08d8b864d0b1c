//! The state that all requests share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ramet_protocol::api::{Code, Gateway, Life, Port, Vm, VmId};
use ramet_protocol::limits::MAX_SAVES_AT_ONCE;
use tokio::sync::{Notify, RwLock, Semaphore, watch};

use crate::access::Doorkeeper;
use crate::actor::Actor;
use crate::config::Config;
use crate::database::{Database, Kind, SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::events::Events;
use crate::fetcher::Fetcher;
use crate::home::Home;
use crate::life::admission::Ledger;
use crate::listen::Access;
use crate::locked;
use crate::metrics::Metrics;
use crate::outbound::Outbound;
use crate::ports::{Ports, Published};
use crate::queue::{Queues, Shared};
use crate::vmm::{Spares, Standbys, Vmm, traffic_of};
use crate::webhooks::Couriers;

/// How many times longer a guest may take on an emulated host.
const EMULATED_SLOWNESS: u32 = 10;

pub struct Daemon {
    pub(crate) home: Home,
    pub(crate) access: Access,
    pub(crate) buckets: crate::bucket::Buckets,
    pub(crate) doorkeeper: Doorkeeper,
    pub(crate) emulated: bool,
    pub(crate) config: Config,
    pub(crate) database: Database,
    pub(crate) events: Events,
    pub(crate) fetcher: Fetcher,
    pub metrics: Metrics,
    pub outbound: Outbound,
    pub(crate) couriers: Couriers,
    pub(crate) queues: Queues,
    /// Changed only by the holder of a VM's turn.
    pub(crate) processes: Mutex<HashMap<VmId, Arc<Vmm>>>,
    pub(crate) spares: Spares,
    pub(crate) standbys: Standbys,
    pub(crate) ledger: Ledger,
    pub(crate) budgets: crate::budgets::Budgets,
    /// Told when the storage budget is worth another look.
    pub(crate) stored_more: Notify,
    /// Told when any VM has come to rest or been deleted.
    pub(crate) vm_ended: Notify,
    pub(crate) ports: Ports,
    pub(crate) gateway: OnceLock<Gateway>,
    /// Where each VM gets a cgroup of its own.
    pub(crate) cgroup: OnceLock<PathBuf>,
    pub(crate) ssh: OnceLock<crate::ssh::Description>,
    /// Each verb shares it, and a shutdown takes it alone.
    pub(crate) gate: Arc<RwLock<()>>,
    /// The same for kills and deletes, which a shutdown admits until its very end.
    pub(crate) urgent_gate: Arc<RwLock<()>>,
    /// A permit for each VM whose memory is being written.
    saves: Semaphore,
    /// Set while a shutdown waits for the verbs that are under way. A long one should give up.
    pub(crate) closing: watch::Sender<bool>,
    /// Set once a signal has told it to end. Between two tries at that, it admits only kills and deletes.
    pub(crate) is_ending: AtomicBool,
    /// Set when a shutdown has suspended every VM.
    pub(crate) finished: watch::Sender<bool>,
}

impl Daemon {
    /// The caller holds the directory's lock.
    pub(crate) fn open(home: Home, access: Access, emulated: bool, config: Config) -> Result<Arc<Self>> {
        home.create_layout()?;
        Ok(Arc::new(Self {
            database: Database::open(home.path())
                .context(format!("cannot open the database in {}", home.path().display()))?,
            home,
            access,
            buckets: Default::default(),
            doorkeeper: Doorkeeper::default(),
            emulated,
            config,
            events: Events::default(),
            fetcher: Fetcher::default(),
            metrics: Metrics::default(),
            outbound: Outbound::default(),
            couriers: Couriers::default(),
            spares: Spares::default(),
            standbys: Standbys::default(),
            ledger: Ledger::default(),
            budgets: Default::default(),
            stored_more: Notify::new(),
            vm_ended: Notify::new(),
            closing: watch::Sender::new(false),
            queues: Queues::default(),
            processes: Mutex::default(),
            ports: Ports::default(),
            gateway: OnceLock::new(),
            cgroup: OnceLock::new(),
            ssh: OnceLock::new(),
            gate: Arc::default(),
            urgent_gate: Arc::default(),
            saves: Semaphore::new(MAX_SAVES_AT_ONCE),
            is_ending: AtomicBool::new(false),
            finished: watch::Sender::new(false),
        }))
    }

    /// Runs a verb in a task of its own, so that it finishes even if its client goes away.
    pub(crate) async fn carry_out<T, F>(self: &Arc<Self>, verb: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.is_ending.load(Ordering::Relaxed) {
            return Err(closed());
        }
        self.carry_out_through(&self.gate, verb).await
    }

    /// As [`Self::carry_out`], for a kill or a delete.
    pub(crate) async fn carry_out_urgently<T, F>(
        self: &Arc<Self>,
        verb: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.carry_out_through(&self.urgent_gate, verb).await
    }

    async fn carry_out_through<T, F>(
        self: &Arc<Self>,
        gate: &Arc<RwLock<()>>,
        verb: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let admitted = gate.clone().try_read_owned().map_err(|_| closed())?;
        if *self.finished.borrow() {
            return Err(closed());
        }
        let verb = Actor::current().does(verb(self.clone()));
        let task = tokio::spawn(async move {
            let _admitted = admitted;
            verb.await
        });
        task.await.map_err(Error::internal)?
    }

    /// Runs `save` once few enough other VMs are being saved. One whose VMM is stuck stops counting.
    pub(crate) async fn saving<T>(&self, vmm: &Vmm, save: impl Future<Output = Result<T>>) -> Result<T> {
        let permit = vmm.unless_overtaken(self.saves.acquire()).await?;
        let mut save = Box::pin(save);
        tokio::select! {
            saved = &mut save => return saved,
            () = vmm.until_it_seems_stuck() => drop(permit),
        }
        save.await
    }

    pub(crate) async fn until_finished(&self) {
        // The sender lives as long as `self`.
        let _ = self.finished.subscribe().wait_for(|finished| *finished).await;
    }

    pub(crate) fn vm(&self, id_or_name: &str) -> Result<VmRecord> {
        self.database.vm(id_or_name)?.map_or_else(|| Err(self.missing(Kind::Vm, id_or_name)?), Ok)
    }

    pub(crate) fn snapshot(&self, id_or_name: &str) -> Result<SnapshotRecord> {
        self.database.snapshot(id_or_name)?.map_or_else(|| Err(self.missing(Kind::Snapshot, id_or_name)?), Ok)
    }

    fn missing(&self, kind: Kind, id_or_name: &str) -> Result<Error> {
        let (code, noun) = match kind {
            Kind::Vm => (Code::VmNotFound, "VM"),
            Kind::Snapshot => (Code::SnapshotNotFound, "snapshot"),
        };
        let lack = format!("there is no {noun} {id_or_name:?}");
        let Some(stone) = self.database.tombstone(kind, id_or_name)? else {
            return Ok(Error::new(code, format!("{lack}; `ramet {} list` shows them", noun.to_lowercase())));
        };
        let next = if stone.record.is_some() { "; its next use rebuilds it" } else { "" };
        Ok(match stone.eviction {
            Some(why) => Error::new(Code::Evicted, format!("{lack}: it was evicted {why}{next}")),
            None => Error::new(code, format!("{lack}: it was deleted{next}")),
        })
    }

    /// A snapshot that cannot be deleted while the guard lives. This does not count as a use.
    pub(crate) async fn look_at_snapshot(&self, id_or_name: &str) -> Result<(SnapshotRecord, Shared)> {
        let id = self.snapshot(id_or_name)?.id;
        let guard = self.queues.shared(id.as_str()).await;
        Ok((self.snapshot(id.as_str())?, guard))
    }

    /// What a VM gets that asks for nothing else.
    pub(crate) fn default_life(&self) -> Life {
        Life { idle_timeout_seconds: self.config.idle_timeout_seconds, ..Life::default() }
    }

    pub(crate) fn process(&self, vm: &VmId) -> Option<Arc<Vmm>> {
        locked(&self.processes).get(vm).cloned()
    }

    pub(crate) fn running(&self) -> Vec<(VmId, Arc<Vmm>)> {
        locked(&self.processes).iter().map(|(id, vmm)| (id.clone(), vmm.clone())).collect()
    }

    pub(crate) fn describe(&self, mut vm: VmRecord) -> Vm {
        let vmm = self.process(&vm.id);
        vm.traffic = vm.traffic.plus(traffic_of(vmm.as_deref()));
        let ports = vm.ports.iter().map(|published| self.describe_port(&vm, published)).collect();
        self.with_guests_word(Vm {
            budget: self.describe_budget(&vm.id),
            ..vm.into_api(vmm.map(|vmm| vmm.pid), ports)
        })
    }

    /// As [`Self::describe`], with the counters that the VM's process has now.
    pub(crate) async fn inspect(&self, vm: VmRecord) -> Vm {
        if let Some(vmm) = self.process(&vm.id) {
            vmm.read_counters().await;
        }
        self.describe(vm)
    }

    pub(crate) fn describe_port(&self, vm: &VmRecord, published: &Published) -> Port {
        let mut port = self.ports.describe(&vm.id, published);
        if self.process(&vm.id).is_some_and(|vmm| vmm.agent_lacks_ports()) {
            port.error =
                Some("the guest's agent is too old for ports; stop and start the VM to renew it".into());
        }
        port
    }

    pub(crate) fn slowness(&self) -> u32 {
        if self.emulated { EMULATED_SLOWNESS } else { 1 }
    }
}

fn closed() -> Error {
    Error::new(Code::ShuttingDown, "the daemon is shutting down; try again when it has ended")
}
