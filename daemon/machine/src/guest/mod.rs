//! A running guest, and the typed calls of its agent.
//!
//! Only this module's children see the agent's requests and replies. `commands` starts and finds processes, `files`
//! reads and changes files, and `tunnel` connects to servers.

mod commands;
mod files;
mod link;
mod observer;
mod once;
mod output;
mod paths;
mod process;
pub mod ready;
pub mod session;
mod tail;
mod tunnel;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ramet_access::Starter;
use ramet_base::error::{Error, Result};
use ramet_base::host::TimeScale;
use ramet_base::mask::Mask;
use ramet_protocol::api::{Code, VmId};
use ramet_store::VmRecord;
use tokio::sync::watch;

use crate::audience::ClientHold;
use crate::connector::Connector;
use crate::meter::Meter;
use crate::presence::{Gone, Presence, gone_soon, wait_until_gone};

pub use commands::Feeder;
pub use files::{Download, FileWatch, Found, NewFile, Unpacking};
pub(crate) use link::check_flushed;
pub use link::{InputStream, short, unexpected_reply, within};
pub use observer::{CommandObserver, CommandWatch, PendingCommand};
pub use once::CommandSequence;
pub use output::CollectedOutput;
pub use process::{Chunk, Ending, OutputStream, Process};
pub use tail::OutputTail;
pub use tunnel::{GuestListener, Tunnel};

/// How long a guest has for what it should do at once. It may be rebooting, or short of memory.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// After a connection drops, how long to wait for the VM's process to end before ruling that out as the
/// cause.
const EXIT_NOTICE: Duration = Duration::from_millis(500);

/// A handle on a running guest. It holds no lock, so it delays no verb on its VM. Each call opens a
/// connection of its own.
#[derive(Clone)]
pub struct Guest {
    pub id: VmId,
    /// The VM's name, or else its id, for messages.
    pub label: String,
    /// Which copy of the VM this is. It outlasts a suspend, and not a rollback.
    pub instance: String,
    /// The VM's environment, and perhaps the values of its secrets.
    pub env: BTreeMap<String, String>,
    /// What a command gets unless it says otherwise.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Hides the VM's secrets in the text that the agent sends.
    pub mask: Mask,
    pub scale: TimeScale,
    connector: Arc<dyn Connector>,
    agent_version: u32,
    presence: watch::Receiver<Presence>,
    /// If set, each command counts as a user's, and goes into the VM's history.
    observer: Option<Arc<dyn CommandObserver>>,
    /// If set, each command is ended when this caller's access is revoked.
    starter: Option<Starter>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) has_owners: Arc<AtomicBool>,
    pub(crate) hold: Option<Arc<ClientHold>>,
}

impl Guest {
    /// The guest of `vm`, wherever `connector` leads. `presence` says when its process ends.
    pub fn over(
        connector: Arc<dyn Connector>,
        vm: &VmRecord,
        agent_version: u32,
        presence: watch::Receiver<Presence>,
        scale: TimeScale,
    ) -> Self {
        Self {
            id: vm.id.clone(),
            label: vm.label().to_owned(),
            instance: vm.folder.clone(),
            env: vm.settings.env.clone(),
            user: vm.settings.user.clone(),
            workdir: vm.settings.workdir.clone(),
            mask: Mask::default(),
            scale,
            connector,
            agent_version,
            presence,
            observer: None,
            starter: None,
            meter: Arc::default(),
            has_owners: Arc::default(),
            hold: None,
        }
    }

    /// Makes `starter` the owner of its commands. The holder of the API key cannot be revoked, and passes
    /// `None`.
    pub fn on_behalf_of(self, starter: Option<Starter>) -> Self {
        if starter.is_some() {
            self.has_owners.store(true, Ordering::SeqCst);
        }
        Self { starter, ..self }
    }

    pub fn observed_by(self, observer: Arc<dyn CommandObserver>) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// For commands that are Ramet's own, and stay out of the VM's history and budget.
    pub fn unrecorded(self) -> Self {
        Self { observer: None, ..self }
    }

    /// Whether its commands count against a budget.
    pub fn has_budget(&self) -> bool {
        self.meter.budget.get().is_some()
    }

    /// Bounds the wait for something that a healthy guest does at once.
    pub async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.scale.of(ANSWER_TIMEOUT), step).await
    }

    /// The longest that a healthy guest takes to report the end of a command with this timeout.
    pub fn time_for_command(&self, timeout_ms: Option<u64>) -> Duration {
        timeout_ms.map_or(Duration::MAX, Duration::from_millis).saturating_add(self.scale.of(ANSWER_TIMEOUT))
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
        gone_soon(self.presence.clone(), self.scale.of(EXIT_NOTICE)).await
    }

    /// The error for a caller whose VM went away: "build-7 was suspended".
    pub fn gone_error(&self, why: &Gone) -> Error {
        let overdue = self.meter.check_budget().err().filter(|_| *why == Gone::Suspended);
        let cause = overdue.map(|refusal| format!(": {refusal}")).unwrap_or_default();
        Error::new(Code::VmGone, format!("{} {}{cause}", self.label, self.mask.apply(&why.to_string())))
    }
}
