//! The sole right to change one VM, and keeping its record in step with its process and folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use ramet_protocol::agent::Wishes;
use ramet_protocol::api::{Code, Event, EventDetails, EventKind, LastExit, Vm, VmState};
use ramet_protocol::vmm::State;
use ramet_snapshot::Folder;
use tokio::time::timeout;

use crate::actor::Actor;
use crate::database::{Kind, VmRecord, unix_millis};
use crate::durable::{recover, triggers};
use crate::error::{Error, Result};
use crate::guest::{Gone, Guest};
use crate::layout::Place;
use crate::life::idle;
use crate::queue::Alone;
use crate::verbs::delete::remove_if_over;
use crate::vmm::{Identity, Vmm, recorded_end, remove_sockets, traffic_of, vanished};
use crate::{Daemon, blocking, history, lifecycle, locked, log};

const ENFORCE_INTERVAL: Duration = Duration::from_secs(1);

/// While this lives, other verbs on the VM wait. When it is handed out, the VM is running exactly
/// if it has a process.
pub struct Turn {
    pub daemon: Arc<Daemon>,
    pub vm: VmRecord,
    /// When its verb began. Nothing while it takes in what happened before.
    began: Option<Instant>,
    alone: Arc<Alone>,
}

impl Daemon {
    pub(crate) async fn turn(self: &Arc<Self>, id_or_name: &str) -> Result<Turn> {
        let id = self.vm(id_or_name)?.id;
        self.begin_turn(id.as_str(), self.queues.alone(id.as_str()).await).await
    }

    /// The turn for a kill or a delete. The verb before it stops waiting for the VM's process.
    pub(crate) async fn urgent_turn(self: &Arc<Self>, id_or_name: &str) -> Result<Turn> {
        let id = self.vm(id_or_name)?.id;
        self.begin_turn(id.as_str(), self.queues.alone_ahead_of_others(id.as_str()).await).await
    }

    /// The turn of a VM that no verb is using or waiting for.
    pub(crate) async fn free_turn(self: &Arc<Self>, id: &str) -> Option<Turn> {
        self.begin_turn(id, self.queues.alone_if_free(id)?).await.ok()
    }

    async fn begin_turn(self: &Arc<Self>, id: &str, alone: Alone) -> Result<Turn> {
        let mut turn = Turn { daemon: self.clone(), vm: self.vm(id)?, began: None, alone: Arc::new(alone) };
        Actor::Ramet.does(turn.catch_up()).await?;
        turn.began = Some(Instant::now());
        Ok(turn)
    }

    /// The turn of a VM that is about to be recorded, so that no other verb can get there first.
    pub(crate) async fn first_turn(self: &Arc<Self>, mut vm: VmRecord) -> Turn {
        let alone = self.queues.alone(vm.id.as_str()).await;
        // A retry or a rebuild uses an id again, and its old folder may not be cleared yet, or have no record.
        if self.home.place(&vm.folder).dir.exists()
            || !self.database.scrap().is_ok_and(|scrap| !scrap.contains(&vm.folder))
        {
            vm.folder = format!("{}.{:x}", vm.id, unix_millis());
        }
        Turn { daemon: self.clone(), vm, began: Some(Instant::now()), alone: Arc::new(alone) }
    }

    /// Records VMs that were made together as finished, with their events.
    pub(crate) fn finish_new_vms(&self, vms: &[VmRecord], details: &EventDetails) -> Result<()> {
        let events = vms.iter().map(|vm| self.events_of_creation(vm, details.clone()));
        self.record(&events.collect::<Result<Vec<_>>>()?.concat(), || self.database.finish_vms(vms))
    }

    /// The events that tell of a new VM: its own, and its parent's.
    fn events_of_creation(&self, vm: &VmRecord, details: EventDetails) -> Result<Vec<Event>> {
        let details = EventDetails { snapshot_id: vm.snapshot_id.clone(), ..details };
        let own = EventDetails { parent_id: vm.parent_id.clone(), ..details.clone() };
        let mut events = vec![self.event(EventKind::Created, vm.id.as_str(), None, own)];
        if let Some(parent) = &vm.parent_id {
            let details = EventDetails { fork_id: Some(vm.id.clone()), ..details };
            events.push(self.event(EventKind::Forked, parent.as_str(), None, details));
        }
        events.extend(self.event_if_rebuilt(Kind::Vm, vm.id.as_str())?);
        Ok(events)
    }
}

