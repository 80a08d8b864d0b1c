//! A first-come, first-served queue for each VM and snapshot. One that nobody is in takes no memory.
//!
//! Only a kill or a delete goes ahead. Those that were waiting keep their order behind it, and the one at the
//! front learns that it should give up.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch};
use tokio::time::timeout;

use crate::locked;

pub type Alone = OwnedRwLockWriteGuard<()>;
pub type Shared = OwnedRwLockReadGuard<()>;

/// How long one that may go ahead waits for its place first, so that quick work before it is not cut short.
const COURTESY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Queues {
    queues: Mutex<HashMap<String, Weak<RwLock<()>>>>,
    /// An id for each that is going ahead.
    overtakers: watch::Sender<Vec<String>>,
}

/// Tells whether anyone is going ahead in one queue.
pub struct Overtaking {
    id: String,
    overtakers: watch::Receiver<Vec<String>>,
}

pub struct Overtaker<'a>(&'a Queues, &'a str);

impl Overtaking {
    pub async fn begun(&self) {
        if self.overtakers.clone().wait_for(|ids| ids.contains(&self.id)).await.is_err() {
            std::future::pending().await
        }
    }
}

impl Drop for Overtaker<'_> {
    fn drop(&mut self) {
        self.0.overtakers.send_modify(|ids| {
            if let Some(index) = ids.iter().position(|id| id == self.1) {
                ids.swap_remove(index);
            }
        });
    }
}

impl Queues {
    pub async fn alone(&self, id: &str) -> Alone {
        loop {
            let alone = self.queue(id).write_owned().await;
            if !self.overtakers.borrow().iter().any(|overtaken| overtaken == id) {
                return alone;
            }
        }
    }

    pub async fn alone_ahead_of_others(&self, id: &str) -> Alone {
        let mut alone = pin!(self.queue(id).write_owned());
        if let Ok(alone) = timeout(COURTESY, &mut alone).await {
            return alone;
        }
        let _overtaker = self.overtake(id);
        alone.await
    }

    /// While the result lives, nothing waits for this VM's process.
    pub fn overtake<'a>(&'a self, id: &'a str) -> Overtaker<'a> {
        self.overtakers.send_modify(|ids| ids.push(id.to_owned()));
        Overtaker(self, id)
    }

    pub fn overtaking(&self, id: &str) -> Overtaking {
        Overtaking { id: id.to_owned(), overtakers: self.overtakers.subscribe() }
    }

    pub fn alone_if_free(&self, id: &str) -> Option<Alone> {
        self.queue(id).try_write_owned().ok()
    }

    pub async fn shared(&self, id: &str) -> Shared {
        self.queue(id).read_owned().await
    }

    fn queue(&self, id: &str) -> Arc<RwLock<()>> {
        let mut queues = locked(&self.queues);
        queues.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = Arc::default();
            queues.insert(id.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn verbs_on_one_vm_go_in_order_and_other_vms_do_not_wait() {
        let queues = Queues::default();
        let first = queues.alone("a").now_or_never().unwrap();
        let (mut second, mut third) = (pin!(queues.alone("a")), pin!(queues.alone("a")));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(third.as_mut().now_or_never().is_none());
        assert!(queues.alone("b").now_or_never().is_some());

        drop(first);
        assert!(third.as_mut().now_or_never().is_none());
        assert!(second.now_or_never().is_some());
        assert!(third.now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_kill_makes_the_first_give_up_and_the_others_follow_it_in_their_order() {
        let (queues, order) = (Queues::default(), Mutex::new(Vec::new()));
        let stuck = async {
            let _alone = queues.alone("a").await;
            queues.overtaking("a").begun().await;
        };
        let wait = async |name| {
            let _alone = queues.alone("a").await;
            locked(&order).push(name);
        };
        let kill = async {
            let _alone = queues.alone_ahead_of_others("a").await;
            locked(&order).push("kill");
        };
        tokio::join!(biased; stuck, wait("second"), wait("third"), kill);
        assert_eq!(*locked(&order), ["kill", "second", "third"]);
        assert!(queues.overtaking("a").begun().now_or_never().is_none());
    }
}
