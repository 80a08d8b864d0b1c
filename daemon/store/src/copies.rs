//! A copy of each record in its folder, from which it comes back if the database is lost.
//!
//! Triggers note which copies are out of date, and the next sync writes them. They are not flushed: a
//! daemon that follows a crash compares them all with their records.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use parking_lot::ReentrantMutex;
use ramet_base::error::{Error, Result};
use ramet_base::layout::unless_missing;
use ramet_base::locked;
use ramet_protocol::api::{Traffic, VmState};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use crate::columns::to_json;
use crate::images::{self, ImageRecord};
use crate::records::{SnapshotRecord, VmRecord};
use crate::rows::{read_snapshot, read_vm};
use crate::transaction::Guarded;

/// A line of JSON, and a line with its hash.
const FILE: &str = "record";
/// In the data directory itself, since `images/` has no file but images.
const IMAGES_FILE: &str = "images.record";

/// Each row of `stale` has the name of a table, and the folder of a record in it.
const TRIGGERS: &str = "
    CREATE TEMP TABLE stale (kind TEXT NOT NULL, folder TEXT NOT NULL);
    CREATE TEMP TRIGGER vm_is_new AFTER INSERT ON vms WHEN new.pending IS NULL
    BEGIN INSERT INTO stale VALUES ('vms', new.folder); END;
    CREATE TEMP TRIGGER vm_is_changed AFTER UPDATE ON vms
    WHEN new.pending IS NULL
     AND (old.pending, old.name, old.folder, old.settings, old.ports, old.alarms, old.recipe)
         IS NOT (new.pending, new.name, new.folder, new.settings, new.ports, new.alarms, new.recipe)
    BEGIN INSERT INTO stale VALUES ('vms', old.folder), ('vms', new.folder); END;
    CREATE TEMP TRIGGER vm_is_gone AFTER DELETE ON vms WHEN old.pending IS NULL
    BEGIN INSERT INTO stale VALUES ('vms', old.folder); END;

    CREATE TEMP TRIGGER lease_is_new AFTER INSERT ON leases
    BEGIN INSERT INTO stale SELECT 'vms', folder FROM vms WHERE id = new.vm AND pending IS NULL; END;
    CREATE TEMP TRIGGER lease_is_changed AFTER UPDATE OF bucket, standing, epoch, is_pushed ON leases
    BEGIN INSERT INTO stale SELECT 'vms', folder FROM vms WHERE id = new.vm AND pending IS NULL; END;
    CREATE TEMP TRIGGER lease_is_gone AFTER DELETE ON leases
    BEGIN INSERT INTO stale SELECT 'vms', folder FROM vms WHERE id = old.vm AND pending IS NULL; END;

    CREATE TEMP TRIGGER snapshot_is_changed AFTER UPDATE OF whole, name, settings, cache_key ON snapshots
    WHEN old.whole OR new.whole
    BEGIN INSERT INTO stale VALUES ('snapshots', new.id); END;

    CREATE TEMP TRIGGER image_is_new AFTER INSERT ON images BEGIN INSERT INTO stale VALUES ('images', ''); END;
    CREATE TEMP TRIGGER image_is_gone AFTER DELETE ON images BEGIN INSERT INTO stale VALUES ('images', ''); END;";

const ALL_ARE_STALE: &str = "
    INSERT INTO stale SELECT 'vms', folder FROM vms WHERE pending IS NULL;
    INSERT INTO stale SELECT 'snapshots', id FROM snapshots WHERE whole;
    INSERT INTO stale SELECT 'images', '' FROM images LIMIT 1;";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RecordCopy {
    Vm {
        record: VmRecord,
        lease: Option<LeaseCopy>,
    },
    Snapshot(SnapshotRecord),
    Images(Vec<ImageRecord>),
    /// The folder was about to be removed.
    Deleted,
}

/// The copy of a VM's lease. Without it, a restored VM that has moved to another host could run on both.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseCopy {
    pub(crate) holder: String,
    pub(crate) bucket: String,
    pub(crate) standing: String,
    pub(crate) epoch: u64,
    pub(crate) is_pushed: bool,
}

impl RecordCopy {
    /// Nothing if it is missing or damaged.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::read(&folder.join(FILE))
    }

    pub(crate) fn of_images(directory: &Path) -> Vec<ImageRecord> {
        match Self::read(&directory.join(IMAGES_FILE)) {
            Some(Self::Images(images)) => images,
            _ => Vec::new(),
        }
    }

    fn read(path: &Path) -> Option<Self> {
        let text = fs::read_to_string(path).ok()?;
        let (json, _) = text.split_once('\n')?;
        serde_json::from_str(json).ok().filter(|_| text == with_hash(json))
    }

    /// A folder may have none, but none that is damaged.
    pub fn verify(folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        if path.exists() && Self::read(&path).is_none() {
            let message =
                format!("its data is intact, but the copy of its record is not; remove {}", path.display());
            return Err(Error::damaged(message));
        }
        Ok(())
    }
}

