//! A disk that is full, or soon will be.
//!
//! New work is refused while the running VMs can still be suspended. Further down is a floor, at which
//! each VMM holds its guest's writes by itself. The records have a reserve of their own, in
//! [`crate::database`].

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ramet_protocol::api::{Code, EventKind, VmId};
use ramet_protocol::limits::{DISK_FOR_NEW_WORK, DISK_RESERVE};
use ramet_protocol::size::{MIB, Size};
use tokio::time::sleep;

use super::eviction;
use super::host_memory::HostMemory;
use crate::error::{Error, Result};
use crate::{Daemon, log};

const LOOK: Duration = Duration::from_secs(1);
const ADVICE: &str = "free disk space, or delete a VM or a snapshot";

/// What can be written before the disk counts as full.
fn spare_bytes(daemon: &Daemon) -> Result<u64> {
    Ok(ramet_snapshot::spare_bytes(File::open(daemon.home.path())?)?)
}

/// For work on what exists, such as a wake or a snapshot.
pub fn check_not_full(daemon: &Daemon) -> Result<()> {
    if spare_bytes(daemon)? == 0 {
        return Err(Error::new(Code::NoSpace, format!("the data directory's disk is full; {ADVICE}")));
    }
    Ok(())
}

/// For a save that Ramet would try again and again, and that would fill the disk each time.
pub(super) fn can_take(daemon: &Daemon, bytes: u64) -> bool {
    spare_bytes(daemon).is_ok_and(|spare| spare > bytes)
}

/// For a new VM, snapshot or image that takes this many bytes at once. Caches give way to it.
pub async fn check_room_for(daemon: &Daemon, bytes: u64) -> Result<()> {
    let needed = bytes.saturating_add(DISK_FOR_NEW_WORK.0);
    let host = HostMemory::read();
    // No VM has more to save than its size, and no host more than it has in use.
    let at_most = daemon.ledger.running_bytes().min(host.map_or(u64::MAX, |host| host.in_use()));
    if spare_bytes(daemon)? >= needed.saturating_add(at_most) {
        return Ok(());
    }
    let running = daemon.running();
    join_all(running.iter().map(|(_, vmm)| vmm.read_counters())).await;
    let (own, shared): (Vec<u64>, Vec<u64>) = running.iter().map(|(_, vmm)| vmm.unsaved_bytes()).unzip();
    // A layer that forks share is written once.
    let shared = shared.iter().sum::<u64>().min(host.map_or(u64::MAX, |host| host.shared));
    let unsaved = own.iter().sum::<u64>() + shared;
    loop {
        let spare = spare_bytes(daemon)?;
        if spare >= needed.saturating_add(unsaved) {
            return Ok(());
        }
        if !Box::pin(eviction::evict_a_cache(daemon)).await? {
            let [spare, needed, unsaved] = [spare, needed, unsaved].map(|bytes| Size(bytes / MIB * MIB));
            let message = format!(
                "the data directory's disk has {spare} to spare, and needs {needed} for this and {unsaved} \
                 to suspend the running VMs; {ADVICE}"
            );
            return Err(Error::new(Code::NoSpace, message));
        }
    }
}

/// Tells of each VM whose writes wait, and renews the records' reserve once there is room.
pub(super) async fn watch(daemon: Arc<Daemon>) {
    let (mut was_full, mut waiting) = (false, HashSet::new());
    loop {
        let spare = spare_bytes(&daemon).unwrap_or(u64::MAX);
        let is_full = spare == 0;
        if is_full != was_full {
            log(if is_full {
                "the data directory's disk is full, so guests' writes wait and new work is refused"
            } else {
                "the data directory's disk has room again"
            });
            daemon.metrics.disk_full.set(is_full.into());
            daemon.stored_more.notify_one();
            was_full = is_full;
        }
        if spare >= DISK_RESERVE.0 {
            daemon.database.renew_reserve();
        }
        waiting = announce_waits(&daemon, is_full, &waiting).await;
        sleep(LOOK).await;
    }
}

/// Returns the VMs that wait now. A quota does not show as a full disk, and is noticed when something else
/// reads a VM's counters.
async fn announce_waits(daemon: &Daemon, is_full: bool, before: &HashSet<VmId>) -> HashSet<VmId> {
    let mut running = daemon.running();
    running.retain(|(id, vmm)| is_full || before.contains(id) || vmm.waits_for_space());
    join_all(running.iter().map(|(_, vmm)| vmm.read_counters())).await;
    let mut now = HashSet::new();
    for (id, vmm) in running {
        match (before.contains(&id), vmm.waits_for_space()) {
            (false, true) => daemon.announce(
                EventKind::DiskFull,
                id.as_str(),
                Some("its writes wait for room on the host"),
            ),
            (true, false) => daemon.announce(EventKind::DiskFreed, id.as_str(), Some("its writes go on")),
            _ => {}
        }
        if vmm.waits_for_space() {
            // Or it would pass for idle.
            vmm.activity.touch();
            now.insert(id);
        }
    }
    now
}
