//! The records of snapshots.

use ramet_protocol::api::{Name, Snapshot, SnapshotId, VmId};
use rusqlite::Row;

use super::{
    Database, Settings, check_name_is_free, from_json, optional, parsed, remember_deletion, to_json,
};
use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotRecord {
    pub id: SnapshotId,
    pub name: Option<Name>,
    pub source_vm_id: VmId,
    pub has_memory: bool,
    pub settings: Settings,
    pub created_at: String,
}

impl SnapshotRecord {
    pub fn label(&self) -> &str {
        self.name.as_ref().map_or(self.id.as_str(), Name::as_str)
    }

    pub fn into_api(self) -> Snapshot {
        Snapshot {
            snapshot_id: self.id.clone(),
            id: self.id,
            name: self.name,
            source_vm_id: self.source_vm_id,
            has_memory: self.has_memory,
            cpus: self.settings.cpus,
            memory_bytes: self.settings.memory_bytes,
            disk_bytes: self.settings.disk_bytes,
            image: self.settings.image,
            created_at: self.created_at,
        }
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            id: parsed(row, "id")?,
            name: optional(row, "name", |text| text.parse().ok())?,
            source_vm_id: parsed(row, "source_vm_id")?,
            has_memory: row.get("has_memory")?,
            settings: from_json(row, "settings")?,
            created_at: row.get("created_at")?,
        })
    }
}

impl Database {
    pub fn snapshot(&self, id_or_name: &str) -> Result<Option<SnapshotRecord>> {
        let query = "SELECT * FROM snapshots WHERE whole AND (id = ?1 OR name = ?1)";
        Ok(self.rows(query, [id_or_name], SnapshotRecord::read)?.pop())
    }

    pub fn deleted_snapshot(&self, id_or_name: &str) -> Result<Option<SnapshotId>> {
        self.deleted("snapshot", id_or_name)
    }

    pub fn snapshots(&self) -> Result<Vec<SnapshotRecord>> {
        self.rows("SELECT * FROM snapshots WHERE whole ORDER BY position", [], SnapshotRecord::read)
    }

    /// The snapshots that are being written or removed.
    pub fn partial_snapshots(&self) -> Result<Vec<SnapshotId>> {
        self.rows("SELECT id FROM snapshots WHERE NOT whole", [], |row| parsed(row, "id"))
    }

    /// Takes the snapshot's name. It is not listed until it is finished.
    pub fn begin_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.write(|connection| {
            check_name_is_free(connection, "snapshots", snapshot.name.as_ref())?;
            connection.execute(
                "INSERT INTO snapshots (id, name, source_vm_id, has_memory, settings, created_at, whole)
                 VALUES (?, ?, ?, ?, ?, ?, 0)",
                (
                    snapshot.id.as_str(),
                    snapshot.name.as_ref().map(Name::as_str),
                    snapshot.source_vm_id.as_str(),
                    snapshot.has_memory,
                    to_json(&snapshot.settings)?,
                    &snapshot.created_at,
                ),
            )?;
            Ok(())
        })
    }

    pub fn finish_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.change_snapshot("UPDATE snapshots SET whole = 1 WHERE id = ?", id)
    }

    /// Hides a snapshot and frees its name. It stays partial until it is forgotten.
    pub fn delete_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.write(|connection| {
            let id = snapshot.id.as_str();
            connection.execute("UPDATE snapshots SET whole = 0, name = NULL WHERE id = ?", [id])?;
            remember_deletion(connection, "snapshot", id, snapshot.name.as_ref())
        })
    }

    pub fn forget_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.change_snapshot("DELETE FROM snapshots WHERE id = ?", id)
    }

    fn change_snapshot(&self, statement: &str, id: &SnapshotId) -> Result<()> {
        self.write(|connection| Ok(connection.execute(statement, [id.as_str()]).map(drop)?))
    }
}
