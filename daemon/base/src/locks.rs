//! Locks by key, such as one for each VM. They are granted in order of arrival, and one that nobody holds or
//! awaits takes no memory.
//!
//! Only an urgent request, which is a kill or a delete, can overtake the queue. The holder is then told to
//! give up, and the others that were waiting follow the urgent request in their old order.

use std::collections::HashMap;
use std::hash::Hash;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch};
use tokio::time::timeout;

use crate::util::locked;

pub type ExclusiveLock = OwnedRwLockWriteGuard<()>;
pub type SharedLock = OwnedRwLockReadGuard<()>;

/// How long an urgent request waits before it overtakes, so that quick work before it is not cut short.
const WAIT_BEFORE_OVERTAKING: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub struct LockTable<K> {
    locks: Mutex<HashMap<K, Weak<RwLock<()>>>>,
    /// The key of each urgent request that is overtaking.
    overtakers: watch::Sender<Vec<K>>,
}

/// Tells the holder of one lock when it is being overtaken.
pub struct Overtaking<K> {
    key: K,
    overtakers: watch::Receiver<Vec<K>>,
}

/// The key counts as being overtaken for as long as this lives.
pub struct Overtaker<'a, K: Eq>(&'a LockTable<K>, &'a K);

impl<K> Default for LockTable<K> {
    fn default() -> Self {
        Self { locks: Mutex::default(), overtakers: watch::Sender::default() }
    }
}

impl<K: Eq> Overtaking<K> {
    pub async fn begun(&self) {
        if self.overtakers.clone().wait_for(|keys| keys.contains(&self.key)).await.is_err() {
            std::future::pending().await
        }
    }
}

impl<K: Eq> Drop for Overtaker<'_, K> {
    fn drop(&mut self) {
        self.0.overtakers.send_modify(|keys| {
            if let Some(index) = keys.iter().position(|key| key == self.1) {
                keys.swap_remove(index);
            }
        });
    }
}

impl<K: Clone + Eq + Hash> LockTable<K> {
    pub async fn exclusive(&self, key: &K) -> ExclusiveLock {
        loop {
            let lock = self.entry(key).write_owned().await;
            if !self.overtakers.borrow().contains(key) {
                return lock;
            }
        }
    }

    /// As [`Self::exclusive`], but this does not queue, so nobody waits behind it before it has the lock. It waits
    /// for as long as others keep the lock busy.
    pub async fn exclusive_once_free(&self, key: &K) -> ExclusiveLock {
        loop {
            if let Some(lock) = self.try_exclusive(key) {
                return lock;
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn exclusive_urgently(&self, key: &K) -> ExclusiveLock {
        let mut lock = pin!(self.entry(key).write_owned());
        if let Ok(lock) = timeout(WAIT_BEFORE_OVERTAKING, &mut lock).await {
            return lock;
        }
        let _overtaker = self.overtake(key);
        lock.await
    }

    /// Nothing if anybody holds or awaits the lock.
    pub fn try_exclusive(&self, key: &K) -> Option<ExclusiveLock> {
        self.entry(key).try_write_owned().ok()
    }

    pub async fn shared(&self, key: &K) -> SharedLock {
        self.entry(key).read_owned().await
    }

    /// Tells the lock's holder to give up, without asking for the lock.
    pub fn overtake<'a>(&'a self, key: &'a K) -> Overtaker<'a, K> {
        self.overtakers.send_modify(|keys| keys.push(key.clone()));
        Overtaker(self, key)
    }

    pub fn overtaking(&self, key: &K) -> Overtaking<K> {
        Overtaking { key: key.clone(), overtakers: self.overtakers.subscribe() }
    }

    fn entry(&self, key: &K) -> Arc<RwLock<()>> {
        let mut locks = locked(&self.locks);
        locks.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = Arc::default();
            locks.insert(key.clone(), Arc::downgrade(&lock));
            lock
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn verbs_on_one_vm_go_in_order_and_other_vms_do_not_wait() {
        let locks = LockTable::default();
        let first = locks.exclusive(&"a").now_or_never().unwrap();
        let mut second = pin!(locks.exclusive(&"a"));
        let mut third = pin!(locks.exclusive(&"a"));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(third.as_mut().now_or_never().is_none());
        assert!(locks.exclusive(&"b").now_or_never().is_some());

        drop(first);
        assert!(third.as_mut().now_or_never().is_none());
        assert!(second.now_or_never().is_some());
        assert!(third.now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_kill_makes_the_first_give_up_and_the_others_follow_it_in_their_order() {
        let locks = LockTable::default();
        let order = Mutex::new(Vec::new());
        let stuck = async {
            let _lock = locks.exclusive(&"a").await;
            locks.overtaking(&"a").begun().await;
        };
        let wait = async |name| {
            let _lock = locks.exclusive(&"a").await;
            locked(&order).push(name);
        };
        let kill = async {
            let _lock = locks.exclusive_urgently(&"a").await;
            locked(&order).push("kill");
        };
        tokio::join!(biased; stuck, wait("second"), wait("third"), kill);
        assert_eq!(*locked(&order), ["kill", "second", "third"]);
        assert!(locks.overtaking(&"a").begun().now_or_never().is_none());
    }
}