impl Turn {
    /// It reads the VM's secrets, for the mask.
    pub fn place(&self) -> Place {
        self.daemon.place_of(&self.vm)
    }

    pub fn dir(&self) -> PathBuf {
        self.daemon.home.place(&self.vm.folder).dir
    }

    pub fn process(&self) -> Option<Arc<Vmm>> {
        self.daemon.process(&self.vm.id)
    }

    /// For the end of a verb that its reply need not wait for. The VM's next verb does wait.
    pub fn finish_in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let alone = self.alone.clone();
        tokio::spawn(async move {
            work.await;
            drop(alone);
        });
    }

    pub fn save(&self) -> Result<()> {
        self.daemon.database.save_vm(&self.vm)
    }

    pub async fn save_durably(&self) -> Result<()> {
        self.save()?;
        self.daemon.database.sync().await
    }

    pub fn describe(&self) -> Vm {
        self.daemon.describe(self.vm.clone())
    }

    /// Puts a VM at rest last of its rank in the order of eviction.
    pub fn mark_used(&mut self) -> Result<()> {
        self.vm.used_at = unix_millis();
        if self.vm.state == VmState::Running { Ok(()) } else { self.save() }
    }

    /// For what changes no record.
    pub fn announce(&self, kind: EventKind, message: Option<&str>) {
        self.daemon.announce_with(kind, self.vm.id.as_str(), message, self.timed());
    }

    /// Saves the record, and stores the event that tells of its change with it.
    pub fn save_with(&self, kind: EventKind, message: Option<&str>) -> Result<()> {
        self.daemon.record(&[self.event(kind, message)], || self.save())
    }

    /// An event of this VM, for [`Daemon::record`].
    pub fn event(&self, kind: EventKind, message: Option<&str>) -> Event {
        let is_timed = !matches!(kind, EventKind::Changed | EventKind::Crashed);
        let details = if is_timed { self.timed() } else { EventDetails::default() };
        self.daemon.event(kind, self.vm.id.as_str(), message, details)
    }

    /// The details of an event, with how long the verb has taken.
    pub fn timed(&self) -> EventDetails {
        let duration_ms = self.began.map(|began| began.elapsed().as_millis() as u64);
        EventDetails { duration_ms, ..EventDetails::default() }
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.daemon, &self.vm)
    }

    /// Its environment holds no secrets.
    pub fn guest(&self) -> Result<Guest> {
        let vmm = self.process().ok_or_else(|| Error::new(Code::WrongState, "it is not running"))?;
        Ok(Guest::new(&self.vm, &vmm, self.daemon.slowness()))
    }

    /// Asks a guest that is about to be suspended what it wants, and sets the alarms for its sleep.
    pub async fn hear_wishes(&mut self) -> Wishes {
        let Some(vmm) = self.process() else { return Wishes::default() };
        self.vm.alarms = self.vm.alarms.ahead();
        let wishes = if vmm.is_frozen() { None } else { vmm.wishes().await };
        self.vm.alarms.guest = wishes.map_or(self.vm.alarms.guest, |wishes| wishes.wake_at);
        wishes.unwrap_or_default()
    }

    /// As [`Self::hear_wishes`], for a suspend that can wait until a frozen guest runs again.
    pub async fn wait_for_wishes(&mut self) -> Wishes {
        if let Some(vmm) = self.process() {
            vmm.until_thawed().await;
        }
        self.hear_wishes().await
    }

    /// Makes this the VM's process. If it ends by itself, the record follows.
    pub fn take_process(&self, vmm: Arc<Vmm>) {
        let (daemon, id) = (&self.daemon, &self.vm.id);
        vmm.supervise(daemon, id);
        vmm.meter.limit(&self.vm.settings.policy.rate_limits);
        locked(&daemon.processes).insert(id.clone(), vmm.clone());
        daemon.ledger.enter(&self.vm);
        crate::budgets::follow(daemon, &self.vm, &vmm);
        // Only now, or a spend that is waiting would find no budget.
        vmm.line.open(daemon, &self.vm);
        tokio::spawn(idle::watch(daemon.clone(), id.clone(), vmm.clone()));
        tokio::spawn(triggers::keep_time(daemon.clone(), id.clone(), vmm.clone()));
        history::follow(self, vmm.clone());
        tokio::spawn(follow(daemon.clone(), id.to_string(), vmm));
    }

    pub fn release_process(&self) -> Option<Arc<Vmm>> {
        self.daemon.ledger.leave(&self.vm.id);
        locked(&self.daemon.processes).remove(&self.vm.id)
    }

    /// Takes in what has happened to the VM's process since the record was written.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.catch_up_after(None).await
    }

    /// As [`Self::catch_up`], with Ramet's own reason for a suspend.
    pub async fn catch_up_after(&mut self, reason: Option<&str>) -> Result<()> {
        match self.process() {
            Some(vmm) if vmm.has_ended() => self.come_to_rest(vmm.gone().await, reason).await,
            None if self.vm.state == VmState::Running => self.adopt().await,
            _ => Ok(()),
        }
    }

    /// For a VM that an earlier daemon left running.
    async fn adopt(&mut self) -> Result<()> {
        let place = self.place();
        let Some(vmm) = Vmm::find(place.clone(), self.daemon.slowness()).await? else {
            // It ended with no daemon watching, as it does when the host or a container goes down.
            crate::budgets::close_unseen(self)?;
            if vanished(&place) {
                self.vm.interrupted = true;
                self.vm.alarms.at_once = self.vm.settings.life.idle_timeout_seconds.is_none();
            }
            return self.come_to_rest(recorded_end(&place), None).await;
        };
        // A sync waits behind what the last daemon had asked for: a start, a fork, a snapshot or an end.
        vmm.supervise(&self.daemon, &self.vm.id);
        let is_given_up =
            |error: &Error| matches!(error.code, Code::VmmStalled | Code::VmGone | Code::NoSpace);
        if vmm.sync().await.is_err_and(|error| !is_given_up(&error)) {
            if vmm.read_counters().await.is_some_and(|status| status.state == State::Empty) {
                vmm.kill(Gone::Killed).await;
                return self
                    .come_to_rest(Gone::Crashed("the daemon ended while it was starting".into()), None)
                    .await;
            }
            if let Ok(why) = timeout(vmm.patience(), vmm.gone()).await {
                return self.come_to_rest(why, None).await;
            }
        }
        // It may have rebooted while no daemon ran.
        vmm.keep_greeted(self.identity(), None);
        // The last daemon may have ended between recording a policy and passing it on.
        if let Err(error) = vmm.enforce(&self.vm.settings.policy).await {
            log(format_args!("cannot confirm the policy of {} yet: {error}", self.vm.label()));
            self.insist_on_policy(vmm.clone());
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
            let (daemon, id) = (self.daemon.clone(), self.vm.id.to_string());
            tokio::spawn(async move { insist(&daemon, &id, &vmm, || vmm.unpause()).await });
        }
    }

    /// For a VMM that may not have the policy that is recorded.
    pub fn insist_on_policy(&self, vmm: Arc<Vmm>) {
        let (daemon, id) = (self.daemon.clone(), self.vm.id.to_string());
        tokio::spawn(async move {
            insist(&daemon, &id, &vmm, || enforce_recorded_policy(&daemon, &id, &vmm)).await
        });
    }

    async fn come_to_rest(&mut self, mut why: Gone, reason: Option<&str>) -> Result<()> {
        if let Gone::Crashed(message) = &mut why {
            // A secret may have been set since the process began.
            *message = self.daemon.mask(&self.vm).apply(message);
            log(format_args!("{} {why}", self.vm.label()));
        }
        let is_unasked = !self.process().is_some_and(|vmm| vmm.was_killed());
        let is_crash = is_unasked && matches!(why, Gone::Crashed(_) | Gone::Killed);
        let (kind, mut exit) = last_exit(why, reason);
        if let Some(obstacle) = is_crash.then(|| recover::arm(self)).flatten() {
            exit.message =
                Some(exit.message.map_or(obstacle.clone(), |cause| format!("{obstacle}; {cause}")));
        }
        self.vm.used_at = unix_millis();
        self.rest(Some(exit), Some(kind)).await
    }

    /// Records that the VM has no process, with an event unless it had none before either. A folder that
    /// cannot be read holds no memory to resume, and the next start says what is wrong with it.
    pub async fn rest(&mut self, last_exit: Option<LastExit>, event: Option<EventKind>) -> Result<()> {
        remove_sockets(&self.daemon.home.place(&self.vm.folder));
        self.vm.state = self.state_on_disk().await.unwrap_or(VmState::Stopped);
        self.vm.last_exit = last_exit;
        self.vm.traffic = self.vm.traffic.plus(traffic_of(self.release_process().as_deref()));
        self.vm.interrupted &= self.vm.state == VmState::Stopped;
        let message = self.vm.last_exit.as_ref().and_then(|exit| exit.message.as_deref());
        let saved = match event {
            // Whoever follows the events would otherwise take it for stopped.
            Some(kind) if kind != EventKind::Suspended && self.vm.state == VmState::Suspended => {
                let events = [(kind, message), (EventKind::Suspended, Some("its saved memory is intact"))];
                let events = events.map(|(kind, message)| self.event(kind, message));
                self.daemon.record(&events, || self.save())
            }
            Some(kind) => self.save_with(kind, message),
            None => self.save(),
        };
        saved.inspect(|()| self.daemon.vm_ended.notify_waiters())
    }

    /// For a VM with no process. After a power cut its record can be older than its folder.
    pub async fn state_on_disk(&self) -> Result<VmState> {
        let dir = self.dir();
        blocking(move || Ok(lifecycle::at_rest(Folder::open(&dir)?.manifest()?.has_memory()))).await
    }
}

