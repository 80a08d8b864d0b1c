//! Ending each sandbox whose time is up. The times are in the database, so they outlast the daemon.

use std::sync::Arc;

use ramet_base::clock::unix_millis;
use ramet_base::due::run_when_due;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::VmId;
use ramet_store::sandboxes::OnTimeout;
use tokio::sync::Semaphore;

use super::sandbox::{Keep, Sandboxes};

/// Never returns.
pub async fn enforce_timeouts(sandboxes: Sandboxes) {
    run_when_due(|| sandboxes.due(), |id, permits| end(sandboxes.clone(), id, permits)).await
}

async fn end(sandboxes: Sandboxes, id: VmId, permits: Arc<Semaphore>) -> Result<()> {
    // The permit comes second, since a sandbox that is still being made may keep its lock for minutes.
    let _lock = sandboxes.lock(&id).await;
    let _permit = permits.acquire().await;
    let ended = sandboxes.batch(|sandboxes| end_if_due(sandboxes, id.clone())).await;
    ended.context(format!("cannot end the sandbox {id} at its timeout"))
}

pub(super) async fn end_if_due(sandboxes: Sandboxes, id: VmId) -> Result<()> {
    let Some(sandbox) = sandboxes.find(id.as_str())? else { return sandboxes.forget(&id) };
    if sandbox.record.paused || sandbox.record.ends_at > unix_millis() {
        return Ok(());
    }
    let action = if sandbox.is_paused() { OnTimeout::Suspend } else { sandbox.record.terms.on_timeout };
    match action {
        OnTimeout::Delete => sandboxes.engine.delete_vm(id.as_str(), true).await.map(drop),
        OnTimeout::Suspend => sandboxes.pause(sandbox, Keep::Memory).await,
        OnTimeout::Stop => sandboxes.pause(sandbox, Keep::OnlyDisk).await,
    }
}
