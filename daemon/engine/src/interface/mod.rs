//! Everything that can be asked of the engine. Each file has the methods on one subject.
//!
//! A method here only admits its request and hands it to a verb. It takes and returns plain data, the API's types
//! or the store's records, and names a VM or a snapshot by its id or its name.
//!
//! One that calls a verb returns a [`Pending`], and is no `async fn`. The compiler would check and compile the
//! whole verb again in each crate that called an `async fn`.

mod buckets;
mod events;
mod guests;
mod images;
mod snapshots;
mod system;
#[cfg(feature = "testing")]
mod testing;
mod vms;

use std::sync::{Arc, Mutex};

use ramet_access::Access;
use ramet_base::config::Config;
use ramet_base::error::Result;
use ramet_base::home::Home;
use ramet_base::host::Host;
use ramet_base::outbound::Outbound;
use ramet_budgets::Budgets;
use ramet_images::fetcher::Fetcher;
use ramet_images::repos::Repositories;
use ramet_images::{HostSettingsCache, Images};
use ramet_journal::Journal;
use ramet_journal::history::LostCommands;
use ramet_journal::webhooks::Webhooks;
use ramet_machine::{Hypervisor, Machines};
use ramet_protocol::limits::MAX_SAVES_AT_ONCE;
use ramet_store::Database;
use ramet_transfer::bucket::{Buckets, ReplicaQueue};
use tokio::sync::{Notify, Semaphore};

use crate::policy;
use crate::state::admission::Admission;
use crate::state::gate::{Gate, Priority};
use crate::state::locks::Locks;
use crate::state::ports::Ports;
use crate::state::{Core, Hooks, Pending};
use crate::verbs::reach;

pub use system::EngineStatus;

/// A handle on the engine of one data directory. Clones share it.
///
/// A method that changes something runs in a task of its own, so it finishes even if its future is dropped, and a
/// shutdown waits for it. It is recorded as the work of the present [`ramet_base::actor::Actor`].
#[derive(Clone)]
pub struct Engine {
    core: Arc<Core>,
    /// Set on the handle that [`Self::batch`] lends, whose work has been admitted as a whole.
    is_admitted: bool,
}

/// What an engine stands on.
pub struct Services {
    /// The caller holds its lock, and has made its layout.
    pub home: Home,
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub database: Arc<Database>,
    pub access: Arc<Access>,
    pub hypervisor: Arc<dyn Hypervisor>,
}

impl Engine {
    /// It does nothing by itself until [`Self::recover`] and [`Self::start`] are called.
    pub fn new(Services { home, config, host, database, access, hypervisor }: Services) -> Self {
        let gate = Gate::default();
        let closing = gate.closing.clone();
        let outbound = Arc::new(Outbound::new(&host));
        let replicas = ReplicaQueue::new(database.clone(), config.clone());
        let journal =
            Arc::new(Journal::new(database.clone(), vec![Arc::new(LostCommands), replicas.clone()]));
        let fetcher = Fetcher::new(host.clone(), home.clone(), closing.clone());
        let core = Core {
            webhooks: Webhooks::new(journal.clone(), outbound.clone()),
            images: Images::new(
                home.clone(),
                database.clone(),
                config.clone(),
                fetcher.clone(),
                closing.clone(),
            ),
            repositories: Repositories::new(
                database.clone(),
                config.clone(),
                fetcher.clone(),
                closing.clone(),
            ),
            host_settings: HostSettingsCache::new(config.clone(), fetcher),
            machines: Machines::new(hypervisor, access, &host, &config),
            budgets: Budgets::new(database.clone(), journal.clone(), config.rates),
            buckets: Buckets::new(
                home.clone(),
                host.clone(),
                replicas,
                journal.clone(),
                outbound,
                closing.clone(),
            ),
            gate,
            locks: Locks::new(closing),
            processes: Mutex::default(),
            admission: Admission::default(),
            ports: Ports::default(),
            saves: Semaphore::new(MAX_SAVES_AT_ONCE),
            stored_more: Notify::new(),
            vm_ended: Notify::new(),
            hooks: Hooks {
                supervise: policy::supervise,
                connect: |core, vm, port| Box::pin(reach::connect(core, vm, port)),
            },
            home,
            host,
            config,
            database,
            journal,
        };
        Self { core: Arc::new(core), is_admitted: false }
    }

    /// Runs several calls as one verb: all finish even if the future is dropped, and no shutdown comes between
    /// them. They must be made on the handle that `work` is given.
    pub fn batch<T, F>(&self, work: impl FnOnce(Self) -> F) -> Pending<'_, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.run(|core| work(Self { core, is_admitted: true }))
    }

    fn run<T, F>(&self, verb: impl FnOnce(Arc<Core>) -> F) -> Pending<'_, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.run_as(Priority::Normal, Box::pin(verb(self.core.clone())))
    }

    fn run_as<T: Send + 'static>(&self, priority: Priority, verb: Pending<'static, T>) -> Pending<'_, T> {
        if self.is_admitted { verb } else { self.core.spawn_as(priority, verb) }
    }

    #[cfg(test)]
    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.core
    }
}
