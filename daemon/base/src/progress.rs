//! Who is waiting for a pull or a build: they see its updates, and it is cancelled once they have
//! all left.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use ramet_protocol::api::{Code, Update};
use ramet_protocol::limits::{MAX_REPLAYED_UPDATES, MAX_WAITING_UPDATES};
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::locks::{ExclusiveLock, LockTable};
use crate::shutdown::{Closing, shutting_down};
use crate::util::locked;

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Watchers>>);

#[derive(Default)]
struct Watchers {
    clients: Vec<Client>,
    /// Whether the work is also wanted by the daemon itself, which never leaves.
    is_unwatched: bool,
    recent: VecDeque<Update>,
}

#[derive(Clone)]
struct Client {
    updates: mpsc::Sender<Update>,
    has_missed_some: Arc<AtomicBool>,
}

/// Lets one request at a time make the thing with a given key, while the others watch its progress.
pub struct Claims<K> {
    locks: LockTable<K>,
    watchers: Mutex<HashMap<K, Weak<Mutex<Watchers>>>>,
    closing: Closing,
}

/// The exclusive right to make one thing.
pub struct Claim {
    /// Reaches all who wait for that thing.
    pub progress: Progress,
    /// Whether another request had it first, and so may have made the thing.
    pub waited: bool,
    _lock: ExclusiveLock,
}

impl Client {
    /// A client that reads slowly holds up no build.
    fn send(&self, update: Update) {
        // The last quarter of the channel is reserved for updates other than output and progress.
        let is_chatter = matches!(update, Update::Output { .. } | Update::Progress(_));
        if is_chatter && self.updates.capacity() < MAX_WAITING_UPDATES / 4 {
            self.has_missed_some.fetch_or(matches!(update, Update::Output { .. }), Ordering::Relaxed);
            return;
        }
        if self.has_missed_some.swap(false, Ordering::Relaxed) {
            let message = "some output is left out here, since it came faster than it was read".to_owned();
            let _ = self.updates.try_send(Update::Notice { message });
        }
        let _ = self.updates.try_send(update);
    }
}

impl Progress {
    /// For a client, which leaves by dropping the receiver.
    pub fn watched() -> (Self, mpsc::Receiver<Update>) {
        let (updates, receiver) = mpsc::channel(MAX_WAITING_UPDATES);
        let clients = vec![Client { updates, has_missed_some: Arc::default() }];
        (Self(Arc::new(Mutex::new(Watchers { clients, ..Watchers::default() }))), receiver)
    }

    pub fn unwatched() -> Self {
        Self(Arc::new(Mutex::new(Watchers { is_unwatched: true, ..Watchers::default() })))
    }

    pub fn send(&self, update: Update) {
        let mut watchers = locked(&self.0);
        for client in &watchers.clients {
            client.send(update.clone());
        }
        if watchers.recent.len() == MAX_REPLAYED_UPDATES {
            watchers.recent.pop_front();
        }
        watchers.recent.push_back(update);
    }

    pub fn notice(&self, message: impl ToString) {
        self.send(Update::Notice { message: message.to_string() });
    }

    /// Drops `work` if everyone leaves, or the daemon begins to shut down.
    pub async fn unless_cancelled<T>(
        &self,
        closing: &Closing,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            () = closing.begun() => Err(shutting_down()),
            () = self.abandoned() => Err(Error::new(Code::BuildFailed, "its client left")),
            result = work => result,
        }
    }

    async fn abandoned(&self) {
        loop {
            let (client, is_unwatched) = {
                let mut watchers = locked(&self.0);
                watchers.clients.retain(|client| !client.updates.is_closed());
                (watchers.clients.first().cloned(), watchers.is_unwatched)
            };
            match client {
                _ if is_unwatched => std::future::pending().await,
                Some(client) => client.updates.closed().await,
                None => return,
            }
        }
    }

    fn admit(&self, newcomers: &Self) {
        let (clients, is_unwatched) = {
            let newcomers = locked(&newcomers.0);
            (newcomers.clients.clone(), newcomers.is_unwatched)
        };
        let mut watchers = locked(&self.0);
        watchers.is_unwatched |= is_unwatched;
        for client in clients {
            if !watchers.clients.iter().any(|known| known.updates.same_channel(&client.updates)) {
                for update in &watchers.recent {
                    client.send(update.clone());
                }
                watchers.clients.push(client);
            }
        }
    }
}

impl<K: Clone + Eq + Hash> Claims<K> {
    pub fn new(closing: Closing) -> Self {
        Self { locks: LockTable::default(), watchers: Mutex::default(), closing }
    }

    /// Waits until nobody else is making `key`. Meanwhile `own` gets `if_waiting`, and then the maker's updates.
    pub async fn claim(&self, key: &K, own: &Progress, if_waiting: Option<Update>) -> Result<Claim> {
        let free = self.locks.exclusive(key).now_or_never();
        let waited = free.is_none();
        if let Some(update) = if_waiting.filter(|_| waited) {
            own.send(update);
        }
        let progress = self.shared_progress(key);
        progress.admit(own);
        let _lock = match free {
            Some(lock) => lock,
            None => own.unless_cancelled(&self.closing, self.locks.exclusive(key).map(Ok)).await?,
        };
        locked(&progress.0).recent.clear();
        Ok(Claim { progress, waited, _lock })
    }

    fn shared_progress(&self, key: &K) -> Progress {
        let mut all = locked(&self.watchers);
        all.retain(|_, watchers| watchers.strong_count() > 0);
        Progress(all.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let watchers = Arc::default();
            all.insert(key.clone(), Arc::downgrade(&watchers));
            watchers
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(text: &str) -> Update {
        Update::Output { text: text.into() }
    }

    #[test]
    fn a_latecomer_sees_recent_output_once_and_keeps_the_work_alive() {
        let (first, first_sees) = Progress::watched();
        let (second, mut second_sees) = Progress::watched();
        let shared = Claims::new(Closing::default()).shared_progress(&"layer");
        shared.admit(&first);
        shared.send(output("early"));
        shared.admit(&second);
        shared.admit(&second);
        shared.send(output("late"));
        let seen: Vec<_> = std::iter::from_fn(|| second_sees.try_recv().ok()).collect();
        assert_eq!(serde_json::json!(seen), serde_json::json!([output("early"), output("late")]));

        drop(first_sees);
        assert!(first.abandoned().now_or_never().is_some());
        assert!(shared.abandoned().now_or_never().is_none());
        drop(second_sees);
        assert!(shared.abandoned().now_or_never().is_some());
        assert!(Progress::unwatched().abandoned().now_or_never().is_none());
    }

    #[test]
    fn a_slow_client_loses_only_output_and_is_told() {
        let (progress, mut sees) = Progress::watched();
        (0..10 * MAX_WAITING_UPDATES).for_each(|_| progress.send(output("x")));
        progress.notice("kept");
        let seen: Vec<_> = std::iter::from_fn(|| sees.try_recv().ok()).collect();
        let [.., Update::Notice { message: gap }, Update::Notice { message }] = &seen[..] else { panic!() };
        assert!(seen.len() <= MAX_WAITING_UPDATES && gap.contains("left out") && message == "kept");
    }
}
