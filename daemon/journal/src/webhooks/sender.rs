//! The task that empties one webhook's backlog, in order.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use http::header::RETRY_AFTER;
use ramet_base::error::{Error, Result};
use ramet_base::outbound::explain;
use ramet_base::random;
use ramet_protocol::limits::{
    MAX_WEBHOOK_BACK_OFF_SECONDS, MAX_WEBHOOK_REPLY_BYTES, MAX_WEBHOOK_RETRY_AFTER_SECONDS, WEBHOOK_SECONDS,
};
use ramet_store::Message;
use ramet_store::webhooks::{Fate, WebhookRecord};
use reqwest::Response;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::Webhooks;

/// How long the rest of a reply is waited for. It is read only so that the connection can be kept.
const BODY_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Failure {
    pub why: String,
    is_gone: bool,
    retry_after: Duration,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { why: error.message, ..Self::default() }
    }
}

enum Step {
    Idle,
    Delivered,
    /// With the wait that the receiver asked for.
    Failed(Duration),
}

/// A change of `wakeups` cuts a back-off short. The task ends when that channel closes.
pub async fn run(webhooks: Arc<Webhooks>, id: String, mut wakeups: watch::Receiver<()>) {
    let mut news = webhooks.journal.subscribe();
    let mut durable = 0;
    let mut failures = 0;
    loop {
        let step = tokio::select! {
            biased;
            () = until_closed(wakeups.clone()) => return,
            step = step(&webhooks, &id, &mut durable) => step,
        };
        let asked = match step {
            Ok(Step::Delivered) => {
                failures = 0;
                continue;
            }
            Ok(Step::Idle) => {
                failures = 0;
                tokio::select! { _ = news.changed() => continue, _ = wakeups.changed() => continue }
            }
            Ok(Step::Failed(asked)) => asked,
            Err(error) => {
                warn!("cannot use the outbox of {id}: {error}");
                Duration::ZERO
            }
        };
        let jitter = random().map_or(0, u8::from_le_bytes);
        let _ = timeout(back_off(failures, jitter).max(asked), wakeups.changed()).await;
        failures = failures.saturating_add(1);
    }
}

async fn until_closed(mut wakeups: watch::Receiver<()>) {
    while wakeups.changed().await.is_ok() {}
}

/// `durable` is the id of the newest event that is known to be on disk.
async fn step(webhooks: &Webhooks, id: &str, durable: &mut u64) -> Result<Step> {
    let database = &webhooks.database;
    let Some((event, message)) = database.next_message(id)? else { return Ok(Step::Idle) };
    let Some(record) = database.webhook(id)?.filter(|record| !record.webhook.disabled) else {
        return Ok(Step::Idle);
    };
    // An id is on disk before anyone learns of it, so that no power cut gives it to another event.
    if event > *durable {
        let newest = database.last_event_id()?;
        database.sync().await?;
        *durable = newest;
    }
    let Err(failure) = send(webhooks, &record, &message).await else {
        return database.remove_message(id, event, Fate::Delivered).map(|()| Step::Delivered);
    };
    if record.webhook.last_error.is_none() || failure.is_gone {
        let next = if failure.is_gone { "it is disabled" } else { "its events wait" };
        warn!("cannot deliver to {id}, so {next}: {}", failure.why);
    }
    database.note_webhook_failure(id, &failure.why, failure.is_gone)?;
    Ok(Step::Failed(failure.retry_after))
}

pub async fn send(webhooks: &Webhooks, to: &WebhookRecord, message: &Message) -> Result<(), Failure> {
    let fail = |why| Failure { why, ..Failure::default() };
    let client = webhooks.outbound.client().await?;
    let mut request = super::message::request(message, &to.webhook.url, &to.secret)?;
    let http = client.route(&mut request);
    let sent = async { http.execute(request.try_into()?).await };
    let mut reply = timeout(Duration::from_secs(WEBHOOK_SECONDS), sent)
        .await
        .map_err(|_| fail(format!("no reply in {WEBHOOK_SECONDS} seconds")))?
        .map_err(|error| fail(explain(error)))?;
    let _ = timeout(BODY_WAIT, read_some(&mut reply)).await;
    let status = reply.status();
    if status.is_success() {
        return Ok(());
    }
    let hint = if status.is_redirection() { ", and no redirect is followed" } else { "" };
    let asked = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    Err(Failure {
        why: format!("it answered {status}{hint}"),
        is_gone: status == StatusCode::GONE,
        retry_after: asked.and_then(retry_after).unwrap_or_default(),
    })
}

async fn read_some(reply: &mut Response) {
    let mut bytes = 0;
    while bytes < MAX_WEBHOOK_REPLY_BYTES
        && let Ok(Some(chunk)) = reply.chunk().await
    {
        bytes += chunk.len();
    }
}

/// Seconds or a date (RFC 9110, 10.2.3).
fn retry_after(text: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let asked = text.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(asked.min(Duration::from_secs(MAX_WEBHOOK_RETRY_AFTER_SECONDS)))
}

/// From a second, doubled by each earlier failure. The jitter takes off up to half.
fn back_off(failures: u32, jitter: u8) -> Duration {
    let most = Duration::from_secs(2u64.saturating_pow(failures).min(MAX_WEBHOOK_BACK_OFF_SECONDS));
    most - most * jitter.into() / 510
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_cap() {
        assert_eq!([0, 1, 3, 4, u32::MAX].map(|failures| back_off(failures, 0).as_secs()), [1, 2, 8, 15, 15]);
        assert_eq!(back_off(3, u8::MAX), Duration::from_secs(4));
    }

    #[test]
    fn a_receiver_can_ask_for_a_wait_of_up_to_an_hour() {
        let seconds = |text| retry_after(text).map(|wait| wait.as_secs());
        assert_eq!(["120", "18446744073709551615"].map(seconds), [Some(120), Some(3600)]);
        assert_eq!(seconds("Fri, 31 Dec 9999 23:59:59 GMT"), Some(3600));
        assert_eq!(["Sun, 06 Nov 1994 08:49:37 GMT", "-1", ""].map(seconds), [None; 3]);
    }
}
