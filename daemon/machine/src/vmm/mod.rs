//! One VMM process, as the daemon sees it: the orders that it takes, and whether it is still there.

mod exchange;
mod greeting;
mod guest_orders;
mod memory;
mod network;
mod request;
mod revocations;
mod writes;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ramet_access::Access;
use ramet_base::error::{Error, Result};
use ramet_base::host::TimeScale;
use ramet_base::layout::VmPaths;
use ramet_base::locks::Overtaking;
use ramet_protocol::api::VmId;
use ramet_protocol::size::Size;
use ramet_protocol::vmm::{
    Boot, EXIT_FILE, End, Exit, Fork, Forked, ResizeDisk, Restore, Saved, Snapshot, Status, vsock_path,
};
use ramet_store::VmRecord;
use serde::de::IgnoredAny;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tracing::warn;

use crate::activity::Activity;
use crate::audience;
use crate::calls::CallConnection;
use crate::guest::Guest;
use crate::hypervisor::VmmProcess;
use crate::meter::Meter;
use crate::presence::{Gone, Presence, wait_until_gone};
use memory::LastStatus;
use request::Stall;
use revocations::Revocations;

pub use greeting::Greeting;
pub use network::network;
pub(crate) use request::overtaken;
/// How long a VMM has for what should take no time: to answer, or to end once it has said that it will.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it has to end in good order when it is killed, before it gets SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the kernel may take to end it after that. Only a disk that hangs keeps it longer.
const END_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Vmm {
    pub pid: u32,
    pub paths: VmPaths,
    pub meter: Arc<Meter>,
    pub activity: Arc<Activity>,
    process: Arc<dyn VmmProcess>,
    scale: TimeScale,
    presence: watch::Sender<Presence>,
    /// Whether the daemon has told it to end.
    was_killed: AtomicBool,
    /// False while the guest starts or reboots, until its agent has been greeted.
    greeted: watch::Sender<bool>,
    /// From the last greeting, or zero.
    agent_version: AtomicU32,
    /// The connection of each greeting, on its way to [`Self::accept_calls`].
    call_sender: mpsc::Sender<CallConnection>,
    call_receiver: tokio::sync::Mutex<mpsc::Receiver<CallConnection>>,
    revocations: Revocations,
    overtaking: OnceLock<Overtaking<VmId>>,
    stall: Mutex<Stall>,
    stall_timeout: Duration,
    last_status: Mutex<LastStatus>,
    /// Whether its vCPUs should be frozen for lack of memory.
    frozen: watch::Sender<bool>,
}

impl Vmm {
    pub(crate) fn watch(
        process: Arc<dyn VmmProcess>,
        paths: VmPaths,
        access: Arc<Access>,
        scale: TimeScale,
        stall_timeout: Duration,
    ) -> Arc<Self> {
        let (call_sender, call_receiver) = mpsc::channel(1);
        let vmm = Arc::new(Self {
            pid: process.pid(),
            paths,
            meter: Arc::default(),
            activity: Arc::default(),
            process,
            scale,
            presence: watch::Sender::new(Presence::Here),
            was_killed: AtomicBool::new(false),
            greeted: watch::Sender::new(false),
            agent_version: AtomicU32::new(0),
            call_sender,
            call_receiver: call_receiver.into(),
            revocations: Revocations::new(access.clone()),
            overtaking: OnceLock::new(),
            stall: Mutex::default(),
            stall_timeout,
            last_status: Mutex::default(),
            frozen: watch::Sender::new(false),
        });
        access.add_enforcer(Arc::<Self>::downgrade(&vmm));
        tokio::spawn(vmm.clone().announce_end());
        tokio::spawn(vmm.clone().forward_freezes(vmm.frozen.subscribe()));
        vmm
    }

    /// The guest, with its VM's defaults for commands. It keeps the VM from idling while the present request has a
    /// client. Its environment holds no secrets.
    pub fn guest(&self, vm: &VmRecord) -> Guest {
        let mut guest = self.unheld_guest(vm);
        guest.hold = Some(audience::hold(&self.activity));
        guest
    }

    /// As [`Self::guest`], for questions that do not count as a use of the VM.
    pub fn unheld_guest(&self, vm: &VmRecord) -> Guest {
        let mut guest =
            Guest::over(self.process.clone(), vm, self.agent_version(), self.presence(), self.scale);
        guest.mask = self.paths.mask.clone();
        guest.meter = self.meter.clone();
        guest.has_owners = self.revocations.has_owners.clone();
        guest
    }

    /// Returns when the vCPUs have started.
    pub async fn boot(&self, boot: Boot) -> Result<()> {
        self.post("/boot", boot).await.map(|status| self.note_status(&status))
    }

    /// Returns when the vCPUs have started or, for a paused restore, are ready to.
    pub async fn restore(&self, restore: Restore) -> Result<()> {
        self.process.connect_ahead();
        self.post("/restore", restore).await.map(|status| self.note_status(&status))
    }

    pub async fn fork(&self, fork: Fork) -> Result<Forked> {
        self.post("/fork", fork).await
    }

    /// Returns once the snapshot is safe in a new folder at `path`.
    pub async fn snapshot(&self, path: PathBuf) -> Result<()> {
        self.post::<Saved>("/snapshot", Snapshot { path }).await.map(drop)
    }

