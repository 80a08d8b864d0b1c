//! The record of VMs and snapshots. It holds no path, so a data directory can be moved.
//!
//! A write is quick and survives the daemon's death. It survives a power cut only after
//! [`Database::sync`], which takes no lock: a verb can run it beside other work, and never makes
//! another VM wait for the disk.

mod budgets;
mod calls;
mod checkpoints;
mod deleted;
pub mod events;
pub mod history;
mod identities;
pub mod images;
pub mod leases;
mod migrations;
mod page;
mod records;
pub mod replicas;
pub mod requests;
pub mod revisions;
pub mod sandboxes;
pub mod secrets;
mod signals;
mod snapshots;
mod ssh_keys;
#[cfg(test)]
pub mod tests;
mod tokens;
mod vms;
pub mod webhooks;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ramet_protocol::api::{Code, Name};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row};
use rustix::fs::{FallocateFlags, fallocate};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use checkpoints::CheckpointRecord;
pub use deleted::{Kind, LAYER_RANK, Tombstone, Victim};
pub use page::{Page, Wanted};
pub use records::{Settings, SnapshotRecord, VmRecord};
pub use tokens::TokenRecord;

use crate::error::{Context, Error, Result};
use crate::{blocking, locked};

/// More than SQLite's log grows to between checkpoints. With this set aside, a full disk still lets
/// the user delete something.
const RESERVED_LOG_BYTES: u64 = 5 << 20;

pub struct Database {
    connection: Mutex<Connection>,
    /// SQLite keeps this one file for as long as the connection is open.
    write_ahead_log: Arc<File>,
}

impl Database {
    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join("ramet.db");
        // A VM's environment may be secret. SQLite gives its log the same mode.
        File::options().append(true).create(true).mode(0o600).open(&path)?;
        let mut connection = Connection::open(path)?;
        // Without `temp_store`, a large statement would copy pages, secrets included, to a file outside the
        // data directory, which stays open for as long as the lock is held.
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;",
        )?;
        connection.set_prepared_statement_cache_capacity(64);
        migrations::apply(&mut connection)?;
        let write_ahead_log = Arc::new(File::options().write(true).open(directory.join("ramet.db-wal"))?);
        // Not every file system can do this, and a full one cannot.
        let _ = fallocate(&write_ahead_log, FallocateFlags::KEEP_SIZE, 0, RESERVED_LOG_BYTES);
        File::open(directory)?.sync_all()?;
        Ok(Self { connection: Mutex::new(connection), write_ahead_log })
    }

    /// Starts at once to make every earlier write durable. Await it to know that they are.
    pub fn sync(&self) -> impl Future<Output = Result<()>> + use<> {
        let log = self.write_ahead_log.clone();
        blocking(move || log.sync_data().context("cannot write the database"))
    }

    fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let mut connection = locked(&self.connection);
        let transaction = connection.transaction()?;
        let result = change(&transaction)?;
        transaction.commit()?;
        Ok(result)
    }

    fn rows<T>(
        &self,
        query: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let connection = locked(&self.connection);
        let rows = connection.prepare_cached(query)?.query_map(params, read)?.collect::<Result<_, _>>()?;
        Ok(rows)
    }
}

fn check_name_is_free(connection: &Connection, table: &str, name: Option<&Name>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let query = format!("SELECT id FROM {table} WHERE name = ?");
    match connection.query_row(&query, [name.as_str()], |row| row.get::<_, String>(0)).optional()? {
        Some(id) => {
            Err(Error::new(Code::NameTaken, format!("{id} is already named {name}; choose another name")))
        }
        None => Ok(()),
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

fn optional<T>(row: &Row, column: &str, read: impl FnOnce(&str) -> Option<T>) -> rusqlite::Result<Option<T>> {
    let text: Option<String> = row.get(column)?;
    text.map(|text| read(&text).ok_or_else(|| unreadable(column))).transpose()
}

fn parsed<T: FromStr>(row: &Row, column: &str) -> rusqlite::Result<T> {
    row.get::<_, String>(column)?.parse().map_err(|_| unreadable(column))
}

fn from_json<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?).map_err(|_| unreadable(column))
}

fn unreadable(column: &str) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, format!("{column} is damaged").into())
}
