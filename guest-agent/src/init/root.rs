//! From the initrd to the disk.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, chroot};
use std::path::Path;

use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

use crate::{BIN_DIRECTORY, cannot, log};

const DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/new-root";
/// From linux/ext4.h.
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

/// Makes the disk the root, with `/dev` and `/run` mounted.
pub fn enter() -> io::Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=0755")?;
    // Reading, and the kernel's own upkeep, must not write to the disk: every written block makes
    // the next layer larger. For the same reason freed blocks are discarded.
    let options = c"discard,noinit_itable,no_prefetch_block_bitmaps";
    fs::create_dir_all(NEW_ROOT)?;
    mount(DISK, NEW_ROOT, "ext4", MountFlags::NOATIME, options).map_err(cannot("mount /dev/vda as ext4"))?;
    grow().map_err(cannot("grow the file system to the disk's size")).unwrap_or_else(log);

    std::env::set_current_dir(NEW_ROOT)?;
    fs::create_dir_all("dev").and_then(|()| Ok(mount_move("/dev", "dev")?)).map_err(cannot("move /dev"))?;
    mount_at("run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=0755,size=20%")?;
    share_program().map_err(cannot("put ramet-guest on the PATH"))?;
    mount_move(".", "/").map_err(cannot("move the root"))?;
    chroot(".")?;
    std::env::set_current_dir("/")
}

pub fn mount_at(target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(kind, target, kind, flags, options)?))
        .map_err(cannot(format_args!("mount {kind} on {target}")))
}

/// A bind mount costs no memory and leaves the image as it is.
fn share_program() -> io::Result<()> {
    let directory = Path::new(BIN_DIRECTORY.trim_start_matches('/'));
    fs::create_dir_all(directory)?;
    let program = directory.join("ramet-guest");
    File::create(&program)?;
    Ok(mount_bind("/init", &program)?)
}

fn grow() -> io::Result<()> {
    let mut disk = File::open(DISK)?;
    let mut superblock = [0; 1024];
    disk.read_exact_at(&mut superblock, 1024)?;
    let field =
        |offset: usize| u64::from(u32::from_le_bytes(std::array::from_fn(|i| superblock[offset + i])));
    // The offsets of s_blocks_count_lo, s_blocks_count_hi and s_log_block_size.
    let blocks = field(0x4) | field(0x150) << 32;
    let wanted = disk.seek(SeekFrom::End(0))? >> (10 + field(0x18));
    if wanted > blocks {
        let root = File::open(NEW_ROOT)?;
        // SAFETY: the request reads one 64-bit number.
        if unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const wanted) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
