//! Shutdown: suspend every VM, so that the daemon can end.

use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::{Code, VmId, VmState};

use super::power;
use crate::Daemon;
use crate::error::{Context, Result};
use crate::life::FOR_SHUTDOWN;

/// Waits for the verbs that are under way, and admits no more but kills and deletes. If a VM cannot be
/// suspended, it goes on running and so does the daemon.
pub async fn shutdown(daemon: Arc<Daemon>) -> Result<Vec<VmId>> {
    daemon.closing.send_replace(true);
    let _alone = daemon.gate.write().await;
    daemon.closing.send_replace(false);
    let running = daemon.database.running_vms()?;
    let outcomes = join_all(running.iter().map(|vm| suspend(&daemon, &vm.id))).await;
    let suspended = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    crate::bucket::replicate::drain(&daemon).await;
    let _no_kills = daemon.urgent_gate.write().await;
    daemon.database.sync().await?;
    daemon.finished.send_replace(true);
    Ok(suspended)
}

/// Nothing if it has just ended by itself, or was killed or deleted meanwhile.
async fn suspend(daemon: &Arc<Daemon>, id: &VmId) -> Result<Option<VmId>> {
    loop {
        let mut turn = match daemon.turn(id.as_str()).await {
            Err(_) if daemon.database.vm(id.as_str())?.is_none() => return Ok(None),
            turn => turn?,
        };
        let wishes = turn.wait_for_wishes().await;
        turn.vm.alarms.at_once = wishes.keep_awake || turn.vm.settings.life.idle_timeout_seconds.is_none();
        match power::put_to_sleep(&mut turn, Some(FOR_SHUTDOWN)).await {
            // A kill or a delete has gone ahead.
            Err(error) if error.code == Code::VmGone => continue,
            suspended => suspended.context(format!("cannot suspend {}", turn.vm.label()))?,
        }
        crate::bucket::replicate::hand_over(daemon, id).await;
        return Ok((turn.vm.state == VmState::Suspended).then_some(turn.vm.id));
    }
}
