//! Webhooks. An event enters the outbox as it is recorded, and each webhook has a task of its own
//! that sends from there, so a receiver can hold up nothing but its own backlog.

pub mod message;
mod sender;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_base::outbound::Outbound;
use ramet_protocol::api::{Code, CreateWebhook, NewWebhook, Webhook, WebhookTest};
use ramet_store::webhooks::{Fate, WebhookRecord};
use ramet_store::{Attempt, Database, Message};
use reqwest::Url;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::journal::Journal;

/// How long a daemon that ends waits for its last events to reach the receivers that are up.
const LAST_EVENTS: Duration = Duration::from_secs(2);
const LAST_EVENTS_POLL: Duration = Duration::from_millis(10);

pub struct Webhooks {
    database: Arc<Database>,
    journal: Arc<Journal>,
    outbound: Arc<Outbound>,
    /// What wakes each webhook's task, by the webhook's id.
    senders: Mutex<HashMap<String, watch::Sender<()>>>,
}

fn check_events(events: &[String]) -> Result<()> {
    let kinds = message::kinds();
    let is_known = |name: &str| {
        let kind = name.strip_prefix("vm.").or(name.strip_prefix("snapshot.")).unwrap_or(name);
        kinds.iter().any(|known| known == kind)
    };
    let Some(name) = events.iter().find(|name| !is_known(name)) else { return Ok(()) };
    Err(Error::bad_request(format!("events: there is no kind {name:?}; there are {}", kinds.join(", "))))
}

fn missing(id: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no webhook {id:?}; `ramet webhook list` shows them"))
}

fn shown(webhook: Webhook, part: fn(&Url) -> String) -> Webhook {
    Webhook { url: Url::parse(&webhook.url).as_ref().map(part).unwrap_or_default(), ..webhook }
}

fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn with_path(url: &Url) -> String {
    origin(url) + url.path()
}

impl Webhooks {
    pub fn new(journal: Arc<Journal>, outbound: Arc<Outbound>) -> Arc<Self> {
        Arc::new(Self { database: journal.database.clone(), journal, outbound, senders: Mutex::default() })
    }

    /// Starts a sender for each webhook. Each tries its backlog at once, whatever back-off the last daemon
    /// had reached.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        for record in self.database.webhooks()? {
            self.start_sender(&record.webhook.id);
        }
        Ok(())
    }

    pub async fn finish(&self) {
        let is_busy = |webhook: &Webhook| webhook.backlog > 0 && webhook.last_error.is_none();
        let emptied = async {
            while self.list().is_ok_and(|all| all.iter().any(is_busy)) {
                sleep(LAST_EVENTS_POLL).await;
            }
        };
        let _ = timeout(LAST_EVENTS, emptied).await;
    }

    fn start_sender(self: &Arc<Self>, id: &str) {
        let start = || {
            let (wakeup, wakeups) = watch::channel(());
            tokio::spawn(sender::run(self.clone(), id.to_owned(), wakeups));
            wakeup
        };
        locked(&self.senders).entry(id.to_owned()).or_insert_with(start);
    }

    pub async fn create(self: &Arc<Self>, attempt: &Attempt, asked: CreateWebhook) -> Result<NewWebhook> {
        let CreateWebhook { url, mut events, vm, secret } = asked;
        let id = attempt.id("webhook");
        let secret = secret.map_or_else(message::new_secret, Ok)?;
        // Validates the URL and the secret: if a request can be built from them once, it always can.
        message::request(&Message::test(&id)?, &url, &secret)?;
        events.sort();
        events.dedup();
        check_events(&events)?;
        let vm = vm.map(|vm| self.database.require_vm(&vm)).transpose()?.map(|vm| vm.id);
        self.database.add_webhook(&id, message::parse_url(&url)?.as_str(), &secret, &events, vm.as_ref())?;
        self.start_sender(&id);
        self.database.sync().await?;
        let record = self.find(&id)?;
        Ok(NewWebhook { webhook: shown(record.webhook, with_path), secret: record.secret })
    }

    pub fn list(&self) -> Result<Vec<Webhook>> {
        Ok(self.database.webhooks()?.into_iter().map(|record| shown(record.webhook, with_path)).collect())
    }

    /// As [`Self::list`], with each URL cut to its origin. A status gets pasted into reports, and some
    /// services put a key in the path.
    pub fn status(&self) -> Result<Vec<Webhook>> {
        Ok(self.database.webhooks()?.into_iter().map(|record| shown(record.webhook, origin)).collect())
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        if !self.database.delete_webhook(id)? {
            return Err(missing(id));
        }
        locked(&self.senders).remove(id);
        self.database.sync().await
    }

    /// Sends a test message, ahead of the backlog. If it is delivered, the webhook is enabled and its backlog
    /// is tried at once.
    pub async fn test(self: &Arc<Self>, id: &str) -> Result<WebhookTest> {
        let error = sender::send(self, &self.find(id)?, &Message::test(id)?).await.err();
        if error.is_none() {
            self.database.enable_webhook(id)?;
            self.wake_sender(id);
        }
        Ok(WebhookTest { delivered: error.is_none(), error: error.map(|failure| failure.why) })
    }

    /// Drops the oldest event, which its receiver may refuse for good.
    pub async fn skip(self: &Arc<Self>, id: &str) -> Result<Webhook> {
        self.find(id)?;
        let Some((event, _)) = self.database.next_message(id)? else {
            return Err(Error::new(Code::WrongState, format!("cannot skip an event: none waits for {id}")));
        };
        self.database.remove_message(id, event, Fate::Dropped)?;
        self.wake_sender(id);
        self.database.sync().await?;
        Ok(shown(self.find(id)?.webhook, with_path))
    }

    fn wake_sender(&self, id: &str) {
        if let Some(wakeup) = locked(&self.senders).get(id) {
            wakeup.send_replace(());
        }
    }

    fn find(&self, id: &str) -> Result<WebhookRecord> {
        self.database.webhook(id)?.ok_or_else(|| missing(id))
    }
}
