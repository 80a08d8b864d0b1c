//! Watches that a client polls, as the synchronous Python package does. They end with the daemon.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use ramet_base::error::Error;
use ramet_base::{locked, random};
use ramet_protocol::api::VmId;
use ramet_protocol::limits::{MAX_POLLED_CHANGES, MAX_WATCHERS, WATCHER_SECONDS};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::call::Call;
use super::watch::{Asked, Watch};
use crate::e2b::fault::{Fault, Result};

const TIMEOUT: Duration = Duration::from_secs(WATCHER_SECONDS);

type Key = (VmId, String);
type Table = Mutex<HashMap<Key, Watcher>>;

#[derive(Clone, Default)]
pub struct Watchers(Arc<Table>);

struct Watcher {
    user: String,
    events: mpsc::Receiver<Value>,
    /// Why it ended, which a poll gets once its events have been taken.
    fault: Option<Fault>,
    polled_at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Named {
    watcher_id: String,
}

pub async fn create(mut call: Call, asked: Asked) -> Result<Value> {
    // That is the time of this request, and not of the watch.
    call.timeout = None;
    let mut watch = Watch::open(call.clone(), asked, true).await?;
    let id = format!("{:032x}", u128::from_le_bytes(random().map_err(Error::from)?));
    let key = (call.vm.clone(), id.clone());
    let (sender, events) = mpsc::channel(MAX_POLLED_CHANGES);
    {
        let mut table = locked(&call.watchers.0);
        if table.keys().filter(|(vm, _)| *vm == call.vm).count() >= MAX_WATCHERS {
            let message = format!("a sandbox has at most {MAX_WATCHERS} watchers; stop one");
            return Err(Fault::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let user = call.user.clone();
        table.insert(key.clone(), Watcher { user, events, fault: None, polled_at: Instant::now() });
    }
    let run = async move {
        let collect = async {
            let ended = call.limit(async {
                while let Some(events) = watch.next().await? {
                    for event in events {
                        let _ = sender.send(event).await;
                    }
                }
                Ok(())
            });
            let fault = ended.await.err();
            drop(watch);
            if let Some(watcher) = locked(&call.watchers.0).get_mut(&key) {
                watcher.fault = fault;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = collect => {}
            () = sender.closed() => {}
            () = forget_when_abandoned(&call.watchers.0, &key) => {}
        }
    };
    tokio::spawn(run.in_current_span());
    Ok(json!({ "watcherId": id }))
}

async fn forget_when_abandoned(table: &Table, key: &Key) {
    let due = || locked(table).get(key).map(|watcher| watcher.polled_at + TIMEOUT);
    while let Some(due) = due().filter(|due| *due > Instant::now()) {
        sleep_until(due).await;
    }
    locked(table).remove(key);
}

/// Another user's is as good as missing to a caller that may not be that user.
fn find<'a>(call: &Call, table: &'a mut HashMap<Key, Watcher>, key: &Key) -> Result<&'a mut Watcher> {
    let found = table.get_mut(key).filter(|watcher| call.as_user(&watcher.user).is_ok());
    found.ok_or_else(|| Fault::not_found(format!("there is no watcher {:?}", key.1)))
}

pub async fn poll(call: Call, Named { watcher_id }: Named) -> Result<Value> {
    let mut table = locked(&call.watchers.0);
    let watcher = find(&call, &mut table, &(call.vm.clone(), watcher_id))?;
    watcher.polled_at = Instant::now();
    call.server.engine.note_activity(&call.vm);
    let events = std::iter::from_fn(|| watcher.events.try_recv().ok());
    let events: Vec<_> = events.take(MAX_POLLED_CHANGES).collect();
    match &watcher.fault {
        Some(fault) if events.is_empty() => Err(fault.clone()),
        _ => Ok(json!({ "events": events })),
    }
}

pub async fn remove(call: Call, Named { watcher_id }: Named) -> Result<Value> {
    let mut table = locked(&call.watchers.0);
    let key = (call.vm.clone(), watcher_id);
    find(&call, &mut table, &key)?;
    table.remove(&key);
    Ok(json!({}))
}
