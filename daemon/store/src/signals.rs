//! Signals, and the waits for them.
//!
//! A signal is free, then lent to one wait, and taken once the guest confirms that it arrived. One
//! that is lent to a wait which the guest no longer has is free again.

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_protocol::agent::CallId;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::MAX_SIGNALS;
use rusqlite::OptionalExtension;

use crate::columns::to_json;
use crate::database::Database;

impl Database {
    /// Returns false if an earlier try of this request has added it.
    pub fn add_signal(&self, vm: &VmId, name: &str, data: &str, request: &str) -> Result<bool> {
        let count = "SELECT count(*) FILTER (WHERE request = ?2), count(*) FILTER (WHERE taken_at IS NULL)
                     FROM signals WHERE vm = ?1";
        let add = "INSERT INTO signals (vm, name, request, data) VALUES (?, ?, ?, ?)";
        self.write(|connection| {
            let read = |row: &rusqlite::Row| Ok((row.get::<_, usize>(0)?, row.get::<_, usize>(1)?));
            match connection.query_row(count, (vm.as_str(), request), read)? {
                (1.., _) => Ok(false),
                (_, MAX_SIGNALS..) => Err(Error::new(
                    Code::WrongState,
                    format!("it has {MAX_SIGNALS} signals that no `ramet-guest wait` has taken"),
                )),
                _ => Ok(connection.execute(add, (vm.as_str(), name, request, data)).map(|_| true)?),
            }
        })
    }

    /// The data of the signal that this wait has, or else of the oldest free one, which it then has.
    pub fn lend_signal(&self, vm: &VmId, wait: CallId, name: &str) -> Result<Option<String>> {
        let lend = "UPDATE signals SET call = ?2 WHERE position =
                    (SELECT position FROM signals WHERE vm = ?1 AND name = ?3 AND (call = ?2 OR call IS NULL)
                     ORDER BY call IS NULL, position LIMIT 1)
                    RETURNING data";
        let values = (vm.as_str(), wait.cast_signed(), name);
        self.write(|connection| {
            Ok(connection.prepare_cached(lend)?.query_row(values, |row| row.get(0)).optional()?)
        })
    }

    /// Returns whether it is new.
    pub fn add_wait(&self, vm: &VmId, wait: CallId, name: &str) -> Result<bool> {
        let add = "INSERT OR IGNORE INTO waits (vm, call, name) SELECT id, ?2, ?3 FROM vms WHERE id = ?1";
        self.write(|connection| Ok(connection.execute(add, (vm.as_str(), wait.cast_signed(), name))? > 0))
    }

    pub fn wait_count(&self, vm: &VmId) -> Result<usize> {
        let query = "SELECT count(*) FROM waits WHERE vm = ?";
        Ok(self.rows(query, [vm.as_str()], |row| row.get(0))?.pop().unwrap_or(0))
    }

    pub fn remove_wait(&self, vm: &VmId, wait: CallId) -> Result<()> {
        let remove = "DELETE FROM waits WHERE vm = ? AND call = ?";
        self.write(|connection| {
            Ok(connection.execute(remove, (vm.as_str(), wait.cast_signed())).map(drop)?)
        })
    }

    /// Settles the signal that was lent to a wait, if one was.
    pub fn end_loan(&self, vm: &VmId, wait: CallId, took: bool) -> Result<()> {
        let end = "UPDATE signals SET call = iif(?3, call, NULL), taken_at = iif(?3, ?4, NULL)
                   WHERE vm = ?1 AND call = ?2 AND taken_at IS NULL";
        let forget = "DELETE FROM signals WHERE position IN (SELECT position FROM signals
                      WHERE vm = ? AND taken_at IS NOT NULL ORDER BY taken_at DESC LIMIT -1 OFFSET ?)";
        self.write(|connection| {
            connection.execute(end, (vm.as_str(), wait.cast_signed(), took, unix_millis()))?;
            Ok(connection.execute(forget, (vm.as_str(), MAX_SIGNALS)).map(drop)?)
        })
    }

    /// Forgets every other wait, and frees what was lent to it. It writes nothing if there is none.
    pub fn keep_waits(&self, vm: &VmId, waits: &[CallId]) -> Result<()> {
        let forget = "DELETE FROM waits WHERE vm = ?1 AND call NOT IN (SELECT value FROM json_each(?2))";
        let free = "UPDATE signals SET call = NULL WHERE vm = ?1 AND taken_at IS NULL AND call IS NOT NULL
                    AND call NOT IN (SELECT value FROM json_each(?2))";
        let waits = to_json(&waits.iter().map(|wait| wait.cast_signed()).collect::<Vec<_>>())?;
        self.write(|connection| {
            connection.prepare_cached(forget)?.execute((vm.as_str(), &waits))?;
            Ok(connection.prepare_cached(free)?.execute((vm.as_str(), &waits)).map(drop)?)
        })
    }

    /// Marks the signals that were taken after this time as only lent, for a VM that goes back to that time.
    pub fn untake_signals(&self, vm: &VmId, unix_millis: u64) -> Result<()> {
        let untake = "UPDATE signals SET taken_at = NULL WHERE vm = ? AND taken_at > ?";
        self.write(|connection| Ok(connection.execute(untake, (vm.as_str(), unix_millis)).map(drop)?))
    }

    /// The name and the data of each, oldest first.
    pub fn untaken_signals(&self, vm: &VmId) -> Result<Vec<(String, String)>> {
        let query = "SELECT name, data FROM signals WHERE vm = ? AND taken_at IS NULL ORDER BY position";
        self.rows(query, [vm.as_str()], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// For a VM that has come from another host. Those that it had here are out of date.
    pub fn replace_signals(&self, vm: &VmId, signals: &[(String, String)]) -> Result<()> {
        let add = "INSERT INTO signals (vm, name, request, data) VALUES (?, ?, '', ?)";
        self.write(|connection| {
            connection.execute("DELETE FROM signals WHERE vm = ?", [vm.as_str()])?;
            connection.execute("DELETE FROM waits WHERE vm = ?", [vm.as_str()])?;
            for (name, data) in signals.iter().take(MAX_SIGNALS) {
                connection.execute(add, (vm.as_str(), name, data))?;
            }
            Ok(())
        })
    }

    pub fn awaited_signals(&self, vm: &VmId) -> Result<Vec<String>> {
        self.rows("SELECT DISTINCT name FROM waits WHERE vm = ? ORDER BY name", [vm.as_str()], |row| {
            row.get(0)
        })
    }
}
