//! What this daemon knows of its VMs' leases, and of what it has pushed.

use ramet_base::error::Result;
use ramet_protocol::api::{SnapshotId, VmId};

use crate::columns::{from_json, parsed, to_json, unreadable};
use crate::database::Database;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseState {
    /// The VM may run.
    Held,
    /// The bucket may say that anyone can take it. This is on disk before the bucket is told.
    Released,
    /// Another daemon has had it since, so the copy here is out of date.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseRecord {
    pub bucket: String,
    pub standing: LeaseState,
    pub epoch: u64,
    pub starts: u64,
    /// Whether `vm push` gave it up, and not replication.
    pub is_pushed: bool,
    /// Whether the bucket is known to say that it is released.
    pub is_offered: bool,
}

impl Database {
    pub fn holder_id(&self) -> Result<String> {
        Ok(self.rows("SELECT id FROM holder", [], |row| row.get(0))?.pop().unwrap_or_default())
    }

    pub fn lease(&self, vm: &VmId) -> Result<Option<LeaseRecord>> {
        let found = self.rows("SELECT * FROM leases WHERE vm = ?", [vm.as_str()], |row| {
            let standing = match row.get_ref("standing")?.as_str()? {
                "held" => LeaseState::Held,
                "released" => LeaseState::Released,
                "lost" => LeaseState::Lost,
                _ => return Err(unreadable("standing")),
            };
            Ok(LeaseRecord {
                bucket: row.get("bucket")?,
                standing,
                epoch: row.get("epoch")?,
                starts: row.get("starts")?,
                is_pushed: row.get("is_pushed")?,
                is_offered: row.get("is_offered")?,
            })
        });
        Ok(found?.pop())
    }

    /// Records that this daemon holds the lease. This counts as a start of the VM.
    pub fn hold_lease(&self, vm: &VmId, bucket: &str, epoch: u64) -> Result<()> {
        let upsert = "INSERT INTO leases (vm, bucket, standing, epoch) VALUES (?1, ?2, 'held', ?3)
                      ON CONFLICT DO UPDATE SET bucket = ?2, standing = 'held', epoch = ?3, starts = starts + 1,
                                                is_pushed = 0, is_offered = 0";
        self.changes(upsert, (vm.as_str(), bucket, epoch)).map(drop)
    }

    /// No copy of the VM starts until [`Self::hold_lease`].
    pub fn bar_lease(&self, vm: &VmId, bucket: &str, epoch: u64) -> Result<()> {
        let upsert = "INSERT INTO leases (vm, bucket, standing, epoch) VALUES (?1, ?2, 'lost', ?3)
                      ON CONFLICT DO UPDATE SET bucket = ?2, standing = 'lost', epoch = ?3";
        self.changes(upsert, (vm.as_str(), bucket, epoch)).map(drop)
    }

    /// False if the lease has not been given up.
    pub fn mark_pushed(&self, vm: &VmId) -> Result<bool> {
        self.changes("UPDATE leases SET is_pushed = 1 WHERE vm = ? AND standing = 'released'", [vm.as_str()])
    }

    pub fn mark_offered(&self, vm: &VmId) -> Result<()> {
        self.changes("UPDATE leases SET is_offered = 1 WHERE vm = ? AND standing = 'released'", [vm.as_str()])
            .map(drop)
    }

    /// The VMs whose lease was given up here, with no word yet from the bucket.
    pub fn unconfirmed_releases(&self) -> Result<Vec<VmId>> {
        let query = "SELECT vm FROM leases WHERE standing = 'released' AND NOT is_offered";
        self.rows(query, [], |row| parsed(row, "vm"))
    }

    /// Gives a new local record the epoch of a lease that already existed in the bucket.
    pub fn carry_on_lease(&self, vm: &VmId, epoch: u64) -> Result<()> {
        self.changes("UPDATE leases SET epoch = ? WHERE vm = ? AND epoch = 0", (epoch, vm.as_str())).map(drop)
    }

    /// False if the lease is not held. Of this and [`Self::release_lease`], the first wins.
    pub fn start_under_lease(&self, vm: &VmId) -> Result<bool> {
        self.changes(
            "UPDATE leases SET starts = starts + 1 WHERE vm = ? AND standing = 'held'",
            [vm.as_str()],
        )
    }

    /// False if the VM has started since `seen` was read.
    pub fn release_lease(&self, vm: &VmId, seen: &LeaseRecord, is_pushed: bool) -> Result<bool> {
        let update = "UPDATE leases SET standing = 'released', is_pushed = ?
                      WHERE vm = ? AND starts = ? AND standing = 'held'";
        self.changes(update, (is_pushed, vm.as_str(), seen.starts))
    }

    /// Returns false if it was marked as lost already, or if the VM has been taken back since `seen` was
    /// read.
    pub fn lose_lease(&self, vm: &VmId, seen: &LeaseRecord) -> Result<bool> {
        let update = "UPDATE leases SET standing = 'lost' WHERE vm = ? AND epoch = ? AND standing != 'lost'";
        self.changes(update, (vm.as_str(), seen.epoch))
    }

    pub fn forget_lease(&self, vm: &VmId, seen: &LeaseRecord) -> Result<()> {
        self.changes("DELETE FROM leases WHERE vm = ? AND epoch = ?", (vm.as_str(), seen.epoch)).map(drop)
    }

    /// The layers of the VM's last push, or else of its parent's.
    pub fn pushed_layers(&self, vm: &VmId, bucket: &str) -> Result<Vec<String>> {
        let query = "SELECT layers FROM pushed_layers
                     WHERE bucket = ?2 AND vm IN (?1, (SELECT parent_id FROM vms WHERE id = ?1)) ORDER BY vm = ?1";
        Ok(self.rows(query, [vm.as_str(), bucket], |row| from_json(row, "layers"))?.pop().unwrap_or_default())
    }

    /// Nothing is kept for a VM that is not here.
    pub fn set_pushed_layers(&self, vm: &VmId, bucket: &str, layers: &[String]) -> Result<()> {
        let upsert = "INSERT OR REPLACE INTO pushed_layers SELECT id, ?, ? FROM vms WHERE id = ?";
        self.changes(upsert, (bucket, to_json(&layers)?, vm.as_str())).map(drop)
    }

    /// The few snapshots that are likeliest to share layers with a state of this VM.
    pub fn kindred_snapshots(&self, vm: &VmId) -> Result<Vec<SnapshotId>> {
        let query =
            "SELECT id FROM snapshots WHERE whole ORDER BY source_vm_id = ? DESC, position DESC LIMIT 4";
        self.rows(query, [vm.as_str()], |row| parsed(row, "id"))
    }
}
