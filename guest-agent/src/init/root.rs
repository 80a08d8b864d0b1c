//! From the initrd to the disk.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::Path;

use ramet_protocol::agent::GUEST_PROGRAM;
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

use crate::{BIN_DIRECTORY, RUN_DIRECTORY, cannot, disk, log};

const NEW_ROOT: &str = "/new-root";

/// Makes the disk the root, with `/dev` and `/run` mounted.
pub fn enter() -> io::Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=0755")?;
    mount_at("/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=0755,size=20%")?;
    share_program().map_err(cannot("put ramet-guest on the PATH"))?;
    // Reading, and the kernel's own upkeep, must not write to the disk: every written block makes
    // the next layer larger. For the same reason freed blocks are discarded.
    let options = c"discard,noinit_itable,no_prefetch_block_bitmaps";
    fs::create_dir_all(NEW_ROOT)?;
    mount(disk::DEVICE, NEW_ROOT, "ext4", MountFlags::NOATIME, options)
        .map_err(cannot("mount /dev/vda as ext4"))?;
    disk::fill(NEW_ROOT).unwrap_or_else(log);

    std::env::set_current_dir(NEW_ROOT)?;
    make_mount_point("dev").and_then(|()| make_mount_point("run")).map_err(cannot("make /dev and /run"))?;
    copy_directories("run".as_ref(), "/run".as_ref()).map_err(cannot("copy /run")).unwrap_or_else(log);
    for (from, to) in [("/dev", "dev"), ("/run", "run"), (".", "/")] {
        mount_move(from, to).map_err(cannot(format_args!("move {from} to {to}")))?;
    }
    chroot(".")?;
    std::env::set_current_dir("/")
}

pub fn mount_at(target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    make_mount_point(target)
        .and_then(|()| Ok(mount(kind, target, kind, flags, options)?))
        .map_err(cannot(format_args!("mount {kind} on {target}")))
}

/// An image may have nothing there, or a link that leads nowhere.
fn make_mount_point(path: &str) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => fs::remove_file(path).and_then(|()| fs::create_dir(path)),
        Err(_) => fs::create_dir(path),
    }
}

/// A bind mount costs no memory and leaves the image as it is.
fn share_program() -> io::Result<()> {
    fs::create_dir_all(BIN_DIRECTORY)?;
    File::create(GUEST_PROGRAM)?;
    Ok(mount_bind("/init", GUEST_PROGRAM)?)
}

/// An image made for containers counts on what it has in `/run`, such as `/run/postgresql`.
fn copy_directories(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let status = entry.metadata()?;
        let copy = to.join(entry.file_name());
        if copy == Path::new(RUN_DIRECTORY) {
            continue;
        }
        if status.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
        } else if status.is_dir() {
            fs::create_dir(&copy)?;
            chown(&copy, Some(status.uid()), Some(status.gid()))?;
            fs::set_permissions(&copy, status.permissions())?;
            copy_directories(&entry.path(), &copy)?;
        }
    }
    Ok(())
}
