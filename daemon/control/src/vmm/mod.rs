//! One `ramet-vmm` process, as the daemon sees it: a socket to drive it by, and a pidfd to know
//! when it ends.

mod agent;
mod attach;
mod memory;
mod network;
mod request;
mod revocations;
mod spares;
mod standbys;
mod writes;

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ramet_protocol::size::Size;
use ramet_protocol::vmm::{EXIT_FILE, End, Exit, ResizeDisk, Status, vsock_path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, pidfd_send_signal, waitid,
};
use serde::de::IgnoredAny;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::budgets::Tab;
use crate::calls::Line;
use crate::durable::triggers::Clock;
use crate::error::{Context, Error, Result};
use crate::guest::{Gone, Presence, wait_until_gone};
use crate::history::Watches;
use crate::layout::Place;
use crate::life::Activity;
use crate::meter::Meter;
use crate::process;
pub use agent::Identity;
use memory::Seen;
pub use network::{network, traffic_of};
use request::{Stall, Supervision, exchange};
pub use revocations::Revocations;
pub use spares::Spares;
pub use standbys::Standbys;

/// How long a VMM has for what should take no time: to answer, or to end once it has said that it will.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long it has to end in good order when it is killed, before it gets SIGKILL.
const KILL_PATIENCE: Duration = Duration::from_secs(1);
/// How long the kernel may take to end it after that. Only a disk that hangs keeps it longer.
const END_PATIENCE: Duration = Duration::from_secs(120);

pub struct Vmm {
    pub pid: u32,
    pub place: Place,
    pub meter: Arc<Meter>,
    pub activity: Arc<Activity>,
    pub checkpoints: Clock,
    /// Whether the daemon has told it to end.
    was_killed: AtomicBool,
    pub watches: Arc<Watches>,
    pub line: Line,
    pub revocations: Arc<Revocations>,
    pidfd: AsyncFd<OwnedFd>,
    slowness: u32,
    presence: watch::Sender<Presence>,
    /// See [`Self::dial_ahead`].
    dialled: Mutex<Option<UnixStream>>,
    /// False while the guest starts or reboots, until its agent has had its hello.
    greeted: watch::Sender<bool>,
    /// From the last hello, or zero.
    agent_version: AtomicU32,
    supervision: OnceLock<Supervision>,
    stall: Mutex<Stall>,
    seen: Mutex<Seen>,
    /// Whether its vCPUs are to stand still for lack of memory.
    frozen: watch::Sender<bool>,
}

impl Vmm {
    pub fn watch(pid: u32, place: Place, slowness: u32) -> Result<Arc<Self>> {
        let what = format!("cannot watch the VM's process {pid}");
        let id = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(|| Error::internal(&what))?;
        let pidfd = pidfd_open(id, PidfdFlags::empty()).context(&what)?;
        let vmm = Arc::new(Self {
            pid,
            place,
            meter: Arc::default(),
            activity: Arc::default(),
            checkpoints: Clock::default(),
            was_killed: AtomicBool::new(false),
            watches: Arc::default(),
            line: Line::default(),
            revocations: Arc::default(),
            pidfd: process::watch(pidfd).context(what)?,
            slowness,
            presence: watch::Sender::new(Presence::Here),
            dialled: Mutex::default(),
            greeted: watch::Sender::new(false),
            agent_version: AtomicU32::new(0),
            supervision: OnceLock::new(),
            stall: Mutex::default(),
            seen: Mutex::default(),
            frozen: watch::Sender::new(false),
        });
        tokio::spawn(vmm.clone().announce_end());
        tokio::spawn(vmm.clone().pass_on_freezes(vmm.frozen.subscribe()));
        Ok(vmm)
    }

