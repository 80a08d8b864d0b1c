//! The record of VMs and snapshots. It holds no path, so a data directory can be moved.
//!
//! A write is quick and survives the daemon's death. It survives a power cut only after
//! [`Database::sync`], which flushes outside the lock: a verb can run it beside other work, and never
//! makes another VM wait for the disk.

mod budgets;
mod calls;
mod check;
mod checkpoints;
mod copies;
mod deleted;
pub mod events;
pub mod history;
mod identities;
pub mod images;
pub mod leases;
mod mark;
mod migrations;
mod page;
mod records;
mod repair;
pub mod replicas;
pub mod requests;
mod reserve;
pub mod revisions;
mod revocations;
pub mod sandboxes;
pub mod secrets;
mod signals;
mod snapshots;
mod ssh_keys;
#[cfg(test)]
pub mod tests;
mod tokens;
mod transaction;
mod vms;
pub mod webhooks;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::ReentrantMutex;
use ramet_protocol::api::{Code, Name};
use rusqlite::config::DbConfig;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use checkpoints::CheckpointRecord;
pub use copies::RecordCopy;
pub use deleted::{Kind, LAYER_RANK, Tombstone, Victim};
pub use page::{Page, Wanted};
pub use records::{Settings, SnapshotRecord, VmRecord};
pub use repair::{recorded_folders, repair};
pub use tokens::TokenRecord;
pub use transaction::Urgency;

use self::check::Condition;
use self::copies::Copies;
use self::mark::Mark;
use self::reserve::Reserve;
use self::transaction::Guarded;
use crate::blocking;
use crate::error::{Context, Error, Result};

const FILE: &str = "ramet.db";
const LOG_FILE: &str = "ramet.db-wal";

pub struct Database {
    directory: PathBuf,
    connection: Arc<ReentrantMutex<Guarded>>,
    /// SQLite keeps this one file for as long as the connection is open.
    write_ahead_log: Arc<File>,
    mark: Arc<File>,
    /// How many rows the connection had changed when a sync last counted itself.
    counted_changes: AtomicU64,
    copies: Arc<Copies>,
}

impl Database {
    /// Refuses one that is damaged, and leaves it as it is.
    pub fn open(directory: &Path) -> Result<Self> {
        Self::open_as(directory, check::examine(directory)?)
    }

    fn open_as(directory: &Path, condition: Condition) -> Result<Self> {
        // The file is about to change, so its hash must go first.
        let old_mark = Mark::read(directory);
        if let Some(old) = old_mark.filter(|old| old.hash.is_some()) {
            Mark { hash: None, ..old }.store(directory)?;
        }
        let path = directory.join(FILE);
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
        if condition == Condition::Unmarked {
            repair::forget_unfinished(&mut connection)?;
        }
        let write_ahead_log = Arc::new(File::options().write(true).open(directory.join(LOG_FILE))?);
        let reserve = Reserve::open(directory, write_ahead_log.clone())?;
        let connection = Arc::new(ReentrantMutex::new(Guarded::new(connection, reserve)));
        let database = Self {
            directory: directory.to_owned(),
            copies: Arc::new(Copies::new(connection.clone(), directory, condition != Condition::Closed)?),
            connection,
            write_ahead_log,
            mark: Arc::new(Mark::open(directory)?),
            counted_changes: AtomicU64::new(0),
        };
        if old_mark.is_none() {
            repair::restore_images(&database)?;
            database.write_ahead_log.sync_data()?;
            Mark::default().store(directory)?;
        }
        File::open(directory)?.sync_all()?;
        Ok(database)
    }

    /// Starts at once to make every earlier write durable. Await it to know that they are.
    pub fn sync(&self) -> impl Future<Output = Result<()>> + use<> {
        let (log, mark, copies) = (self.write_ahead_log.clone(), self.mark.clone(), self.copies.clone());
        let syncs = self.count_sync();
        blocking(move || {
            log.sync_data().context("cannot write the database")?;
            // The writes are safe. A mark or a copy that stays behind is caught up by a later sync.
            if let Some(syncs) = syncs {
                let _ = Mark { syncs, hash: None }.write(&mark);
            }
            let _ = copies.refresh();
            Ok(())
        })
    }

    /// As [`Self::sync`], for writes that nobody waits for. An error is logged.
    pub fn sync_in_background(&self) {
        let synced = self.sync();
        tokio::spawn(async { synced.await.unwrap_or_else(crate::log) });
    }

    /// Nothing if there is no change to count, or no room to count it.
    fn count_sync(&self) -> Option<u64> {
        let connection = self.lock();
        if connection.total_changes() == self.counted_changes.load(Ordering::Relaxed) {
            return None;
        }
        connection.prepare_cached("UPDATE syncs SET count = count + 1").ok()?.execute([]).ok()?;
        self.counted_changes.store(connection.total_changes(), Ordering::Relaxed);
        check::count_of_syncs(&connection).ok()
    }

    /// Moves all into `ramet.db`, and notes its hash. It blocks, and every later write fails.
    pub fn close(&self) -> Result<()> {
        let copied = self.copies.refresh();
        let connection = self.lock();
        // The empty log stays, with its reserve.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA query_only = ON")?;
        connection.allocate_emptied_log();
        self.write_ahead_log.sync_all()?;
        // The hash vouches for the copies too: without one, the next daemon looks at each again.
        copied.context("cannot copy a record to its folder")?;
        rustix::fs::syncfs(&self.write_ahead_log).map_err(std::io::Error::from)?;
        let hash = mark::hash_of(&self.directory.join(FILE))?;
        Ok(Mark { syncs: check::count_of_syncs(&connection)?, hash: Some(hash) }.store(&self.directory)?)
    }

    fn rows<T>(
        &self,
        query: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let connection = self.lock();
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
