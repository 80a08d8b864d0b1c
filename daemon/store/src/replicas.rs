//! The queue of replication. It has one row for each VM or snapshot, however often that changes.

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_protocol::api::SnapshotId;

use crate::columns::optional;
use crate::database::Database;

#[derive(Clone, Debug)]
pub struct Replica {
    pub subject: String,
    pub snapshot: Option<SnapshotId>,
    pub hand_over: bool,
    pub remove: bool,
    pub tries: u32,
    version: u64,
}

/// A change to a subject's row. A field that is `None` keeps the value from an earlier request.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaRequest<'a> {
    pub snapshot: Option<&'a SnapshotId>,
    pub hand_over: Option<bool>,
    pub remove: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub count: u64,
    /// Of those, how many have not failed yet.
    pub untried: u64,
    pub oldest_seconds: u64,
    pub error: Option<String>,
}

impl Database {
    pub fn queue_replica(&self, subject: &str, request: ReplicaRequest) -> Result<()> {
        let upsert = "INSERT INTO replicas (subject, snapshot, hand_over, remove, queued_at, due_at)
                      VALUES (?1, ?2, coalesce(?3, 0), ?4, ?5, ?5)
                      ON CONFLICT DO UPDATE SET snapshot = coalesce(?2, snapshot), hand_over = coalesce(?3, hand_over),
                                                remove = ?4, version = version + 1, due_at = min(due_at, ?5)";
        let snapshot = request.snapshot.map(SnapshotId::as_str);
        self.changes(upsert, (subject, snapshot, request.hand_over, request.remove, unix_millis())).map(drop)
    }

    /// The one that has been due for longest. One that is due over `longest_ms` from now is too,
    /// since the clock must have been set back.
    pub fn next_replica(&self, longest_ms: u64) -> Result<Option<Replica>> {
        let query = "SELECT * FROM replicas WHERE due_at <= ?1 OR due_at > ?1 + ?2 ORDER BY due_at LIMIT 1";
        let found = self.rows(query, [unix_millis(), longest_ms], |row| {
            Ok(Replica {
                subject: row.get("subject")?,
                snapshot: optional(row, "snapshot", |text| text.parse().ok())?,
                hand_over: row.get("hand_over")?,
                remove: row.get("remove")?,
                tries: row.get("tries")?,
                version: row.get("version")?,
            })
        });
        Ok(found?.pop())
    }

    /// If it has changed meanwhile, it goes to the end of the queue.
    pub fn finish_replica(&self, done: &Replica) -> Result<()> {
        self.changes(
            "DELETE FROM replicas WHERE subject = ? AND version = ?",
            (&done.subject, done.version),
        )?;
        let update =
            "UPDATE replicas SET queued_at = ?1, due_at = ?1, tries = 0, error = NULL WHERE subject = ?2";
        self.changes(update, (unix_millis(), &done.subject)).map(drop)
    }

    pub fn postpone_replica(&self, failed: &Replica, delay_ms: u64, error: &str) -> Result<()> {
        let update =
            "UPDATE replicas SET due_at = ?, tries = min(tries + 1, 1000000), error = ? WHERE subject = ?";
        self.changes(update, (unix_millis() + delay_ms, error, &failed.subject)).map(drop)
    }

    /// Makes every postponed row due now. For when the bucket is back, or the daemon has started.
    pub fn hasten_replicas(&self) -> Result<()> {
        self.changes("UPDATE replicas SET due_at = queued_at, tries = 0 WHERE tries > 0", []).map(drop)
    }

    pub fn backlog(&self) -> Result<Backlog> {
        let query =
            "SELECT count(*), count(*) FILTER (WHERE tries = 0), min(queued_at), max(error) FROM replicas";
        let found = self.rows(query, [], |row| {
            let oldest = row.get::<_, Option<u64>>(2)?.map_or(0, |at| unix_millis().saturating_sub(at));
            Ok(Backlog {
                count: row.get(0)?,
                untried: row.get(1)?,
                oldest_seconds: oldest / 1000,
                error: row.get(3)?,
            })
        });
        Ok(found?.pop().unwrap_or_default())
    }
}
