//! Opening the database, and closing it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::ReentrantMutex;
use ramet_base::error::{Context, Result};
use rusqlite::Connection;
use rusqlite::config::DbConfig;

use crate::check::{self, Condition};
use crate::copies::Copies;
use crate::database::{Database, FILE, LOG_FILE};
use crate::mark::{self, Mark};
use crate::reserve::Reserve;
use crate::transaction::Guarded;
use crate::{migrations, repair};

impl Database {
    /// Refuses one that is damaged, and leaves it as it is.
    pub fn open(directory: &Path) -> Result<Self> {
        Self::open_as(directory, check::examine(directory)?)
    }

    pub(crate) fn open_as(directory: &Path, condition: Condition) -> Result<Self> {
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

    /// Checkpoints the log into `ramet.db`, and stores that file's hash. It blocks, and every later write
    /// fails.
    pub fn close(&self) -> Result<()> {
        let copied = self.copies.refresh();
        let connection = self.lock();
        // The empty log stays, with its reserve.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA query_only = ON")?;
        connection.allocate_emptied_log();
        self.write_ahead_log.sync_all()?;
        // A stored hash also says that the copies are up to date. Without one, the next daemon checks each of
        // them.
        copied.context("cannot copy a record to its folder")?;
        rustix::fs::syncfs(&self.write_ahead_log).map_err(std::io::Error::from)?;
        let hash = mark::hash_of(&self.directory.join(FILE))?;
        Ok(Mark { syncs: mark::count_of_syncs(&connection)?, hash: Some(hash) }.store(&self.directory)?)
    }
}
