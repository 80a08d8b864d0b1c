//! Room for the records on a full disk.
//!
//! A commit only appends to SQLite's log, so the log always has space allocated ahead of its end. When
//! the disk has none to give, it comes from a file that was set aside for this, a step at a time, so that
//! another program cannot take it all. Once half of that is gone, only urgent writes may grow the database.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use ramet_base::error::Result;
use ramet_protocol::limits::DISK_RESERVE;
use ramet_protocol::size::MIB;
use ramet_snapshot::allocated_bytes;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// More than any one urgent commit takes.
const HEADROOM: u64 = MIB / 2;
/// More than the log grows to between two checkpoints.
const USUAL_LOG_BYTES: u64 = 5 * MIB;
const STEP: u64 = MIB;

pub(crate) struct Reserve {
    file: File,
    log: Arc<File>,
    /// How much of the log has space allocated.
    log_room: u64,
    /// How much of the reserve has been given up, or could not be had.
    lacking: u64,
}

impl Reserve {
    pub fn open(directory: &Path, log: Arc<File>) -> Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(directory.join("reserve"))?;
        let lacking = DISK_RESERVE.0.saturating_sub(file.metadata()?.len());
        let mut reserve = Self { file, log, log_room: 0, lacking };
        reserve.allocate_usual_log();
        reserve.renew();
        Ok(reserve)
    }

    pub fn is_low(&self) -> bool {
        self.lacking >= DISK_RESERVE.0 / 2
    }

    /// What is set aside, and does not count as data.
    pub fn bytes(&self) -> u64 {
        allocated_bytes(&self.file)
    }

    pub fn renew(&mut self) {
        if self.lacking > 0 && allocate(&self.file, FallocateFlags::empty(), DISK_RESERVE.0) {
            self.lacking = 0;
        }
    }

    pub fn give_up_a_step(&mut self) {
        self.lacking = (self.lacking + STEP).min(DISK_RESERVE.0);
        // If this fails, so does the write that it is for, with a better message.
        let _ = self.file.set_len(DISK_RESERVE.0 - self.lacking);
    }

    /// Call it before each transaction. Returns true if the disk is full and a step of the reserve was given
    /// up. The caller should then checkpoint, which uses the rest of that space.
    pub fn make_room(&mut self) -> bool {
        let length = self.log.metadata().map_or(0, |log| log.len());
        if length + HEADROOM <= self.log_room || self.allocate_log(length + 2 * HEADROOM) {
            return false;
        }
        self.give_up_a_step();
        self.allocate_log(length + 2 * HEADROOM);
        true
    }

    pub fn allocate_usual_log(&mut self) {
        self.allocate_log(USUAL_LOG_BYTES);
    }

    fn allocate_log(&mut self, length: u64) -> bool {
        let is_allocated = allocate(&self.log, FallocateFlags::KEEP_SIZE, length);
        if is_allocated {
            self.log_room = length;
        }
        is_allocated
    }
}

/// False only for lack of space. A file system that cannot allocate ahead has to do without.
fn allocate(file: &File, flags: FallocateFlags, length: u64) -> bool {
    !matches!(fallocate(file, flags, 0, length), Err(Errno::NOSPC | Errno::DQUOT))
}
