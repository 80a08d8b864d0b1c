//! Bringing a VM back from its last checkpoint after a crash.
//!
//! The crash leaves the VM stopped and interrupted, with an alarm that is due, and all of that is
//! in its record. Whatever starts it next, in this daemon or a later one, comes here instead of booting.

use std::time::{Duration, SystemTime};

use ramet_protocol::api::{Code, EventDetails, EventKind, SnapshotId};
use ramet_protocol::limits::{MAX_KEPT_DISKS, MAX_RECOVERIES_PER_HOUR};
use tokio::time::Instant;

use crate::actor::Actor;
use crate::calls::signals;
use crate::database::{SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::log;
use crate::turn::Turn;
use crate::verbs::rollback::Successor;
use crate::verbs::snapshot;

/// Marks the snapshot of a crashed VM's disk. Its value is that VM's id.
const KEPT_DISK_LABEL: &str = "ramet/crashed";
const HOUR: Duration = Duration::from_secs(3600);

/// For a VM whose process has ended with nobody asking. Returns why it will not come back although
/// it should, if so. The caller saves the record.
pub fn arm(turn: &mut Turn) -> Option<String> {
    if !turn.vm.settings.life.checkpoints.recover {
        return None;
    }
    let obstacle = obstacle(turn).unwrap_or_else(|error| Some(error.message));
    if obstacle.is_none() {
        (turn.vm.interrupted, turn.vm.alarms.at_once) = (true, true);
    }
    obstacle.map(|why| format!("it does not recover by itself, as {why}"))
}

fn obstacle(turn: &Turn) -> Result<Option<String>> {
    let database = &turn.daemon.database;
    let since = SystemTime::now().max(SystemTime::UNIX_EPOCH + HOUR) - HOUR;
    let since = humantime::format_rfc3339_seconds(since).to_string();
    Ok(if database.last_checkpoint(&turn.vm)?.is_none() {
        Some("it has no checkpoint to go back to".to_owned())
    } else if database.count_kept_disks(&turn.vm.id, KEPT_DISK_LABEL, &since)? >= MAX_RECOVERIES_PER_HOUR {
        Some(format!("it has done so {MAX_RECOVERIES_PER_HOUR} times in the last hour"))
    } else if database.count_kept_disks(&turn.vm.id, KEPT_DISK_LABEL, "")? >= MAX_KEPT_DISKS {
        Some(format!(
            "{MAX_KEPT_DISKS} of its disks are kept already, as snapshots labelled {KEPT_DISK_LABEL}"
        ))
    } else {
        None
    })
}

/// Whether the VM has crashed, and its next start is to go back to its last checkpoint.
pub fn is_due(vm: &VmRecord) -> bool {
    vm.interrupted && vm.settings.life.checkpoints.recover
}

/// For a verb whose work the recovery would undo, or that would take its checkpoint away.
pub fn refuse_if_due(turn: &Turn) -> Result<()> {
    if is_due(&turn.vm)
        && turn.process().is_none()
        && turn.daemon.database.last_checkpoint(&turn.vm)?.is_some()
    {
        return Err(Error::new(Code::WrongState, "it has crashed, and has yet to recover; start it first"));
    }
    Ok(())
}

/// For a stopped VM that is to start. False if it should boot from its disk after all.
pub async fn instead_of_boot(turn: &mut Turn) -> Result<bool> {
    let Some(last) = turn.daemon.database.last_checkpoint(&turn.vm)?.filter(|_| is_due(&turn.vm)) else {
        return Ok(false);
    };
    match Actor::Ramet.does(go_back(turn, &last.id)).await {
        Ok(()) => Ok(true),
        // No later try would do better, and the disk is whole.
        Err(error)
            if turn.process().is_none()
                && matches!(
                    error.code,
                    Code::Damaged | Code::BadRequest | Code::GuestFailed | Code::SnapshotNotFound
                ) =>
        {
            log(format_args!(
                "{} boots from its disk, as {} is of no use: {error}",
                turn.vm.label(),
                last.id
            ));
            Ok(false)
        }
        Err(error) => Err(error).context(format!("cannot recover from {}", last.id)),
    }
}

async fn go_back(turn: &mut Turn, checkpoint: &SnapshotId) -> Result<()> {
    let (daemon, begun) = (turn.daemon.clone(), Instant::now());
    let (checkpoint, _held) = daemon.look_at_snapshot(checkpoint.as_str()).await?;
    let disk = keep_disk(turn).await?;
    checkpoint.checkpoint.iter().for_each(|it| signals::untake_since(&daemon, &turn.vm.id, it.taken_at));
    let (vm, message) =
        (turn.vm.id.clone(), format!("the disk that it had at the crash is the snapshot {disk}"));
    let tell = || {
        let details = EventDetails {
            snapshot_id: Some(checkpoint.id.clone()),
            name: checkpoint.checkpoint.as_ref().and_then(|checkpoint| checkpoint.shown.label.clone()),
            duration_ms: Some(begun.elapsed().as_millis() as u64),
            ..EventDetails::default()
        };
        daemon.event(EventKind::Recovered, vm.as_str(), Some(&message), details)
    };
    Successor::prepare(&daemon, &turn.vm, &checkpoint).await?.swap_in(turn, tell).await
}

/// Its id comes from the crash, so that a second try keeps no second copy.
async fn keep_disk(turn: &Turn) -> Result<SnapshotId> {
    let mut id = [0; 6];
    let crash = format!("{} {}", turn.vm.folder, turn.vm.used_at);
    blake3::Hasher::new().update(crash.as_bytes()).finalize_xof().fill(&mut id);
    let mut record = SnapshotRecord::new(SnapshotId::from_random(id), &turn.vm);
    if turn.daemon.database.snapshot(record.id.as_str())?.is_some() {
        return Ok(record.id);
    }
    record.settings.labels.insert(KEPT_DISK_LABEL.to_owned(), turn.vm.id.to_string());
    Ok(snapshot::store(turn, record).await?.id)
}
