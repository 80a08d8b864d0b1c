//! The VM lock: the sole right to change one VM.
//!
//! A VM is three things that must agree: a record in the database, a folder, and perhaps a process. Only the holder
//! of its [`VmLock`] changes any of them, and the lock is granted in order of arrival. So a verb reads as plain
//! sequential code, and never has to ask what else is happening to its VM.
//!
//! A process can end at any time without the lock. Taking the lock therefore first *catches up*: it records
//! the end of a process that has gone, and adopts one that an earlier daemon left. The holder then knows that
//! the VM's record says `Running` exactly if the VM has a process. Taking the lock never rebuilds a VM: a
//! verb that wants that calls [`crate::verbs::materialize`] first.
//!
//! Commands and connections need no lock while the VM runs. They take a hold that keeps it from idling.
//! [`crate::state::locks`] has the order of this lock among the others.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_base::layout::VmPaths;
use ramet_base::locks::ExclusiveLock;
use ramet_base::{blocking, locked};
use ramet_machine::guest::Guest;
use ramet_machine::{Gone, Greeting, Vmm, recorded_end, remove_sockets, vanished};
use ramet_protocol::agent::WakeRequests;
use ramet_protocol::api::{Code, Event, EventDetails, EventKind, ExitReason, LastExit, Vm, VmId, VmState};
use ramet_protocol::vmm::State;
use ramet_snapshot::Folder;
use ramet_store::{SuspendCause, VmRecord};
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::state::Core;
use crate::state::running::{RunningVm, traffic_of};
use crate::{crash, describe, lifecycle};

const ENFORCE_INTERVAL: Duration = Duration::from_secs(1);

/// While this lives, other verbs on the VM wait. When it is handed out, the VM is running exactly
/// if it has a process.
pub struct VmLock {
    pub core: Arc<Core>,
    pub vm: VmRecord,
    /// When its verb began. `None` while the lock catches up, so that the events of that have no duration.
    began: Option<Instant>,
    guard: Arc<ExclusiveLock>,
}

impl VmLock {
    pub async fn acquire(core: &Arc<Core>, id_or_name: &str) -> Result<Self> {
        let id = core.database.require_vm(id_or_name)?.id;
        Self::begin(core, &id, core.locks.vms.exclusive(&id).await).await
    }

    /// Overtakes the verbs that wait, for a kill or a delete. The holder stops waiting for the VM's process.
    pub async fn acquire_urgently(core: &Arc<Core>, id_or_name: &str) -> Result<Self> {
        let id = core.database.require_vm(id_or_name)?.id;
        Self::begin(core, &id, core.locks.vms.exclusive_urgently(&id).await).await
    }

    /// `None` if a verb is using the VM or waiting for it.
    pub async fn try_acquire(core: &Arc<Core>, id: &VmId) -> Option<Self> {
        Self::begin(core, id, core.locks.vms.try_exclusive(id)?).await.ok()
    }

    /// For a VM that is about to be recorded, so that no other verb can get there first.
    pub async fn for_new_vm(core: &Arc<Core>, mut vm: VmRecord) -> Self {
        let guard = core.locks.vms.exclusive(&vm.id).await;
        // A retry or a rebuild uses an id again, and its old folder may not be cleared yet, or have no record.
        if core.home.vm_paths(&vm.folder).dir.exists()
            || !core.database.garbage().is_ok_and(|garbage| !garbage.contains(&vm.folder))
        {
            vm.folder = format!("{}.{:x}", vm.id, unix_millis());
        }
        Self { core: core.clone(), vm, began: Some(Instant::now()), guard: Arc::new(guard) }
    }

    async fn begin(core: &Arc<Core>, id: &VmId, guard: ExclusiveLock) -> Result<Self> {
        let vm = core.database.require_vm(id.as_str())?;
        let mut lock = Self { core: core.clone(), vm, began: None, guard: Arc::new(guard) };
        Actor::Ramet.scope(lock.catch_up()).await?;
        lock.began = Some(Instant::now());
        Ok(lock)
    }

    /// See [`Core::vm_paths`].
    pub fn paths(&self) -> VmPaths {
        self.core.vm_paths(&self.vm)
    }

