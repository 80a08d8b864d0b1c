//! Telling a sound database from a damaged one, without changing either.

use std::fs;
use std::path::Path;

use ramet_base::error::{Error, Result};
use ramet_base::layout::unless_missing;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};
use tracing::warn;

use crate::database::{FILE, LOG_FILE};
use crate::mark::{Mark, count_of_syncs, hash_of};
use crate::{migrations, repair};

/// How a sound database was left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    New,
    /// By a clean shutdown, and unchanged since.
    Closed,
    /// With all that was ever made durable.
    Complete,
    /// With no mark, so its last changes may be lacking.
    Unmarked,
}

/// Damage is the error `Damaged`, which says what to do.
pub(crate) fn examine(directory: &Path) -> Result<Condition> {
    if repair::was_interrupted(directory) {
        return Err(damaged("its repair was interrupted".into()));
    }
    let mark = Mark::read(directory);
    let has_entries = |name| fs::read_dir(directory.join(name)).is_ok_and(|mut all| all.next().is_some());
    let was_used = mark.is_some_and(|mark| mark.syncs > 0 || mark.hash.is_some())
        || ["vms", "snapshots", "images"].into_iter().any(has_entries);
    let length = |name| unless_missing(fs::metadata(directory.join(name)).map(|file| Some(file.len())));
    // SQLite would remove the log of an empty file.
    match length(FILE)? {
        None | Some(0) if !was_used => return Ok(Condition::New),
        None => return Err(damaged(format!("{FILE} is missing"))),
        Some(0) => return Err(damaged(format!("{FILE} is empty"))),
        Some(_) => {}
    }

    let log_bytes = length(LOG_FILE)?;
    let is_unchanged = match mark.and_then(|mark| mark.hash) {
        Some(hash) => Some(hash == hash_of(&directory.join(FILE))?),
        None => None,
    };
    if is_unchanged == Some(true) && log_bytes == Some(0) {
        return Ok(Condition::Closed);
    }
    // A daemon leaves its empty write-ahead log behind, and any other user of SQLite removes it. So a file
    // that has changed while the log is still there was not changed through SQLite.
    if is_unchanged == Some(false) && log_bytes.is_some() {
        return Err(damaged(format!("{FILE} has changed since the last daemon closed it")));
    }

    let connection = connect(directory)?;
    let found = read(&connection).map_err(|error| match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::CannotOpen | ErrorCode::DiskFull | ErrorCode::ReadOnly)
        | Some(ErrorCode::PermissionDenied | ErrorCode::OutOfMemory | ErrorCode::SystemIoFailure) => {
            error.into()
        }
        _ => damaged(format!("SQLite says: {error}")),
    })?;
    let Found { verdict, version, syncs } = found;
    if verdict != "ok" {
        return Err(damaged(format!("SQLite says: {}", verdict.replace('\n', " "))));
    }
    migrations::check_known(version)?;
    if version == 0 && was_used || mark.is_some_and(|mark| syncs < mark.syncs) {
        return Err(damaged(format!(
            "it lacks changes that were stored, so {LOG_FILE} is damaged, cut or missing"
        )));
    }
    if is_unchanged == Some(false) {
        warn!("another program has changed {FILE} since the last daemon closed it");
    }
    Ok(match mark {
        _ if version == 0 => Condition::New,
        Some(_) => Condition::Complete,
        None => Condition::Unmarked,
    })
}

/// For reading. Closing it leaves the files as they were.
pub(crate) fn connect(directory: &Path) -> Result<Connection> {
    let has_log = directory.join(LOG_FILE).exists();
    let connection = Connection::open(directory.join(FILE))?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log)?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY")?;
    Ok(connection)
}

struct Found {
    verdict: String,
    version: usize,
    syncs: u64,
}

fn read(connection: &Connection) -> rusqlite::Result<Found> {
    let verdict = connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let syncs = if connection.table_exists(None, "syncs")? { count_of_syncs(connection)? } else { 0 };
    Ok(Found { verdict, version, syncs })
}

fn damaged(cause: String) -> Error {
    let way_out = "Nothing has been removed. Restore the data directory from a backup, or run `ramet recover`, \
                   which sets the database aside and brings the VMs and snapshots back from their folders";
    Error::damaged(format!("it is damaged: {cause}. {way_out}"))
}
