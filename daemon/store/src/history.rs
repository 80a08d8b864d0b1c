//! Each VM's history. It also says which commands have started and not yet ended.

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_protocol::api::{Event, EventKind, History, VmId};
use ramet_protocol::limits::{
    DELETED_HISTORY_SECONDS, MAX_DELETED_HISTORIES, MAX_HISTORY_CHECKPOINTS, MAX_HISTORY_COMMAND_EVENTS,
    MAX_HISTORY_LIFE_EVENTS, MAX_HISTORY_PROGRESS_EVENTS, MAX_HISTORY_SIGNAL_EVENTS,
    MAX_HISTORY_SPENDING_EVENTS,
};
use rusqlite::{Connection, OptionalExtension, Row};

use crate::columns::{from_json, to_json};
use crate::database::Database;

/// How many events one write removes, so that no request waits long behind it.
const FORGOTTEN_AT_ONCE: usize = 500;

/// A part of a history.
pub struct Span {
    pub after: u64,
    pub before: u64,
    pub kinds: Option<Vec<EventKind>>,
    pub newest_first: bool,
    pub limit: u32,
}

pub struct CommandRecord {
    pub id: String,
    pub start: Event,
    /// When it started, in Unix ms. Nothing once its exit is recorded.
    pub open_since: Option<u64>,
}

/// A VM's history is divided into shelves, so that one kind of event cannot push out the others. Returns the
/// stored number of this kind's shelf, and how many events that holds.
fn shelf(kind: EventKind) -> (u8, u32) {
    match kind {
        EventKind::CommandStarted | EventKind::CommandExited => (1, MAX_HISTORY_COMMAND_EVENTS),
        EventKind::Checkpointed | EventKind::CheckpointFailed => (2, MAX_HISTORY_CHECKPOINTS),
        EventKind::Progress => (3, MAX_HISTORY_PROGRESS_EVENTS),
        EventKind::Waiting | EventKind::Signaled => (4, MAX_HISTORY_SIGNAL_EVENTS),
        EventKind::Spent => (5, MAX_HISTORY_SPENDING_EVENTS),
        _ => (0, MAX_HISTORY_LIFE_EVENTS),
    }
}