    pub fn dir(&self) -> PathBuf {
        self.core.home.vm_paths(&self.vm.folder).dir
    }

    pub fn process(&self) -> Option<Arc<RunningVm>> {
        self.core.process(&self.vm.id)
    }

    /// Runs the rest of a verb, which its reply need not wait for. The lock stays held until `work` ends.
    pub fn finish_in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let guard = self.guard.clone();
        tokio::spawn(async move {
            work.await;
            drop(guard);
        });
    }

    pub fn save(&self) -> Result<()> {
        self.core.database.save_vm(&self.vm)
    }

    pub async fn save_durably(&self) -> Result<()> {
        self.save()?;
        self.core.database.sync().await
    }

    pub fn describe(&self) -> Vm {
        describe::vm(&self.core, self.vm.clone())
    }

    /// Fails if the VM has crashed and is yet to recover. For a verb whose work the recovery would undo, or
    /// that would take its checkpoint away.
    pub fn refuse_if_due_to_recover(&self) -> Result<()> {
        if self.vm.is_due_to_recover()
            && self.process().is_none()
            && self.core.database.last_checkpoint(&self.vm)?.is_some()
        {
            return Err(Error::new(
                Code::WrongState,
                "it has crashed, and has yet to recover; start it first",
            ));
        }
        Ok(())
    }

    /// Notes a use, which puts the VM last among its equals in the order of eviction.
    pub fn mark_used(&mut self) -> Result<()> {
        self.vm.used_at = unix_millis();
        if self.vm.state == VmState::Running { Ok(()) } else { self.save() }
    }

    /// Stores an event that goes with no change of the record.
    pub fn announce(&self, kind: EventKind, message: Option<&str>) {
        self.core.journal.announce_with(kind, self.vm.id.as_str(), message, self.timed());
    }

    /// Saves the record and an event about its change, in one transaction.
    pub fn save_with(&self, kind: EventKind, message: Option<&str>) -> Result<()> {
        self.core.journal.record(&[self.event(kind, message)], || self.save())
    }

    /// An event of this VM, for [`ramet_journal::Journal::record`].
    pub fn event(&self, kind: EventKind, message: Option<&str>) -> Event {
        let is_timed = !matches!(kind, EventKind::Changed | EventKind::Crashed);
        let details = if is_timed { self.timed() } else { EventDetails::default() };
        self.core.journal.event(kind, self.vm.id.as_str(), message, details)
    }

    /// The details of an event, with how long the verb has taken.
    pub fn timed(&self) -> EventDetails {
        let duration_ms = self.began.map(|began| began.elapsed().as_millis() as u64);
        EventDetails { duration_ms, ..EventDetails::default() }
    }

    pub fn greeting(&self) -> Greeting {
        Greeting::of(&self.core.database, &self.vm)
    }

    /// The guest of the VM's process, without the VM's secrets in its environment.
    pub fn guest(&self) -> Result<Guest> {
        let vmm = self.process().ok_or_else(|| Error::new(Code::WrongState, "it is not running"))?;
        Ok(vmm.guest(&self.vm))
    }

    /// Asks a guest that is about to be suspended whether it wants to stay awake and when it wants to be
    /// woken, and sets the VM's alarms accordingly.
    pub async fn read_wake_requests(&mut self) -> WakeRequests {
        let Some(vmm) = self.process() else { return WakeRequests::default() };
        self.vm.alarms = self.vm.alarms.ahead();
        let requests = if vmm.is_frozen() { None } else { vmm.wake_requests().await };
        self.vm.alarms.guest = requests.map_or(self.vm.alarms.guest, |requests| requests.wake_at);
        requests.unwrap_or_default()
    }

    /// As [`Self::read_wake_requests`], for a suspend that can wait until a frozen guest runs again.
    pub async fn wait_for_wake_requests(&mut self) -> WakeRequests {
        if let Some(vmm) = self.process() {
            vmm.until_thawed().await;
        }
        self.read_wake_requests().await
    }

    /// Makes this the VM's process. If it ends by itself, the record follows.
    pub fn take_process(&self, vmm: Arc<Vmm>) {
        vmm.give_way_to(self.core.locks.vms.overtaking(&self.vm.id));
        vmm.meter.limit(&self.vm.settings.policy.rate_limits);
        let process = RunningVm::new(vmm);
        locked(&self.core.processes).insert(self.vm.id.clone(), process.clone());
        self.core.admission.enter(&self.vm);
        (self.core.hooks.supervise)(&self.core, &self.vm, &process);
    }

    pub fn release_process(&self) -> Option<Arc<RunningVm>> {
        self.core.admission.leave(&self.vm.id);
        locked(&self.core.processes).remove(&self.vm.id)
    }

    /// Brings the record up to date with what has happened to the VM's process.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.catch_up_after(None).await
    }

    /// As [`Self::catch_up`], with Ramet's own reason for a suspend.
    pub async fn catch_up_after(&mut self, reason: Option<SuspendCause>) -> Result<()> {
        match self.process() {
            Some(vmm) if vmm.has_ended() => self.come_to_rest(vmm.gone().await, reason).await,
            None if self.vm.state == VmState::Running => self.adopt().await,
            _ => Ok(()),
        }
    }

    /// Takes over the process of a VM that an earlier daemon left running, or records how it ended.
    async fn adopt(&mut self) -> Result<()> {
        let paths = self.paths();
        let Some(vmm) = self.core.machines.find(paths.clone()).await? else {
            // It ended with no daemon watching, as it does when the host or a container goes down.
            self.core.budgets.close_unseen(&self.vm, &paths.dir)?;
            if vanished(&paths) {
                self.vm.interrupted = true;
                self.vm.alarms.at_once = self.vm.settings.life.idle_timeout_seconds.is_none();
            }
            return self.come_to_rest(recorded_end(&paths), None).await;
        };
        // A sync waits behind what the last daemon had asked for: a start, a fork, a snapshot or an end.
        vmm.give_way_to(self.core.locks.vms.overtaking(&self.vm.id));
        let is_given_up =
            |error: &Error| matches!(error.code, Code::VmmStalled | Code::VmGone | Code::NoSpace);
        if vmm.sync().await.is_err_and(|error| !is_given_up(&error)) {
            if vmm.read_counters().await.is_some_and(|status| status.state == State::Empty) {
                vmm.kill(Gone::Killed).await;
                return self
                    .come_to_rest(Gone::Crashed("the daemon ended while it was starting".into()), None)
                    .await;
            }
            if let Ok(why) = timeout(vmm.answer_timeout(), vmm.gone()).await {
                return self.come_to_rest(why, None).await;
            }
        }
        // It may have rebooted while no daemon ran.
        vmm.greet_in_background(self.greeting());
        // The last daemon may have ended between recording a policy and passing it on.
        if let Err(error) = vmm.enforce(&self.vm.settings.policy).await {
            warn!("cannot confirm the policy of {} yet: {error}", self.vm.label());
            self.retry_policy(vmm.clone());
        }
        self.take_process(vmm.clone());
        // The last daemon may have ended in the middle of a rollback.
        if vmm.read_counters().await.is_none_or(|status| status.state == State::Paused) {
            self.unpause(vmm).await;
        }
        if self.vm.last_exit.take().is_some() {
            self.save_with(EventKind::Started, Some("it was starting when the daemon ended"))?;
        }
        Ok(())
    }

    /// Lets a paused guest go on. If its VMM does not answer, that is tried again until it does.
    pub async fn unpause(&self, vmm: Arc<Vmm>) {
        if vmm.seems_stuck() || vmm.unpause().await.is_err() {
            let core = self.core.clone();
            let id = self.vm.id.clone();
            tokio::spawn(async move { retry_order(&core, &id, &vmm, || vmm.unpause()).await });
        }
    }

    /// Keeps sending the recorded network policy, in the background, to a VMM that may not have it.
    pub fn retry_policy(&self, vmm: Arc<Vmm>) {
        let core = self.core.clone();
        let id = self.vm.id.clone();
        tokio::spawn(async move {
            retry_order(&core, &id, &vmm, || enforce_recorded_policy(&core, &id, &vmm)).await
        });
    }

    async fn come_to_rest(&mut self, mut why: Gone, reason: Option<SuspendCause>) -> Result<()> {
        if let Gone::Crashed(message) = &mut why {
            // A secret may have been set since the process began.
            *message = self.core.journal.mask(&self.vm).apply(message);
            warn!("{} {why}", self.vm.label());
        }
        let is_unasked = !self.process().is_some_and(|vmm| vmm.was_killed());
        let is_crash = is_unasked && matches!(why, Gone::Crashed(_) | Gone::Killed);
        let (kind, mut exit) = last_exit(why, reason);
        if is_crash && let Some(obstacle) = crash::arm(&self.core.database, &mut self.vm) {
            exit.message =
                Some(exit.message.map_or(obstacle.clone(), |cause| format!("{obstacle}; {cause}")));
        }
        self.vm.used_at = unix_millis();
        self.rest(Some(exit), Some(kind)).await
    }

    /// Records that the VM has no process, with an event unless it had none before either. A folder that
    /// cannot be read holds no memory to resume, and the next start says what is wrong with it.
    pub async fn rest(&mut self, last_exit: Option<LastExit>, event: Option<EventKind>) -> Result<()> {
        remove_sockets(&self.core.home.vm_paths(&self.vm.folder));
        self.vm.state = self.state_on_disk().await.unwrap_or(VmState::Stopped);
        self.vm.last_exit = last_exit;
        self.vm.traffic = self.vm.traffic.plus(traffic_of(self.release_process().as_deref()));
        self.vm.interrupted &= self.vm.state == VmState::Stopped;
        let message = self.vm.last_exit.as_ref().and_then(|exit| exit.message.as_deref());
        let saved = match event {
            // Without a second event, whoever follows the events would take the VM for stopped.
            Some(kind) if kind != EventKind::Suspended && self.vm.state == VmState::Suspended => {
                let events = [(kind, message), (EventKind::Suspended, Some("its saved memory is intact"))];
                let events = events.map(|(kind, message)| self.event(kind, message));
                self.core.journal.record(&events, || self.save())
            }
            Some(kind) => self.save_with(kind, message),
            None => self.save(),
        };
        saved.inspect(|()| self.core.vm_ended.notify_waiters())
    }

    /// The state that the folder of a VM with no process shows. After a power cut, the record can be older
    /// than that.
    pub async fn state_on_disk(&self) -> Result<VmState> {
        let dir = self.dir();
        blocking(move || Ok(lifecycle::at_rest(Folder::open(&dir)?.manifest()?.has_memory()))).await
    }
}

