//! The snapshots that belong to a VM, and the forks of races.

use ramet_base::error::Result;
use ramet_protocol::api::{SnapshotId, VmId};
use rusqlite::Connection;

use crate::columns::parsed;
use crate::database::Database;
use crate::deleted::CHECKPOINT_RANK;
use crate::page::{Page, Wanted};
use crate::records::{SnapshotRecord, VmRecord};
use crate::rows::read_snapshot;

impl Database {
    pub fn checkpoints(&self, vm: &VmId, wanted: &Wanted) -> Result<Page<SnapshotRecord>> {
        let query = "SELECT * FROM snapshots WHERE whole AND checkpoint IS NOT NULL AND source_vm_id = ?";
        self.page(query, "position", [vm.to_string().into()].into_iter(), wanted, read_snapshot)
    }

    /// The checkpoint that the VM's present state has grown from. A boot leaves it none, and so does
    /// a rollback to anything else.
    pub fn last_checkpoint(&self, vm: &VmRecord) -> Result<Option<SnapshotRecord>> {
        let query = "SELECT * FROM snapshots WHERE whole AND is_last AND source_vm_id = ?";
        Ok(self.rows(query, [vm.id.as_str()], read_snapshot)?.pop().filter(|last| {
            vm.snapshot_id.as_ref() == Some(&last.id)
                || last.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.instance == vm.folder)
        }))
    }

    pub fn unmark_last_checkpoint(&self, vm: &VmId) -> Result<()> {
        self.write(|connection| unmark_last(connection, vm.as_str()))
    }

    /// Hides checkpoints that are being removed. They count as partial until they are forgotten, and leave no
    /// tombstone.
    pub fn hide_checkpoints(&self, ids: &[SnapshotId]) -> Result<()> {
        self.write(|connection| {
            let mut hide = connection.prepare_cached("UPDATE snapshots SET whole = 0 WHERE id = ?")?;
            Ok(ids.iter().try_for_each(|id| hide.execute([id.as_str()]).map(drop))?)
        })
    }

    /// How many of a VM's snapshots since this time, in RFC 3339, have no memory and have this label.
    pub fn count_kept_disks(&self, vm: &VmId, label: &str, since: &str) -> Result<u64> {
        let query =
            "SELECT count(*) FROM snapshots WHERE source_vm_id = ? AND NOT has_memory AND created_at > ?
                     AND EXISTS (SELECT 1 FROM json_each(settings, '$.labels') WHERE key = ?)";
        Ok(self.rows(query, [vm.as_str(), since, label], |row| row.get(0))?.pop().unwrap_or(0))
    }

    pub fn racers(&self) -> Result<Vec<VmId>> {
        self.rows("SELECT id FROM racers", [], |row| parsed(row, "id"))
    }

    pub fn add_racers(&self, ids: &[VmId]) -> Result<()> {
        self.write(|connection| {
            let mut add = connection.prepare_cached("INSERT INTO racers VALUES (?)")?;
            Ok(ids.iter().try_for_each(|id| add.execute([id.as_str()]).map(drop))?)
        })
    }

    pub fn forget_racer(&self, id: &VmId) -> Result<()> {
        let forget = "DELETE FROM racers WHERE id = ?";
        self.write(|connection| Ok(connection.execute(forget, [id.as_str()]).map(drop)?))
    }
}

/// Makes a checkpoint its VM's last, which is never evicted. Does nothing for another snapshot, or for a
/// state that the VM is leaving.
pub(crate) fn mark_last(connection: &Connection, snapshot: &SnapshotRecord) -> Result<()> {
    if snapshot.checkpoint.as_ref().is_some_and(|checkpoint| !checkpoint.shown.reason.is_for_undo()) {
        unmark_last(connection, snapshot.source_vm_id.as_str())?;
        let mark = "UPDATE snapshots SET is_last = 1, rank = NULL WHERE id = ?";
        connection.prepare_cached(mark)?.execute([snapshot.id.as_str()])?;
    }
    Ok(())
}

fn unmark_last(connection: &Connection, vm: &str) -> Result<()> {
    let unmark = "UPDATE snapshots SET is_last = 0, rank = ? WHERE is_last AND source_vm_id = ?";
    Ok(connection.prepare_cached(unmark)?.execute((CHECKPOINT_RANK, vm)).map(drop)?)
}

/// For a VM that is being removed.
pub(crate) fn hide_all(connection: &Connection, vm: &VmId) -> Result<()> {
    let hide = "UPDATE snapshots SET whole = 0 WHERE checkpoint IS NOT NULL AND source_vm_id = ?";
    Ok(connection.prepare_cached(hide)?.execute([vm.as_str()]).map(drop)?)
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use ramet_protocol::api::{Checkpoint, CheckpointReason};

    use super::*;
    use crate::records::CheckpointRecord;
    use crate::samples::{order_of_eviction, vm};

    fn take(database: &Database, vm: &VmRecord, number: u8) -> SnapshotId {
        let shown = Checkpoint { label: None, reason: CheckpointReason::Timer };
        let checkpoint =
            Some(CheckpointRecord { shown, instance: vm.folder.clone(), taken_at: 0, step: None });
        let record =
            SnapshotRecord { checkpoint, ..SnapshotRecord::new(SnapshotId::from_random([number; 6]), vm) };
        database.begin_snapshot(&record).and_then(|()| database.finish_snapshot(&record.id)).unwrap();
        record.id
    }

    #[test]
    fn the_last_checkpoint_is_one_that_the_present_state_has_grown_from() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let vm = vm("a");
        let first = take(&database, &vm, 1);
        let second = take(&database, &vm, 2);
        let last = |vm: &VmRecord| database.last_checkpoint(vm).unwrap().map(|last| last.id);
        let rolled_back =
            |to: &SnapshotId| VmRecord { folder: "new".into(), snapshot_id: Some(to.clone()), ..vm.clone() };

        assert_eq!(last(&vm), Some(second.clone()));
        assert_eq!(last(&rolled_back(&second)), Some(second));
        assert_eq!(last(&rolled_back(&first)), None);
        database.unmark_last_checkpoint(&vm.id).unwrap();
        assert_eq!(last(&vm), None);
    }

    #[test]
    fn checkpoints_are_listed_apart_and_go_with_their_vm_and_the_last_is_never_evicted() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let vm = vm("a");
        database.add_vms(from_ref(&vm)).unwrap();
        let first = take(&database, &vm, 1);
        let second = take(&database, &vm, 2);
        assert_eq!(database.checkpoints(&vm.id, &Wanted::default()).unwrap().entries.len(), 2);
        assert!(database.snapshots(false, &Wanted::default()).unwrap().entries.is_empty());
        assert_eq!(order_of_eviction(&database), [first.as_str()]);

        database.delete_vm(&vm, None).unwrap();
        assert_eq!(database.partial_snapshots().unwrap(), [first, second]);
    }
}
