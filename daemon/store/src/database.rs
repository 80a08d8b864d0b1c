//! The handle on the database, and making its writes durable. Each table adds its queries in a file of its own.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::ReentrantMutex;
use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{Code, Name};
use rusqlite::{Connection, OptionalExtension, Row};
use tracing::warn;

use crate::copies::Copies;
use crate::mark::{self, Mark};
use crate::transaction::Guarded;

pub(crate) const FILE: &str = "ramet.db";
pub(crate) const LOG_FILE: &str = "ramet.db-wal";

pub struct Database {
    pub(crate) directory: PathBuf,
    pub(crate) connection: Arc<ReentrantMutex<Guarded>>,
    /// SQLite keeps this one file for as long as the connection is open.
    pub(crate) write_ahead_log: Arc<File>,
    pub(crate) mark: Arc<File>,
    /// How many rows the connection had changed when a sync last counted itself.
    pub(crate) counted_changes: AtomicU64,
    pub(crate) copies: Arc<Copies>,
}

impl Database {
    /// Starts at once to make every earlier write durable. Await it to know that they are.
    pub fn sync(&self) -> impl Future<Output = Result<()>> + use<> {
        let log = self.write_ahead_log.clone();
        let mark = self.mark.clone();
        let copies = self.copies.clone();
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
        tokio::spawn(async { synced.await.unwrap_or_else(|error| warn!("{error}")) });
    }

    /// Nothing if there is no change to count, or no room to count it.
    fn count_sync(&self) -> Option<u64> {
        let connection = self.lock();
        if connection.total_changes() == self.counted_changes.load(Ordering::Relaxed) {
            return None;
        }
        connection.prepare_cached("UPDATE syncs SET count = count + 1").ok()?.execute([]).ok()?;
        self.counted_changes.store(connection.total_changes(), Ordering::Relaxed);
        mark::count_of_syncs(&connection).ok()
    }

    /// Runs one statement that writes. Returns whether it changed any row.
    pub(crate) fn changes(&self, statement: &str, params: impl rusqlite::Params) -> Result<bool> {
        self.write(|connection| Ok(connection.prepare_cached(statement)?.execute(params)? > 0))
    }

    pub(crate) fn rows<T>(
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

pub(crate) fn check_name_is_free(connection: &Connection, table: &str, name: Option<&Name>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let query = format!("SELECT id FROM {table} WHERE name = ?");
    match connection.query_row(&query, [name.as_str()], |row| row.get::<_, String>(0)).optional()? {
        Some(id) => {
            Err(Error::new(Code::NameTaken, format!("{id} is already named {name}; choose another name")))
        }
        None => Ok(()),
    }
}
