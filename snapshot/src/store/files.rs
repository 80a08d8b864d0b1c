//! Opening, locking and flushing files without waiting longer than need be.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{panic, thread};

/// The name of the threads that a commit waits for.
pub const FLUSH_THREAD: &str = "flush";

pub(super) type Flush<'a> = Box<dyn Fn() -> crate::Result<()> + Sync + 'a>;

/// Runs each flush on a thread of its own, so that they share one wait for the disk and one commit of its
/// journal.
pub(super) fn at_once(flushes: Vec<Flush>) -> crate::Result<()> {
    let Some((first, others)) = flushes.split_first() else { return Ok(()) };
    thread::scope(|scope| {
        let threads: Vec<_> = others
            .iter()
            .map(|flush| {
                (flush, thread::Builder::new().name(FLUSH_THREAD.to_owned()).spawn_scoped(scope, flush))
            })
            .collect();
        let others = threads.into_iter().map(|(flush, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panicked| panic::resume_unwind(panicked)),
            Err(_) => flush(),
        });
        [first()].into_iter().chain(others).collect()
    })
}

/// Does not wait on a pipe or read from a device that is named by mistake.
pub fn open_regular(path: &Path) -> io::Result<File> {
    open_with(path, 0)
}

pub(super) fn open_with(path: &Path, flags: i32) -> io::Result<File> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | flags).open(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"))
    }
}

/// Returns whether `try_lock` succeeded in time.
pub fn lock_within(timeout: Duration, try_lock: impl Fn() -> Result<(), TryLockError>) -> io::Result<bool> {
    let deadline = Instant::now() + timeout;
    loop {
        match try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(false),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
