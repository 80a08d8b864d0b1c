//! Runs one command where there is a working KVM.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::{fs, io, process};

use ramet_protocol::parts;

use crate::disk::{Disk, Throttle};
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::job::{Job, Kind, THROTTLED_DISK};
use crate::kvm_runs_guests;

/// Holds the mount point of [`Command::throttled_disk`]. It is unset where a command runs natively.
pub const THROTTLED_DIR_VARIABLE: &str = "RAMET_THROTTLED_DIR";

/// A command that runs with this process's environment, working directory and output streams.
///
/// The calling executable becomes the emulated host's init, so it must be `ramet`.
#[derive(Clone, Debug, Default)]
pub struct Command {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// The directories that it may change from an emulated host.
    pub writable: Vec<PathBuf>,
    /// Gives an emulated host a second empty disk, of this speed.
    pub throttled_disk: Option<Throttle>,
}

impl Command {
    /// Runs it directly if guests run natively, or else in an emulated host. Returns its exit
    /// status as a shell would give it.
    pub fn run_on_kvm(&self) -> Result<u8> {
        if !kvm_runs_guests() {
            return self.run_emulated();
        }
        self.writable.iter().try_for_each(|directory| resolve(directory).map(drop))?;
        Ok(match process::Command::new(&self.program).args(&self.args).status() {
            Ok(status) => shell_status(status),
            Err(error) => {
                eprintln!("ramet: cannot run {}: {error}", self.program.display());
                spawn_failure_status(&error)
            }
        })
    }

    /// Runs it in an emulated host, with no standard input. What it leaves running ends with it.
    pub fn run_emulated(&self) -> Result<u8> {
        let mut job = Job::new(Kind::Command, self.program.clone(), self.args.clone());
        job.writable = self.writable.iter().map(|directory| resolve(directory)).collect::<Result<_>>()?;
        let kernel = parts::kernel().cannot("start an emulated host")?;
        let mut disks = vec![Disk::scratch(None)?];
        if self.throttled_disk.is_some() {
            disks.push(Disk::scratch(self.throttled_disk)?);
            job.has_throttled_disk = true;
            job.env.push((THROTTLED_DIR_VARIABLE.into(), THROTTLED_DISK.into()));
        }
        Host::start(&kernel, crate::cpus(None)?, &job, &disks, &[])?.supervise(&mut std::io::stderr())
    }
}

fn resolve(directory: &Path) -> Result<OsString> {
    let action = format!("let the command write to {}", directory.display());
    let resolved = fs::canonicalize(directory).cannot(&action)?;
    if !resolved.is_dir() {
        return Err(Error(format!("cannot {action}: it is not a directory")));
    }
    if ["/", "/run", "/dev", "/proc", "/sys"].iter().any(|own| resolved == Path::new(own)) {
        return Err(Error(format!("cannot {action}: an emulated host has its own; name one below it")));
    }
    Ok(resolved.into())
}

pub(crate) fn shell_status(status: process::ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}

pub(crate) fn spawn_failure_status(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}
