//! Noticing that a VM is idle, and putting it to sleep.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::Result;
use ramet_protocol::api::{Code, DeleteEvent, VmId};
use ramet_protocol::limits::WAITING_IDLE_SECONDS;
use ramet_store::{SuspendCause, VmRecord};
use tokio::time::sleep;
use tracing::warn;

use crate::memory::quiet;
use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::state::running::RunningVm;
use crate::storage::remove::remove_vm;
use crate::vm_lock::VmLock;

const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Checks whether the VM is idle, until this process ends.
pub async fn watch(core: Arc<Core>, id: VmId, vmm: Arc<RunningVm>) {
    let mut last = None;
    while let Ok(Some(vm)) = core.database.vm(id.as_str()) {
        let interval = idle_timeout(&vm, &vmm)
            .map(|timeout| (timeout / 4).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL));
        tokio::select! {
            _ = vmm.gone() => return,
            () = vmm.activity.rules_changed.notified() => continue,
            () = sleep(interval.unwrap_or_default()), if interval.is_some() => {}
        }
        last = quiet::check_activity(&core, &vmm, last, vm.settings.life.activity_threshold_bytes).await;
        if idle_timeout(&vm, &vmm).is_some_and(|timeout| vmm.activity.quiet_for() >= timeout) {
            let id = id.clone();
            match core.spawn(|core| time_out(core, id)).await {
                Err(error) if !matches!(error.code, Code::ShuttingDown | Code::VmNotFound) => {
                    warn!("cannot suspend {}, which is idle: {error}", vm.label());
                    vmm.activity.touch();
                }
                _ => {}
            }
        }
    }
}

/// The VM's idle timeout. A wait for a signal shortens it, unless a suspend would delete the VM.
fn idle_timeout(vm: &VmRecord, vmm: &RunningVm) -> Option<Duration> {
    let life = &vm.settings.life;
    let is_short = vmm.calls.is_waiting() && life.persistence.delete_event() != Some(DeleteEvent::OnSuspend);
    let longest = if is_short { WAITING_IDLE_SECONDS } else { u64::MAX };
    Some(Duration::from_secs(life.idle_timeout_seconds?.min(longest)))
}

async fn time_out(core: Arc<Core>, id: VmId) -> Result<()> {
    let mut lock = VmLock::acquire(&core, id.as_str()).await?;
    let Some(vmm) = lock.process() else { return Ok(()) };
    let Some(timeout) = idle_timeout(&lock.vm, &vmm) else { return Ok(()) };
    if !quiet::claim(&mut lock, timeout).await {
        return Ok(());
    }
    let ended = match lock.vm.settings.life.persistence.delete_event() {
        Some(DeleteEvent::OnSuspend) => remove_vm(&lock, None).await,
        _ if vmm.calls.is_waiting() => put_to_sleep(&mut lock, Some(SuspendCause::WaitsForSignal)).await,
        _ => put_to_sleep(&mut lock, Some(SuspendCause::Idle)).await,
    };
    if ended.is_err()
        && let Some(vmm) = lock.process()
    {
        vmm.stay();
    }
    ended
}
