//! Writing layers without using up the host's memory or the last of its disk.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use ramet_protocol::limits::{DISK_FLOOR, WRITE_STEP};

/// How much may be written to the file system of `file` before it counts as full.
pub fn spare_bytes(file: impl AsFd) -> io::Result<u64> {
    let disk = rustix::fs::fstatvfs(file)?;
    // A file in RAM is on a file system that states no size.
    let free = if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) };
    Ok(free.saturating_sub(DISK_FLOOR.0))
}

/// As [`spare_bytes`], but none is the error of a full disk.
pub(crate) fn require_spare_bytes(file: &File) -> io::Result<u64> {
    match spare_bytes(file)? {
        0 => Err(rustix::io::Errno::NOSPC.into()),
        spare => Ok(spare),
    }
}

/// Keeps a writer at the pace of its disk. Without it, a whole layer could wait in the page cache as
/// dirty pages, which the host cannot reclaim.
#[derive(Default)]
pub(crate) struct WriteBehind {
    /// Since the last step was sent to the disk.
    written: u64,
}

impl WriteBehind {
    /// Call it after each write. At the end of a step it waits for the step before, and sends this one.
    pub fn wrote(&mut self, file: &File, bytes: u64) -> io::Result<()> {
        self.written += bytes;
        if self.written < WRITE_STEP.0 {
            return Ok(());
        }
        self.written = 0;
        sync_file_range(file, libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE)?;
        require_spare_bytes(file).map(drop)
    }
}

/// Returns once the disk has taken all that was written, so that the file can be read back whatever
/// becomes of the page cache. That does not make it durable.
pub(crate) fn write_back(file: &File) -> io::Result<()> {
    let all =
        libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_file_range(file, all)
}

/// On the whole file. It does nothing to one in RAM.
#[allow(unsafe_code)]
fn sync_file_range(file: &File, flags: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
