//! Making a revocation take effect: in each open request, and in each running guest.

use std::sync::{Arc, Mutex, Weak};

use futures_util::future::{BoxFuture, join_all};
use ramet_base::error::Result;
use ramet_base::locked;
use ramet_store::Database;
use tokio::sync::watch;

/// The identities, grants, tokens and SSH keys, and all who must hear when one of them is taken away.
pub struct Access {
    pub(crate) database: Arc<Database>,
    /// Counts the changes that may have taken a right away.
    changes: watch::Sender<u64>,
    enforcers: Mutex<Vec<Weak<dyn Enforcer>>>,
}

/// A running guest, in which the processes of a revoked [`crate::Owner`] are to be ended.
pub trait Enforcer: Send + Sync {
    /// Returns once the change with this number has taken effect, or the guest has had its time.
    fn until_enforced(&self, change: u64) -> BoxFuture<'_, ()>;
}

impl Access {
    pub fn new(database: Arc<Database>) -> Arc<Self> {
        Arc::new(Self { database, changes: watch::Sender::default(), enforcers: Mutex::default() })
    }

    /// Subscribes to the number of the last change.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    /// From now on, each revocation waits for this one.
    pub fn add_enforcer(&self, enforcer: Weak<dyn Enforcer>) {
        let mut enforcers = locked(&self.enforcers);
        enforcers.retain(|enforcer| enforcer.strong_count() > 0);
        enforcers.push(enforcer);
    }

    /// Makes each open grant check that it still holds, and each guest end what a revoked owner started.
    /// Returns the number of this change.
    pub(crate) fn announce_change(&self) -> u64 {
        self.changes.send_modify(|count| *count += 1);
        *self.changes.borrow()
    }

    /// Call it after anything that may have taken a right away. Returns once that is on disk, and has taken
    /// effect in the running guests.
    pub(crate) async fn take_effect(&self) -> Result<()> {
        let change = self.announce_change();
        let synced = self.database.sync();
        let enforcers: Vec<_> = locked(&self.enforcers).iter().filter_map(Weak::upgrade).collect();
        join_all(enforcers.iter().map(|enforcer| enforcer.until_enforced(change))).await;
        synced.await
    }
}
