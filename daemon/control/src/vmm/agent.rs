//! The daemon's own words with a guest's agent: the hello after each start, its wishes, the flush before a
//! suspend, and the shutdown.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ramet_protocol::agent::client::{self, Client};
use ramet_protocol::agent::{
    CALLS_VERSION, CONNECT_VERSION, Entrypoint, FULL_VERSION, Greeted, Instance, Rationed, Reply, Request,
    Wishes,
};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{
    GUEST_FLUSH_SECONDS, GUEST_START_SECONDS, GUEST_STOP_SECONDS, MAX_WRITING_FACTOR,
};
use ramet_protocol::vmm::vsock_path;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::Vmm;
use super::request::stalled_for;
use crate::agent::link::check_flushed;
use crate::database::VmRecord;
use crate::error::{Error, Result};
use crate::guest::{Gone, Presence};
use crate::{Daemon, blocking, calls, locked, log, secrets};

/// Keeps a guest that drops every connection from making the daemon spin.
const HELLO_INTERVAL: Duration = Duration::from_millis(100);
/// A hello sets the guest's clock to the time at which it was sent, so the clock can be behind by as
/// long as the hello took. The first is slow on a busy host, as the guest's memory is still cold.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(250);
const MAX_HELLOS: usize = 4;
/// A guest that the host has held up gets its time to start again, up to this often.
const MAX_GREETINGS: usize = 4;
/// How long a guest that hangs can put off its suspend.
const WISHES_SECONDS: u64 = 1;
/// How long a guest has to say that it has begun a flush.
const FLUSH_START_SECONDS: u64 = 2;

#[derive(Clone)]
pub struct Identity {
    daemon: Arc<Daemon>,
    vm_id: String,
    host_name: String,
    entrypoint: Option<Entrypoint>,
    instance: Instance,
}

impl Identity {
    pub fn of(daemon: &Arc<Daemon>, vm: &VmRecord) -> Self {
        let entrypoint = vm.settings.entrypoint.clone().map(|mut entrypoint| {
            entrypoint.exec.env.extend(vm.settings.env.clone());
            match secrets::values(daemon, &vm.settings.secrets) {
                Ok(values) => entrypoint.exec.env.extend(values),
                Err(error) => log(format_args!("the entry point of {} gets no secrets: {error}", vm.label())),
            }
            entrypoint
        });
        let parent = vm.parent_id.as_ref().filter(|_| vm.snapshot_id.is_none());
        let forked_from = parent.map(ToString::to_string);
        let instance = Instance { id: vm.folder.clone(), forked_from, has_booted: false };
        Self {
            daemon: daemon.clone(),
            vm_id: vm.id.to_string(),
            host_name: vm.label().to_owned(),
            entrypoint,
            instance,
        }
    }

    /// For a guest that comes from a cached boot.
    pub fn booted_if(mut self, has_booted: bool) -> Self {
        self.instance.has_booted = has_booted;
        self
    }
}

impl Vmm {
    /// For a process that is about to restore a guest, which then accepts the greeting's connection as it wakes.
    /// Nobody else has connected yet, so this cannot block.
    pub fn dial_ahead(&self) {
        *locked(&self.dialled) = client::dial(&vsock_path(&self.place.socket)).ok();
    }

    /// Returns once a command can run in the guest. Whatever the result, the guest is then greeted
    /// again after each reboot, for as long as the process lives.
    pub async fn greet(self: &Arc<Self>, identity: Identity) -> Result<()> {
        let mut tries = 1..MAX_GREETINGS;
        let said = loop {
            match self.noting_holds(self.hello(&identity)).await {
                (Err(error), Some(hold)) if error.code == Code::GuestFailed && !self.has_ended() => {
                    if tries.next().is_none() {
                        break Err(hold);
                    }
                }
                (said, _) => break said,
            }
        };
        let (connection, result) = match said {
            Ok(connection) => (Some(connection), Ok(())),
            Err(error) => (None, Err(error)),
        };
        self.keep_greeted(identity, connection);
        result
    }

    /// As [`Self::greet`], and also waits until the VM's folder would survive a power cut.
    pub async fn greet_and_sync(self: &Arc<Self>, identity: Identity) -> Result<()> {
        let (greeted, synced) = tokio::join!(self.greet(identity), self.sync());
        greeted.and(synced)
    }