pub(crate) struct Copies {
    connection: Arc<ReentrantMutex<Guarded>>,
    directory: PathBuf,
    /// So that an older copy is never written over a newer one.
    writing: Mutex<()>,
}

impl Copies {
    pub fn new(
        connection: Arc<ReentrantMutex<Guarded>>,
        directory: &Path,
        all_are_stale: bool,
    ) -> Result<Self> {
        connection.lock().execute_batch(TRIGGERS)?;
        if all_are_stale {
            connection.lock().execute_batch(ALL_ARE_STALE)?;
        }
        Ok(Self { connection, directory: directory.to_owned(), writing: Mutex::default() })
    }

    /// Writes those that are out of date. It blocks. One that fails is tried again by the next call.
    pub fn refresh(&self) -> Result<()> {
        let query = "SELECT DISTINCT kind, folder FROM stale";
        if !self.connection.lock().prepare_cached(query)?.exists([])? {
            return Ok(());
        }
        let _lock = locked(&self.writing);
        let stale: Vec<(String, String)> = {
            let connection = self.connection.lock();
            let stale = connection
                .prepare_cached(query)?
                .query_map([], |row| row.try_into())?
                .collect::<Result<_, _>>()?;
            connection.execute("DELETE FROM stale", [])?;
            stale
        };
        let mut result = Ok(());
        for (kind, folder) in stale {
            if let Err(error) = self.refresh_one(&kind, &folder) {
                self.connection.lock().execute("INSERT INTO stale VALUES (?, ?)", [kind, folder])?;
                result = Err(error);
            }
        }
        result
    }

    fn refresh_one(&self, kind: &str, folder: &str) -> Result<()> {
        let copy = current(&self.connection.lock(), kind, folder)?;
        let path = match kind {
            "images" => self.directory.join(IMAGES_FILE),
            _ => self.directory.join(kind).join(folder).join(FILE),
        };
        let text = with_hash(&to_json(&copy)?);
        let written = match copy {
            // In place: the folder is being removed, and a new name in it would make that fail.
            RecordCopy::Deleted => File::options()
                .write(true)
                .truncate(true)
                .open(path)
                .and_then(|mut file| file.write_all(text.as_bytes())),
            _ if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) => Ok(()),
            _ => replace(&path, &text),
        };
        Ok(unless_missing(written)?)
    }
}

fn current(connection: &Connection, kind: &str, folder: &str) -> Result<RecordCopy> {
    let copy = match kind {
        "vms" => {
            let mut query =
                connection.prepare_cached("SELECT * FROM vms WHERE folder = ? AND pending IS NULL")?;
            query.query_row([folder], read_vm).optional()?.map(|vm| of_vm(connection, vm)).transpose()?
        }
        "snapshots" => {
            let mut query = connection.prepare_cached("SELECT * FROM snapshots WHERE id = ? AND whole")?;
            query.query_row([folder], read_snapshot).optional()?.map(RecordCopy::Snapshot)
        }
        _ => {
            let mut query = connection.prepare_cached("SELECT * FROM images ORDER BY name")?;
            Some(RecordCopy::Images(query.query_map([], images::read)?.collect::<Result<_, _>>()?))
        }
    };
    Ok(copy.unwrap_or(RecordCopy::Deleted))
}

/// Leaves out the fields that change at each start. Those can be read from the folder, or are not needed.
fn of_vm(connection: &Connection, vm: VmRecord) -> Result<RecordCopy> {
    let query = "SELECT holder.id, bucket, standing, epoch, is_pushed FROM leases, holder WHERE vm = ?";
    let lease = connection.prepare_cached(query)?.query_row([vm.id.as_str()], |row| {
        let (holder, bucket, standing, epoch, is_pushed) = row.try_into()?;
        Ok(LeaseCopy { holder, bucket, standing, epoch, is_pushed })
    });
    let record = VmRecord {
        state: VmState::Stopped,
        last_exit: None,
        traffic: Traffic::default(),
        used_at: 0,
        interrupted: false,
        ..vm
    };
    Ok(RecordCopy::Vm { record, lease: lease.optional()? })
}

fn with_hash(json: &str) -> String {
    format!("{json}\n{}\n", blake3::hash(json.as_bytes()))
}

/// Replaces a file in one step. Only its owner may read it, since a VM's environment may be secret.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_extension("new");
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?
        .write_all(text.as_bytes())?;
    fs::rename(draft, path)
}
