//! Makes changes of files survive a power cut.
//!
//! Syncing a directory commits ext4's journal, so it also covers the directories that were made above it
//! and all that was removed below it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{fsync, sync, syncfs};
use rustix::io::Errno;

use crate::cannot;

/// Syncs the directory entry at `path`, which may have been removed, and the data if it leads to a file.
pub fn sync_entry(path: &Path) -> io::Result<()> {
    if path.is_file() {
        sync_with(path, sync_file)?;
    }
    sync_with(nearest_directory(path.parent().unwrap_or(path)), sync_file)
}

/// Syncs a tree of any size in one step, with the rest of its file system.
pub fn sync_tree(path: &Path) -> io::Result<()> {
    sync_with(nearest_directory(path), |directory| Ok(syncfs(directory)?))
}

pub fn sync_file(file: &File) -> io::Result<()> {
    match fsync(file) {
        // A pipe, a device or a file of /proc has nothing to sync.
        Err(Errno::INVAL) => Ok(()),
        result => Ok(result?),
    }
}

fn nearest_directory(path: &Path) -> &Path {
    path.ancestors().find(|path| path.is_dir()).unwrap_or(Path::new("."))
}

fn sync_with(path: &Path, sync_one: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Ok(file) => sync_one(&file).map_err(cannot("write it to the disk")),
        // A user may be allowed to write what it may not read.
        Err(_) => {
            sync();
            Ok(())
        }
    }
}
