//! What goes on beside each process that has a budget: reading its use, holding its network to its
//! share, and at the limit warning it and putting it to sleep.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_protocol::agent::BUDGET_NOTICE;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::BUDGET_LOOK_MILLIS;
use ramet_protocol::vmm::{Allowance, Status};
use serde::de::IgnoredAny;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::shares::Way;
use super::tab::{Tab, device_bytes};
use crate::database::unix_millis;
use crate::error::Result;
use crate::verbs::power;
use crate::vmm::Vmm;
use crate::{Daemon, locked, log};

const LOOK: Duration = Duration::from_millis(BUDGET_LOOK_MILLIS);
/// How long another verb, or a guest that does not answer, can put the end off. The VM is then paused.
const SUSPEND_PATIENCE: Duration = Duration::from_secs(2);
const SUSPEND_RETRY: Duration = Duration::from_secs(30);

/// Goes on for as long as the process does. Boxed because it takes a turn, which may start another of these.
pub fn watch(vmm: Arc<Vmm>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let Some(tab) = vmm.meter.tab.get() else { return };
        tokio::select! {
            biased;
            _ = vmm.gone() => {}
            () = count(&vmm, tab) => {}
            () = enforce(&vmm, tab) => {}
        }
        // It may have ended before it had a tab.
        tab.close(vmm.meter.port_bytes());
    })
}

async fn count(vmm: &Arc<Vmm>, tab: &Tab) {
    let (mut changed, mut allowing) = (tab.account.changed.subscribe(), None::<JoinHandle<_>>);
    loop {
        let status = vmm.read_counters().await;
        allot_to_ports(vmm, tab);
        // A VMM takes no order while it writes a snapshot, and its last allowance holds meanwhile.
        if allowing.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some(allowance) = status.and_then(|status| allot_to_device(vmm, tab, &status))
        {
            let vmm = vmm.clone();
            allowing = Some(tokio::spawn(async move { vmm.allow(allowance).await }));
        }
        let _ = timeout(LOOK, changed.changed()).await;
    }
}

fn allot(tab: &Tab, key: (u32, Way), moved: u64, allowance: Option<u64>) -> Option<u64> {
    let account = &tab.account;
    let left = account.read(|book| book.network_left(&account.daemon.config.rates))?;
    Some(locked(&account.shares).allot(key, left, moved, allowance))
}

pub fn allot_to_ports(vmm: &Vmm, tab: &Tab) {
    // The meter obeys at once, so it holds nothing of its last share.
    vmm.meter.allow(allot(tab, (vmm.pid, Way::Ports), tab.charged_port_bytes(), None));
}

/// Nothing if the VMM has the right one.
fn allot_to_device(vmm: &Vmm, tab: &Tab, status: &Status) -> Option<Allowance> {
    let network_bytes = allot(tab, (vmm.pid, Way::Device), device_bytes(status), status.network_allowance);
    (network_bytes != status.network_allowance)
        .then_some(Allowance { network_bytes, runner_pid: status.runner_pid })
}

async fn enforce(vmm: &Arc<Vmm>, tab: &Tab) {
    let (mut news, mut noticed) = (tab.account.reached.subscribe(), None);
    loop {
        let (daemon, reached) = (&tab.account.daemon, *news.borrow_and_update());
        daemon.notify_guest(&tab.vm, BUDGET_NOTICE, reached.map(|reached| reached.warning()));
        let Some(reached) = reached else {
            noticed = None;
            if tab.is_paused() {
                if vmm.post::<IgnoredAny>("/resume", ()).await.is_err() {
                    sleep(LOOK).await;
                    continue;
                }
                tab.set_paused(false);
            }
            let _ = news.changed().await;
            continue;
        };
        tab.account.tell(&tab.vm);
        // A wall clock that is set back makes the grace period no longer.
        let latest = *noticed.get_or_insert_with(Instant::now) + Duration::from_millis(reached.grace_millis);
        let by_wall_clock =
            Duration::from_millis(reached.deadline.saturating_sub(unix_millis()).min(reached.grace_millis));
        tokio::select! {
            biased;
            _ = news.changed() => continue,
            () = sleep_until(latest.min(Instant::now() + by_wall_clock)) => {}
        }
        // Or a paused VM would count as idle, which deletes an ephemeral one.
        let _in_use = vmm.activity.hold();
        let mut suspending =
            Box::pin(daemon.carry_out(|daemon| suspend(daemon, tab.vm.clone(), vmm.clone())));
        let early = timeout(SUSPEND_PATIENCE * daemon.slowness(), &mut suspending).await.ok();
        if !matches!(early, Some(Ok(()))) {
            // Recorded first, so that no daemon's death leaves it paused for good.
            tab.set_paused(true);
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
                log(format_args!("cannot suspend {} at its budget, so it is paused: {error}", tab.vm));
            }
            sleep(SUSPEND_RETRY).await;
        };
        tokio::select! {
            _ = news.changed() => {}
            () = retry => {}
        }
    }
}

async fn suspend(daemon: Arc<Daemon>, id: VmId, vmm: Arc<Vmm>) -> Result<()> {
    let mut turn = daemon.turn(id.as_str()).await?;
    let Some(tab) = vmm.meter.tab.get().filter(|_| !vmm.has_ended()) else { return Ok(()) };
    // A raise changes the budget and then looks at this, so one of the two sees the other.
    daemon.database.set_held(&id, true)?;
    let Some(reached) = *tab.account.reached.borrow() else { return daemon.database.set_held(&id, false) };
    if !tab.is_paused() {
        turn.hear_wishes().await;
    }
    let suspended = power::put_to_sleep(&mut turn, Some(&reached.reason())).await;
    suspended.inspect_err(|_| drop(daemon.database.set_held(&id, turn.process().is_none())))
}
