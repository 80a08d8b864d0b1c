//! Ending each sandbox whose time is up. The times are in the database, so they outlast the daemon.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::sandbox::{Sandbox, queue};
use crate::database::sandboxes::OnTimeout;
use crate::database::unix_millis;
use crate::error::Result;
use crate::lifecycle::Verb;
use crate::verbs::delete;
use crate::{Daemon, locked, log};

/// Polling follows a wall clock that is stepped, which one long sleep would not.
const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(30);
const ENDS_AT_ONCE: usize = 8;

/// Never returns.
pub async fn enforce_timeouts(daemon: Arc<Daemon>) {
    let (ending, places) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(Semaphore::new(ENDS_AT_ONCE)));
    loop {
        for id in daemon.database.due_sandboxes(unix_millis()).unwrap_or_default() {
            if !locked(&ending).insert(id.clone()) {
                continue;
            }
            let (daemon, ending, places) = (daemon.clone(), ending.clone(), places.clone());
            tokio::spawn(async move {
                let ended = async {
                    // The place comes second, as one that is still being made may take minutes.
                    let _alone = daemon.queues.alone(&queue(id.as_str())).await;
                    let _place = places.acquire().await;
                    daemon.carry_out(|daemon| end_if_due(daemon, id.clone())).await
                };
                if let Some(error) = ended.await.err().filter(|error| error.code != Code::ShuttingDown) {
                    log(format_args!("cannot end the sandbox {id} at its timeout: {error}"));
                    sleep(RETRY).await;
                }
                locked(&ending).remove(&id);
            });
        }
        sleep(TICK).await;
    }
}

pub(super) async fn end_if_due(daemon: Arc<Daemon>, id: VmId) -> Result<()> {
    let Some(sandbox) = Sandbox::find(&daemon, id.as_str())? else {
        return daemon.database.forget_sandbox(&id);
    };
    if sandbox.record.paused || sandbox.record.ends_at > unix_millis() {
        return Ok(());
    }
    let action = if sandbox.is_paused() { OnTimeout::Suspend } else { sandbox.record.terms.on_timeout };
    match action {
        OnTimeout::Delete => delete::vm(daemon, id.to_string(), true).await.map(drop),
        OnTimeout::Suspend => sandbox.pause(daemon, Verb::Suspend).await,
        OnTimeout::Stop => sandbox.pause(daemon, Verb::Stop).await,
    }
}
