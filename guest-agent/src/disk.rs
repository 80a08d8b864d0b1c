//! Grows the root file system to its disk, while it is mounted.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use ramet_protocol::limits::DISK_GROWTH_SECONDS;
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fspick};

use crate::cannot;

pub const DEVICE: &str = "/dev/vda";
/// From linux/ext4.h.
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

/// The driver learns of a new size by an interrupt, which may come after the host's request.
pub fn grow_to(bytes: u64) -> io::Result<()> {
    let mut disk = File::open(DEVICE).map_err(cannot("open the disk"))?;
    let deadline = Instant::now() + Duration::from_secs(DISK_GROWTH_SECONDS);
    loop {
        match disk.seek(SeekFrom::End(0))? {
            size if size >= bytes => return fill("/"),
            _ if Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
            size => return Err(io::Error::other(format!("the disk still has {size} bytes, not {bytes}"))),
        }
    }
}

pub fn fill(mount_point: &str) -> io::Result<()> {
    resize(mount_point).map_err(cannot("grow the file system to the disk's size"))
}

fn resize(mount_point: &str) -> io::Result<()> {
    let mut disk = File::open(DEVICE)?;
    let mut superblock = [0; 1024];
    disk.read_exact_at(&mut superblock, 1024)?;
    let field =
        |offset: usize| u64::from(u32::from_le_bytes(std::array::from_fn(|i| superblock[offset + i])));
    // The offsets of s_blocks_count_lo, s_blocks_count_hi and s_log_block_size.
    let blocks = field(0x4) | field(0x150) << 32;
    let wanted = disk.seek(SeekFrom::End(0))? >> (10 + field(0x18));
    if wanted > blocks {
        let root = File::open(mount_point)?;
        // Under `noinit_itable`, ext4 would zero each new inode table now: a 64th of the new space.
        set_option(&root, "init_itable")?;
        // SAFETY: the request reads one 64-bit number.
        let failed = unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const wanted) } != 0;
        let result = if failed { Err(io::Error::last_os_error()) } else { Ok(()) };
        return result.and(set_option(&root, "noinit_itable"));
    }
    Ok(())
}

/// Unlike a remount, this leaves all else as it is.
fn set_option(root: &File, option: &str) -> io::Result<()> {
    let context = fspick(root, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    fsconfig_set_flag(&context, option)?;
    Ok(fsconfig_reconfigure(&context)?)
}