    async fn announce_end(self: Arc<Self>) {
        self.process.ended().await;
        let intent = self.presence.borrow().clone();
        let why = match intent {
            // A suspend counts only if the process says that it finished.
            Presence::Leaving(why) if why != Gone::Suspended => why,
            _ => recorded_end(&self.paths),
        };
        if let Some(budget) = self.meter.budget.get() {
            budget.charge_last(
                recorded(&self.paths).and_then(|end| end.network_bytes),
                self.meter.port_bytes(),
            );
        }
        self.presence.send_replace(Presence::Gone(why));
    }

    pub fn presence(&self) -> watch::Receiver<Presence> {
        self.presence.subscribe()
    }

    pub async fn gone(&self) -> Gone {
        wait_until_gone(self.presence()).await
    }

    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    /// Whether commands can be sent to the guest, and no verb is ending it.
    pub fn is_ready(&self) -> bool {
        *self.greeted.borrow() && *self.presence.borrow() == Presence::Here && !self.has_ended()
    }

    fn intend(&self, intent: Presence) {
        self.presence.send_modify(|now| {
            if !matches!(now, Presence::Gone(_)) {
                *now = intent;
            }
        });
    }

    /// Returns once the VM's folder would survive a power cut.
    pub async fn sync(&self) -> Result<()> {
        self.post::<Status>("/sync", ()).await.map(|status| self.note_status(&status))
    }

    pub async fn grow_disk(&self, size: Size) -> Result<()> {
        self.request::<IgnoredAny>("PUT", "/disk", &ResizeDisk { size }).await.map(drop)
    }

    /// Makes new requests wait for the VM's lock, until the VM is suspended or [`Self::stay`] is called.
    pub fn prepare_to_sleep(&self) {
        self.intend(Presence::Leaving(Gone::Suspended));
    }

    pub fn stay(&self) {
        self.intend(Presence::Here);
    }

    pub async fn pause(&self) -> Result<()> {
        self.post::<IgnoredAny>("/pause", ()).await.map(drop)
    }

    /// Lets a paused guest go on, unless its budget has paused it.
    pub async fn unpause(&self) -> Result<()> {
        if self.has_ended() || self.meter.is_paused_by_budget() {
            return Ok(());
        }
        self.resume().await
    }

    /// Lets a paused guest go on, whatever paused it.
    pub async fn resume(&self) -> Result<()> {
        self.post::<IgnoredAny>("/resume", ()).await.map(drop)
    }

    /// If this fails, the VM goes on running.
    pub async fn suspend(&self) -> Result<()> {
        self.prepare_to_sleep();
        let saved = self.post::<IgnoredAny>("/suspend", ()).await;
        saved.inspect_err(|_| self.stay())?;
        if timeout(self.answer_timeout(), self.gone()).await.is_err() {
            // The VM is safe in its folder.
            self.process.end_by_force();
        }
        self.until_ended().await
    }

    /// Returns once the process has ended, by force if it does not do as it is told. See
    /// [`Self::has_ended`] for one that not even the kernel could end in time.
    pub async fn kill(&self, why: Gone) {
        self.was_killed.store(true, Ordering::Relaxed);
        if !self.has_ended() {
            self.intend(Presence::Leaving(why));
            let obeyed = async {
                if self.meter.budget.get().is_some() {
                    self.read_counters().await;
                }
                self.exchange::<IgnoredAny>("POST", "/kill", &()).await?;
                Ok::<_, Error>(self.gone().await)
            };
            if self.seems_stuck() || !matches!(timeout(self.scale.of(KILL_TIMEOUT), obeyed).await, Ok(Ok(_)))
            {
                self.process.end_by_force();
            }
        }
        self.until_ended().await.unwrap_or_else(|error| warn!("{error}"));
    }

    async fn until_ended(&self) -> Result<()> {
        timeout(END_TIMEOUT, self.gone())
            .await
            .map(drop)
            .map_err(|_| request::stalled_for(END_TIMEOUT, self.pid))
    }

    pub fn was_killed(&self) -> bool {
        self.was_killed.load(Ordering::Relaxed)
    }

    pub fn answer_timeout(&self) -> Duration {
        self.scale.of(ANSWER_TIMEOUT)
    }
}

fn recorded(paths: &VmPaths) -> Option<End> {
    serde_json::from_slice(&fs::read(paths.dir.join(EXIT_FILE)).ok()?).ok()
}

/// Why the last process in a folder ended.
pub fn recorded_end(paths: &VmPaths) -> Gone {
    match recorded(paths).map(|end| end.exit) {
        Some(Exit::PoweredOff) => Gone::Stopped,
        Some(Exit::Suspended) => Gone::Suspended,
        Some(Exit::Killed) => Gone::Killed,
        Some(Exit::Panicked) => Gone::Crashed(paths.with_console("its kernel panicked")),
        Some(Exit::Crashed { message }) => Gone::Crashed(paths.with_console(&message)),
        None => Gone::Crashed(paths.with_console("its process was killed, or the host went down")),
    }
}

/// Whether the last process in a folder had no chance to say why it ended.
pub fn vanished(paths: &VmPaths) -> bool {
    !fs::metadata(paths.dir.join(EXIT_FILE)).is_ok_and(|file| file.len() > 0)
}

/// Removes what a process that was killed could not.
pub fn remove_sockets(paths: &VmPaths) {
    for path in [&paths.socket, &vsock_path(&paths.socket)] {
        // A stale socket is harmless: the next process replaces it.
        let _ = fs::remove_file(path);
    }
}
