//! What programs expect of a running Linux system.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::root::mount_at;
use crate::{cannot, log};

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
        raise_loopback().map_err(cannot("bring up lo")),
        // The agent needs a few descriptors for each command.
        setrlimit(Resource::Nofile, Rlimit { current: Some(16_384), maximum: Some(524_288) })
            .map_err(cannot("raise the limit of open files")),
    ];
    steps.into_iter().filter_map(Result::err).for_each(log);
    Ok(())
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

fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: the request reads one `ifreq`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
