//! The two programs of the real host that an emulated one needs.

use std::env;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{Access, access};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::error::{Error, Result};

pub fn find_qemu() -> Result<PathBuf> {
    find("qemu-system-x86_64", "qemu-system-x86")
}

pub fn find_mke2fs() -> Result<PathBuf> {
    find("mke2fs", "e2fsprogs")
}

fn find(program: &str, package: &str) -> Result<PathBuf> {
    // An ordinary user's PATH lacks sbin on Debian.
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|directory| directory.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
        .ok_or_else(|| {
            Error(format!("the emulated host needs {program}, which is not on PATH; install {package}"))
        })
}

/// Makes the command's process die with the thread that starts it, and keeps the terminal's
/// signals from it.
#[allow(unsafe_code)]
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = getpid();
    let tie = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before that took effect.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: between fork and exec, `tie` only makes system calls; it takes no lock and no memory.
    unsafe { command.process_group(0).pre_exec(tie) };
}
