//! Starting a new database after damage, and recording again what the folders hold.
//!
//! No row of a VM or a snapshot is taken from a damaged database. It may be out of date, and then
//! have a folder removed or a deleted VM rebuilt. Neither is a token or a key, which may have been
//! revoked.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use ramet_base::clock::{now, unix_millis};
use ramet_base::error::{Context, Result};
use ramet_base::home::private_directory;
use ramet_base::layout::unless_missing;
use ramet_protocol::api::{Code, Name, VmId};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};
use tracing::warn;

use crate::check::{self, Condition, examine};
use crate::copies::{LeaseCopy, RecordCopy};
use crate::database::{Database, FILE, LOG_FILE, check_name_is_free};
use crate::deleted::unbury;
use crate::images::ImageRecord;
use crate::records::{SnapshotRecord, VmRecord};
use crate::{mark, snapshots, vms};

/// The tables that are copied from a damaged database if they can be read. Those of one line are copied
/// together or not at all.
const KEPT: [(&str, &[&str]); 9] = [
    ("id in leases", &["holder"]),
    ("secrets", &["secrets"]),
    ("hashes of former secrets", &["former_secrets"]),
    ("revocations", &["revocations"]),
    ("record of what was deleted", &["deleted"]),
    ("events and histories", &["events", "history", "ended_histories"]),
    ("webhooks", &["webhooks"]),
    ("budgets", &["budgets", "budget_members"]),
    ("signals", &["signals"]),
];
/// The names of a damaged database's folder until its repair is complete.
const MOVING: &str = "damaged-moving";
const READING: &str = "damaged-reading";
const RECORDED_FOLDERS: &str =
    "SELECT folder FROM vms UNION ALL SELECT folder FROM scrap UNION ALL SELECT id FROM snapshots";

pub(crate) fn was_interrupted(directory: &Path) -> bool {
    [MOVING, READING].iter().any(|name| directory.join(name).exists())
}

/// Does nothing to a sound database, and finishes a repair that was interrupted. The caller holds the directory's lock.
pub fn repair(directory: &Path) -> Result<()> {
    match examine(directory) {
        Err(error) if error.code == Code::Damaged => {}
        sound => return sound.map(drop),
    }
    let moving = directory.join(MOVING);
    let reading = directory.join(READING);
    if !reading.exists() {
        private_directory(&moving)?;
        for name in [FILE, LOG_FILE, mark::FILE] {
            unless_missing(fs::rename(directory.join(name), moving.join(name)))
                .context(format!("cannot move {name} to {}", moving.display()))?;
        }
        fs::File::open(&moving)?.sync_all()?;
        fs::rename(&moving, &reading)?;
        fs::File::open(directory)?.sync_all()?;
    }
    let database = Database::open_as(directory, Condition::New)?;
    keep_what_is_readable(&database.lock(), &reading.join(FILE))?;
    database.close()?;
    let aside = directory.join(format!("damaged-{}", unix_millis()));
    fs::rename(&reading, &aside)?;
    warn!("the damaged database is now in {}; tokens and SSH keys must be made again", aside.display());
    Ok(fs::File::open(directory)?.sync_all()?)
}

fn keep_what_is_readable(connection: &Connection, old: &Path) -> Result<()> {
    // SQLite would make a file that is missing, and remove the log of one that is empty.
    let is_there = fs::metadata(old).is_ok_and(|file| file.len() > 0);
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let is_attached = is_there && connection.execute("ATTACH ? AS old", [old.to_string_lossy()]).is_ok();
    let mut lost = Vec::new();
    for (what, tables) in KEPT {
        let transaction = connection.unchecked_transaction()?;
        let copy = |table: &&str| {
            transaction.execute_batch(&format!(
                "DELETE FROM main.{table}; INSERT INTO main.{table} SELECT * FROM old.{table} NOT INDEXED"
            ))
        };
        match tables.iter().try_for_each(copy) {
            Ok(()) => transaction.commit()?,
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => return Err(error.into()),
            Err(_) => lost.push(what),
        }
    }
    if is_attached {
        connection.execute_batch("DETACH old")?;
    }
    if !lost.is_empty() {
        warn!("it could not be read for its {}", lost.join(", "));
    }
    // The outbox is not kept, since its ids may be given to new events.
    Ok(connection.execute_batch("UPDATE webhooks SET backlog = 0")?)
}

