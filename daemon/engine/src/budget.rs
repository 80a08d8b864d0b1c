//! Acting on a budget that is used up: warning each guest, and after the grace period putting it to sleep.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_budgets::ProcessUsage;
use ramet_machine::meter::Budgeted;
use ramet_protocol::agent::BUDGET_NOTICE;
use ramet_protocol::api::{ChangeBudget, Code, Event, VmId};
use ramet_protocol::limits::BUDGET_CHECK_MILLIS;
use ramet_store::{SuspendCause, VmRecord};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::state::running::RunningVm;
use crate::vm_lock::VmLock;

const CHECK_INTERVAL: Duration = Duration::from_millis(BUDGET_CHECK_MILLIS);
/// How long another verb, or a guest that does not answer, can delay the suspend. The VM is then paused.
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(2);
const SUSPEND_RETRY: Duration = Duration::from_secs(30);

/// Gives a recorded VM a budget, unless it has one. Returns whether it did, and only then stores `events`.
pub fn give(core: &Arc<Core>, vm: &VmId, limits: &ChangeBudget, events: &[Event]) -> Result<bool> {
    let members = core.budgets.create(vm, limits, events)?;
    // A start registers its process and then checks for a budget. This goes the other way round, so one of
    // the two sees the other.
    for id in &members {
        if let Some(vmm) = core.process(id)
            && let Some(member) = core.database.vm(id.as_str())?
        {
            attach(core, &member, &vmm, true)?;
        }
    }
    Ok(!members.is_empty())
}

/// Charges a VM's process to its budget from now on, if it has one. `is_older` says that the process began before
/// the budget did.
pub fn attach(core: &Arc<Core>, vm: &VmRecord, vmm: &Arc<RunningVm>, is_older: bool) -> Result<()> {
    let Some(account) = core.budgets.account(&vm.id)? else { return Ok(()) };
    let mut is_new = false;
    let usage = vmm.usage.get_or_init(|| {
        is_new = true;
        ProcessUsage::open(account, vm, vmm, is_older)
    });
    if is_new {
        tokio::spawn(watch(core.clone(), vm.id.clone(), vmm.clone(), usage.clone()));
    }
    core.database.set_held(&vm.id, false)
}

/// Charges the process and enforces its budget, until it ends.
async fn watch(core: Arc<Core>, id: VmId, vmm: Arc<RunningVm>, usage: Arc<ProcessUsage>) {
    tokio::select! {
        biased;
        _ = vmm.gone() => {}
        () = usage.follow(&vmm) => {}
        () = enforce(&core, &id, &vmm, &usage) => {}
    }
    // It may have ended before it was attached.
    usage.close(vmm.meter.port_bytes());
}

async fn enforce(core: &Arc<Core>, id: &VmId, vmm: &Arc<RunningVm>, usage: &ProcessUsage) {
    let mut changes = usage.reached();
    let mut noticed = None;
    loop {
        let reached = *changes.borrow_and_update();
        vmm.calls.set_notice(BUDGET_NOTICE, reached.map(|reached| reached.warning()));
        let Some(reached) = reached else {
            noticed = None;
            if usage.is_paused() {
                if vmm.resume().await.is_err() {
                    sleep(CHECK_INTERVAL).await;
                    continue;
                }
                usage.set_paused(false);
            }
            let _ = changes.changed().await;
            continue;
        };
        usage.announce_if_reached();
        // A wall clock that is set back makes the grace period no longer.
        let latest = *noticed.get_or_insert_with(Instant::now) + Duration::from_millis(reached.grace_millis);
        let by_wall_clock =
            Duration::from_millis(reached.deadline.saturating_sub(unix_millis()).min(reached.grace_millis));
        tokio::select! {
            biased;
            _ = changes.changed() => continue,
            () = sleep_until(latest.min(Instant::now() + by_wall_clock)) => {}
        }
        // A paused VM would otherwise count as idle, which deletes an ephemeral one.
        let _in_use = vmm.activity.hold();
        let mut suspending = Box::pin(core.spawn(|core| suspend(core, id.clone(), vmm.clone())));
        let early = timeout(core.host.time_scale().of(SUSPEND_TIMEOUT), &mut suspending).await.ok();
        if !matches!(early, Some(Ok(()))) {
            // Recorded first, so that the next daemon resumes the VM if this one dies.
            usage.set_paused(true);
            let _ = vmm.pause().await;
        }
        let retry = async {
            let suspended = match early {
                Some(suspended) => suspended,
                None => suspending.await,
            };
            if let Some(error) =
                suspended.err().filter(|error| !matches!(error.code, Code::ShuttingDown | Code::VmNotFound))
            {
                warn!("cannot suspend {id} at its budget, so it is paused: {error}");
            }
            sleep(SUSPEND_RETRY).await;
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = retry => {}
        }
    }
}

async fn suspend(core: Arc<Core>, id: VmId, vmm: Arc<RunningVm>) -> Result<()> {
    let mut lock = VmLock::acquire(&core, id.as_str()).await?;
    let Some(usage) = vmm.usage.get().filter(|_| !vmm.has_ended()) else { return Ok(()) };
    // A raise changes the budget and then reads this flag. This goes the other way round, so one of the two
    // sees the other.
    core.database.set_held(&id, true)?;
    let Some(reached) = *usage.reached().borrow() else { return core.database.set_held(&id, false) };
    if !usage.is_paused() {
        lock.read_wake_requests().await;
    }
    let suspended = put_to_sleep(&mut lock, Some(SuspendCause::Budget(reached.reason()))).await;
    suspended.inspect_err(|_| drop(core.database.set_held(&id, lock.process().is_none())))
}
