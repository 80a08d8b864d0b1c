//! A VM's process, with what the engine keeps beside it for as long as it runs.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use ramet_base::locked;
use ramet_budgets::ProcessUsage;
use ramet_machine::Vmm;
use ramet_protocol::api::Traffic;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::calls::CallState;

/// A VM's process. It dereferences to its [`Vmm`].
pub struct RunningVm {
    vmm: Arc<Vmm>,
    pub checkpoints: CheckpointClock,
    pub watches: Watches,
    pub calls: CallState,
    /// Set if the VM has a budget.
    pub usage: OnceLock<Arc<ProcessUsage>>,
}

impl RunningVm {
    pub fn new(vmm: Arc<Vmm>) -> Arc<Self> {
        Arc::new(Self {
            vmm,
            checkpoints: CheckpointClock::default(),
            watches: Watches::default(),
            calls: CallState::default(),
            usage: OnceLock::new(),
        })
    }

    pub fn vmm(&self) -> Arc<Vmm> {
        self.vmm.clone()
    }
}

impl Deref for RunningVm {
    type Target = Arc<Vmm>;

    fn deref(&self) -> &Arc<Vmm> {
        &self.vmm
    }
}

/// What a VM's process, if it has one, adds to the traffic in its record.
pub fn traffic_of(process: Option<&RunningVm>) -> Traffic {
    process.map(|process| process.meter.traffic()).unwrap_or_default()
}

/// When one process last took a checkpoint.
pub struct CheckpointClock {
    /// When the last try at a checkpoint ended, or else when the process began.
    pub tried: Mutex<Instant>,
    /// The last checkpoint has all that happened before this.
    pub covered: Mutex<Option<Instant>>,
    pub rules_changed: Notify,
}

impl Default for CheckpointClock {
    fn default() -> Self {
        Self { tried: Mutex::new(Instant::now()), covered: Mutex::default(), rules_changed: Notify::new() }
    }
}

impl CheckpointClock {
    /// Records the end of a try. `begun` is when it began, or `None` if it failed.
    pub fn note(&self, begun: Option<Instant>) {
        *locked(&self.tried) = Instant::now();
        let mut covered = locked(&self.covered);
        *covered = begun.or(*covered);
    }
}

/// The commands of one process whose exit a client's connection will see.
#[derive(Default)]
pub struct Watches {
    /// An id is here once for each connection.
    pub ids: Mutex<Vec<String>>,
    /// Notified when a connection has ended before its command.
    pub dropped: Notify,
}

impl Watches {
    pub fn has(&self, id: &str) -> bool {
        locked(&self.ids).iter().any(|watched| watched == id)
    }
}
