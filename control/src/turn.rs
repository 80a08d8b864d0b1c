//! The sole right to change one VM, and keeping its record in step with its process and folder.

use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_protocol::api::{Code, LastExit, Vm, VmState};
use ramet_protocol::vmm::{State, Status, client};
use ramet_snapshot::Folder;

use crate::database::VmRecord;
use crate::error::Result;
use crate::guest::Gone;
use crate::layout::Place;
use crate::queue::Alone;
use crate::vmm::{Vmm, recorded_end, remove_sockets, traffic_of};
use crate::{Daemon, blocking, lifecycle, locked, log};

const ENFORCE_INTERVAL: Duration = Duration::from_secs(1);

/// While this lives, other verbs on the VM wait. When it is handed out, the VM is running exactly
/// if it has a process.
pub struct Turn {
    pub daemon: Arc<Daemon>,
    pub vm: VmRecord,
    _alone: Alone,
}

impl Daemon {
    pub(crate) async fn turn(self: &Arc<Self>, id_or_name: &str) -> Result<Turn> {
        let id = self.vm(id_or_name)?.id;
        let alone = self.queues.alone(id.as_str()).await;
        let mut turn = Turn { daemon: self.clone(), vm: self.vm(id.as_str())?, _alone: alone };
        turn.catch_up().await?;
        Ok(turn)
    }

    /// The turn of a VM that is about to be recorded, so that no other verb can get there first.
    pub(crate) async fn first_turn(self: &Arc<Self>, vm: VmRecord) -> Turn {
        Turn { daemon: self.clone(), _alone: self.queues.alone(vm.id.as_str()).await, vm }
    }
}

impl Turn {
    pub fn place(&self) -> Place {
        self.daemon.home.place(&self.vm.folder)
    }

    pub fn process(&self) -> Option<Arc<Vmm>> {
        self.daemon.process(&self.vm.id)
    }

    pub fn save(&self) -> Result<()> {
        self.daemon.database.save_vms(from_ref(&self.vm))
    }

    pub fn describe(&self) -> Vm {
        self.daemon.describe(self.vm.clone())
    }

    pub fn end(self) -> (VmRecord, Option<Arc<Vmm>>) {
        let vmm = self.process();
        (self.vm, vmm)
    }

    /// Makes this the VM's process. If it ends by itself, the record follows.
    pub fn take_process(&self, vmm: Arc<Vmm>) {
        vmm.meter.limit(&self.vm.settings.policy.rate_limits);
        locked(&self.daemon.processes).insert(self.vm.id.clone(), vmm.clone());
        tokio::spawn(follow(self.daemon.clone(), self.vm.id.to_string(), vmm));
    }

    pub fn release_process(&self) -> Option<Arc<Vmm>> {
        locked(&self.daemon.processes).remove(&self.vm.id)
    }

    /// Takes in what has happened to the VM's process since the record was written.
    pub async fn catch_up(&mut self) -> Result<()> {
        match self.process() {
            Some(vmm) if vmm.has_ended() => self.come_to_rest(vmm.gone().await).await,
            None if self.vm.state == VmState::Running => self.adopt().await,
            _ => Ok(()),
        }
    }

    /// For a VM that an earlier daemon left running.
    async fn adopt(&mut self) -> Result<()> {
        let Some(vmm) = Vmm::find(self.place(), self.daemon.slowness()).await? else {
            return self.come_to_rest(recorded_end(&self.place())).await;
        };
        if is_empty(&vmm).await {
            vmm.kill(Gone::Killed).await;
            return self.come_to_rest(Gone::Crashed("the daemon ended while it was starting".into())).await;
        }
        // It may have rebooted while no daemon ran.
        vmm.keep_greeted((&self.vm).into(), None);
        // The last daemon may have ended between recording a policy and passing it on.
        if let Err(error) = vmm.enforce(&self.vm.settings.policy).await {
            log(format_args!("cannot confirm the policy of {} yet: {error}", self.vm.label()));
            tokio::spawn(insist_on_policy(self.daemon.clone(), self.vm.id.to_string(), vmm.clone()));
        }
        self.take_process(vmm);
        Ok(())
    }

    async fn come_to_rest(&mut self, why: Gone) -> Result<()> {
        if let Gone::Crashed(_) = why {
            log(format_args!("{} {why}", self.vm.label()));
        }
        self.rest(Some(last_exit(why))).await
    }

    /// Records that the VM has no process. A folder that cannot be read holds no memory to resume,
    /// and the next start says what is wrong with it.
    pub async fn rest(&mut self, last_exit: Option<LastExit>) -> Result<()> {
        remove_sockets(&self.place());
        self.vm.state = self.state_on_disk().await.unwrap_or(VmState::Stopped);
        self.vm.last_exit = last_exit;
        self.vm.traffic = self.vm.traffic.plus(traffic_of(self.release_process().as_deref()));
        self.save()
    }

    /// For a VM with no process. After a power cut its record can be older than its folder.
    pub async fn state_on_disk(&self) -> Result<VmState> {
        let dir = self.place().dir;
        blocking(move || Ok(lifecycle::at_rest(Folder::open(&dir)?.manifest()?.has_memory()))).await
    }
}

/// Boxed because it takes a turn, which may start another of these.
fn follow(daemon: Arc<Daemon>, id: String, vmm: Arc<Vmm>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        vmm.gone().await;
        match daemon.turn(&id).await {
            Err(error) if error.code != Code::VmNotFound => log(format_args!("{id}: {error}")),
            _ => {}
        }
    })
}

/// Goes on until the VM's recorded policy is in force, or its process has ended.
async fn insist_on_policy(daemon: Arc<Daemon>, id: String, vmm: Arc<Vmm>) {
    loop {
        tokio::time::sleep(ENFORCE_INTERVAL).await;
        // A verb may be changing the policy.
        let _turn = daemon.queues.alone(&id).await;
        if vmm.has_ended() {
            return;
        }
        if let Ok(vm) = daemon.vm(&id)
            && vmm.enforce(&vm.settings.policy).await.is_ok()
        {
            return log(format_args!("the policy of {} is in force", vm.label()));
        }
    }
}

/// Whether a process never got its VM. One that does not answer is taken to have it.
async fn is_empty(vmm: &Vmm) -> bool {
    let ask = || {
        let socket = vmm.place.socket.clone();
        let asked = blocking(move || Ok(client::get::<Status>(&socket, "/vm")?.state == State::Empty));
        async { matches!(tokio::time::timeout(vmm.patience(), asked).await, Ok(Ok(true))) }
    };
    // A sync waits behind a boot or restore that is still under way.
    ask().await && vmm.sync().await.is_err() && ask().await
}

fn last_exit(why: Gone) -> LastExit {
    let (reason, message) = match why {
        Gone::Suspended => ("suspended", None),
        Gone::Stopped => ("stopped", None),
        Gone::Killed | Gone::RolledBack | Gone::Deleted => ("killed", None),
        Gone::Crashed(message) => ("crashed", Some(message)),
    };
    LastExit { reason: reason.to_owned(), message }
}
