//! Suspending a VM that runs: the part that a user's suspend shares with idling, admission and shutdown.

use ramet_base::error::Result;
use ramet_store::SuspendCause;
use tokio::time::Instant;

use crate::checkpoint::triggers;
use crate::vm_lock::VmLock;

/// Suspends a VM if it runs, and records why unless a user asked. Call [`VmLock::read_wake_requests`] first.
pub async fn put_to_sleep(lock: &mut VmLock, why: Option<SuspendCause>) -> Result<()> {
    let Some(vmm) = lock.process() else { return Ok(()) };
    let suspended = lock.core.saving(&vmm, async {
        // A shutdown waits less for this, since whoever asked for it may cut the power at a deadline.
        vmm.flush_guest(why == Some(SuspendCause::Shutdown)).await;
        vmm.read_counters().await;
        // The alarms must be on disk by the time that the VM is.
        lock.save_durably().await?;
        vmm.suspend().await
    });
    let began = Instant::now();
    let suspended = suspended.await.inspect(|()| lock.core.journal.metrics.took("suspend", began));
    if suspended.is_err() {
        vmm.stay();
    }
    let recorded = lock.catch_up_after(why).await;
    triggers::after_suspend(lock).await;
    lock.core.stored_more.notify_one();
    suspended.and(recorded)
}
