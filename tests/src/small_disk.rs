//! A daemon whose disk can be filled.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs, syncfs};
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::{Home, Job, host};

/// Only root can mount ext4.
const HOLDER: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    { mke2fs -q -t ext4 -b 4096 -m 0 "$2/image" "$1" && mount -o loop "$2/image" "$2"; } >/dev/null 2>&1 ||
        mount -t tmpfs -o "size=$1" small "$2" || exit
    mkdir "$2/home" && echo mounted && read -r _"#;

/// A file system in a mount namespace of its own, which needs no root and cannot be left mounted.
/// The programs run in there, and the tests reach it through `/proc/PID/root`.
pub struct SmallDisk {
    pub home: Home,
    _holder: Job,
    _mount_point: TempDir,
}

impl SmallDisk {
    /// Its daemon has the default settings, but starts nothing ahead: that would take and free space at any time.
    pub fn new(size: &str) -> Self {
        let mount_point = host::scratch();
        let flags = if geteuid().is_root() { "-m" } else { "-rm" };
        let mut unshare = Command::new("unshare");
        let mut holder =
            Job::start(unshare.args([flags, "sh", "-c", HOLDER, "sh", size]).arg(mount_point.path()));
        assert_eq!(holder.line(), "mounted");
        let home = Home::in_namespace_of(holder.pid(), mount_point.path().join("home"));
        fs::write(home.path().join("config.toml"), "startAhead = false").unwrap();
        Self { home, _holder: holder, _mount_point: mount_point }
    }

    pub fn without_seal_checks(self) -> Self {
        Self { home: self.home.without_seal_checks(), ..self }
    }

    /// As another program would.
    pub fn fill(&self, leaving: u64) {
        let mut ballast = File::options().append(true).create(true).open(self.ballast()).unwrap();
        // ext4 gives some space back once it has written what was waiting.
        for _ in 0..2 {
            let disk = fstatvfs(&ballast).unwrap();
            let length = ballast.metadata().unwrap().len();
            // This is only quicker, and fails if something else takes space meanwhile.
            let most = (disk.f_bavail * disk.f_frsize).saturating_sub(1 << 20);
            let _ = fallocate(&ballast, FallocateFlags::empty(), length, most);
            let error = io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
            syncfs(&ballast).unwrap();
        }
        ballast.set_len(ballast.metadata().unwrap().len() - leaving).unwrap();
    }

    pub fn make_room(&self) {
        if fs::remove_file(self.ballast()).is_ok() {
            syncfs(File::open(self.home.path()).unwrap()).unwrap();
        }
    }

    fn ballast(&self) -> PathBuf {
        self.home.path().with_file_name("ballast")
    }
}