/// Boxed because it takes a turn, which may start another of these.
fn follow(daemon: Arc<Daemon>, id: String, vmm: Arc<Vmm>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        vmm.gone().await;
        match async { remove_if_over(&daemon.turn(&id).await?).await }.await {
            Err(error) if !matches!(error.code, Code::VmNotFound | Code::Evicted) => {
                log(format_args!("{id}: {error}"))
            }
            _ => {}
        }
    })
}

/// Repeats an order until it is carried out, or the process has ended. Each try has the VM's turn, since a verb
/// may be giving the opposite order.
async fn insist<F: Future<Output = Result<()>>>(daemon: &Daemon, id: &str, vmm: &Vmm, order: impl Fn() -> F) {
    loop {
        tokio::time::sleep(ENFORCE_INTERVAL).await;
        let _turn = daemon.queues.alone(id).await;
        if vmm.has_ended() || order().await.is_ok() {
            return;
        }
    }
}

async fn enforce_recorded_policy(daemon: &Daemon, id: &str, vmm: &Vmm) -> Result<()> {
    let vm = daemon.vm(id)?;
    // The sync waits behind a change that was given up on, and may yet be carried out.
    vmm.sync().await?;
    vmm.enforce(&vm.settings.policy).await?;
    log(format_args!("the policy of {} is in force", vm.label()));
    Ok(())
}

fn last_exit(why: Gone, own_reason: Option<&str>) -> (EventKind, LastExit) {
    let (kind, reason, message) = match why {
        Gone::Suspended => (EventKind::Suspended, "suspended", own_reason.map(str::to_owned)),
        Gone::Stopped => (EventKind::Stopped, "stopped", None),
        Gone::Killed | Gone::RolledBack | Gone::Deleted => (EventKind::Killed, "killed", None),
        Gone::Crashed(message) => (EventKind::Crashed, "crashed", Some(message)),
    };
    (kind, LastExit { reason: reason.to_owned(), message })
}
