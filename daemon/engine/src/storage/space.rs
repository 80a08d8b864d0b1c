//! A disk that is full, or soon will be.
//!
//! New work is refused early enough that the running VMs can still be suspended. If the disk fills further,
//! each VMM holds its guest's writes by itself. The database has a reserve of its own.

use std::fs::File;

use futures_util::future::join_all;
use ramet_base::error::{Error, Result};
use ramet_images::MakeRoom;
use ramet_protocol::api::Code;
use ramet_protocol::limits::DISK_FOR_NEW_WORK;
use ramet_protocol::size::{MIB, Size};
use ramet_store::LAYER_RANK;
use tracing::warn;

use super::limit::{StorageUse, measure};
use super::remove::remove_snapshot;
use crate::state::Core;

const ADVICE: &str = "free disk space, or delete a VM or a snapshot";

/// What can be written before the disk counts as full.
pub fn spare_bytes(core: &Core) -> Result<u64> {
    Ok(ramet_snapshot::spare_bytes(File::open(core.home.path())?)?)
}

/// Fails only if the disk is full. For work on what exists, such as a wake or a snapshot.
pub fn check_not_full(core: &Core) -> Result<()> {
    if spare_bytes(core)? == 0 {
        return Err(Error::new(Code::NoSpace, format!("the data directory's disk is full; {ADVICE}")));
    }
    Ok(())
}

/// Whether these bytes fit. For a save that Ramet would otherwise try again and again, filling the disk each
/// time.
pub fn can_take(core: &Core, bytes: u64) -> bool {
    spare_bytes(core).is_ok_and(|spare| spare > bytes)
}

/// Fails unless there is room for a new VM, snapshot or image that takes this many bytes at once. Caches are
/// evicted to make it.
pub async fn check_room_for(core: &Core, bytes: u64) -> Result<()> {
    let needed = bytes.saturating_add(DISK_FOR_NEW_WORK.0);
    let host = core.host_memory();
    // No VM has more to save than its size, and no host more than it has in use.
    let at_most = core.admission.running_bytes().min(host.map_or(u64::MAX, |host| host.in_use()));
    if spare_bytes(core)? >= needed.saturating_add(at_most) {
        return Ok(());
    }
    let running = core.running();
    join_all(running.iter().map(|(_, vmm)| vmm.read_counters())).await;
    let (own, shared): (Vec<u64>, Vec<u64>) = running.iter().map(|(_, vmm)| vmm.unsaved_bytes()).unzip();
    // A layer that forks share is written once.
    let shared = shared.iter().sum::<u64>().min(host.map_or(u64::MAX, |host| host.shared));
    let unsaved = own.iter().sum::<u64>() + shared;
    loop {
        let spare = spare_bytes(core)?;
        if spare >= needed.saturating_add(unsaved) {
            return Ok(());
        }
        if !Box::pin(evict_a_cache(core)).await? {
            let [spare, needed, unsaved] = [spare, needed, unsaved].map(|bytes| Size(bytes / MIB * MIB));
            let message = format!(
                "the data directory's disk has {spare} to spare, and needs {needed} for this and {unsaved} \
                 to suspend the running VMs; {ADVICE}"
            );
            return Err(Error::new(Code::NoSpace, message));
        }
    }
}

/// Removes a cached layer of a spec, or else an image that can be fetched again. False if there is none.
pub async fn evict_a_cache(core: &Core) -> Result<bool> {
    for layer in core.database.evictable(LAYER_RANK..=LAYER_RANK)? {
        if let Ok(id) = layer.id.parse()
            && let Some(_lock) = core.locks.snapshots.try_exclusive(&id)
            && let Some(record) = core.database.snapshot(&layer.id)?
        {
            warn!("evicting the cached layer {}", record.label());
            return remove_snapshot(core, &record, None).await.map(|()| true);
        }
    }
    core.images.evict_one().await
}

/// As [`check_room_for`], but also within the storage limit. For untrusted data, which must not be able to
/// fill the disk or to have the operator's VMs evicted.
pub async fn check_fits(core: &Core, bytes: u64) -> Result<()> {
    if core.config.storage_budget.is_some() && matches!(measure(core, bytes).await?, StorageUse::Over(_)) {
        let size = Size(bytes.div_ceil(MIB).saturating_mul(MIB));
        let message =
            format!("its {size} would pass the storage budget; free disk space, or raise storageBudget");
        return Err(Error::new(Code::NoSpace, message));
    }
    check_room_for(core, bytes).await
}

/// [`check_room_for`] for an image. The images crate awaits it only if it has something to fetch.
pub fn for_image(core: &Core) -> MakeRoom<'_> {
    Box::pin(check_room_for(core, 0))
}
