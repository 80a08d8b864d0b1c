//! The greeting that gives a guest its identity and the time, after each boot, resume, fork and rollback.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ramet_base::clock::since_epoch;
use ramet_base::error::{Error, Result};
use ramet_base::random;
use ramet_protocol::agent::{Entrypoint, Greeted, Hello, Instance, Reply, Request, client};
use ramet_protocol::api::Code;
use ramet_protocol::limits::GUEST_START_SECONDS;
use ramet_store::{Database, VmRecord};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::Vmm;
use super::exchange::Exchange;
use crate::calls::CallConnection;
use crate::presence::Gone;

/// Keeps a guest that drops every connection from making the daemon spin.
const HELLO_INTERVAL: Duration = Duration::from_millis(100);
/// A hello sets the guest's clock to the time at which it was sent, so the clock can be behind by as
/// long as the hello took. The first is slow on a busy host, as the guest's memory is still cold.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(250);
const MAX_HELLOS: usize = 4;
/// How often a greeting is tried in all, if it fails while the host keeps the guest from running.
const MAX_GREETINGS: usize = 4;

/// What a guest is told of itself.
#[derive(Clone)]
pub struct Greeting {
    vm_id: String,
    host_name: String,
    entrypoint: Option<Entrypoint>,
    instance: Instance,
}

impl Greeting {
    pub fn of(database: &Database, vm: &VmRecord) -> Self {
        let entrypoint = vm.settings.entrypoint.clone().map(|mut entrypoint| {
            entrypoint.exec.env.extend(vm.settings.env.clone());
            match database.secret_values(&vm.settings.secrets) {
                Ok(values) => entrypoint.exec.env.extend(values),
                Err(error) => warn!("the entry point of {} gets no secrets: {error}", vm.label()),
            }
            entrypoint
        });
        let parent = vm.parent_id.as_ref().filter(|_| vm.snapshot_id.is_none());
        let forked_from = parent.map(ToString::to_string);
        let instance = Instance { id: vm.folder.clone(), forked_from, has_booted: false };
        Self { vm_id: vm.id.to_string(), host_name: vm.label().to_owned(), entrypoint, instance }
    }

    /// For a guest that comes from a cached boot.
    pub fn booted_if(mut self, has_booted: bool) -> Self {
        self.instance.has_booted = has_booted;
        self
    }

    async fn send(&self, agent: &mut Exchange) -> Result<Greeted, client::Error> {
        let mut greeted = Greeted::default();
        for _ in 0..MAX_HELLOS {
            let sent = Instant::now();
            let hello = Hello {
                vm_id: self.vm_id.clone(),
                host_name: self.host_name.clone(),
                unix_nanos: since_epoch().as_nanos() as u64,
                entropy: random()?,
                entrypoint: self.entrypoint.clone(),
                instance: self.instance.clone(),
            };
            let Reply::Hello(reply) = agent.ask(&Request::Hello(hello)).await? else {
                return Err(client::Error::unexpected_reply());
            };
            greeted = reply;
            if sent.elapsed() <= MAX_CLOCK_LAG {
                break;
            }
        }
        Ok(greeted)
    }
}

impl Vmm {
    /// Returns once a command can run in the guest. Whatever the result, the guest is then greeted
    /// again after each reboot, for as long as the process lives.
    pub async fn greet(self: &Arc<Self>, greeting: Greeting) -> Result<()> {
        let mut tries = 1..MAX_GREETINGS;
        let outcome = loop {
            match self.noting_holds(self.hello(&greeting)).await {
                (Err(error), Some(hold)) if error.code == Code::GuestFailed && !self.has_ended() => {
                    if tries.next().is_none() {
                        break Err(hold);
                    }
                }
                (outcome, _) => break outcome,
            }
        };
        let (connection, result) = match outcome {
            Ok(connection) => (Some(connection), Ok(())),
            Err(error) => (None, Err(error)),
        };
        self.keep_greeted(greeting, connection);
        result
    }

