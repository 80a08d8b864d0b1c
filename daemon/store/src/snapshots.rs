//! The table of snapshots.

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_protocol::api::{Name, SnapshotId};
use rusqlite::Connection;

use crate::checkpoints::mark_last;
use crate::columns::{parsed, to_json};
use crate::database::{Database, check_name_is_free};
use crate::deleted::{LAYER_RANK, RecordKind, Tombstone, bury, rank, unbury};
use crate::page::{Page, Wanted, next_position};
use crate::records::SnapshotRecord;
use crate::rows::read_snapshot;

impl Database {
    pub fn snapshot(&self, id_or_name: &str) -> Result<Option<SnapshotRecord>> {
        let query = "SELECT * FROM snapshots WHERE whole AND (id = ?1 OR name = ?1)";
        Ok(self.rows(query, [id_or_name], read_snapshot)?.pop())
    }

    /// The newest that has this key.
    pub fn snapshot_by_key(&self, key: &str) -> Result<Option<SnapshotRecord>> {
        let query = "SELECT * FROM snapshots WHERE whole AND cache_key = ? ORDER BY position DESC LIMIT 1";
        Ok(self.rows(query, [key], read_snapshot)?.pop())
    }

    /// Takes a build step out of the cache. Returns whether this call was the one to do that.
    pub fn take_cache_key(&self, id: &SnapshotId) -> Result<bool> {
        let update = "UPDATE snapshots SET cache_key = NULL WHERE id = ? AND cache_key IS NOT NULL";
        self.write(|connection| Ok(connection.execute(update, [id.as_str()])? > 0))
    }

    /// Marks as partial the build steps whose keys were taken, and which a daemon that died did not remove.
    pub fn abandon_taken_layers(&self) -> Result<()> {
        let update = "UPDATE snapshots SET whole = 0 WHERE whole AND is_layer AND cache_key IS NULL";
        self.write(|connection| Ok(connection.execute(update, []).map(drop)?))
    }

    /// The cached build steps if `layers` is set, and otherwise all other snapshots but checkpoints.
    pub fn snapshots(&self, layers: bool, wanted: &Wanted) -> Result<Page<SnapshotRecord>> {
        let has_label =
            " AND EXISTS (SELECT 1 FROM json_each(settings, '$.labels') WHERE key = ? AND value = ?)";
        let query = format!(
            "SELECT * FROM snapshots WHERE whole AND checkpoint IS NULL AND is_layer = ?{}",
            has_label.repeat(wanted.labels.len())
        );
        self.page(
            &query,
            "position",
            [layers.into()].into_iter().chain(wanted.label_params()),
            wanted,
            read_snapshot,
        )
    }

    /// Without the cached build steps and the checkpoints.
    pub fn snapshot_count(&self) -> Result<u64> {
        let query = "SELECT count(*) FROM snapshots WHERE whole AND is_layer = 0 AND checkpoint IS NULL";
        Ok(self.rows(query, [], |row| row.get(0))?.pop().unwrap_or(0))
    }

    /// The snapshots that are being written or removed.
    pub fn partial_snapshots(&self) -> Result<Vec<SnapshotId>> {
        self.rows("SELECT id FROM snapshots WHERE NOT whole", [], |row| parsed(row, "id"))
    }

    /// Takes the snapshot's name. It is not listed until it is finished.
    pub fn begin_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.write(|connection| begin(connection, snapshot))
    }

    pub fn finish_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.write(|connection| {
            let finish = "UPDATE snapshots SET whole = 1, used_at = ? WHERE id = ? RETURNING *";
            mark_last(
                connection,
                &connection.query_row(finish, (unix_millis(), id.as_str()), read_snapshot)?,
            )?;
            unbury(connection, id.as_str())
        })
    }

    /// Puts it last of its rank in the order of eviction.
    pub fn touch_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let update = "UPDATE snapshots SET used_at = ? WHERE id = ?";
        self.write(|connection| Ok(connection.execute(update, (unix_millis(), id.as_str())).map(drop)?))
    }

    /// Hides a snapshot and frees its name. It stays partial until it is forgotten.
    pub fn delete_snapshot(&self, snapshot: &SnapshotRecord, eviction: Option<String>) -> Result<()> {
        let record = snapshot.recipe.as_ref().map(|_| to_json(snapshot)).transpose()?;
        let tombstone = Tombstone { id: snapshot.id.to_string(), eviction, record };
        self.write(|connection| {
            connection
                .execute("UPDATE snapshots SET whole = 0, name = NULL WHERE id = ?", [&tombstone.id])?;
            bury(connection, RecordKind::Snapshot, snapshot.name.as_ref(), &tombstone)
        })
    }

    pub fn forget_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let delete = "DELETE FROM snapshots WHERE id = ?";
        self.write(|connection| Ok(connection.execute(delete, [id.as_str()]).map(drop)?))
    }
}

pub(crate) fn begin(connection: &Connection, snapshot: &SnapshotRecord) -> Result<()> {
    let rank = if snapshot.is_layer { Some(LAYER_RANK) } else { rank(snapshot.settings.life.persistence) };
    check_name_is_free(connection, "snapshots", snapshot.name.as_ref())?;
    connection.execute(
        "INSERT INTO snapshots (position, id, name, source_vm_id, has_memory, settings, created_at,
                                recipe, cache_key, is_layer, rank, used_at, checkpoint, whole)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
        (
            next_position(connection, "snapshots")?,
            snapshot.id.as_str(),
            snapshot.name.as_ref().map(Name::as_str),
            snapshot.source_vm_id.as_str(),
            snapshot.has_memory,
            to_json(&snapshot.settings)?,
            &snapshot.created_at,
            &snapshot.recipe,
            &snapshot.cache_key,
            snapshot.is_layer,
            rank,
            unix_millis(),
            snapshot.checkpoint.as_ref().map(to_json).transpose()?,
        ),
    )?;
    Ok(())
}
