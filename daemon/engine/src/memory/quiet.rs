//! Finding out whether a running VM is in use.

use std::time::Duration;

use ramet_machine::Vmm;
use ramet_machine::activity::Sample;

use crate::state::Core;
use crate::vm_lock::VmLock;

/// Samples the VM, and notes any activity since the sample `last`. Without two samples to compare, the VM
/// counts as active.
pub async fn check_activity(core: &Core, vmm: &Vmm, last: Option<Sample>, threshold: u64) -> Option<Sample> {
    let now = vmm.sample().await;
    if now
        .zip(last)
        .is_none_or(|(now, last)| now.shows_activity_since(&last, threshold, core.host.busy_cpu_percent()))
    {
        vmm.activity.touch();
    }
    vmm.activity.set_awaits_answer(vmm.meter.awaits_answer());
    now
}

/// Whether the VM has been quiet for this long and does not ask to stay awake. If so, requests wait
/// for its lock from now on, and so wake it again: the caller must end its process.
pub async fn claim(lock: &mut VmLock, quiet: Duration) -> bool {
    let Some(vmm) = lock.process().filter(|vmm| vmm.activity.quiet_for() >= quiet) else { return false };
    if lock.read_wake_requests().await.keep_awake {
        vmm.activity.touch();
        return false;
    }
    // The guest may have sent a request since the last check.
    vmm.read_counters().await;
    vmm.activity.set_awaits_answer(vmm.meter.awaits_answer());
    // A request takes its hold and then checks this flag. This goes the other way round, so one of the two
    // sees the other.
    vmm.prepare_to_sleep();
    let is_idle = vmm.activity.quiet_for() >= quiet;
    if !is_idle {
        vmm.stay();
    }
    is_idle
}
