//! Keeping the log's file from growing for ever.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io, thread};

use crate::home::{Home, MAX_LOG_BYTES, open_log};

const SIZE_POLL: Duration = Duration::from_secs(1);

/// If standard error is the data directory's log, rotates it whenever it is too large.
pub fn keep_bounded(home: &Home) {
    let path = home.daemon_log();
    let own = || rustix::fs::fstat(io::stderr()).ok();
    let both = fs::metadata(&path).ok().zip(own());
    if both.is_none_or(|(log, own)| (log.dev(), log.ino()) != (own.st_dev, own.st_ino)) {
        return;
    }
    // A long log is no reason to stop.
    let _ = thread::Builder::new().spawn(move || {
        loop {
            thread::sleep(SIZE_POLL);
            if own().is_some_and(|own| own.st_size as u64 > MAX_LOG_BYTES)
                && let Ok(new_log) = open_log(&path)
            {
                let _ = rustix::stdio::dup2_stderr(new_log);
            }
        }
    });
}
