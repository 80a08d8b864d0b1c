//! Reading a process's use twice a second, and holding its network to its share of what is left.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::locked;
use ramet_machine::Vmm;
use ramet_protocol::limits::BUDGET_CHECK_MILLIS;
use ramet_protocol::vmm::{Allowance, Status};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::shares::Channel;
use crate::usage::{ProcessUsage, device_bytes};

const CHECK_INTERVAL: Duration = Duration::from_millis(BUDGET_CHECK_MILLIS);

/// Never returns.
pub async fn count(vmm: &Arc<Vmm>, usage: &ProcessUsage) {
    let mut changed = usage.account.changed.subscribe();
    let mut allowing = None::<JoinHandle<_>>;
    loop {
        let status = vmm.read_counters().await;
        allot_to_ports(vmm, usage);
        // A VMM takes no order while it writes a snapshot, and its last allowance holds meanwhile.
        if allowing.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some(allowance) = status.and_then(|status| allot_to_device(vmm, usage, &status))
        {
            let vmm = vmm.clone();
            allowing = Some(tokio::spawn(async move { vmm.allow(allowance).await }));
        }
        let _ = timeout(CHECK_INTERVAL, changed.changed()).await;
    }
}

fn allot(usage: &ProcessUsage, key: (u32, Channel), moved: u64, allowance: Option<u64>) -> Option<u64> {
    let account = &usage.account;
    let left = account.read(|ledger| ledger.network_left(&account.budgets.rates))?;
    Some(locked(&account.shares).allot(key, left, moved, allowance))
}

pub fn allot_to_ports(vmm: &Vmm, usage: &ProcessUsage) {
    // A new allowance takes effect in the meter at once, so nothing of its last share is outstanding.
    vmm.meter.allow(allot(usage, (vmm.pid, Channel::Ports), usage.charged_port_bytes(), None));
}

/// Returns `None` if the VMM has the right allowance already.
fn allot_to_device(vmm: &Vmm, usage: &ProcessUsage, status: &Status) -> Option<Allowance> {
    let network_bytes =
        allot(usage, (vmm.pid, Channel::Device), device_bytes(status), status.network_allowance);
    (network_bytes != status.network_allowance)
        .then_some(Allowance { network_bytes, runner_pid: status.runner_pid })
}
