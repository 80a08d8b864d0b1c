//! What the daemon keeps in memory of its bucket.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::config::Config;
use ramet_base::error::{Error, Result};
use ramet_base::home::Home;
use ramet_base::host::Host;
use ramet_base::locked;
use ramet_base::locks::LockTable;
use ramet_base::outbound::Outbound;
use ramet_base::shutdown::Closing;
use ramet_bucket::{Bucket, Counters};
use ramet_journal::Journal;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::LEASE_SECONDS;
use ramet_store::Database;
use tokio::sync::{Notify, OnceCell};
use tracing::warn;

use super::queue::ReplicaQueue;

pub struct Buckets {
    pub queue: Arc<ReplicaQueue>,
    /// Notified when the bucket and the leases should be checked early.
    pub doubted: Notify,
    /// Notified when the bucket answers again.
    pub recovered: Notify,
    /// Counts the tries of replication that failed.
    pub failures: ramet_journal::metrics::Counter,
    pub(super) own: OnceCell<Bucket>,
    pub(super) counters: Arc<Counters>,
    /// From the last check of its own bucket.
    pub(super) health: Mutex<Option<Result<()>>>,
    /// Held while a VM's lease is written.
    pub(super) leases: LockTable<VmId>,
    pub(super) home: Home,
    pub(super) host: Arc<Host>,
    pub(super) config: Arc<Config>,
    pub(super) database: Arc<Database>,
    pub(super) journal: Arc<Journal>,
    pub(super) outbound: Arc<Outbound>,
    pub(super) closing: Closing,
}

impl Buckets {
    pub fn new(
        home: Home,
        host: Arc<Host>,
        queue: Arc<ReplicaQueue>,
        journal: Arc<Journal>,
        outbound: Arc<Outbound>,
        closing: Closing,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: queue.config.clone(),
            database: queue.database.clone(),
            queue,
            doubted: Notify::new(),
            recovered: Notify::new(),
            failures: Default::default(),
            own: OnceCell::new(),
            counters: Arc::default(),
            health: Mutex::default(),
            leases: LockTable::default(),
            home,
            host,
            journal,
            outbound,
            closing,
        })
    }

    /// Bounds a few small requests that somebody is waiting for.
    pub async fn promptly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.host.network_time_scale().seconds(LEASE_SECONDS);
        tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(no_answer(limit)))
    }

    pub fn is_failing(&self) -> bool {
        matches!(*locked(&self.health), Some(Err(_)))
    }

    /// Marks the bucket as failing, and asks for a check at once.
    pub(crate) fn doubt(&self, why: Error) {
        *locked(&self.health) = Some(Err(why));
        self.doubted.notify_one();
    }

    pub fn report(&self, health: Result<()>) {
        let was_failing = matches!(locked(&self.health).replace(health.clone()), Some(Err(_)));
        match health {
            Err(error) if !was_failing => warn!("cannot use the bucket: {error}"),
            Ok(()) if was_failing => {
                warn!("the bucket answers again");
                self.database.hasten_replicas().unwrap_or_else(|error| warn!("{error}"));
                self.recovered.notify_one();
            }
            _ => {}
        }
    }
}

pub(super) fn no_answer(limit: Duration) -> Error {
    Error::new(Code::BucketFailed, format!("the bucket gave no answer in {limit:?}"))
}
