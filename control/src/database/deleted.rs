//! What is remembered of VMs and snapshots that are gone, and which of the others goes next.

use ramet_protocol::api::{Name, Persistence};
use ramet_protocol::limits::MAX_REMEMBERED_DELETIONS;
use rusqlite::{Connection, Row};

use super::{Database, to_json};
use crate::error::Result;

/// The places in the order of eviction that come before priority 0.
pub const LAYER_RANK: i8 = -2;
const EPHEMERAL_RANK: i8 = -1;
pub(super) const CHECKPOINT_RANK: i8 = EPHEMERAL_RANK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Vm,
    Snapshot,
}

/// One that was evicted, or is to be rebuilt, is never forgotten.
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
    pub kind: Kind,
    pub id: String,
    pub rank: i8,
}

impl Kind {
    fn word(self) -> &'static str {
        match self {
            Self::Vm => "vm",
            Self::Snapshot => "snapshot",
        }
    }
}

impl Database {
    /// Of several that had this name, the last.
    pub fn tombstone(&self, kind: Kind, id_or_name: &str) -> Result<Option<Tombstone>> {
        // Only one record is read, as each may be large. The `+` keeps SQLite from scanning by position.
        let query = "SELECT * FROM deleted WHERE position =
                         (SELECT max(+position) FROM deleted WHERE kind = ?1 AND (id = ?2 OR name = ?2))";
        let read = |row: &Row| {
            Ok(Tombstone { id: row.get("id")?, eviction: row.get("eviction")?, record: row.get("record")? })
        };
        Ok(self.rows(query, [kind.word(), id_or_name], read)?.pop())
    }

    /// It is then as any other that was deleted.
    pub fn forget_recipe(&self, id: &str) -> Result<()> {
        let update = "UPDATE deleted SET record = NULL, eviction = NULL WHERE id = ?";
        self.write(|connection| Ok(connection.execute(update, [id]).map(drop)?))
    }

    /// The lowest in rank, and of those the one that has gone unused for longest.
    pub fn next_to_evict(&self, spared: &[String]) -> Result<Option<Victim>> {
        let query = "SELECT id, rank, used_at, 1 FROM vms
                     WHERE rank IS NOT NULL AND id NOT IN (SELECT value FROM json_each(?1))
                       AND NOT EXISTS (SELECT 1 FROM budget_members WHERE vm = vms.id AND held)
                     UNION ALL SELECT id, rank, used_at, 0 FROM snapshots
                     WHERE rank IS NOT NULL AND whole AND id NOT IN (SELECT value FROM json_each(?1))
                     ORDER BY rank, used_at LIMIT 1";
        let read = |row: &Row| {
            let kind = if row.get(3)? { Kind::Vm } else { Kind::Snapshot };
            Ok(Victim { kind, id: row.get(0)?, rank: row.get(1)? })
        };
        Ok(self.rows(query, [to_json(&spared)?], read)?.pop())
    }
}

/// Nothing for what is never evicted.
pub(super) fn rank(persistence: Persistence) -> Option<i8> {
    match persistence.priority() {
        Some(priority) => Some(priority.cast_signed()),
        None => persistence.delete_event().map(|_| EPHEMERAL_RANK),
    }
}

pub(super) fn bury(
    connection: &Connection,
    kind: Kind,
    name: Option<&Name>,
    stone: &Tombstone,
) -> Result<()> {
    connection.execute(
        "INSERT INTO deleted (kind, id, name, eviction, record) VALUES (?, ?, ?, ?, ?)",
        (kind.word(), &stone.id, name.map(Name::as_str), &stone.eviction, &stone.record),
    )?;
    let forget = "DELETE FROM deleted WHERE eviction IS NULL AND record IS NULL AND position <= last_insert_rowid() - ?";
    connection.execute(forget, [MAX_REMEMBERED_DELETIONS])?;
    Ok(())
}

/// For one that exists again.
pub(super) fn unbury(connection: &Connection, id: &str) -> Result<()> {
    connection.prepare_cached("DELETE FROM deleted WHERE id = ?")?.execute([id])?;
    Ok(())
}
