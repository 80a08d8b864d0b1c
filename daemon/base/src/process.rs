//! Processes that outlive the one that starts them.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A pidfd becomes readable when its process ends.
pub fn watch(pidfd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, with one number, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

/// Frees a command from its starter's terminal, working directory, input and open descriptors.
/// The caller decides where its output goes.
pub fn detach(command: &mut Command) -> &mut Command {
    let prepare = || -> io::Result<()> {
        rustix::process::setsid()?;
        // Marked, not closed: the standard library reports a failed exec through one of them.
        // SAFETY: the call takes no pointer and leaves every descriptor open.
        if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) } != 0 {
            // Before Linux 5.11. Shells and build tools pass on low numbers only.
            for descriptor in 3..1024 {
                // SAFETY: as above; a number that is not open gives an error and nothing else.
                unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
            }
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls; it takes no lock and
    // allocates nothing.
    unsafe { command.pre_exec(prepare) }.current_dir("/").stdin(Stdio::null())
}
