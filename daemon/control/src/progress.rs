//! Who is waiting for a pull or a build: they see its updates, and it is cancelled once they have
//! all left.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use ramet_protocol::api::{Code, Update};
use ramet_protocol::limits::{MAX_REPLAYED_UPDATES, MAX_WAITING_UPDATES};
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::queue::Alone;
use crate::{Daemon, locked};

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Audience>>);

#[derive(Default)]
struct Audience {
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

#[derive(Default)]
pub struct Audiences(Mutex<HashMap<String, Weak<Mutex<Audience>>>>);

/// The sole right to make one thing.
pub struct Claim {
    /// Reaches all who wait for that thing.
    pub progress: Progress,
    /// Whether another request had it first, and so may have made the thing.
    pub waited: bool,
    _alone: Alone,
}

impl Client {
    /// A client that reads slowly holds up no build.
    fn send(&self, update: Update) {
        // The last places are kept for what is not output.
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
        (Self(Arc::new(Mutex::new(Audience { clients, ..Audience::default() }))), receiver)
    }

    pub fn unwatched() -> Self {
        Self(Arc::new(Mutex::new(Audience { is_unwatched: true, ..Audience::default() })))
    }

    pub fn send(&self, update: Update) {
        let mut audience = locked(&self.0);
        audience.clients.iter().for_each(|client| client.send(update.clone()));
        if audience.recent.len() == MAX_REPLAYED_UPDATES {
            audience.recent.pop_front();
        }
        audience.recent.push_back(update);
    }

    pub fn notice(&self, message: impl ToString) {
        self.send(Update::Notice { message: message.to_string() });
    }

    /// Drops `work` if everyone leaves, or the daemon begins to shut down.
    pub async fn unless_cancelled<T>(
        &self,
        daemon: &Daemon,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut closing = daemon.closing.subscribe();
        tokio::select! {
            biased;
            _ = closing.wait_for(|closing| *closing) => {
                Err(Error::new(Code::ShuttingDown, "the daemon is shutting down; try again when it has ended"))
            }
            () = self.abandoned() => Err(Error::new(Code::BuildFailed, "its client left")),
            result = work => result,
        }
    }

    async fn abandoned(&self) {
        loop {
            let (client, is_unwatched) = {
                let mut audience = locked(&self.0);
                audience.clients.retain(|client| !client.updates.is_closed());
                (audience.clients.first().cloned(), audience.is_unwatched)
            };
            match client {
                _ if is_unwatched => std::future::pending().await,
                Some(client) => client.updates.closed().await,
                None => return,
            }
        }
    }

    /// Waits until nobody else is making `key`. Meanwhile this audience sees how that goes, after
    /// `if_waiting`.
    pub async fn claim(&self, daemon: &Daemon, key: &str, if_waiting: Option<Update>) -> Result<Claim> {
        let free = daemon.queues.alone(key).now_or_never();
        let waited = free.is_none();
        if let Some(update) = if_waiting.filter(|_| waited) {
            self.send(update);
        }
        let progress = daemon.fetcher.audiences.of(key);
        progress.admit(self);
        let _alone = match free {
            Some(alone) => alone,
            None => self.unless_cancelled(daemon, daemon.queues.alone(key).map(Ok)).await?,
        };
        locked(&progress.0).recent.clear();
        Ok(Claim { progress, waited, _alone })
    }

    fn admit(&self, newcomers: &Self) {
        let (clients, is_unwatched) = {
            let newcomers = locked(&newcomers.0);
            (newcomers.clients.clone(), newcomers.is_unwatched)
        };
        let mut audience = locked(&self.0);
        audience.is_unwatched |= is_unwatched;
        for client in clients {
            if !audience.clients.iter().any(|known| known.updates.same_channel(&client.updates)) {
                audience.recent.iter().for_each(|update| client.send(update.clone()));
                audience.clients.push(client);
            }
        }
    }
}

impl Audiences {
    fn of(&self, key: &str) -> Progress {
        let mut all = locked(&self.0);
        all.retain(|_, audience| audience.strong_count() > 0);
        Progress(all.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let audience = Arc::default();
            all.insert(key.to_owned(), Arc::downgrade(&audience));
            audience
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
        let ((first, first_sees), (second, mut second_sees)) = (Progress::watched(), Progress::watched());
        let shared = Audiences::default().of("layer");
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
