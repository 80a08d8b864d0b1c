//! Waiting, always with an end. An interrupt becomes an error, so that everything is cleared away.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::host;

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
pub fn patience() -> Duration {
    Duration::from_secs(if host::is_emulated() { 180 } else { 30 })
}

/// Asks `is_done` at each `interval` until it says yes.
pub fn until(what: &str, interval: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        check_interrupt()?;
        ensure!(start.elapsed() < patience(), "waited {:?} for {what}", patience());
        thread::sleep(interval);
    }
    Ok(())
}

/// Bounds a call that has no time-out of its own. It is left to end with the process it waits for.
pub fn at_most<T: Send + 'static>(limit: Duration, call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    check_interrupt()?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    receiver.recv_timeout(limit).map_err(|_| anyhow!(TimedOut(limit)))
}

#[derive(Debug)]
pub struct TimedOut(Duration);

impl std::fmt::Display for TimedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer in {:.0?}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_hangs_is_told_from_one_that_fails() {
        let (_sender, receiver) = mpsc::channel::<()>();
        assert!(at_most(Duration::ZERO, move || receiver.recv()).unwrap_err().is::<TimedOut>());
        assert_eq!(at_most(patience(), || Err::<(), _>(7)).unwrap(), Err(7));
    }
}
