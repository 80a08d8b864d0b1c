//! The signals that init takes as requests.

use std::time::Instant;
use std::{mem, ptr};

pub struct Signals(libc::sigset_t);

impl Signals {
    /// The kernel drops a signal to init that is neither handled nor blocked.
    pub fn block() -> Self {
        // SAFETY: all zeros is an empty set, and each call gets a pointer to it.
        unsafe {
            let mut set = mem::zeroed();
            for signal in [libc::SIGCHLD, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
                libc::sigaddset(&mut set, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
            Self(set)
        }
    }

    pub fn unblock(&self) {
        // SAFETY: the set is valid, and the old one is not asked for.
        unsafe { libc::sigprocmask(libc::SIG_UNBLOCK, &self.0, ptr::null_mut()) };
    }

    pub fn wait(&self, deadline: Option<Instant>) -> Option<libc::c_int> {
        let timeout = deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
            .map(|left| libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the set is valid, and the other two pointers are null or valid.
        Some(unsafe { libc::sigtimedwait(&self.0, ptr::null_mut(), timeout) }).filter(|signal| *signal > 0)
    }
}