    /// As [`Self::greet`], and also waits until the VM's folder would survive a power cut.
    pub async fn greet_and_sync(self: &Arc<Self>, greeting: Greeting) -> Result<()> {
        let (greeted, synced) = tokio::join!(self.greet(greeting), self.sync());
        greeted.and(synced)
    }

    /// For a guest that an earlier daemon greeted, and that may have rebooted since. This does not wait.
    pub fn greet_in_background(self: &Arc<Self>, greeting: Greeting) {
        self.keep_greeted(greeting, None);
    }

    /// Waits for the connection that carried the next greeting. The guest's calls wait until it is taken.
    pub async fn accept_calls(&self) -> Option<CallConnection> {
        self.call_receiver.lock().await.recv().await
    }

    /// Greets the guest whenever it has no connection that carried a greeting. A reboot ends one.
    fn keep_greeted(self: &Arc<Self>, greeting: Greeting, mut connection: Option<Exchange>) {
        let vmm = self.clone();
        tokio::spawn(async move {
            let keep = async {
                loop {
                    if connection.is_none() {
                        connection = vmm.hello(&greeting).await.ok();
                    }
                    if let Some(Exchange { reader, writer, .. }) = connection.take() {
                        let (calls, dropped) = CallConnection::watched(reader, writer);
                        // The receiver lives as long as `vmm`.
                        let _ = vmm.call_sender.send(calls).await;
                        let _ = dropped.await;
                    }
                    vmm.greeted.send_replace(false);
                    sleep(HELLO_INTERVAL).await;
                }
            };
            tokio::select! {
                _ = vmm.gone() => {}
                () = keep => {}
                () = vmm.enforce_revocations() => {}
            }
        });
    }

    pub fn agent_version(&self) -> u32 {
        self.agent_version.load(Ordering::Relaxed)
    }

    /// Returns once the guest has been greeted, which during a reboot takes a while.
    pub async fn until_greeted(&self) -> Result<()> {
        let mut greeted = self.greeted.subscribe();
        let limit = self.scale.seconds(GUEST_START_SECONDS);
        tokio::select! {
            biased;
            why = self.gone() => Err(Error::new(Code::VmGone, format!("it {why}"))),
            _ = greeted.wait_for(|greeted| *greeted) => Ok(()),
            () = sleep(limit) => Err(self.silent(limit)),
        }
    }

    async fn hello(&self, greeting: &Greeting) -> Result<Exchange> {
        let outcome = self.unless_stalled(async {
            let mut agent = self.open_exchange(self.scale.seconds(GUEST_START_SECONDS)).await?;
            let greeted = greeting.send(&mut agent).await?;
            // The guest may have slept through a revocation, or be a copy from before one.
            if greeted.has_owners {
                self.end_revoked(&mut agent).await?;
            }
            Ok((greeted.version, agent))
        });
        let error = match outcome.await? {
            Ok((version, connection)) => {
                self.agent_version.store(version, Ordering::Relaxed);
                self.greeted.send_replace(true);
                return Ok(connection);
            }
            Err(client::Error::Refused(failure)) => return Err(Error::new(Code::GuestFailed, failure)),
            Err(error) => error,
        };
        Err(match timeout(self.scale.of(HELLO_INTERVAL), self.gone()).await {
            Ok(Gone::Stopped) => {
                Error::new(Code::GuestFailed, self.paths.with_console("the guest powered off"))
            }
            Ok(why) => Error::new(Code::GuestFailed, format!("it {why}")),
            Err(_) => Error::new(Code::GuestFailed, self.paths.with_console(&error.to_string())),
        })
    }

    pub(super) fn silent(&self, limit: Duration) -> Error {
        let message = format!("its agent has not answered for {} seconds", limit.as_secs());
        Error::new(Code::GuestFailed, self.paths.with_console(&message))
    }
}
