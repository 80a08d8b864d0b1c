//! A small file beside the database, which says how far that had got.
//!
//! SQLite takes a damaged log for one that ends early, and silently goes back to an older state. So
//! each sync counts itself in the database, and writes that count here once it is durable. The mark is
//! then never ahead of a sound database, even after a power cut, and needs no flush of its own.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use blake3::{Hash, OUT_LEN};
use rusqlite::Connection;

pub(crate) const FILE: &str = "database.mark";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub syncs: u64,
    /// That of `ramet.db`, from when a daemon closes it until the next one opens it.
    pub hash: Option<Hash>,
}

impl Mark {
    /// Nothing if it is missing or damaged.
    pub fn read(directory: &Path) -> Option<Self> {
        let bytes = fs::read(directory.join(FILE)).ok()?;
        let (syncs, rest) = bytes.split_first_chunk()?;
        let hash = Some(*rest.first_chunk()?).filter(|hash| *hash != [0; OUT_LEN]);
        let mark = Self { syncs: u64::from_le_bytes(*syncs), hash: hash.map(Hash::from) };
        bytes.starts_with(&mark.encode()).then_some(mark)
    }

    pub fn open(directory: &Path) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(directory.join(FILE))
    }

    /// In place and always of one length, so it needs no free space and a power cut leaves it whole.
    pub fn write(self, file: &File) -> io::Result<()> {
        file.write_all_at(&self.encode(), 0)
    }

    pub fn store(self, directory: &Path) -> io::Result<()> {
        let file = Self::open(directory)?;
        self.write(&file).and_then(|()| file.sync_all())
    }

    fn encode(self) -> Vec<u8> {
        let body = [&self.syncs.to_le_bytes()[..], &self.hash.map_or([0; OUT_LEN], Hash::into)].concat();
        [&body[..], blake3::hash(&body).as_bytes()].concat()
    }
}

pub(crate) fn hash_of(path: &Path) -> io::Result<Hash> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize())
}

/// The count that the database itself holds.
pub(crate) fn count_of_syncs(connection: &Connection) -> rusqlite::Result<u64> {
    connection.prepare_cached("SELECT count FROM syncs")?.query_row([], |row| row.get(0))
}
