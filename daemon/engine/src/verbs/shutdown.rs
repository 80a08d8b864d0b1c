//! Shutdown: suspend every VM, so that the daemon can end.

use std::sync::Arc;

use futures_util::future::join_all;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{Code, VmId, VmState};
use ramet_store::SuspendCause;

use crate::bucket::replicate;
use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::vm_lock::VmLock;

/// Waits for the verbs that are under way, and admits no more but kills and deletes. If a VM cannot be
/// suspended, it goes on running and so does the daemon.
pub async fn shutdown(core: Arc<Core>) -> Result<Vec<VmId>> {
    let _closed = core.gate.close().await;
    let running = core.database.running_vms()?;
    let outcomes = join_all(running.iter().map(|vm| suspend(&core, &vm.id))).await;
    let suspended = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    replicate::drain(&core).await;
    let _no_kills = core.gate.close_to_urgent_verbs().await;
    core.database.sync().await?;
    core.gate.finish();
    Ok(suspended)
}

/// `None` if it has just ended by itself, or was killed or deleted meanwhile.
async fn suspend(core: &Arc<Core>, id: &VmId) -> Result<Option<VmId>> {
    loop {
        let mut lock = match VmLock::acquire(core, id.as_str()).await {
            Err(_) if core.database.vm(id.as_str())?.is_none() => return Ok(None),
            lock => lock?,
        };
        let requests = lock.wait_for_wake_requests().await;
        lock.vm.alarms.at_once = requests.keep_awake || lock.vm.settings.life.idle_timeout_seconds.is_none();
        match put_to_sleep(&mut lock, Some(SuspendCause::Shutdown)).await {
            // A kill or a delete has gone ahead.
            Err(error) if error.code == Code::VmGone => continue,
            suspended => suspended.context(format!("cannot suspend {}", lock.vm.label()))?,
        }
        core.buckets.queue.hand_over(id).await;
        return Ok((lock.vm.state == VmState::Suspended).then_some(lock.vm.id));
    }
}
