//! Webhooks. An event enters the outbox as it is recorded, and each webhook has a task of its own
//! that sends from there, so a receiver can hold up nothing but its own backlog.

mod courier;
pub mod message;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::{Code, CreateWebhook, NewWebhook, Webhook, WebhookTest};
use reqwest::Url;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::attempt::Attempt;
use crate::database::webhooks::{Fate, WebhookRecord};
use crate::error::{Error, Result};
use crate::{Daemon, locked};
use message::Message;

/// How long a daemon that ends waits for its last events to reach the receivers that are up.
const LAST_EVENTS: Duration = Duration::from_secs(2);
const LAST_EVENTS_POLL: Duration = Duration::from_millis(10);

/// What nudges each webhook's task, by the webhook's id.
#[derive(Default)]
pub struct Couriers(pub(crate) Mutex<HashMap<String, watch::Sender<()>>>);

/// Each backlog is tried at once, whatever wait the last daemon had come to.
pub fn start(daemon: &Arc<Daemon>) -> Result<()> {
    daemon.database.webhooks()?.iter().for_each(|record| engage(daemon, &record.webhook.id));
    Ok(())
}

pub async fn finish(daemon: &Daemon) {
    let is_busy = |webhook: &Webhook| webhook.backlog > 0 && webhook.last_error.is_none();
    let emptied = async {
        while list(daemon).is_ok_and(|all| all.iter().any(is_busy)) {
            sleep(LAST_EVENTS_POLL).await;
        }
    };
    let _ = timeout(LAST_EVENTS, emptied).await;
}

fn engage(daemon: &Arc<Daemon>, id: &str) {
    let start = || {
        let (nudge, nudges) = watch::channel(());
        tokio::spawn(courier::run(daemon.clone(), id.to_owned(), nudges));
        nudge
    };
    locked(&daemon.couriers.0).entry(id.to_owned()).or_insert_with(start);
}

pub async fn create(daemon: &Arc<Daemon>, attempt: &Attempt, asked: CreateWebhook) -> Result<NewWebhook> {
    let CreateWebhook { url, mut events, vm, secret } = asked;
    let (id, secret) = (attempt.id("webhook"), secret.map_or_else(message::new_secret, Ok)?);
    // What can be signed and addressed once can be so every time.
    Message::test(&id)?.request(&url, &secret)?;
    events.sort();
    events.dedup();
    check_events(&events)?;
    let vm = vm.map(|vm| daemon.vm(&vm)).transpose()?.map(|vm| vm.id);
    daemon.database.add_webhook(&id, message::parse_url(&url)?.as_str(), &secret, &events, vm.as_ref())?;
    engage(daemon, &id);
    daemon.database.sync().await?;
    let record = find(daemon, &id)?;
    Ok(NewWebhook { webhook: shown(record.webhook, with_path), secret: record.secret })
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

pub fn list(daemon: &Daemon) -> Result<Vec<Webhook>> {
    Ok(daemon.database.webhooks()?.into_iter().map(|record| shown(record.webhook, with_path)).collect())
}

/// A status gets pasted into reports, and some services put a key in the path.
pub fn status(daemon: &Daemon) -> Result<Vec<Webhook>> {
    Ok(daemon.database.webhooks()?.into_iter().map(|record| shown(record.webhook, origin)).collect())
}

pub async fn delete(daemon: &Daemon, id: &str) -> Result<()> {
    if !daemon.database.delete_webhook(id)? {
        return Err(missing(id));
    }
    locked(&daemon.couriers.0).remove(id);
    daemon.database.sync().await
}

/// One message, ahead of the backlog. A receiver that takes it is back.
pub async fn test(daemon: &Arc<Daemon>, id: &str) -> Result<WebhookTest> {
    let error = courier::send(daemon, &find(daemon, id)?, &Message::test(id)?).await.err();
    if error.is_none() {
        daemon.database.enable_webhook(id)?;
        hurry(daemon, id);
    }
    Ok(WebhookTest { delivered: error.is_none(), error: error.map(|failure| failure.why) })
}

/// Drops the oldest event, which its receiver may refuse for good.
pub async fn skip(daemon: &Arc<Daemon>, id: &str) -> Result<Webhook> {
    find(daemon, id)?;
    let Some((event, _)) = daemon.database.next_message(id)? else {
        return Err(Error::new(Code::WrongState, format!("cannot skip an event: none waits for {id}")));
    };
    daemon.database.remove_message(id, event, Fate::Dropped)?;
    hurry(daemon, id);
    daemon.database.sync().await?;
    Ok(shown(find(daemon, id)?.webhook, with_path))
}

fn hurry(daemon: &Daemon, id: &str) {
    locked(&daemon.couriers.0).get(id).inspect(|nudge| nudge.send_replace(()));
}

fn find(daemon: &Daemon, id: &str) -> Result<WebhookRecord> {
    daemon.database.webhook(id)?.ok_or_else(|| missing(id))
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
