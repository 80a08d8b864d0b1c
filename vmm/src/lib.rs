//! `ramet-vmm`: one VM, as two processes.
//!
//! The [`launcher`] serves the socket, owns every file and starts programs. The [`runner`] runs the
//! guest under a seccomp filter, on the descriptors that the launcher hands it.

mod channel;
mod error;
pub mod launcher;
mod orders;
pub mod runner;
mod stopwatch;
mod x86;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, Result};

/// A panic ends the process, so a poisoned lock needs no handling.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
