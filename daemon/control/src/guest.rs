//! What the routes that talk to a guest's agent know of its VM.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use ramet_protocol::vmm::vsock_path;
use tokio::sync::watch;

use crate::access::Starter;
use crate::audience::{self, ClientHold};
use crate::database::VmRecord;
use crate::error::Error;
use crate::history::{Recorder, Watches};
use crate::mask::Mask;
use crate::meter::Meter;
use crate::vmm::{Revocations, Vmm};

/// How long after a connection drops the end of its VM's process can still be the reason.
const EXIT_NOTICE: Duration = Duration::from_millis(500);

/// A running VM, from [`Daemon::guest`](crate::Daemon::guest). Holding it delays no verb, and keeps the VM
/// from idling for as long as the request has a client.
#[derive(Clone)]
pub struct Guest {
    pub id: VmId,
    /// The VM's name, or else its id, for messages.
    pub label: String,
    /// The socket that reaches the guest's vsock ports.
    pub vsock: PathBuf,
    /// The VM's environment, and the values of its secrets.
    pub env: BTreeMap<String, String>,
    /// What a command gets unless it says otherwise.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub agent_version: u32,
    /// What to multiply a timeout by on this host.
    pub slowness: u32,
    pub(crate) presence: watch::Receiver<Presence>,
    /// For the text that its agent sends.
    pub(crate) mask: Mask,
    pub(crate) meter: Arc<Meter>,
    pub(crate) watches: Arc<Watches>,
    /// With it, each command is a user's, and goes into the VM's history.
    pub(crate) recorder: Option<Arc<Recorder>>,
    /// With it, each command is ended when that caller is revoked.
    pub(crate) starter: Option<Starter>,
    revocations: Arc<Revocations>,
    hold: Option<Arc<ClientHold>>,
}

/// Why a VM's process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gone {
    Suspended,
    RolledBack,
    Stopped,
    Killed,
    Deleted,
    Crashed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// A verb is ending the process. It is set before any connection drops, and is taken back if
    /// the verb fails.
    Leaving(Gone),
    Gone(Gone),
}

impl Guest {
    pub(crate) fn new(vm: &VmRecord, vmm: &Vmm, slowness: u32) -> Self {
        Self {
            id: vm.id.clone(),
            label: vm.label().to_owned(),
            vsock: vsock_path(&vmm.place.socket),
            env: vm.settings.env.clone(),
            user: vm.settings.user.clone(),
            workdir: vm.settings.workdir.clone(),
            agent_version: vmm.agent_version(),
            slowness,
            presence: vmm.presence(),
            mask: vmm.place.mask.clone(),
            meter: vmm.meter.clone(),
            watches: vmm.watches.clone(),
            recorder: None,
            starter: None,
            revocations: vmm.revocations.clone(),
            hold: Some(audience::hold(&vmm.activity)),
        }
    }

    #[cfg(test)]
    pub(crate) fn for_test(vsock: PathBuf, presence: Presence) -> Self {
        let (sender, presence) = watch::channel(presence);
        std::mem::forget(sender);
        Self {
            id: VmId::from_random([0; 6]),
            label: "a".to_owned(),
            vsock,
            env: BTreeMap::new(),
            user: None,
            workdir: None,
            agent_version: ramet_protocol::agent::VERSION,
            slowness: 1,
            presence,
            mask: Mask::default(),
            meter: Arc::default(),
            watches: Arc::default(),
            recorder: None,
            starter: None,
            revocations: Arc::default(),
            hold: None,
        }
    }

    /// For a door that starts commands. The holder of the API key is no starter.
    pub(crate) fn on_behalf_of(self, starter: Option<Starter>) -> Self {
        if starter.is_some() {
            self.revocations.expect_owners();
        }
        Self { starter, ..self }
    }

    /// For commands that are Ramet's own.
    pub fn unrecorded(self) -> Self {
        Self { recorder: None, ..self }
    }

    /// From now on this does not keep the VM from idling.
    pub fn let_idle(&mut self) {
        self.hold = None;
    }

    /// Waits for the VM's process to end.
    pub async fn gone(&self) -> Gone {
        wait_until_gone(self.presence.clone()).await
    }

    /// After a connection to the agent failed or dropped: why the VM went away, or nothing if it is
    /// still there.
    pub async fn why_dropped(&self) -> Option<Gone> {
        let mut presence = self.presence.clone();
        let noticed = presence.wait_for(|now| *now != Presence::Here);
        tokio::time::timeout(EXIT_NOTICE * self.slowness, noticed).await.ok()?.ok()?;
        match &*presence.wait_for(|now| !matches!(now, Presence::Leaving(_))).await.ok()? {
            Presence::Gone(why) => Some(why.clone()),
            _ => None,
        }
    }

    /// The error for a caller whose VM went away: "build-7 was suspended".
    pub fn gone_error(&self, why: &Gone) -> Error {
        let overdue = self.meter.tab.get().filter(|_| *why == Gone::Suspended).and_then(|tab| tab.overdue());
        let cause = overdue.map(|refusal| format!(": {refusal}")).unwrap_or_default();
        Error::new(Code::VmGone, format!("{} {}{cause}", self.label, self.mask.apply(&why.to_string())))
    }
}

pub(crate) async fn wait_until_gone(mut presence: watch::Receiver<Presence>) -> Gone {
    match presence.wait_for(|now| matches!(now, Presence::Gone(_))).await.as_deref() {
        Ok(Presence::Gone(why)) => why.clone(),
        _ => Gone::Crashed("the daemon lost track of its process".into()),
    }
}

impl fmt::Display for Gone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Suspended => f.write_str("was suspended"),
            Self::RolledBack => f.write_str("was rolled back"),
            Self::Stopped => f.write_str("was stopped"),
            Self::Killed => f.write_str("was killed"),
            Self::Deleted => f.write_str("was deleted"),
            Self::Crashed(message) => write!(f, "crashed: {message}"),
        }
    }
}
