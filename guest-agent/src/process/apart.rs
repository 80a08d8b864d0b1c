//! Doing something as a user, away from the agent's open files.
//!
//! A thread will not do, whatever its ids: the kernel lets it follow every link in its own process's
//! `/proc/self/fd`, and so reach a file that another user's operation has open in a private directory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

/// Runs `work` in a copy of this process that has no descriptor but `kept`, and waits for it.
/// `work` must use no other, and take no lock that another thread could hold.
pub fn run_apart(kept: BorrowedFd, work: impl FnOnce()) -> io::Result<()> {
    // SAFETY: the C library keeps its allocator usable in the child, which never returns from here.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let kept = kept.as_raw_fd().unsigned_abs();
        let others = [kept.checked_sub(1).map(|last| (0, last)), Some((kept + 1, u32::MAX))];
        // SAFETY: nothing that owns one of these descriptors is used or dropped in the child.
        let close =
            |(first, last): (u32, u32)| unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0;
        let is_done = others.into_iter().flatten().all(close) && catch_unwind(AssertUnwindSafe(work)).is_ok();
        // SAFETY: it ends only the child, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!is_done)) }
    }
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    Ok(retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty())).map(drop)?)
}
