//! Making the daemon's disk look no emptier than the real one under it, so that the daemon and the VMMs
//! meet a full disk as they do on any host.

use std::{fs, io};

use ramet_protocol::size::MIB;

use crate::job::DISK;

/// ext4 lets nobody use this many of its free blocks, not even root.
const RESERVED_BLOCKS: &str = "/sys/fs/ext4/vda/reserved_clusters";
/// What ext4 reserves by itself, for the metadata of delayed writes.
const LEAST_RESERVED_BYTES: u64 = 16 * MIB;
/// Left free on the real disk, for the parts of the journal and the inode tables that are still holes.
const MARGIN_BYTES: u64 = 96 * MIB;

/// It fails until the disk is mounted.
pub fn follow(real_free_bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(DISK)?;
    let usable = real_free_bytes.saturating_sub(unwritten_bytes()? + MARGIN_BYTES);
    let reserved = (disk.f_bfree * disk.f_frsize).saturating_sub(usable).max(LEAST_RESERVED_BYTES);
    fs::write(RESERVED_BLOCKS, (reserved / disk.f_frsize).to_string())
}

/// What has taken space here, and has yet to take any on the real disk.
fn unwritten_bytes() -> io::Result<u64> {
    let info = fs::read_to_string("/proc/meminfo")?;
    let values =
        info.lines().filter_map(|line| line.strip_prefix("Dirty:").or(line.strip_prefix("Writeback:")));
    Ok(values.filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok()).sum::<u64>() << 10)
}
