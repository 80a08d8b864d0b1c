//! Waiting, always with an end. An interrupt becomes an error, so that everything is cleared away.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use ramet_protocol::environment::is_emulated;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch_signals() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// How long any one step may take before it counts as a hang.
pub fn timeout() -> Duration {
    Duration::from_secs(if is_emulated() { 180 } else { 30 })
}

/// Asks `is_done` at each `interval` until it says yes.
pub fn until(what: &str, interval: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        check_interrupt()?;
        ensure!(start.elapsed() < timeout(), "waited {:?} for {what}", timeout());
        thread::sleep(interval);
    }
    Ok(())
}

/// Bounds a call that has no time-out of its own. It is left to end with the process it waits for.
pub fn at_most<T: Send + 'static>(limit: Duration, call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    check_interrupt()?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    receiver.recv_timeout(limit).map_err(|_| anyhow!("no answer in {limit:.0?}"))
}

/// Wakes a thread as soon as a directory gains a file. A sleep would last until the host's next tick.
pub struct NewFiles(Option<OwnedFd>);

impl NewFiles {
    /// A user may have only so many watches. Past that limit, waiting is a short sleep.
    pub fn watch(directory: &Path) -> Self {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self(events.filter(|events| inotify::add_watch(events, directory, WatchFlags::CREATE).is_ok()))
    }

    /// May return without a new file.
    pub fn wait(&self) {
        let Some(events) = &self.0 else { return thread::sleep(Duration::from_micros(200)) };
        let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        let _ = rustix::io::read(events, &mut [0; 4096]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_hangs_is_told_from_one_that_fails() {
        let (_sender, receiver) = mpsc::channel::<()>();
        assert!(at_most(Duration::ZERO, move || receiver.recv()).is_err());
        assert_eq!(at_most(timeout(), || Err::<(), _>(7)).unwrap(), Err(7));
    }
}