    /// Greets the guest whenever it has no connection that carried a hello. A reboot ends one.
    pub fn keep_greeted(self: &Arc<Self>, identity: Identity, mut connection: Option<UnixStream>) {
        let (vmm, watched) = (self.clone(), self.clone());
        let daemon = identity.daemon.clone();
        let keep = async move {
            loop {
                if connection.is_none() {
                    connection = vmm.hello(&identity).await.ok();
                }
                if let Some(connection) = connection.take() {
                    vmm.attend(connection).await;
                }
                vmm.greeted.send_replace(false);
                sleep(HELLO_INTERVAL).await;
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = watched.gone() => {}
                () = keep => {}
                () = watched.enforce_revocations(daemon) => {}
            }
        });
    }

    /// Returns when the connection has ended.
    async fn attend(self: &Arc<Self>, connection: UnixStream) {
        match connection.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(connection)) {
            Ok(connection) if self.agent_version() >= CALLS_VERSION => calls::attend(self, connection).await,
            // An older agent sends nothing unasked, so the first thing to happen is the end.
            Ok(mut connection) => _ = connection.read_u8().await,
            Err(_) => {}
        }
    }

    pub fn agent_lacks_ports(&self) -> bool {
        (1..CONNECT_VERSION).contains(&self.agent_version())
    }

    pub fn agent_version(&self) -> u32 {
        self.agent_version.load(Ordering::Relaxed)
    }

    /// Nothing if the guest is too old to have any, or does not say in time.
    pub async fn wishes(self: &Arc<Self>) -> Option<Wishes> {
        if (1..FULL_VERSION).contains(&self.agent_version()) {
            return None;
        }
        let limit = self.seconds(WISHES_SECONDS);
        match timeout(limit, self.with_agent(limit, |mut agent| agent.request(&Request::Wishes))).await {
            Ok(Ok(Ok(Reply::Wishes(wishes)))) => Some(wishes),
            _ => None,
        }
    }

    /// Has the guest write its dirty pages to its disk, so that the disk is complete without the memory.
    /// A guest that fails to, or takes too long, is only logged: nothing may keep a VM from being suspended.
    /// In a hurry, one that is still writing gets no more time.
    pub async fn flush_guest(self: &Arc<Self>, is_in_a_hurry: bool) {
        let to_start = self.seconds(FLUSH_START_SECONDS);
        let to_finish = self.seconds(GUEST_FLUSH_SECONDS);
        let flush = async {
            timeout(to_start, self.until_greeted()).await.map_err(|_| self.silent(to_start))??;
            let request = Request::flush_for(self.agent_version());
            let flushed = self.with_agent(to_start, move |mut agent| {
                agent.request(&request)?;
                agent.stream_mut().add_time(to_finish * MAX_WRITING_FACTOR);
                agent.next_reply()
            });
            check_flushed(&flushed.await?.map_err(|error| Error::new(Code::GuestFailed, error))?)
        };
        let flushed = tokio::select! {
            biased;
            hold = self.until_held_up() => Err(hold),
            flushed = flush => flushed,
            () = sleep(to_finish), if is_in_a_hurry => Err(self.silent(to_finish)),
            () = self.until_time_is_up(to_finish) => Err(self.silent(to_finish)),
        };
        if let Err(error) = flushed {
            let folder = self.place.dir.display();
            log(format_args!(
                "the guest in {folder} has not flushed its disk, so its last writes are only in its memory: {error}"
            ));
        }
    }

    /// Waits out a reboot.
    pub async fn until_greeted(&self) -> Result<()> {
        let mut greeted = self.greeted.subscribe();
        let limit = self.seconds(GUEST_START_SECONDS);
        tokio::select! {
            biased;
            why = self.gone() => Err(Error::new(Code::VmGone, format!("it {why}"))),
            _ = greeted.wait_for(|greeted| *greeted) => Ok(()),
            () = sleep(limit) => Err(self.silent(limit)),
        }
    }

    async fn hello(self: &Arc<Self>, identity: &Identity) -> Result<UnixStream> {
        let limit = self.seconds(GUEST_START_SECONDS);
        let Identity { daemon, vm_id, host_name, entrypoint, instance } = identity.clone();
        let vmm = self.clone();
        let said = self.with_agent(limit, move |mut agent| {
            let mut greeted = Greeted::default();
            for _ in 0..MAX_HELLOS {
                let sent = Instant::now();
                greeted = agent.greet(&vm_id, &host_name, entrypoint.clone(), instance.clone())?;
                if sent.elapsed() <= MAX_CLOCK_LAG {
                    break;
                }
            }
            // The guest may have slept through a revocation, or be a copy from before one.
            if greeted.has_owners {
                vmm.end_revoked(&daemon, &mut agent)?;
            }
            Ok((greeted.version, agent.stream().get_ref().try_clone()?))
        });
        let error = match said.await? {
            Ok((version, connection)) => {
                self.agent_version.store(version, Ordering::Relaxed);
                self.greeted.send_replace(true);
                return Ok(connection);
            }
            Err(client::Error::Refused(failure)) => return Err(Error::new(Code::GuestFailed, failure)),
            Err(error) => error,
        };
        Err(match timeout(HELLO_INTERVAL * self.slowness, self.gone()).await {
            Ok(Gone::Stopped) => {
                Error::new(Code::GuestFailed, self.place.with_console("the guest powered off"))
            }
            Ok(why) => Error::new(Code::GuestFailed, format!("it {why}")),
            Err(_) => Error::new(Code::GuestFailed, self.place.with_console(&error.to_string())),
        })
    }

    /// Returns once the process has ended: true if the guest shut down, false if its power was cut. If it
    /// is the host that keeps the guest from shutting down, this fails, and cuts no power.
    pub async fn shut_down(self: &Arc<Self>) -> Result<bool> {
        self.intend(Presence::Leaving(Gone::Stopped));
        let limit = self.seconds(GUEST_STOP_SECONDS);
        let asked = self.with_agent(limit, |mut agent| agent.shutdown());
        // The guest may power off before its reply arrives, so only the end of the process counts.
        let ended = async {
            tokio::select! {
                biased;
                _ = async { tokio::join!(asked, self.gone()) } => true,
                () = self.until_time_is_up(limit) => false,
            }
        };
        let (ended, hold) = self.noting_holds(self.unless_stalled(ended)).await;
        let in_time = ended.inspect_err(|_| self.stay())?;
        let obstacle = self.seems_stuck().then(|| stalled_for(limit, self.pid)).or(hold);
        if let Some(obstacle) = obstacle.filter(|_| !in_time) {
            self.stay();
            return Err(obstacle);
        }
        self.kill(Gone::Killed).await;
        Ok(in_time)
    }

    /// The guest has `limit` to accept the connection, and as long again for all that `talk` asks.
    pub(super) async fn with_agent<T: Send + 'static>(
        self: &Arc<Self>,
        limit: Duration,
        talk: impl FnOnce(Client<Rationed>) -> Result<T, client::Error> + Send + 'static,
    ) -> Result<Result<T, client::Error>> {
        let vmm = self.clone();
        let vsock = vsock_path(&self.place.socket);
        // The thread outlasts a wait that is given up, and must then say nothing to the guest.
        let waiter = Arc::new(());
        let waiting = Arc::downgrade(&waiter);
        let exchange = move || {
            let is_wanted = || waiting.strong_count() > 0 && !vmm.has_ended();
            let (began, dialled) = (Instant::now(), locked(&vmm.dialled).take());
            let dialled = dialled.and_then(|stream| client::await_answer(stream, limit).ok());
            let left = limit.saturating_sub(began.elapsed()).max(HELLO_INTERVAL);
            let agent = dialled.map_or_else(|| Client::connect_while(&vsock, left, is_wanted), Ok)?;
            let stream = agent.stream().try_clone()?;
            if !is_wanted() {
                return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
            }
            talk(Client::new(Rationed::new(stream, limit)))
        };
        self.unless_stalled(blocking(move || Ok(exchange()))).await?
    }

    fn silent(&self, limit: Duration) -> Error {
        let message = format!("its agent has not answered for {} seconds", limit.as_secs());
        Error::new(Code::GuestFailed, self.place.with_console(&message))
    }

    pub(super) fn seconds(&self, seconds: u64) -> Duration {
        Duration::from_secs(seconds) * self.slowness
    }
}
