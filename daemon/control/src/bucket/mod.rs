//! Snapshots and VMs in a bucket: push and pull, replication, and the leases by which a VM moves.

mod connect;
pub mod contents;
pub mod lease;
pub mod replicate;
pub mod snapshots;
mod state;
pub mod take_over;
#[cfg(test)]
mod tests;
pub mod vms;
pub mod watch;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_bucket::{Bucket, Counters};
use ramet_protocol::api::Code;
use ramet_protocol::limits::LEASE_SECONDS;
use tokio::sync::{Notify, OnceCell};

use crate::Daemon;
use crate::error::{Error, Result};

/// What the daemon keeps in memory of its bucket.
#[derive(Default)]
pub struct Buckets {
    own: OnceCell<Bucket>,
    counters: Arc<Counters>,
    /// Of the last look at its own bucket.
    health: Mutex<Option<Result<()>>>,
    /// Told when the queue of replication has grown.
    queued: Notify,
    /// Told when the bucket and the leases are worth a look before their time.
    doubted: Notify,
    /// Told when the bucket answers again.
    recovered: Notify,
    /// Of replication.
    failures: crate::metrics::Counter,
}

/// Call it once recovery has begun.
pub fn start(daemon: &Arc<Daemon>) {
    watch::add_metrics(daemon);
    if daemon.config.bucket.url.is_some() {
        tokio::spawn(watch::keep_watch(daemon.clone()));
        tokio::spawn(replicate::work(daemon.clone()));
    }
}

impl From<ramet_bucket::Error> for Error {
    fn from(error: ramet_bucket::Error) -> Self {
        use ramet_bucket::Error::*;
        match error {
            Unavailable(why) => Self::new(Code::BucketFailed, why),
            Damaged(why) => Self::new(Code::Damaged, why),
            Misused(why) => Self::bad_request(why),
            Local(error) => error.into(),
            Receiver(error) => error.downcast().map_or_else(Self::internal, |ours| *ours),
        }
    }
}

/// For a few small requests that somebody is waiting for.
async fn promptly<T>(daemon: &Daemon, work: impl Future<Output = Result<T>>) -> Result<T> {
    let patience = Duration::from_secs(LEASE_SECONDS) * if daemon.emulated { 3 } else { 1 };
    tokio::time::timeout(patience, work).await.unwrap_or_else(|_| Err(silence(patience)))
}

fn silence(patience: Duration) -> Error {
    Error::new(Code::BucketFailed, format!("the bucket gave no answer in {patience:?}"))
}

/// For a transfer, which may take longer than a shutdown should.
async fn unless_closing<T>(daemon: &Daemon, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut closing = daemon.closing.subscribe();
    tokio::select! {
        done = work => done,
        _ = closing.wait_for(|closing| *closing) => Err(Error::new(Code::ShuttingDown, "the daemon is shutting down")),
    }
}
