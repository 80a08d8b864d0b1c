//! What programs expect of a running Linux system.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::root::mount_at;
use crate::wake_requests::RequestDirectory;
use crate::{RUN_DIRECTORY, cannot, log};

pub fn prepare() -> io::Result<()> {
    let no_programs = MountFlags::NOSUID | MountFlags::NOEXEC;
    let plain = no_programs | MountFlags::NODEV;
    mount_at("/proc", "proc", plain, c"")?;
    // Commands run without any of these, which a user's own kernel or a full disk may not allow.
    let steps = [
        mount_at("/sys", "sysfs", plain, c""),
        mount_at("/sys/fs/cgroup", "cgroup2", plain, c""),
        mount_at("/dev/pts", "devpts", no_programs, c"gid=5,mode=0620,ptmxmode=0666"),
        mount_at("/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777"),
        link_descriptors().map_err(cannot("link /dev/fd")),
        make_tmp().map_err(cannot("make /tmp")),
        RequestDirectory::within(RUN_DIRECTORY).create().map_err(cannot("make the directory of wishes")),
        fs::create_dir_all("/etc").map_err(cannot("make /etc")),
        super::network::start(),
        // The agent needs a few descriptors for each command.
        setrlimit(Resource::Nofile, Rlimit { current: Some(16_384), maximum: Some(524_288) })
            .map_err(cannot("raise the limit of open files")),
    ];
    steps.into_iter().filter_map(Result::err).for_each(log);
    Ok(())
}

pub fn mount_message_queues() -> io::Result<()> {
    mount_at("/dev/mqueue", "mqueue", MountFlags::NOSUID | MountFlags::NOEXEC | MountFlags::NODEV, c"")
}

fn link_descriptors() -> io::Result<()> {
    symlink("/proc/self/fd", "/dev/fd")?;
    symlink("fd/0", "/dev/stdin")?;
    symlink("fd/1", "/dev/stdout")?;
    symlink("fd/2", "/dev/stderr")
}

/// It stays on the disk, where it takes no memory.
fn make_tmp() -> io::Result<()> {
    match fs::create_dir("/tmp") {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.and_then(|()| fs::set_permissions("/tmp", PermissionsExt::from_mode(0o1777))),
    }
}
