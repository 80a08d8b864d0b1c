//! A daemon whose disk can be filled.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::geteuid;
use tempfile::TempDir;

use crate::{CHECK_SEALS, Home, Job, host, programs, text};

const HOLDER: &str = r#"mount -t tmpfs -o "size=$1" small "$2" && "$0" status && read -r _"#;

/// A tmpfs in a mount namespace of its own, which needs no root and cannot be left mounted. The
/// daemon is started in there, and everything else reaches it through `/proc/PID/root`.
pub struct SmallDisk {
    pub home: Home,
    _holder: Job,
    _mount_point: TempDir,
}

impl SmallDisk {
    pub fn new(size: &str) -> Self {
        let (mount_point, flags) = (host::scratch(), if geteuid().is_root() { "-m" } else { "-rm" });
        let inside = mount_point.path().join("home");
        let mut unshare = Command::new("unshare");
        unshare
            .args([flags, "sh", "-c", HOLDER])
            .arg(programs().join("ramet"))
            .arg(size)
            .arg(mount_point.path());
        let mut holder =
            Job::start(unshare.env("RAMET_HOME", &inside).env_remove("RAMET_URL").env(CHECK_SEALS, "1"));
        holder.line();
        let home = Home::at(format!("/proc/{}/root{}", holder.pid(), text(&inside)).into());
        Self { home, _holder: holder, _mount_point: mount_point }
    }

    pub fn fill(&self, leaving: u64) {
        let mut ballast = File::options().append(true).create(true).open(self.ballast()).unwrap();
        let error = io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        ballast.set_len(ballast.metadata().unwrap().len() - leaving).unwrap();
    }

    pub fn make_room(&self) {
        fs::remove_file(self.ballast()).unwrap();
    }

    fn ballast(&self) -> PathBuf {
        self.home.path().with_file_name("ballast")
    }
}
