//! A first-come, first-served queue for each VM and snapshot. One that nobody is in takes no memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::locked;

pub type Alone = OwnedRwLockWriteGuard<()>;
pub type Shared = OwnedRwLockReadGuard<()>;

#[derive(Default)]
pub struct Queues(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl Queues {
    pub async fn alone(&self, id: &str) -> Alone {
        self.queue(id).write_owned().await
    }

    pub fn alone_if_free(&self, id: &str) -> Option<Alone> {
        self.queue(id).try_write_owned().ok()
    }

    pub async fn shared(&self, id: &str) -> Shared {
        self.queue(id).read_owned().await
    }

    fn queue(&self, id: &str) -> Arc<RwLock<()>> {
        let mut queues = locked(&self.0);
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
    use std::pin::pin;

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
}
