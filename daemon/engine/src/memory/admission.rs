//! Keeping the running VMs within the host's memory.
//!
//! A guest takes memory only as it touches it, and forks share theirs, so a VM's size says little of what it
//! will take. A start therefore needs only a little room above a reserve, and [`crate::policy`] keeps that
//! reserve free afterwards. The operator's memory limit counts whole sizes instead.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ramet_base::actor::Actor;
use ramet_base::error::{Error, Result};
use ramet_machine::Vmm;
use ramet_protocol::api::Code;
use ramet_snapshot::memory::DENSE_ONE_IN;
use ramet_store::{SuspendCause, VmRecord};
use tokio::time::sleep;
use tracing::warn;

use super::page_out::page_one_out;
use super::quiet;
use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::state::admission::{Admission, Loan, Room, Ticket};
use crate::storage::space;
use crate::vm_lock::VmLock;

/// A VM that has been quiet for this long may be suspended to make room.
const QUIET: Duration = Duration::from_millis(500);
/// How many tries may free nothing before a start is refused.
const MAX_FAILED_TRIES: u32 = 3;

/// Sets memory aside for a copy of what this VM has changed. `None` if that could eat into the reserve. A
/// seal also copies the gaps between changed pages that lie close together, up to the VM's `size`.
pub fn lend_for_fork<'a>(core: &'a Core, parent: &Vmm, size: u64) -> Option<Loan<'a>> {
    let changed = parent.memory().unwrap_or_default().private;
    core.admission.lend(changed.saturating_mul(DENSE_ONE_IN).min(size), core.room())
}

/// Makes room for all of these VMs by suspending idle ones or paging others out, or refuses.
pub async fn admit<'a>(core: &'a Arc<Core>, vms: &[VmRecord]) -> Result<Ticket<'a>> {
    vms.iter().try_for_each(|vm| core.budgets.check(vm))?;
    space::check_not_full(core)?;
    let _making_room = core.admission.making_room.clone();
    let mut failed_tries = 0;
    // Guests that fill up again could otherwise be paged out for ever.
    let mut page_outs = 0..core.admission.running_count();
    loop {
        let room = core.room();
        let lack = match core.admission.ticket(vms, room) {
            Ok(ticket) => return Ok(ticket),
            Err(lack) => lack,
        };
        if Admission::default().ticket(vms, Room { available: u64::MAX, ..room }).is_err() {
            return Err(Error::new(Code::NoMemory, format!("{lack}; ask for less")));
        }
        if failed_tries == MAX_FAILED_TRIES {
            return Err(Error::new(Code::NoMemory, format!("{lack}; no VM is idle, so suspend or stop one")));
        }
        let is_within_limit = core.admission.ticket(vms, Room { available: u64::MAX, ..room }).is_ok();
        let has_freed = is_within_limit && page_outs.next().is_some() && Box::pin(page_one_out(core)).await
            || Actor::Ramet.scope(Box::pin(suspend_an_idle_vm(core))).await;
        if !has_freed {
            failed_tries += 1;
        }
    }
}

/// Suspends a VM to free its memory. It may only have been waiting for something, so it wakes when there is
/// room again.
pub async fn suspend_until_room(lock: &mut VmLock) -> Result<()> {
    lock.vm.alarms.at_once = true;
    put_to_sleep(lock, Some(SuspendCause::MemoryShort)).await
}

/// Watches the VMs that may idle, and suspends the one that has been quiet for longest.
pub async fn suspend_an_idle_vm(core: &Arc<Core>) -> bool {
    let may_idle = |vm: VmRecord| {
        let vmm = core.process(&vm.id).filter(|_| vm.settings.life.idle_timeout_seconds.is_some())?;
        Some((vm, vmm))
    };
    let mut candidates: Vec<_> =
        core.database.running_vms().unwrap_or_default().into_iter().filter_map(may_idle).collect();
    join_all(candidates.iter().map(|(vm, vmm)| watch_briefly(core, vm, vmm))).await;
    candidates.sort_by_cached_key(|(_, vmm)| Reverse(vmm.activity.quiet_for()));
    for (vm, _) in candidates {
        // The caller may hold a VM's lock, so this must not wait for another.
        if let Some(mut lock) = VmLock::try_acquire(core, &vm.id).await
            && quiet::claim(&mut lock, QUIET).await
            && suspend_until_room(&mut lock).await.inspect_err(|error| warn!("{error}")).is_ok()
        {
            return true;
        }
    }
    false
}

async fn watch_briefly(core: &Core, vm: &VmRecord, vmm: &Vmm) {
    let first = vmm.sample().await;
    sleep(QUIET).await;
    quiet::check_activity(core, vmm, first, vm.settings.life.activity_threshold_bytes).await;
}
