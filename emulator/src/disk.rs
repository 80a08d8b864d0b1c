//! The emulated host's disks: sparse files that hold an ext4 file system.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ramet_protocol::environment::{PROGRAM, restrict};
use ramet_protocol::limits::MAX_EMULATED_DISK;
use ramet_protocol::size::{GIB, MIB};

use crate::error::{Context, Error, Result};
use crate::tools::find_mke2fs;

/// How fast a disk may be, for reads and writes together.
#[derive(Clone, Copy, Debug)]
pub struct Throttle {
    pub bytes_per_second: u64,
    pub operations_per_second: u64,
}

pub struct Disk {
    pub file: File,
    /// Whether a flush reaches the real host's disk.
    pub durable: bool,
    pub throttle: Option<Throttle>,
}

impl Disk {
    /// An empty disk with no name, which goes when its last user does.
    pub fn scratch(throttle: Option<Throttle>) -> Result<Self> {
        // /tmp is often in memory.
        let directory = env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
        let file = tempfile::tempfile_in(&directory)
            .or_else(|_| tempfile::tempfile())
            .cannot(format_args!("make a scratch disk in {}", directory.display()))?;
        format(&file, &["-O", "^has_journal"])?;
        Ok(Self { file, durable: false, throttle })
    }

    /// The disk at `path`, made if there is none. QEMU inherits the lock taken here, so this waits
    /// for the QEMU of a supervisor that was just killed.
    pub fn persistent(path: &Path) -> Result<Self> {
        if !path.try_exists().cannot(format_args!("read {}", path.display()))? {
            create(path)?;
        }
        let file = File::options().read(true).write(true).open(path);
        let file = file.cannot(format_args!("open {}", path.display()))?;
        file.lock().cannot(format_args!("lock {}", path.display()))?;
        Ok(Self { file, durable: true, throttle: None })
    }
}

/// Creates the disk's file. It gets its name only once it holds a complete file system.
fn create(path: &Path) -> Result<()> {
    let action = format!("create {}", path.display());
    let partial = path.with_extension("partial");
    let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&partial);
    let file = file.cannot(&action)?;
    let made = format(&file, &["-J", "size=64"])
        .and_then(|()| file.sync_all().and_then(|()| fs::rename(&partial, path)).cannot(&action));
    if made.is_err() {
        let _ = fs::remove_file(&partial);
    }
    made?;
    path.ancestors().skip(1).take(2).try_for_each(|parent| File::open(parent)?.sync_all()).cannot(&action)
}

/// Makes the file as large as the file system that it lies on, and formats it.
fn format(file: &File, options: &[&str]) -> Result<()> {
    let action = "format the emulated host's disk";
    let space = rustix::fs::fstatvfs(file).cannot(action)?;
    let size = space.f_blocks.saturating_mul(space.f_frsize).clamp(GIB, MAX_EMULATED_DISK.0);
    file.set_len(size / MIB * MIB).cannot(action)?;
    let output = restrict(&mut Command::new(find_mke2fs()?), &[PROGRAM, &["MKE2FS_CONFIG"]].concat())
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-i", "65536"])
        // A new sparse file reads as zeros, so nothing needs clearing.
        .args(["-O", "sparse_super2,^resize_inode", "-E", "lazy_itable_init=1,lazy_journal_init=1"])
        .args(options)
        .arg("/proc/self/fd/0")
        .stdin(file.try_clone().cannot(action)?)
        .output()
        .cannot("run mke2fs")?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
        return Err(Error(format!("cannot {action}: {complaint}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_persistent_disk_is_sparse_private_and_formatted_only_once() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a, b.ext4");
        let disk = Disk::persistent(&path).unwrap();
        let mut magic = [0; 2];
        disk.file.read_exact_at(&mut magic, 1080).unwrap();
        assert_eq!(magic, [0x53, 0xef]);
        let metadata = disk.file.metadata().unwrap();
        assert!(metadata.len() >= GIB && metadata.blocks() * 512 < 32 * MIB);
        assert_eq!(metadata.mode() & 0o777, 0o600);

        disk.file.write_all_at(b"ok", 0).unwrap();
        drop(disk);
        Disk::persistent(&path).unwrap().file.read_exact_at(&mut magic, 0).unwrap();
        assert_eq!(&magic, b"ok");
    }
}
