//! Reporting a full disk, and each VM whose writes wait for room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ramet_protocol::api::{EventKind, VmId};
use ramet_protocol::limits::DISK_RESERVE;
use tokio::time::sleep;
use tracing::warn;

use crate::state::Core;
use crate::storage::space::spare_bytes;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Never returns. It also renews the database's reserve once there is room.
pub(super) async fn watch(core: Arc<Core>) {
    let mut was_full = false;
    let mut waiting = HashSet::new();
    loop {
        let spare = spare_bytes(&core).unwrap_or(u64::MAX);
        let is_full = spare == 0;
        if is_full != was_full {
            warn!(
                "{}",
                if is_full {
                    "the data directory's disk is full, so guests' writes wait and new work is refused"
                } else {
                    "the data directory's disk has room again"
                }
            );
            core.journal.metrics.disk_full.set(is_full.into());
            core.stored_more.notify_one();
            was_full = is_full;
        }
        if spare >= DISK_RESERVE.0 {
            core.database.renew_reserve();
        }
        waiting = announce_waits(&core, is_full, &waiting).await;
        sleep(CHECK_INTERVAL).await;
    }
}

/// Returns the VMs that wait now. A quota does not show as a full disk, and is noticed when something else
/// reads a VM's counters.
async fn announce_waits(core: &Core, is_full: bool, before: &HashSet<VmId>) -> HashSet<VmId> {
    let mut running = core.running();
    running.retain(|(id, vmm)| is_full || before.contains(id) || vmm.waits_for_space());
    join_all(running.iter().map(|(_, vmm)| vmm.read_counters())).await;
    let mut now = HashSet::new();
    for (id, vmm) in running {
        match (before.contains(&id), vmm.waits_for_space()) {
            (false, true) => core.journal.announce(
                EventKind::DiskFull,
                id.as_str(),
                Some("its writes wait for room on the host"),
            ),
            (true, false) => {
                core.journal.announce(EventKind::DiskFreed, id.as_str(), Some("its writes go on"))
            }
            _ => {}
        }
        if vmm.waits_for_space() {
            // It would otherwise count as idle.
            vmm.activity.touch();
            now.insert(id);
        }
    }
    now
}
