//! The emulated host's file tree: the real host's, read-only, with a few places of its own.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::mount::{self, MountFlags, UnmountFlags};

use super::network::RESOLVER;
use crate::error::{Context, Result};
use crate::job::{
    DISK, INITRAMFS_PROGRAMS, Job, Kind, PROGRAMS, ROOT_TAG, THROTTLED_DISK, TMPDIR, writable_tag,
};

/// In the initramfs: the real host's files, with nothing mounted over them.
const REAL: &str = "/real";
/// In the initramfs: the tree being built.
const ROOT: &str = "/new";
const SHARE_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,access=any,noxattr";

pub fn mount_devices() -> Result<()> {
    mount("devtmpfs", "dev", "/dev".as_ref(), "")
}

/// Builds the tree and makes it the root.
pub fn enter_root(job: &Job) -> Result<()> {
    // With `readahead` a file is cached only while it is open. With `none` it would be read a page at a
    // time, which is ten times slower.
    let cache = if job.kind == Kind::Command { "loose" } else { "readahead" };
    let options = format!("{SHARE_OPTIONS},cache={cache}");
    mount_with("9p", ROOT_TAG, REAL.as_ref(), MountFlags::RDONLY, &options)?;
    bind(REAL.as_ref(), ROOT.as_ref())?;
    mount_system()?;
    bind(&Path::new("/").join(INITRAMFS_PROGRAMS), &inside(PROGRAMS))?;
    mount_disks(job)?;
    // An overlay remembers what it found below, or did not. That is wrong for the daemon, which may
    // be told of a file in /tmp long after it started.
    if job.kind == Kind::Command {
        overlay_temporary_directories()?;
    }
    let is_hidden = |directory: &&OsString| !inside(directory).exists() && under(REAL, directory).is_dir();
    for directory in job.needed.iter().filter(is_hidden) {
        bind(&under(REAL, directory), &inside(directory))?;
    }
    for (index, directory) in job.writable.iter().enumerate() {
        mount("9p", &writable_tag(index), &inside(directory), SHARE_OPTIONS)?;
    }
    if let Some(file) = &job.resolver_file {
        replace_resolver(&inside(file)).cannot("set its resolver")?;
    }
    env::set_current_dir(ROOT)
        .and_then(|()| Ok(mount::mount_move(".", "/")?))
        .and_then(|()| chroot("."))
        .cannot("enter its root")
}

/// Leaves the daemon's disk clean. A scratch disk is not worth the wait.
pub fn unmount_disk(kind: Kind) -> Result<()> {
    if kind == Kind::Daemon {
        rustix::fs::sync();
        mount::unmount(DISK, UnmountFlags::empty()).cannot("unmount its disk")?;
    }
    Ok(())
}

fn mount_system() -> Result<()> {
    for (kind, path, options) in [
        ("devtmpfs", "/dev", ""),
        ("devpts", "/dev/pts", "ptmxmode=666"),
        ("tmpfs", "/dev/shm", ""),
        ("tmpfs", "/run", "mode=755"),
        ("proc", "/proc", ""),
        ("sysfs", "/sys", ""),
        ("cgroup2", "/sys/fs/cgroup", ""),
    ] {
        mount(kind, kind, &inside(path), options)?;
    }
    for (name, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(Path::new("/proc/self").join(target), inside("/dev").join(name)).cannot("fill /dev")?;
    }
    for device in ["/dev/kvm", "/dev/net/tun"] {
        set_mode(&inside(device), 0o666).cannot(format_args!("offer {device}"))?;
    }
    Ok(())
}

fn mount_disks(job: &Job) -> Result<()> {
    // The inode tables are holes, and so are zero already.
    let options = if job.kind == Kind::Daemon { "noinit_itable,discard" } else { "noinit_itable" };
    mount_with("ext4", "/dev/vda", &inside(DISK), MountFlags::NOATIME, options)?;
    let temporary = inside(TMPDIR);
    // There is none on a new disk.
    let _ = fs::remove_dir_all(&temporary);
    make_shared_directory(&temporary)?;
    if job.has_throttled_disk {
        mount_with("ext4", "/dev/vdb", &inside(THROTTLED_DISK), MountFlags::NOATIME, options)?;
    }
    Ok(())
}

fn make_shared_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).and_then(|()| set_mode(path, 0o1777)).cannot("make a directory on its disk")
}

/// Lets the usual places be written, and still show the real host's files.
fn overlay_temporary_directories() -> Result<()> {
    let make = |name: &str| {
        let path = inside(DISK).join(name);
        make_shared_directory(&path).map(|()| path.display().to_string())
    };
    for (index, path) in ["/tmp", "/var/tmp"].into_iter().enumerate() {
        if under(REAL, path).symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            let upper = make(&format!("upper{index}"))?;
            let work = make(&format!("work{index}"))?;
            let options = format!("lowerdir={REAL}{path},upperdir={upper},workdir={work}");
            mount("overlay", "overlay", &inside(path), &options)?;
        }
    }
    Ok(())
}

/// The real host's resolver may be on its loopback, which is not ours. QEMU relays to it.
fn replace_resolver(file: &Path) -> io::Result<()> {
    let own = Path::new("/resolv.conf");
    fs::write(own, format!("nameserver {RESOLVER}\n"))?;
    if !file.exists() {
        if let Some(parent) = file.parent() {
            fs::create_dir_all(parent)?;
        }
        fs::write(file, "")?;
    }
    Ok(mount::mount_bind(own, file)?)
}

fn inside(path: impl AsRef<OsStr>) -> PathBuf {
    under(ROOT, path)
}

fn under(root: &str, path: impl AsRef<OsStr>) -> PathBuf {
    let path = Path::new(&path);
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

fn mount(kind: &str, source: &str, at: &Path, options: &str) -> Result<()> {
    mount_with(kind, source, at, MountFlags::empty(), options)
}

fn mount_with(kind: &str, source: &str, at: &Path, flags: MountFlags, options: &str) -> Result<()> {
    fs::create_dir_all(at)
        .and_then(|()| Ok(mount::mount(source, at, kind, flags, CString::new(options)?.as_c_str())?))
        .cannot(format_args!("mount {source} ({kind}) on {}", at.display()))
}

fn bind(source: &Path, at: &Path) -> Result<()> {
    fs::create_dir_all(at).and_then(|()| Ok(mount::mount_bind(source, at)?)).cannot(format_args!(
        "mount {} on {}",
        source.display(),
        at.display()
    ))
}
