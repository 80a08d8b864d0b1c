//! What is remembered of VMs and snapshots that are gone, and which of the others goes next.

use std::ops::RangeInclusive;

use ramet_base::error::Result;
use ramet_protocol::api::{Name, Persistence};
use ramet_protocol::limits::MAX_REMEMBERED_DELETIONS;
use rusqlite::{Connection, Row};

use crate::database::Database;
use crate::records::SuspendCause;

/// The ranks that are evicted before priority 0.
pub const LAYER_RANK: i8 = -2;
const EPHEMERAL_RANK: i8 = -1;
pub(crate) const CHECKPOINT_RANK: i8 = EPHEMERAL_RANK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    Vm,
    Snapshot,
}

/// What is remembered of a deleted VM or snapshot. It is kept for good if that was evicted, or is to be
/// rebuilt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tombstone {
    pub id: String,
    /// When and why.
    pub eviction: Option<String>,
    /// The record, as JSON, of one that is to be rebuilt.
    pub record: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Victim {
    pub kind: RecordKind,
    pub id: String,
    pub rank: i8,
    /// In Unix milliseconds.
    pub used_at: u64,
}

impl RecordKind {
    fn word(self) -> &'static str {
        match self {
            Self::Vm => "vm",
            Self::Snapshot => "snapshot",
        }
    }
}

impl Database {
    /// Of several that had this name, the last.
    pub fn tombstone(&self, kind: RecordKind, id_or_name: &str) -> Result<Option<Tombstone>> {
        // Only one record is read, as each may be large. The `+` keeps SQLite from scanning by position.
        let query = "SELECT * FROM deleted WHERE position =
                         (SELECT max(+position) FROM deleted WHERE kind = ?1 AND (id = ?2 OR name = ?2))";
        let read = |row: &Row| {
            Ok(Tombstone { id: row.get("id")?, eviction: row.get("eviction")?, record: row.get("record")? })
        };
        Ok(self.rows(query, [kind.word(), id_or_name], read)?.pop())
    }

    /// Turns the tombstone of something that would be rebuilt into that of an ordinary deletion.
    pub fn forget_recipe(&self, id: &str) -> Result<()> {
        let update = "UPDATE deleted SET record = NULL, eviction = NULL WHERE id = ?";
        self.write(|connection| Ok(connection.execute(update, [id]).map(drop)?))
    }

    /// Those of these ranks, the lowest first, and among equals the one that has gone unused for longest.
    pub fn evictable(&self, ranks: RangeInclusive<i8>) -> Result<Vec<Victim>> {
        self.victims(
            "rank BETWEEN ?3 AND ?4",
            (SuspendCause::MemoryShort.as_str(), SuspendCause::Shutdown.as_str(), ranks.start(), ranks.end()),
        )
    }

    pub fn is_still_evictable(&self, victim: &Victim) -> Result<bool> {
        Ok(self
            .victims(
                "rank IS NOT NULL AND id = ?3",
                (SuspendCause::MemoryShort.as_str(), SuspendCause::Shutdown.as_str(), &victim.id),
            )?
            .contains(victim))
    }

    /// Leaves out a VM that was not put to rest by its user or by idling: one that was interrupted, or
    /// suspended for memory, for a shutdown or by its budget. It also leaves out one that is due to wake at
    /// once, even if no daemon recorded why it was suspended.
    fn victims(&self, condition: &str, params: impl rusqlite::Params) -> Result<Vec<Victim>> {
        let query = format!(
            "SELECT id, rank, used_at, 1 FROM vms
             WHERE {condition} AND NOT interrupted AND coalesce(last_exit ->> 'message', '') NOT IN (?1, ?2)
               AND wake_at IS NOT 0
               AND NOT EXISTS (SELECT 1 FROM budget_members WHERE vm = vms.id AND held)
             UNION ALL SELECT id, rank, used_at, 0 FROM snapshots WHERE {condition} AND whole
             ORDER BY rank, used_at"
        );
        self.rows(&query, params, |row| {
            let kind = if row.get(3)? { RecordKind::Vm } else { RecordKind::Snapshot };
            Ok(Victim { kind, id: row.get(0)?, rank: row.get(1)?, used_at: row.get(2)? })
        })
    }
}

/// Nothing for what is never evicted.
pub(crate) fn rank(persistence: Persistence) -> Option<i8> {
    match persistence.priority() {
        Some(priority) => Some(priority.cast_signed()),
        None => persistence.delete_event().map(|_| EPHEMERAL_RANK),
    }
}

pub(crate) fn bury(
    connection: &Connection,
    kind: RecordKind,
    name: Option<&Name>,
    tombstone: &Tombstone,
) -> Result<()> {
    connection.execute(
        "INSERT INTO deleted (kind, id, name, eviction, record) VALUES (?, ?, ?, ?, ?)",
        (kind.word(), &tombstone.id, name.map(Name::as_str), &tombstone.eviction, &tombstone.record),
    )?;
    let forget = "DELETE FROM deleted WHERE eviction IS NULL AND record IS NULL AND position <= last_insert_rowid() - ?";
    connection.execute(forget, [MAX_REMEMBERED_DELETIONS])?;
    Ok(())
}

/// Removes the tombstone of a VM or a snapshot that exists again.
pub(crate) fn unbury(connection: &Connection, id: &str) -> Result<()> {
    connection.prepare_cached("DELETE FROM deleted WHERE id = ?")?.execute([id])?;
    Ok(())
}
