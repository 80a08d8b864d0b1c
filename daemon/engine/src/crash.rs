//! Deciding whether a VM that has crashed is to recover. [`crate::replace::recover`] then brings it back.

use std::time::Duration;

use ramet_base::clock::{rfc3339, since_epoch};
use ramet_base::error::Result;
use ramet_protocol::limits::{MAX_KEPT_DISKS, MAX_RECOVERIES_PER_HOUR};
use ramet_store::{Database, VmRecord};

/// Marks the snapshot of a crashed VM's disk. Its value is that VM's id.
pub const KEPT_DISK_LABEL: &str = "ramet/crashed";

const HOUR: Duration = Duration::from_secs(3600);

/// Marks a VM that has crashed for recovery, if its settings ask for that. Returns the reason if they do and
/// it cannot recover. The caller saves the record.
pub fn arm(database: &Database, vm: &mut VmRecord) -> Option<String> {
    if !vm.settings.life.checkpoints.recover {
        return None;
    }
    let obstacle = obstacle(database, vm).unwrap_or_else(|error| Some(error.message));
    if obstacle.is_none() {
        vm.interrupted = true;
        vm.alarms.at_once = true;
    }
    obstacle.map(|why| format!("it does not recover by itself, as {why}"))
}

fn obstacle(database: &Database, vm: &VmRecord) -> Result<Option<String>> {
    let since = rfc3339(since_epoch().saturating_sub(HOUR));
    Ok(if database.last_checkpoint(vm)?.is_none() {
        Some("it has no checkpoint to go back to".to_owned())
    } else if database.count_kept_disks(&vm.id, KEPT_DISK_LABEL, &since)? >= MAX_RECOVERIES_PER_HOUR {
        Some(format!("it has done so {MAX_RECOVERIES_PER_HOUR} times in the last hour"))
    } else if database.count_kept_disks(&vm.id, KEPT_DISK_LABEL, "")? >= MAX_KEPT_DISKS {
        Some(format!(
            "{MAX_KEPT_DISKS} of its disks are kept already, as snapshots labelled {KEPT_DISK_LABEL}"
        ))
    } else {
        None
    })
}
