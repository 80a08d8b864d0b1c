//! Runs `ramet` once on an emulated host's disk, in place of the daemon.

use std::ffi::OsString;
use std::path::Path;

use ramet_protocol::parts;

use crate::daemon::disk_path;
use crate::disk::Disk;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::job::{Job, Kind, PROGRAMS};

/// Returns the exit status. The command may change the directory `writable`, whose path has no link in it.
/// The caller holds the lock of `home`.
pub fn run_on_disk(home: &Path, args: Vec<OsString>, writable: &Path) -> Result<u8> {
    let kernel = parts::kernel().cannot("start an emulated host")?;
    let mut job = Job::new(Kind::Daemon, format!("{PROGRAMS}/ramet").into(), args);
    job.writable.push(writable.into());
    let disk = Disk::persistent(&disk_path(home))?;
    Host::start(&kernel, 1, &job, &[disk], &[])?.supervise(&mut std::io::stderr())
}
