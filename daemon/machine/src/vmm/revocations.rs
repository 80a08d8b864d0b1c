//! Ending the processes that a revoked token or key started in a guest.
//!
//! The agent knows the [`Owner`] of each process, and the database knows which owners are revoked. The two
//! are compared with each hello, which covers a resume, a fork and a rollback, and after each change of
//! access.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use ramet_access::{Access, Enforcer, Owner};
use ramet_base::blocking;
use ramet_protocol::agent::{OWNER_VERSION, Reply, Request, client};
use ramet_protocol::limits::{MAX_SHORT_EXCHANGE_BYTES, REVOCATION_SECONDS};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Vmm;
use super::exchange::Exchange;

pub(super) struct Revocations {
    access: Arc<Access>,
    /// Whether the guest may have a process with an owner. No other guest is asked after a revocation.
    pub has_owners: Arc<AtomicBool>,
    /// The last change of access that has taken effect in the guest.
    enforced: watch::Sender<u64>,
}

impl Revocations {
    pub fn new(access: Arc<Access>) -> Self {
        Self { access, has_owners: Arc::default(), enforced: watch::Sender::default() }
    }

    fn has_owners(&self) -> bool {
        self.has_owners.load(Ordering::SeqCst)
    }
}

impl Enforcer for Vmm {
    fn until_enforced(&self, change: u64) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if !self.revocations.has_owners() {
                return;
            }
            let mut enforced = self.revocations.enforced.subscribe();
            tokio::select! {
                _ = self.gone() => {}
                _ = timeout(self.scale.seconds(REVOCATION_SECONDS), enforced.wait_for(|last| *last >= change)) => {}
            }
        })
    }
}

impl Vmm {
    /// Follows each change of access, and keeps trying a guest that does not answer.
    pub(super) async fn enforce_revocations(&self) {
        let mut changes = self.revocations.access.changes();
        loop {
            let change = *changes.borrow_and_update();
            while self.revocations.has_owners() && !self.try_to_enforce().await {
                sleep(self.scale.seconds(1)).await;
            }
            self.revocations.enforced.send_replace(change);
            // The sender lives as long as `self`.
            let _ = changes.changed().await;
        }
    }

    async fn try_to_enforce(&self) -> bool {
        if (1..OWNER_VERSION).contains(&self.agent_version()) {
            return true;
        }
        let ended = async {
            let mut agent = self.open_exchange(self.scale.seconds(REVOCATION_SECONDS)).await?;
            self.end_revoked(&mut agent).await
        };
        matches!(self.unless_stalled(ended).await, Ok(Ok(())))
    }

    pub(super) async fn end_revoked(&self, agent: &mut Exchange) -> Result<(), client::Error> {
        let mut after = String::new();
        loop {
            // Each page of owners gets the full byte limit.
            agent.reader.limit_total(MAX_SHORT_EXCHANGE_BYTES);
            let Reply::Owners { owners } = agent.ask(&Request::ListOwners { after }).await? else {
                return Err(client::Error::unexpected_reply());
            };
            let Some(last) = owners.last() else { return Ok(()) };
            after = last.clone();
            self.revocations.has_owners.store(true, Ordering::SeqCst);
            // A hostile guest can list thousands, and each costs queries, so they stay off the runtime's threads.
            let access = self.revocations.access.clone();
            let revoked =
                blocking(move || Ok(owners.into_iter().filter(|owner| is_revoked(owner, &access)).collect()));
            let owners: Vec<String> = revoked.await.map_err(io::Error::other)?;
            if !owners.is_empty() {
                agent.ask(&Request::EndOwned { owners }).await?;
            }
        }
    }
}

fn is_revoked(owner: &str, access: &Access) -> bool {
    let Some(owner) = Owner::parse(owner) else { return false };
    owner.is_revoked(access).inspect_err(|error| warn!("{error}")).unwrap_or(false)
}