/// Gives a record to each image's file that has none, which would otherwise be swept away.
pub(crate) fn restore_images(database: &Database) -> Result<()> {
    let copies = RecordCopy::of_images(&database.directory);
    let mut lost = Vec::new();
    for entry in fs::read_dir(database.directory.join("images")).into_iter().flatten() {
        let entry = entry?;
        let digits = entry.file_name().to_string_lossy().into_owned();
        let id = format!("sha256:{digits}");
        if !database.images_with_id(&id)?.is_empty() {
            continue;
        }
        if copies.iter().any(|copy| copy.id == id) {
            lost.extend(copies.iter().filter(|copy| copy.id == id).cloned());
        } else {
            let name = format!("recovered:{digits:.12}");
            let size_bytes = entry.metadata()?.len();
            lost.push(ImageRecord { name, id, size_bytes, created_at: now(), ..ImageRecord::default() });
        }
    }
    database.put_images(&lost)
}

/// As [`Database::recorded_folders`], with no daemon. The caller holds the directory's lock.
pub fn recorded_folders(directory: &Path) -> Result<HashSet<String>> {
    match examine(directory)? {
        Condition::New => Ok(HashSet::new()),
        _ => read_folders(&check::connect(directory)?),
    }
}

fn read_folders(connection: &Connection) -> Result<HashSet<String>> {
    Ok(connection.prepare(RECORDED_FOLDERS)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

/// For a database that may lack its last changes: what it has as unfinished may have been finished and
/// used since. Those folders are left with no record, for the operator to judge.
pub(crate) fn forget_unfinished(connection: &mut Connection) -> Result<()> {
    let transaction = connection.transaction()?;
    transaction.execute_batch(
        "DELETE FROM vms WHERE pending IS NOT NULL AND NOT hidden; DELETE FROM racers;
         DELETE FROM scrap; DELETE FROM snapshots WHERE NOT whole",
    )?;
    Ok(transaction.commit()?)
}

impl Database {
    /// The names in `vms/` and `snapshots/` that have a row, of any kind.
    pub fn recorded_folders(&self) -> Result<HashSet<String>> {
        read_folders(&self.lock())
    }

    /// In one step, since recovery would remove the folder of a VM that was left pending.
    pub fn restore_vm(&self, vm: &VmRecord, lease: Option<&LeaseCopy>) -> Result<()> {
        self.write(|connection| {
            if let Some(lease) = lease {
                restore_lease(connection, &vm.id, lease)?;
            }
            vms::add(connection, vm)?;
            vms::finish(connection, vm)
        })
    }

    /// In one step, as [`Self::restore_vm`]. A checkpoint is not taken for its VM's last.
    pub fn restore_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.write(|connection| {
            snapshots::begin(connection, snapshot)?;
            connection.execute("UPDATE snapshots SET whole = 1 WHERE id = ?", [snapshot.id.as_str()])?;
            unbury(connection, snapshot.id.as_str())
        })
    }

    /// Whether a row of `vms` or of `snapshots` has this name, finished or not.
    pub fn has_name(&self, table: &str, name: &Name) -> bool {
        check_name_is_free(&self.lock(), table, Some(name)).is_err()
    }
}

fn restore_lease(connection: &Connection, vm: &VmId, lease: &LeaseCopy) -> Result<()> {
    let LeaseCopy { holder, bucket, standing, epoch, is_pushed } = lease;
    // The bucket knows this daemon by its old id.
    connection.execute("UPDATE holder SET id = ? WHERE NOT EXISTS (SELECT 1 FROM leases)", [holder])?;
    let insert = "INSERT OR IGNORE INTO leases (vm, bucket, standing, epoch, is_pushed, is_offered)
                  VALUES (?1, ?2, ?3, ?4, ?5, ?3 = 'released')";
    connection.execute(insert, (vm.as_str(), bucket, standing, epoch, is_pushed))?;
    Ok(())
}
