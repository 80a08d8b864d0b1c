//! Recording what happens, and telling those who wait for it.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_base::actor::Actor;
use ramet_base::clock::now;
use ramet_base::error::Result;
use ramet_protocol::api::{Event, EventDetails, EventKind, EventList};
use ramet_protocol::limits::MAX_EVENT_MESSAGE_CHARS;
use ramet_store::{Database, Urgency};
use tokio::sync::watch;
use tracing::warn;

use crate::metrics::Metrics;

pub struct Journal {
    pub metrics: Metrics,
    pub(crate) database: Arc<Database>,
    observers: Vec<Arc<dyn EventObserver>>,
    news: watch::Sender<()>,
}

/// Something whose records must change together with an event, or not at all.
pub trait EventObserver: Send + Sync {
    /// Runs inside the event's transaction, before the event is stored. The thing has happened, so this cannot fail.
    fn observe(&self, journal: &Journal, event: &Event);
}

impl Journal {
    pub fn new(database: Arc<Database>, observers: Vec<Arc<dyn EventObserver>>) -> Self {
        Self { metrics: Metrics::default(), database, observers, news: watch::Sender::default() }
    }

    /// Says only that there is news. Each reader takes it from the database at its own pace, so a slow one costs no
    /// memory and delays nobody.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.news.subscribe()
    }

    /// Records an event that goes with no change of a record. What it reports has happened already, so an
    /// error is only logged.
    pub fn announce(&self, kind: EventKind, subject: &str, message: Option<&str>) {
        self.announce_with(kind, subject, message, EventDetails::default());
    }

    pub fn announce_with(
        &self,
        kind: EventKind,
        subject: &str,
        message: Option<&str>,
        details: EventDetails,
    ) {
        self.announce_event(&self.event(kind, subject, message, details));
    }

    pub fn announce_event(&self, event: &Event) {
        if let Err(error) = self.record(from_ref(event), || Ok(())) {
            warn!("cannot record the event {} of {}: {error}", event.kind, event.subject);
        }
    }

    /// An event of this moment, for [`Self::record`]. `subject` is the id of a VM or a snapshot.
    pub fn event(
        &self,
        kind: EventKind,
        subject: &str,
        message: Option<&str>,
        details: EventDetails,
    ) -> Event {
        let message = message.map(str::to_owned);
        let actor = Some(Actor::current().to_string());
        let mut event = Event { id: 0, time: now(), kind, subject: subject.into(), message, actor, details };
        self.mask_event(&mut event);
        event.message = event.message.map(|text| {
            text.chars().take(MAX_EVENT_MESSAGE_CHARS).collect::<String>().replace(char::is_control, " ")
        });
        event
    }

    /// Stores a change in one transaction with its events, their webhooks and what the observers add, so that no
    /// crash leaves one without the others. `change` should do nothing but use the database.
    pub fn record<T>(&self, events: &[Event], change: impl FnOnce() -> Result<T>) -> Result<T> {
        use EventKind::{Crashed, Deleted, Evicted, Killed, Started, Stopped, Suspended};
        // Each of these has happened by now, whether it is recorded or not.
        let is_urgent = |event: &Event| {
            matches!(event.kind, Started | Suspended | Stopped | Killed | Crashed | Deleted | Evicted)
        };
        let urgency = if events.iter().any(is_urgent) { Urgency::Urgent } else { Urgency::Ordinary };
        let result = self.database.transaction(urgency, || {
            let result = change()?;
            for event in events {
                for observer in &self.observers {
                    observer.observe(self, event);
                }
                self.database.add_event(event)?;
            }
            Ok(result)
        })?;
        for event in events {
            self.metrics.count(event);
            ramet_base::logging::event(event);
            self.news.send_replace(());
        }
        Ok(result)
    }

    /// An id is on disk before anyone learns of it, so that no power cut gives it to another event.
    pub async fn read_events(
        &self,
        subject: Option<&str>,
        after: u64,
        limit: u32,
        all: bool,
    ) -> Result<EventList> {
        let page = self.database.events(subject, after, limit, all)?;
        if !page.events.is_empty() {
            self.database.sync().await?;
        }
        Ok(page)
    }
}
