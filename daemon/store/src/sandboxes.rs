//! What makes a VM one of E2B's sandboxes. A row is deleted with its VM.

use std::collections::BTreeMap;

use ramet_base::error::Result;
use ramet_protocol::api::VmId;
use rusqlite::Row;
use serde::{Deserialize, Serialize};

use crate::columns::{from_json, parsed, to_json};
use crate::database::Database;

/// The rows whose VM has been made.
const MADE: &str = "SELECT sandboxes.* FROM sandboxes JOIN vms USING (id) WHERE vms.pending IS NULL";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxRecord {
    pub id: VmId,
    /// In Unix milliseconds, as is `ends_at`.
    pub started_at: u64,
    pub ends_at: u64,
    /// A paused sandbox has no timeout.
    pub paused: bool,
    /// The hashes of the `Idempotency-Key` that made it, and of that request.
    pub request: Option<(String, String)>,
    pub terms: Terms,
}

/// What a fork inherits. Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Terms {
    /// The id of a snapshot, or the name of an image.
    pub template: String,
    /// The snapshot's name.
    pub alias: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub timeout_seconds: u64,
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
    /// Whether its ports need its traffic token: `allowPublicTraffic` was false.
    pub is_private: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OnTimeout {
    #[default]
    Delete,
    Suspend,
    Stop,
}

fn read(row: &Row) -> rusqlite::Result<SandboxRecord> {
    Ok(SandboxRecord {
        id: parsed(row, "id")?,
        started_at: row.get("started_at")?,
        ends_at: row.get("ends_at")?,
        paused: row.get("paused")?,
        request: Option::zip(row.get("request_key")?, row.get("fingerprint")?),
        terms: from_json(row, "terms")?,
    })
}

impl Database {
    pub fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        Ok(self.rows(&format!("{MADE} AND id = ?"), [id], read)?.pop())
    }

    pub fn sandbox_of_request(&self, key: &str) -> Result<Option<SandboxRecord>> {
        Ok(self.rows(&format!("{MADE} AND request_key = ?"), [key], read)?.pop())
    }

    /// Up to `limit` that follow a position, each with its own.
    pub fn sandboxes(
        &self,
        after: Option<i64>,
        newest_first: bool,
        limit: u32,
    ) -> Result<Vec<(i64, SandboxRecord)>> {
        let (beyond, order, first) = if newest_first { ("<", "DESC", i64::MAX) } else { (">", "ASC", 0) };
        let query =
            format!("{MADE} AND sandboxes.position {beyond} ? ORDER BY sandboxes.position {order} LIMIT ?");
        self.rows(&query, (after.unwrap_or(first), limit), |row| Ok((row.get("position")?, read(row)?)))
    }

    /// Those that run, or would resume for a request.
    pub fn reachable_sandboxes(&self) -> Result<Vec<VmId>> {
        let query = "SELECT id FROM sandboxes WHERE NOT paused OR terms ->> 'autoResume'";
        self.rows(query, [], |row| parsed(row, "id"))
    }

    /// Those whose time is up at this Unix millisecond, whether or not their VM came to be.
    pub fn due_sandboxes(&self, now: u64) -> Result<Vec<VmId>> {
        self.rows("SELECT id FROM sandboxes WHERE NOT paused AND ends_at <= ?", [now], |row| {
            parsed(row, "id")
        })
    }

    pub fn save_sandbox(&self, sandbox: &SandboxRecord) -> Result<()> {
        let upsert =
            "INSERT INTO sandboxes (id, started_at, ends_at, paused, request_key, fingerprint, terms)
                      VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                      ON CONFLICT (id) DO UPDATE SET started_at = ?2, ends_at = ?3, paused = ?4";
        let SandboxRecord { id, started_at, ends_at, paused, request, terms } = sandbox;
        let (key, fingerprint) = request.clone().unzip();
        let terms = to_json(terms)?;
        let values = (id.as_str(), started_at, ends_at, paused, key, fingerprint, terms);
        self.write(|connection| Ok(connection.prepare_cached(upsert)?.execute(values).map(drop)?))
    }

    /// For one whose VM never came to be.
    pub fn forget_sandbox(&self, id: &VmId) -> Result<()> {
        let delete = "DELETE FROM sandboxes WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM vms WHERE id = ?1)";
        self.write(|connection| Ok(connection.execute(delete, [id.as_str()]).map(drop)?))
    }
}