/// Repeats an order until it succeeds or the process has ended. Each try holds the VM's lock, since a verb
/// may be giving the opposite order.
async fn retry_order<F: Future<Output = Result<()>>>(
    core: &Core,
    id: &VmId,
    vmm: &Vmm,
    order: impl Fn() -> F,
) {
    loop {
        tokio::time::sleep(ENFORCE_INTERVAL).await;
        let _lock = core.locks.vms.exclusive(id).await;
        if vmm.has_ended() || order().await.is_ok() {
            return;
        }
    }
}

async fn enforce_recorded_policy(core: &Core, id: &VmId, vmm: &Vmm) -> Result<()> {
    let vm = core.database.require_vm(id.as_str())?;
    // An earlier change that timed out may still take effect. The sync waits for it.
    vmm.sync().await?;
    vmm.enforce(&vm.settings.policy).await?;
    warn!("the policy of {} is in force", vm.label());
    Ok(())
}

fn last_exit(why: Gone, own_reason: Option<SuspendCause>) -> (EventKind, LastExit) {
    let (kind, reason, message) = match why {
        Gone::Suspended => {
            (EventKind::Suspended, ExitReason::Suspended, own_reason.map(|cause| cause.as_str().to_owned()))
        }
        Gone::Stopped => (EventKind::Stopped, ExitReason::Stopped, None),
        Gone::Killed | Gone::RolledBack | Gone::Deleted => (EventKind::Killed, ExitReason::Killed, None),
        Gone::Crashed(message) => (EventKind::Crashed, ExitReason::Crashed, Some(message)),
    };
    (kind, LastExit { reason, message })
}
