//! What the supervisor, outside the emulated host, asks of the init process inside it.
//!
//! Paths are `OsString`s, which JSON can carry even when they are not UTF-8.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// In the initramfs: the [`Job`], as JSON.
pub const JOB_FILE: &str = "job.json";
/// In the initramfs: the directory of `ramet` and, for the daemon, `ramet-vmm`.
pub const INITRAMFS_PROGRAMS: &str = "programs";
/// Where the job finds that directory.
pub const PROGRAMS: &str = "/run/ramet/bin";
/// The mount point of the first disk: scratch space for a command, or the daemon's data.
pub const DISK: &str = "/run/ramet/disk";
/// The job's `TMPDIR`, on that disk. It starts empty.
pub const TMPDIR: &str = "/run/ramet/disk/tmp";
/// The mount point of the second disk, if there is one.
pub const THROTTLED_DISK: &str = "/run/ramet/throttled";
/// The router of QEMU's user networking, which also stands for the real host's loopback.
pub const REAL_HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// The 9p tag of the real host's root directory.
pub const ROOT_TAG: &str = "root";

/// The 9p tag of one of [`Job::writable`].
pub fn writable_tag(index: usize) -> String {
    format!("write{index}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Runs once. The real host's files are cached, and `/tmp` can be written.
    Command,
    /// Is started again if it dies. The real host's files are read afresh each time.
    Daemon,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub kind: Kind,
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Of two values of one name, the later counts.
    pub env: Vec<(OsString, OsString)>,
    pub workdir: OsString,
    /// Directories of the real host that the job may change.
    pub writable: Vec<OsString>,
    /// Directories of the real host that stay in sight even if they are under `/run` or `/dev`.
    pub needed: Vec<OsString>,
    /// The file that `/etc/resolv.conf` leads to.
    pub resolver_file: Option<OsString>,
    pub has_throttled_disk: bool,
    /// The addresses of the real host that guests are to be kept from.
    pub real_addresses: BTreeSet<Ipv4Addr>,
}