    async fn announce_end(self: Arc<Self>) {
        // This fails only when the runtime is ending.
        if self.pidfd.readable().await.is_err() {
            return;
        }
        // This fails for a fork or an adopted process, which has another parent to reap it.
        let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        let intent = self.presence.borrow().clone();
        let why = match intent {
            // A suspend counts only if the process says that it finished.
            Presence::Leaving(why) if why != Gone::Suspended => why,
            _ => recorded_end(&self.place),
        };
        if let Some(tab) = self.meter.tab.get() {
            tab.take_in_last(recorded(&self.place).and_then(|end| end.network_bytes));
            tab.close(self.meter.port_bytes());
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
        let mut pidfd = [PollFd::new(&self.pidfd, PollFlags::IN)];
        poll(&mut pidfd, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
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
        self.post::<Status>("/sync", ()).await.map(|status| self.see(&status))
    }

    pub async fn grow_disk(&self, size: Size) -> Result<()> {
        self.request::<IgnoredAny>("PUT", "/disk", &ResizeDisk { size }).await.map(drop)
    }

    /// Makes new requests wait for the VM's turn, until it is suspended or told to [`Self::stay`].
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
        if self.has_ended() || self.meter.tab.get().is_some_and(Tab::is_paused) {
            return Ok(());
        }
        self.post::<IgnoredAny>("/resume", ()).await.map(drop)
    }

    /// If this fails, the VM goes on running.
    pub async fn suspend(&self) -> Result<()> {
        self.prepare_to_sleep();
        let saved = self.post::<IgnoredAny>("/suspend", ()).await;
        saved.inspect_err(|_| self.stay())?;
        if timeout(self.patience(), self.gone()).await.is_err() {
            // The VM is safe in its folder.
            self.end_by_force();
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
                if self.meter.tab.get().is_some() {
                    self.read_counters().await;
                }
                exchange::<IgnoredAny>(&self.place.socket, "POST", "/kill", &()).await?;
                Ok::<_, Error>(self.gone().await)
            };
            if self.seems_stuck()
                || !matches!(timeout(KILL_PATIENCE * self.slowness, obeyed).await, Ok(Ok(_)))
            {
                self.end_by_force();
            }
        }
        self.until_ended().await.unwrap_or_else(crate::log);
    }

    fn end_by_force(&self) {
        // Its runner is in its process group, and may be the one that does not obey.
        if let Some(group) = Pid::from_raw(self.pid.cast_signed()).filter(|_| !self.has_ended()) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        // This fails if it has ended after all.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    async fn until_ended(&self) -> Result<()> {
        timeout(END_PATIENCE, self.gone())
            .await
            .map(drop)
            .map_err(|_| request::stalled_for(END_PATIENCE, self.pid))
    }

    pub fn was_killed(&self) -> bool {
        self.was_killed.load(Ordering::Relaxed)
    }

    pub fn patience(&self) -> Duration {
        PATIENCE * self.slowness
    }
}

fn recorded(place: &Place) -> Option<End> {
    serde_json::from_slice(&fs::read(place.dir.join(EXIT_FILE)).ok()?).ok()
}

/// Why the last process in a folder ended.
pub fn recorded_end(place: &Place) -> Gone {
    match recorded(place).map(|end| end.exit) {
        Some(Exit::PoweredOff) => Gone::Stopped,
        Some(Exit::Suspended) => Gone::Suspended,
        Some(Exit::Killed) => Gone::Killed,
        Some(Exit::Panicked) => Gone::Crashed(place.with_console("its kernel panicked")),
        Some(Exit::Crashed { message }) => Gone::Crashed(place.with_console(&message)),
        None => Gone::Crashed(place.with_console("its process was killed, or the host went down")),
    }
}

/// Whether the last process in a folder had no chance to say why it ended.
pub fn vanished(place: &Place) -> bool {
    !fs::metadata(place.dir.join(EXIT_FILE)).is_ok_and(|file| file.len() > 0)
}

/// Removes what a process that was killed could not.
pub fn remove_sockets(place: &Place) {
    for path in [&place.socket, &vsock_path(&place.socket)] {
        // A stale socket is harmless: the next process replaces it.
        let _ = fs::remove_file(path);
    }
}
