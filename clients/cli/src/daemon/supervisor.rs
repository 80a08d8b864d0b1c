//! `ramet serve --supervise`. A container ends with its first process, and its VMs with it. So that
//! process does nothing but start the daemon, start it again if it dies, and reap what it leaves.

use std::env;
use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ramet_base::home::Home;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::output::notice;

/// Tells the daemon, which gets the same arguments, not to become a supervisor itself.
const SUPERVISED: &str = "RAMET_SUPERVISED";
/// Keeps a daemon that dies at once from being restarted in a tight loop.
const MIN_RESTART_INTERVAL: Duration = Duration::from_secs(1);

pub fn is_wanted(asked: bool) -> bool {
    (asked || getpid().is_init()) && !has_started_us()
}

pub fn has_started_us() -> bool {
    env::var_os(SUPERVISED).is_some()
}

/// Whether a supervisor is about to start a daemon, so that no command should.
pub fn is_present(home: &Home) -> bool {
    File::open(home.path())
        .is_ok_and(|directory| matches!(directory.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
}

/// Returns the status of the daemon that was told to end, or of a first one that refused to start.
pub fn run(home: &Home) -> Result<ExitCode> {
    home.create()?;
    let directory = File::open(home.path()).and_then(|directory| directory.lock_shared().map(|()| directory));
    let _present = directory.with_context(|| format!("cannot lock {}", home.path().display()))?;
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM]).context("cannot listen for signals")?;
    let mut command = Command::new(env::current_exe().context("cannot find this program's file")?);
    // In a group of its own, it gets a Ctrl-C only once.
    command.args(env::args_os().skip(1)).env(SUPERVISED, "1").process_group(0);
    let mut is_first = true;
    let mut is_stopping = false;
    loop {
        let started = Instant::now();
        let daemon = Pid::from_child(&command.spawn().context("cannot start the daemon")?);
        if is_stopping {
            sleep(MIN_RESTART_INTERVAL);
            let _ = kill_process(daemon, Signal::TERM);
        }
        let (status, was_stopped) = wait_for_daemon(daemon, &mut signals);
        is_stopping |= was_stopped;
        // It was not listening for the signal yet, so it has suspended none of the VMs that it was to adopt.
        let was_too_early = !is_first && status.signal() == Some(SIGTERM);
        if status.success() || is_stopping && !was_too_early || is_first && status.code().is_some() {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(ExitCode::from(code.unwrap_or(1) as u8));
        }
        notice(format_args!("the daemon died ({status}); starting it again"));
        is_first = false;
        sleep(MIN_RESTART_INTERVAL.saturating_sub(started.elapsed()));
    }
}

/// Returns how the daemon ended, and whether it had been told to.
fn wait_for_daemon(daemon: Pid, signals: &mut Signals) -> (ExitStatus, bool) {
    let mut was_stopped = false;
    loop {
        if signals.wait().filter(|signal| *signal != SIGCHLD).count() > 0 {
            // It may have just ended, which the next line finds out.
            let _ = kill_process(daemon, Signal::TERM);
            was_stopped = true;
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == daemon {
                return (ExitStatus::from_raw(status.as_raw()), was_stopped);
            }
        }
    }
}
