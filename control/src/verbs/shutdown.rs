//! Shutdown: suspend every VM, so that the daemon can end.

use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::{Code, VmId};

use super::power;
use crate::Daemon;
use crate::error::Result;
use crate::lifecycle::Verb;

/// Waits for the verbs that are under way, and admits no more. If a VM cannot be suspended, it
/// goes on running and so does the daemon.
pub async fn shutdown(daemon: Arc<Daemon>) -> Result<Vec<VmId>> {
    let _alone = daemon.gate.write().await;
    let running = daemon.database.running_vms()?;
    let suspends = running.iter().map(|id| power::apply(daemon.clone(), id.to_string(), Verb::Suspend));
    let mut suspended = Vec::new();
    for outcome in join_all(suspends).await {
        match outcome {
            Ok(outcome) => suspended.push(outcome.vm.id),
            // It has just powered itself off.
            Err(error) if error.code == Code::WrongState => {}
            Err(error) => return Err(error),
        }
    }
    daemon.database.sync().await?;
    daemon.finished.send_replace(true);
    Ok(suspended)
}
