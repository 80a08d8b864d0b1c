//! Keeping a prune and a push apart. A push counts on objects that nothing names yet, and those
//! are just what a prune deletes.
//!
//! Each writes its lock and then looks for the other kind, so at least one of them sees the other.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use object_store::PutMode;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::{Bucket, Error, Result, random};

const FOLDER: &str = "locks";
const RENEWAL: Duration = Duration::from_secs(60);
/// Its owner gives up once a lock has gone this long without a renewal.
const TRUSTED: Duration = Duration::from_secs(240);
/// Others ignore it after this long, by the service's clock. The gap outlasts any one request.
const STALE_SECONDS: i64 = 600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    Push,
    Prune,
}

impl Work {
    fn word(self) -> &'static str {
        if self == Self::Push { "push" } else { "prune" }
    }
}

pub(crate) struct Lock {
    bucket: Bucket,
    name: String,
    /// By the wall clock, which also counts a host's sleep.
    renewed: Arc<Mutex<SystemTime>>,
    renewing: Option<JoinHandle<()>>,
}

impl Lock {
    /// Waits up to `timeout` for work of the other kind to end.
    pub async fn take(bucket: &Bucket, work: Work, timeout: Duration) -> Result<Self> {
        let name = format!("{}-{:032x}", work.word(), u128::from_le_bytes(random()?));
        let path = format!("{FOLDER}/{name}");
        let renewed = Arc::new(Mutex::new(SystemTime::now()));
        bucket.put(&path, Vec::new(), PutMode::Overwrite).await?;
        let renewing = Some(tokio::spawn(renew(bucket.clone(), path, renewed.clone())));
        let lock = Self { bucket: bucket.clone(), name, renewed, renewing };
        let other = if work == Work::Push { Work::Prune } else { Work::Push };
        for _ in 0..timeout.as_secs() {
            if !lock.sees(other).await? {
                return Ok(lock);
            }
            sleep(Duration::from_secs(1)).await;
        }
        if !lock.sees(other).await? {
            return Ok(lock);
        }
        lock.release().await;
        Err(Error::Unavailable(format!(
            "{} is locked by a {}; try again when that has ended, or {} minutes after it died",
            bucket.location(),
            other.word(),
            STALE_SECONDS / 60
        )))
    }

    /// Also clears the locks that are stale.
    async fn sees(&self, other: Work) -> Result<bool> {
        let is_lock = |name: &str| name.starts_with("push-") || name.starts_with("prune-");
        let locks = self.bucket.list(FOLDER).try_filter(|(name, _)| std::future::ready(is_lock(name)));
        let locks: Vec<_> = locks.try_collect().await?;
        let own = locks.iter().find(|(name, _)| *name == self.name).ok_or_else(|| {
            Error::Unavailable(format!(
                "{} does not list what was just written to it",
                self.bucket.location()
            ))
        })?;
        let mut found = false;
        for (name, meta) in &locks {
            if (own.1.last_modified - meta.last_modified).num_seconds() < STALE_SECONDS {
                found |= name.starts_with(other.word());
            } else {
                // Credentials may lack the right to delete.
                let _ = self.bucket.delete(&format!("{FOLDER}/{name}")).await;
            }
        }
        Ok(found)
    }

    /// Call it before each step that the lock is to cover.
    pub fn check(&self) -> Result<()> {
        if is_fresh(&self.renewed) {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "the lock on {} could not be renewed in time",
            self.bucket.location()
        )))
    }

    /// If this fails, the lock goes stale.
    pub async fn release(mut self) {
        if let Some(deletion) = self.delete() {
            let _ = deletion.await;
        }
    }

    fn delete(&mut self) -> Option<JoinHandle<Result<()>>> {
        self.renewing.take()?.abort();
        let bucket = self.bucket.clone();
        let path = format!("{FOLDER}/{}", self.name);
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(async move { bucket.delete(&path).await }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.delete();
    }
}

fn is_fresh(renewed: &Mutex<SystemTime>) -> bool {
    renewed.lock().unwrap_or_else(PoisonError::into_inner).elapsed().unwrap_or_default() < TRUSTED
}

/// A lock that has lapsed stays so, since the other kind of work may have run meanwhile.
async fn renew(bucket: Bucket, path: String, renewed: Arc<Mutex<SystemTime>>) {
    while is_fresh(&renewed) {
        sleep(RENEWAL).await;
        let began = SystemTime::now();
        if bucket.put(&path, Vec::new(), PutMode::Overwrite).await.is_ok() && is_fresh(&renewed) {
            *renewed.lock().unwrap_or_else(PoisonError::into_inner) = began;
        }
    }
}
