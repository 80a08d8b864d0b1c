//! The task that empties one webhook's backlog, in order.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use ramet_protocol::limits::{
    MAX_WEBHOOK_BACK_OFF_SECONDS, MAX_WEBHOOK_REPLY_BYTES, MAX_WEBHOOK_RETRY_AFTER_SECONDS, WEBHOOK_SECONDS,
};
use reqwest::Response;
use tokio::sync::watch;
use tokio::time::timeout;

use super::message::Message;
use crate::database::webhooks::{Fate, WebhookRecord};
use crate::error::{Error, Result};
use crate::outbound::explain;
use crate::{Daemon, log, random};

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

/// Word on `nudges` cuts a wait short. Their end is the end of the task.
pub async fn run(daemon: Arc<Daemon>, id: String, mut nudges: watch::Receiver<()>) {
    let (mut news, mut durable, mut failures) = (daemon.events.subscribe(), 0, 0);
    loop {
        let step = tokio::select! {
            biased;
            () = until_closed(nudges.clone()) => return,
            step = step(&daemon, &id, &mut durable) => step,
        };
        let asked = match step {
            Ok(Step::Delivered) => {
                failures = 0;
                continue;
            }
            Ok(Step::Idle) => {
                failures = 0;
                tokio::select! { _ = news.changed() => continue, _ = nudges.changed() => continue }
            }
            Ok(Step::Failed(asked)) => asked,
            Err(error) => {
                log(format_args!("cannot use the outbox of {id}: {error}"));
                Duration::ZERO
            }
        };
        let jitter = random().map_or(0, u8::from_le_bytes);
        let _ = timeout(back_off(failures, jitter).max(asked), nudges.changed()).await;
        failures = failures.saturating_add(1);
    }
}

async fn until_closed(mut nudges: watch::Receiver<()>) {
    while nudges.changed().await.is_ok() {}
}

/// `durable` is the id of the newest event that is known to be on disk.
async fn step(daemon: &Daemon, id: &str, durable: &mut u64) -> Result<Step> {
    let database = &daemon.database;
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
    let Err(failure) = send(daemon, &record, &message).await else {
        return database.remove_message(id, event, Fate::Delivered).map(|()| Step::Delivered);
    };
    if record.webhook.last_error.is_none() || failure.is_gone {
        let next = if failure.is_gone { "it is disabled" } else { "its events wait" };
        log(format_args!("cannot deliver to {id}, so {next}: {}", failure.why));
    }
    database.note_webhook_failure(id, &failure.why, failure.is_gone)?;
    Ok(Step::Failed(failure.retry_after))
}

pub async fn send(daemon: &Daemon, to: &WebhookRecord, message: &Message) -> Result<(), Failure> {
    let fail = |why| Failure { why, ..Failure::default() };
    let client = daemon.outbound.client().await?;
    let mut request = message.request(&to.webhook.url, &to.secret)?;
    let sender = client.route(&mut request);
    let sent = async { sender.execute(request.try_into()?).await };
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
