//! Ending the processes that a revoked token or key started in a guest.
//!
//! The agent knows the [`Owner`] of each process, and the database knows which owners are revoked. The two
//! are compared with each hello, which covers a resume, a fork and a rollback, and after each change of
//! access.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ramet_protocol::agent::client::{self, Client};
use ramet_protocol::agent::{OWNER_VERSION, Rationed, Request};
use ramet_protocol::limits::REVOCATION_SECONDS;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Vmm;
use crate::access::Owner;
use crate::{Daemon, log};

#[derive(Default)]
pub struct Revocations {
    /// Whether the guest may have a process with an owner. No other guest is asked after a revocation.
    has_owners: AtomicBool,
    /// The last change of access that has taken effect in the guest.
    enforced: watch::Sender<u64>,
}

impl Revocations {
    /// Call it before giving the guest a command that has an owner.
    pub fn expect_owners(&self) {
        self.has_owners.store(true, Ordering::SeqCst);
    }
}

impl Vmm {
    /// Returns once this change of access has taken effect in the guest, or the guest has had its time.
    pub async fn until_enforced(&self, change: u64) {
        if !self.revocations.has_owners.load(Ordering::SeqCst) {
            return;
        }
        let mut enforced = self.revocations.enforced.subscribe();
        tokio::select! {
            _ = self.gone() => {}
            _ = timeout(self.seconds(REVOCATION_SECONDS), enforced.wait_for(|last| *last >= change)) => {}
        }
    }

    /// Follows each change of access, and keeps trying a guest that does not answer.
    pub(super) async fn enforce_revocations(self: &Arc<Self>, daemon: Arc<Daemon>) {
        let mut changes = daemon.access_changes();
        loop {
            let change = *changes.borrow_and_update();
            while self.revocations.has_owners.load(Ordering::SeqCst) && !self.try_to_enforce(&daemon).await {
                sleep(self.seconds(1)).await;
            }
            self.revocations.enforced.send_replace(change);
            // The sender lives as long as `daemon`.
            let _ = changes.changed().await;
        }
    }

    async fn try_to_enforce(self: &Arc<Self>, daemon: &Arc<Daemon>) -> bool {
        if (1..OWNER_VERSION).contains(&self.agent_version()) {
            return true;
        }
        let vmm = self.clone();
        let daemon = daemon.clone();
        let ended = self.with_agent(self.seconds(REVOCATION_SECONDS), move |mut agent| {
            vmm.end_revoked(&daemon, &mut agent)
        });
        matches!(ended.await, Ok(Ok(())))
    }

    pub(super) fn end_revoked(
        &self,
        daemon: &Daemon,
        agent: &mut Client<Rationed>,
    ) -> Result<(), client::Error> {
        let mut after = String::new();
        loop {
            agent.stream_mut().renew_bytes();
            let mut owners = agent.owners(after)?;
            let Some(last) = owners.last() else { return Ok(()) };
            after = last.clone();
            self.revocations.expect_owners();
            owners.retain(|name| {
                let Some(owner) = Owner::parse(name) else { return false };
                owner.is_revoked(daemon).map_err(log).unwrap_or(false)
            });
            if !owners.is_empty() {
                agent.request(&Request::EndOwned { owners })?;
            }
        }
    }
}