/// The start of a command that still runs is never pushed out.
pub(crate) fn add(connection: &Connection, id: i64, event: &Event, body: &str) -> Result<()> {
    let vm = &event.subject;
    let (shelf, room) = shelf(event.kind);
    let command = event.details.command_id.as_ref();
    if vm.parse::<VmId>().is_err() {
        return Ok(());
    }
    if event.kind == EventKind::CommandExited {
        let close = "UPDATE history INDEXED BY history_by_command SET open_since = NULL
                     WHERE vm = ? AND command = ? AND open_since IS NOT NULL";
        connection.prepare_cached(close)?.execute((vm, command))?;
    }
    let started = command.filter(|_| event.kind == EventKind::CommandStarted);
    let last = "SELECT coalesce(max(place), 0) FROM history WHERE vm = ? AND shelf = ?";
    let place = connection.prepare_cached(last)?.query_row((vm, shelf), |row| row.get::<_, i64>(0))? + 1;
    let row = (vm, id, event.kind.to_string(), shelf, place, started, started.map(|_| unix_millis()), body);
    connection.prepare_cached("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(row)?;
    let forget = "DELETE FROM history INDEXED BY history_by_place
                  WHERE vm = ? AND shelf = ? AND place <= ? AND open_since IS NULL";
    connection.prepare_cached(forget)?.execute((vm, shelf, place - i64::from(room)))?;
    Ok(())
}

impl Database {
    pub fn history(&self, vm: &VmId, span: &Span) -> Result<History> {
        let newest = self.last_event_id()?;
        let query = format!(
            "SELECT sequence, body,
                    EXISTS (SELECT 1 FROM snapshots WHERE id = body ->> 'snapshotId' AND whole) AS is_kept
             FROM history WHERE vm = ?1 AND sequence > ?2 AND sequence < ?3
                 AND (?4 IS NULL OR kind IN (SELECT value FROM json_each(?4)))
             ORDER BY sequence {} LIMIT ?5 + 1",
            if span.newest_first { "DESC" } else { "ASC" }
        );
        let after = span.after.min(newest);
        let before = span.before.min(newest + 1);
        let kinds = span.kinds.as_ref().map(to_json).transpose()?;
        let mut events = self.rows(&query, (vm.as_str(), after, before, kinds, span.limit), |row| {
            let mut event = event(row)?;
            let is_kept = row.get("is_kept")?;
            event.details.snapshot_exists = event.details.snapshot_id.as_ref().map(|_| is_kept);
            Ok(event)
        })?;
        let has_more = events.len() > span.limit as usize;
        events.truncate(span.limit as usize);
        let end = if span.newest_first { after + 1 } else { before.saturating_sub(1) };
        let last_id = events.last().filter(|_| has_more).map_or(end, |last| last.id);
        Ok(History { vm_id: vm.clone(), events, last_id, has_more })
    }

    pub fn has_history(&self, vm: &VmId) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM history WHERE vm = ? LIMIT 1", [vm.as_str()], |_| Ok(()))?.is_empty())
    }

    pub fn has_had_commands(&self, vm: &VmId) -> Result<bool> {
        let query = "SELECT 1 FROM history INDEXED BY history_by_command WHERE vm = ? AND command IS NOT NULL LIMIT 1";
        Ok(!self.rows(query, [vm.as_str()], |_| Ok(()))?.is_empty())
    }

    /// The latest start of a command.
    pub fn command(&self, vm: &str, id: &str) -> Result<Option<CommandRecord>> {
        let query = "SELECT * FROM history INDEXED BY history_by_command WHERE vm = ? AND command = ?
                     ORDER BY sequence DESC LIMIT 1";
        Ok(self.rows(query, [vm, id], command)?.pop())
    }

    /// Those whose exit is not recorded, oldest first.
    pub fn open_commands(&self, vm: &str) -> Result<Vec<CommandRecord>> {
        let query = "SELECT * FROM history INDEXED BY history_open WHERE vm = ? AND open_since IS NOT NULL
                     ORDER BY open_since, sequence";
        self.rows(query, [vm], command)
    }

    /// Removes some of the history that has outlasted its VM for too long. Returns whether it found any.
    pub fn forget_some_history(&self, unix_seconds: u64) -> Result<bool> {
        self.write(|connection| {
            let oldest = "SELECT vm FROM (SELECT * FROM ended_histories ORDER BY position LIMIT 1)
                          WHERE ended_at + ? <= ? OR position + ? <= (SELECT max(position) FROM ended_histories)";
            let limits = (DELETED_HISTORY_SECONDS, unix_seconds, MAX_DELETED_HISTORIES);
            let vm = connection.prepare_cached(oldest)?.query_row(limits, |row| row.get::<_, String>(0));
            let Some(vm) = vm.optional()? else { return Ok(false) };
            let forget = "DELETE FROM history WHERE vm = ?1
                          AND sequence IN (SELECT sequence FROM history WHERE vm = ?1 ORDER BY sequence LIMIT ?2)";
            if connection.prepare_cached(forget)?.execute((&vm, FORGOTTEN_AT_ONCE))? < FORGOTTEN_AT_ONCE {
                connection.execute("DELETE FROM ended_histories WHERE vm = ?", [vm])?;
            }
            Ok(true)
        })
    }
}

fn event(row: &Row) -> rusqlite::Result<Event> {
    Ok(Event { id: row.get("sequence")?, ..from_json(row, "body")? })
}

fn command(row: &Row) -> rusqlite::Result<CommandRecord> {
    Ok(CommandRecord { id: row.get("command")?, start: event(row)?, open_since: row.get("open_since")? })
}
