//! The state that all requests share.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex, OnceLock};

use ramet_protocol::api::{Code, Gateway, Port, Vm, VmId};
use ramet_protocol::vmm::vsock_path;
use tokio::sync::{RwLock, watch};

use crate::database::{Database, SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::home::Home;
use crate::listen::Access;
use crate::locked;
use crate::ports::{Ports, Published};
use crate::queue::{Queues, Shared};
use crate::vmm::{Vmm, traffic_of};

/// How many times longer a guest may take on an emulated host.
const EMULATED_SLOWNESS: u32 = 10;

pub struct Daemon {
    pub(crate) home: Home,
    pub(crate) access: Access,
    pub(crate) emulated: bool,
    /// Changes when the host restarts, which is when unsynced writes can be lost.
    pub(crate) boot_id: String,
    pub(crate) database: Database,
    pub(crate) queues: Queues,
    /// Changed only by the holder of a VM's turn.
    pub(crate) processes: Mutex<HashMap<VmId, Arc<Vmm>>>,
    pub(crate) ports: Ports,
    pub(crate) gateway: OnceLock<Gateway>,
    /// Each verb shares it, and a shutdown takes it alone.
    pub(crate) gate: Arc<RwLock<()>>,
    /// Set when a shutdown has suspended every VM.
    pub(crate) finished: watch::Sender<bool>,
}

impl Daemon {
    /// The caller holds the directory's lock.
    pub(crate) fn open(home: Home, access: Access, emulated: bool) -> Result<Arc<Self>> {
        home.create_layout()?;
        Ok(Arc::new(Self {
            database: Database::open(home.path())
                .context(format!("cannot open the database in {}", home.path().display()))?,
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .context("cannot read the boot id")?,
            home,
            access,
            emulated,
            queues: Queues::default(),
            processes: Mutex::default(),
            ports: Ports::default(),
            gateway: OnceLock::new(),
            gate: Arc::default(),
            finished: watch::Sender::new(false),
        }))
    }

    /// The running VM with this id or name. If it is not running, the error begins
    /// "cannot `action` NAME", so pass something like "run a command in".
    ///
    /// This waits for a VM that is starting, rebooting or being ended, but not for a fork or a
    /// snapshot.
    pub async fn guest(self: &Arc<Self>, vm: &str, action: &str) -> Result<Guest> {
        let mut vm = self.vm(vm)?;
        let vmm = match self.process(&vm.id).filter(|vmm| vmm.is_ready()) {
            Some(vmm) => vmm,
            None => {
                let what = format!("cannot {action} {}", vm.label());
                let (record, vmm) = self.turn(vm.id.as_str()).await?.end();
                vm = record;
                let advice =
                    format!("{what}: it is {}; start it with `ramet vm start {}`", vm.state, vm.label());
                let vmm = vmm.ok_or_else(|| Error::new(Code::WrongState, advice))?;
                vmm.until_greeted().await.context(what)?;
                vmm
            }
        };
        Ok(Guest {
            label: vm.label().to_owned(),
            vsock: vsock_path(&vmm.place.socket),
            env: vm.settings.env,
            slowness: self.slowness(),
            presence: vmm.presence(),
            meter: vmm.meter.clone(),
        })
    }

    /// Runs a verb in a task of its own, so that it finishes even if its client goes away.
    pub(crate) async fn carry_out<T, F>(self: &Arc<Self>, verb: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let closed =
            || Error::new(Code::ShuttingDown, "the daemon is shutting down; try again when it has ended");
        let admitted = self.gate.clone().try_read_owned().map_err(|_| closed())?;
        if *self.finished.borrow() {
            return Err(closed());
        }
        let verb = verb(self.clone());
        let task = tokio::spawn(async move {
            let _admitted = admitted;
            verb.await
        });
        task.await.map_err(Error::internal)?
    }

    pub(crate) fn vm(&self, id_or_name: &str) -> Result<VmRecord> {
        if let Some(vm) = self.database.vm(id_or_name)? {
            return Ok(vm);
        }
        let message = match self.database.deleted_vm(id_or_name)? {
            Some(_) => format!("there is no VM {id_or_name:?}: it was deleted"),
            None => format!("there is no VM {id_or_name:?}; `ramet vm list` shows them"),
        };
        Err(Error::new(Code::VmNotFound, message))
    }

    pub(crate) fn snapshot(&self, id_or_name: &str) -> Result<SnapshotRecord> {
        if let Some(snapshot) = self.database.snapshot(id_or_name)? {
            return Ok(snapshot);
        }
        let message = match self.database.deleted_snapshot(id_or_name)? {
            Some(_) => format!("there is no snapshot {id_or_name:?}: it was deleted"),
            None => format!("there is no snapshot {id_or_name:?}; `ramet snapshot list` shows them"),
        };
        Err(Error::new(Code::SnapshotNotFound, message))
    }

    /// A snapshot that cannot be deleted while the guard lives.
    pub(crate) async fn hold_snapshot(&self, id_or_name: &str) -> Result<(SnapshotRecord, Shared)> {
        let id = self.snapshot(id_or_name)?.id;
        let guard = self.queues.shared(id.as_str()).await;
        Ok((self.snapshot(id.as_str())?, guard))
    }

    pub(crate) fn process(&self, vm: &VmId) -> Option<Arc<Vmm>> {
        locked(&self.processes).get(vm).cloned()
    }

    pub(crate) fn describe(&self, mut vm: VmRecord) -> Vm {
        let vmm = self.process(&vm.id);
        vm.traffic = vm.traffic.plus(traffic_of(vmm.as_deref()));
        let ports = vm.ports.iter().map(|published| self.describe_port(&vm, published)).collect();
        vm.into_api(vmm.map(|vmm| vmm.pid), ports)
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
